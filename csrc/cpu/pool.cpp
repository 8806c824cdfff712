// SPPF and SPP pooling. A task owns one register of channels of one image, as a tile of height x width
// registers that stays in the cache through all the pools.
//
// A pool is a pass along the rows and then one down the columns. That picks the same element as PyTorch's
// row-major scan: the first maximum, or the last NaN. Each pixel keeps its two picks, as offsets into the
// window, in one byte: the row pass's in the low four bits, the column pass's in the high four.
#include <memory>

#include "cpu/layout.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

// A task's channels in any of the maps, and its scratch tiles.
struct Task {
  int64_t index, image, channel, height, width;
  int channels;
  bool channels_last;
  Vector* scratch;

  int64_t pixels() const { return height * width; }
  Vector* tile(int number) const { return scratch + number * pixels(); }

  // Calls use(pixel, register) for the task's channels, `shift` channels further on in the map.
  template <class Element, class Use>
  YK_INLINE void read(const FeatureMap<Element> map, int64_t shift, Use use) const {
    const Element* const from = map.at(image, channel + shift, 0);
    const int count = channels;
    if (channels_last) {
      for (int64_t pixel = 0; pixel < map.pixels; ++pixel)
        use(pixel, load(from + pixel * map.pixel_step, count));
      return;
    }
    for_each_vector(0, map.pixels, [&](int64_t pixel, int pixels) YK_LAMBDA {
      Vector block[kLanes];
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; ++c)
        block[c] = c < count ? load(from + c * map.channel_step + pixel, pixels) : Vector{};
      transpose<kLanes>(block);
      for (int i = 0; i < pixels; ++i) use(pixel + i, block[i]);
    });
  }

  template <class Element>
  void write(const FeatureMap<Element> map, int64_t shift, const Vector* tile) const {
    Element* const to = map.at(image, channel + shift, 0);
    const int count = channels;
    if (channels_last) {
      for (int64_t pixel = 0; pixel < map.pixels; ++pixel)
        store(to + pixel * map.pixel_step, tile[pixel], count);
      return;
    }
    for_each_vector(0, map.pixels, [&](int64_t pixel, int pixels) YK_LAMBDA {
      Vector block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = i < pixels ? tile[pixel + i] : Vector{};
      transpose<kLanes>(block);
      for (int c = 0; c < count; ++c) store(to + c * map.channel_step + pixel, block[c], pixels);
    });
  }
};

template <class Body>
void for_each_task(const Tensor& map, bool channels_last, Body body) {
  constexpr int kTiles = 3;
  const int64_t blocks = ceil_div(map.shape[1], kLanes), tasks = map.shape[0] * blocks;
  const int64_t height = map.shape[2], width = map.shape[3];
  const int threads = std::min<int64_t>(threads_for(8 * map.elements()), tasks);
  const std::unique_ptr<Vector[]> scratch(new Vector[threads * kTiles * height * width]);
  parallel_shares(tasks, threads, [&](int thread, int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t channel = index % blocks * kLanes;
      body(Task{index, index / blocks, channel, height, width,
                static_cast<int>(std::min<int64_t>(kLanes, map.shape[1] - channel)), channels_last,
                scratch.get() + thread * kTiles * height * width});
    }
  });
}

// Calls body(pixel, step, first, last, radius) for each pixel, where pixel + (offset - radius) * step is
// inside the tile for first <= offset <= last. Away from the edges of the usual window, all three are
// constants.
template <bool AlongRows, class Body>
YK_INLINE void for_each_window(const Task& task, int kernel_size, Body body) {
  const int radius = kernel_size / 2;
  const int64_t height = task.height, width = task.width;
  const int64_t length = AlongRows ? width : height, lines = AlongRows ? height : width;
  const int64_t step = AlongRows ? 1 : width, line_step = AlongRows ? width : 1;
  for (int64_t position = 0; position < length; ++position) {
    const int first = std::max<int64_t>(0, radius - position);
    const int last = radius + std::min<int64_t>(radius, length - 1 - position);
    auto sweep = [&](int first, int last, int radius) YK_LAMBDA {
      for (int64_t line = 0; line < lines; ++line)
        body(position * step + line * line_step, step, first, last, radius);
    };
    radius == 2 && first == 0 && last == 4 ? sweep(0, 4, 2) : sweep(first, last, radius);
  }
}

// `picks` gets each pixel's offset, shifted into the pass's four bits.
template <bool AlongRows, bool HasNan, class Pick>
YK_INLINE void maximum_pass(const Task& task, int kernel_size, const Vector* from, Vector* to, Pick pick) {
  for_each_window<AlongRows>(task, kernel_size,
                             [=](int64_t pixel, int64_t step, int first, int last, int radius) YK_LAMBDA {
                               constexpr int kUnit = AlongRows ? 1 : 16;
                               const Vector* window = from + pixel - radius * step;
                               Vector best = window[first * step];
                               Ints chosen = Ints{} + first * kUnit;
                               for (int offset = first + 1; offset <= last; ++offset) {
                                 const Vector value = window[offset * step];
                                 if constexpr (HasNan) {
                                   const Ints wins = (value > best) | (value != value);
                                   chosen = wins ? Ints{} + offset * kUnit : chosen;
                                   best = wins ? value : best;
                                 } else {
                                   chosen = value > best ? Ints{} + offset * kUnit : chosen;
                                   best = maximum(value, best);
                                 }
                               }
                               to[pixel] = best;
                               pick(pixel, chosen);
                             });
}

template <bool HasNan>
void pool_tile(const Task& task, int kernel_size, const Vector* from, Vector* to, Bytes* positions) {
  Vector* const rows = task.tile(1);
  if (positions) {
    maximum_pass<true, HasNan>(task, kernel_size, from, rows, [=](int64_t pixel, Ints chosen) YK_LAMBDA {
      positions[pixel] = __builtin_convertvector(chosen, Bytes);
    });
    maximum_pass<false, HasNan>(task, kernel_size, rows, to, [=](int64_t pixel, Ints chosen) YK_LAMBDA {
      positions[pixel] |= __builtin_convertvector(chosen, Bytes);
    });
  } else {
    maximum_pass<true, HasNan>(task, kernel_size, from, rows, [](int64_t, Ints) {});
    maximum_pass<false, HasNan>(task, kernel_size, rows, to, [](int64_t, Ints) {});
  }
}

// The transpose of a maximum pass: each pixel gathers from the windows that picked it.
template <bool AlongRows, class Use>
YK_INLINE void gather_pass(const Task& task, int kernel_size, const Vector* from, const Bytes* positions,
                           Use use) {
  for_each_window<AlongRows>(task, kernel_size,
                             [=](int64_t pixel, int64_t step, int first, int last, int radius) YK_LAMBDA {
                               constexpr int kUnit = AlongRows ? 1 : 16;
                               Vector sum{};
                               for (int offset = first; offset <= last; ++offset) {
                                 const int64_t window = pixel + (offset - radius) * step;
                                 const Ints chosen = to_ints(positions[window]) & (15 * kUnit);
                                 sum = chosen == (2 * radius - offset) * kUnit ? sum + from[window] : sum;
                               }
                               use(pixel, sum);
                             });
}

Bytes* positions_of(const Tensor& positions, const Task& task, int pool, int pools) {
  return positions ? positions.as<Bytes>() + (task.index * pools + pool) * task.pixels() : nullptr;
}

}  // namespace

void pool_forward(const Tensor& x_tensor, const Tensor& out_tensor, const Tensor& positions,
                  bool channels_last, const std::vector<int>& kernel_sizes, bool chained) {
  prefer_huge_pages(out_tensor);
  const int pools = kernel_sizes.size();
  with_element_type(x_tensor.dtype, [&](auto element) {
    const FeatureMap<decltype(element)> x(x_tensor, channels_last), out(out_tensor, channels_last);
    for_each_task(x_tensor, channels_last, [&](const Task& task) {
      Vector *const source = task.tile(0), *const pooled = task.tile(chained ? 0 : 2);
      Ints nans{};
      task.read(x, 0, [&](int64_t pixel, Vector value) YK_LAMBDA {
        source[pixel] = value;
        nans |= value != value;
      });
      task.write(out, 0, source);
      for (int pool = 0; pool < pools; ++pool) {
        (lane_bits(nans) ? pool_tile<true> : pool_tile<false>)(task, kernel_sizes[pool], source, pooled,
                                                               positions_of(positions, task, pool, pools));
        task.write(out, (pool + 1) * x.channels, pooled);
      }
    });
  });
}

void pool_backward(const Tensor& grad_out_tensor, const Tensor& grad_x_tensor, const Tensor& positions,
                   bool channels_last, const std::vector<int>& kernel_sizes, bool chained) {
  prefer_huge_pages(grad_x_tensor);
  const int pools = kernel_sizes.size();
  with_element_type(grad_x_tensor.dtype, [&](auto element) {
    const FeatureMap<decltype(element)> grad_out(grad_out_tensor, channels_last),
        grad_x(grad_x_tensor, channels_last);
    for_each_task(grad_x_tensor, channels_last, [&](const Task& task) {
      // `total` is what has flowed back from the later pools. In a chain it passes through this one too.
      Vector *const total = task.tile(0), *const rows = task.tile(1),
                    *const pooled = task.tile(chained ? 0 : 2);
      std::fill_n(total, task.pixels(), Vector{});
      for (int pool = pools - 1; pool >= 0; --pool) {
        task.read(grad_out, (pool + 1) * grad_x.channels, [=](int64_t pixel, Vector value) YK_LAMBDA {
          pooled[pixel] = chained ? total[pixel] + value : value;
        });
        const Bytes* picks = positions_of(positions, task, pool, pools);
        gather_pass<false>(task, kernel_sizes[pool], pooled, picks,
                           [=](int64_t pixel, Vector sum) YK_LAMBDA { rows[pixel] = sum; });
        gather_pass<true>(task, kernel_sizes[pool], rows, picks, [=](int64_t pixel, Vector sum) YK_LAMBDA {
          total[pixel] = chained ? sum : total[pixel] + sum;
        });
      }
      task.read(grad_out, 0, [=](int64_t pixel, Vector value) YK_LAMBDA { total[pixel] += value; });
      task.write(grad_x, 0, total);
    });
  });
}

}  // namespace yk::YK_ISA
