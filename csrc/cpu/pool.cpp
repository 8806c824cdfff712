// SPPF and SPP pooling. A task owns a few *blocks*, each one register of channels of one image. A block is
// copied into a tile of height x width registers, which stays in the cache through all the pools.
//
// A pool is a pass along the rows and then one down the columns. That picks the same element as PyTorch's
// row-major scan: the first maximum, or the last NaN. Each pixel keeps its two picks, as offsets into the
// window, in one byte: the row pass's in the low four bits, the column pass's in the high four.
#include <array>
#include <cmath>
#include <memory>

#include "cpu/layout.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/shuffles.h"
#include "cpu/vector.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

// A task's channels in any of the maps, and its scratch tiles.
struct Task {
  static constexpr int kTiles = 3;  // per block

  int64_t first_block, image, channel, height, width;
  int channels;
  bool channels_last;
  Vector* scratch;

  int64_t pixels() const { return height * width; }
  int blocks() const { return ceil_div(channels, kLanes); }
  // One register of padding keeps the tiles of power-of-two maps out of each other's cache sets.
  int64_t tile_step() const { return pixels() + 1; }
  Vector* tile(int number, int block) const { return scratch + (number * blocks() + block) * tile_step(); }

  // Asks for the next register of a later `read`, in the order of memory, on every second call. The two
  // passes over the blocks then fetch all of it.
  template <class Element>
  struct ReadAhead {
    const Element* from;
    int64_t step, run, calls = 0;

    YK_INLINE void operator()() {
      if (calls & 1) prefetch(from + calls / 2 * kLanes);
      if (++calls == run) calls = 0, from += step;
    }
  };

  template <class Element>
  ReadAhead<Element> prefetcher(const FeatureMap<Element>& map, int64_t shift) const {
    return {map.at(image, channel + shift, 0), map.pixel_step, 2 * (channels_last ? blocks() : pixels())};
  }

  // Sets each register of the tiles `number` to merge(itself, the map's), `shift` channels further on.
  template <class Element, class Merge>
  YK_INLINE void read(const FeatureMap<Element> map, int64_t shift, int number, Merge merge) const {
    const Element* const from = map.at(image, channel + shift, 0);
    Vector* const tiles = tile(number, 0);
    const int64_t count = channels, step = tile_step();
    if (channels_last) {
      for (int64_t pixel = 0; pixel < map.pixels; ++pixel) {
        Vector* to = tiles + pixel;
        for_each_vector(0, count, [&](int64_t c, int lanes) YK_LAMBDA {
          prefetch(from + (pixel + 8) * map.pixel_step + c);
          *to = merge(*to, load(from + pixel * map.pixel_step + c, lanes));
          to += step;
        });
      }
      return;
    }
    for_each_vector(0, map.pixels, [&](int64_t pixel, int lanes) YK_LAMBDA {
      Vector square[kLanes];
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; ++c) {
        prefetch(from + c * map.channel_step + pixel + 4 * kLanes);
        square[c] = c < count ? load(from + c * map.channel_step + pixel, lanes) : Vector{};
      }
      transpose<kLanes>(square);
      for (int i = 0; i < lanes; ++i) tiles[pixel + i] = merge(tiles[pixel + i], square[i]);
    });
  }

  template <class Element>
  void write(const FeatureMap<Element> map, int64_t shift, int number, const Writer writer) const {
    Element* const to = map.at(image, channel + shift, 0);
    const Vector* const tiles = tile(number, 0);
    const int64_t count = channels, step = tile_step();
    if (channels_last) {
      for (int64_t pixel = 0; pixel < map.pixels; ++pixel) {
        for_each_vector(0, count, [&](int64_t c, int lanes) YK_LAMBDA {
          writer.store(to + pixel * map.pixel_step + c, tiles[c / kLanes * step + pixel], lanes);
        });
      }
    } else {
      for_each_vector(0, map.pixels, [&](int64_t pixel, int lanes) YK_LAMBDA {
        Vector square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = i < lanes ? tiles[pixel + i] : Vector{};
        transpose<kLanes>(square);
        for (int c = 0; c < count; ++c) writer.store(to + c * map.channel_step + pixel, square[c], lanes);
      });
    }
    writer.finish();
  }
};

// A planar task has one block. In channels-last it has as many as the L2 cache and the threads allow, since
// one block alone is a single cache line in every few thousand bytes of the map.
template <class Body>
void for_each_task(const Tensor& map, bool channels_last, Body body) {
  constexpr int64_t kTileBytes = 448 << 10;
  const int64_t images = map.shape[0], height = map.shape[2], width = map.shape[3];
  const int64_t blocks = ceil_div(map.shape[1], kLanes), tile_step = height * width + 1;
  int threads = threads_for(8 * map.elements());
  const int64_t most =
      std::min<int64_t>(kTileBytes / (tile_step * sizeof(Vector)), images * blocks / threads);
  const int64_t per_image = ceil_div(blocks, channels_last ? std::max<int64_t>(1, most) : 1);
  const int64_t scratch_step = Task::kTiles * ceil_div(blocks, per_image) * tile_step;
  threads = std::min<int64_t>(threads, images * per_image);
  const std::unique_ptr<Vector[]> scratch(new Vector[threads * scratch_step]);
  parallel_ranges(images * per_image, threads, [&](int thread, int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = index * blocks / per_image, last = (index + 1) * blocks / per_image;
      const int64_t channel = first % blocks * kLanes;
      const int channels = std::min((last - first) * kLanes, map.shape[1] - channel);
      body(Task{first, first / blocks, channel, height, width, channels, channels_last,
                scratch.get() + thread * scratch_step});
    }
  });
}

// Calls body(pixel, step, first, last, radius) for each pixel, where pixel + (offset - radius) * step is
// inside the tile for first <= offset <= last.
template <bool AlongRows, class Body>
YK_INLINE void for_each_window(const Task& task, int kernel_size, Body body) {
  const int radius = kernel_size / 2;
  const int64_t height = task.height, width = task.width;
  const int64_t length = AlongRows ? width : height, lines = AlongRows ? height : width;
  const int64_t step = AlongRows ? 1 : width, line_step = AlongRows ? width : 1;
  for (int64_t position = 0; position < length; ++position) {
    const int first = std::max<int64_t>(0, radius - position);
    const int last = radius + std::min<int64_t>(radius, length - 1 - position);
    for (int64_t line = 0; line < lines; ++line)
      body(position * step + line * line_step, step, first, last, radius);
  }
}

// A row or a column of a tile, along which SPPF's window of 5 slides in registers.
struct Line {
  int64_t first, step, length;

  // Calls body(enters, entering, position, centre) for each position from -2 on. `centre` is the pixel there,
  // and `entering` the one that enters its window, unless the line has ended.
  template <class Body>
  YK_INLINE void slide(Body body) const {
    int64_t position = -2, centre = first - 2 * step;
    auto next = [&](bool enters) YK_LAMBDA {
      body(enters, centre + 2 * step, position++, centre);
      centre += step;
    };
    while (position < std::min<int64_t>(2, length)) next(position + 2 < length);
#pragma GCC unroll 2
    while (position + 2 < length) {
      if (position < 2) __builtin_unreachable();
      next(true);
    }
    while (position < length) next(false);
  }
};

template <bool AlongRows, class Body>
YK_INLINE void for_each_line(const Task& task, Body body) {
  const int64_t height = task.height, width = task.width;
  for (int64_t i = 0; i < (AlongRows ? height : width); ++i)
    body(AlongRows ? Line{i * width, 1, width} : Line{i, width, height});
}

// The first maximum of some neighbouring pixels, and its offset among them.
struct Maximum {
  Vector value;
  Ints offset;

  YK_INLINE Maximum or_later(const Maximum& later, int distance) const {
    return {larger(later.value, value), later.value > value ? later.offset + distance : offset};
  }
};

// A window is two pairs and one more pixel, and each pair serves two windows.
template <bool AlongRows, class Pick>
YK_INLINE void maximum_pass_of_5(const Task& task, const Vector* from, Vector* to, Pick pick) {
  constexpr int kUnit = AlongRows ? 1 : 16;
  const Maximum padding{splat<Vector>(-INFINITY), {}};
  for_each_line<AlongRows>(task, [=](const Line line) YK_LAMBDA {
    Maximum first = padding, second = padding, third = padding, last = padding;
    line.slide([&](bool enters, int64_t entering, int64_t position, int64_t centre) YK_LAMBDA {
      const Maximum next = enters ? Maximum{from[entering], {}} : padding;
      if (position >= 0) {
        Maximum best = first.or_later(third, 2 * kUnit).or_later(next, 4 * kUnit);
        if (position < 2) {  // the padding wins only where all values are -inf
          const Ints least = Ints{} + int(2 - position) * kUnit;
          best.offset = best.offset < least ? least : best.offset;
        }
        to[centre] = best.value;
        pick(centre, best.offset);
      }
      first = second, second = third, third = last.or_later(next, kUnit), last = next;
    });
  });
}

// `picks` gets each pixel's offset, shifted into the pass's four bits.
template <bool AlongRows, bool HasNan, class Pick>
YK_INLINE void maximum_pass(const Task& task, int kernel_size, const Vector* from, Vector* to, Pick pick) {
  if (!HasNan && kernel_size == 5) return maximum_pass_of_5<AlongRows>(task, from, to, pick);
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
                                   best = larger(value, best);
                                 }
                               }
                               to[pixel] = best;
                               pick(pixel, chosen);
                             });
}

template <bool HasNan>
void pool_tile(const Task& task, int kernel_size, const Vector* from, Vector* to, Bytes* positions) {
  Vector* const rows = task.tile(1, 0);
  if (positions) {
    maximum_pass<true, HasNan>(task, kernel_size, from, rows, [=](int64_t pixel, Ints chosen) YK_LAMBDA {
      positions[pixel] = from_ints<Bytes>(chosen);
    });
    maximum_pass<false, HasNan>(task, kernel_size, rows, to, [=](int64_t pixel, Ints chosen) YK_LAMBDA {
      positions[pixel] |= from_ints<Bytes>(chosen);
    });
  } else {
    maximum_pass<true, HasNan>(task, kernel_size, from, rows, [](int64_t, Ints) {});
    maximum_pass<false, HasNan>(task, kernel_size, rows, to, [](int64_t, Ints) {});
  }
}

// Each window that enters hands its gradient to one of five running sums, of which the oldest is then whole.
template <bool AlongRows, class Use>
YK_INLINE void gather_pass_of_5(const Task& task, const Vector* from, const Bytes* positions, Use use) {
  constexpr int kUnit = AlongRows ? 1 : 16;
  for_each_line<AlongRows>(task, [=](const Line line) YK_LAMBDA {
    std::array<Vector, 5> sums{};
    line.slide([&](bool enters, int64_t entering, int64_t position, int64_t centre) YK_LAMBDA {
      if (enters) {
        const Ints chosen = to_ints(positions[entering]) & (15 * kUnit);
        const Vector gradient = from[entering];
        unrolled<5>([&](int i) YK_LAMBDA { sums[i] = chosen == i * kUnit ? sums[i] + gradient : sums[i]; });
      }
      if (position >= 0) use(centre, sums[0]);
      sums = {sums[1], sums[2], sums[3], sums[4], Vector{}};
    });
  });
}

// The transpose of a maximum pass: each pixel gathers from the windows that picked it.
template <bool AlongRows, class Use>
YK_INLINE void gather_pass(const Task& task, int kernel_size, const Vector* from, const Bytes* positions,
                           Use use) {
  if (kernel_size == 5) return gather_pass_of_5<AlongRows>(task, from, positions, use);
  for_each_window<AlongRows>(task, kernel_size,
                             [=](int64_t pixel, int64_t step, int first, int last, int radius) YK_LAMBDA {
                               constexpr int kUnit = AlongRows ? 1 : 16;
                               Vector sum{};
                               for (int offset = first; offset <= last; ++offset) {
                                 const int64_t window = pixel + (offset - radius) * step;
                                 const Ints chosen = to_ints(positions[window]) & (15 * kUnit);
                                 const Vector candidate = from[window];
                                 sum += chosen == (2 * radius - offset) * kUnit ? candidate : Vector{};
                               }
                               use(pixel, sum);
                             });
}

Bytes* positions_of(const Tensor& positions, const Task& task, int block, int pool, int pools) {
  return positions ? positions.as<Bytes>() + ((task.first_block + block) * pools + pool) * task.pixels()
                   : nullptr;
}

}  // namespace

// Tile 0 holds a pool's input, tile 1 its row maxima, and tile 2 its output unless that is the next input.
void pool_forward(const Tensor& x_tensor, const Tensor& out_tensor, const Tensor& positions,
                  bool channels_last, const std::vector<int>& kernel_sizes, bool chained) {
  const int pools = kernel_sizes.size(), pooled = chained ? 0 : 2;
  with_element_type(x_tensor.dtype, [&](auto element) {
    const FeatureMap<decltype(element)> x(x_tensor, channels_last), out(out_tensor, channels_last);
    const Writer writer(out_tensor, channels_last ? std::gcd(x.channels, out.run()) : x.pixels);
    for_each_task(x_tensor, channels_last, [&](const Task& task) {
      Ints nans{};
      task.read(x, 0, 0, [&](const Vector&, Vector value) YK_LAMBDA {
        nans |= value != value;
        return value;
      });
      task.write(out, 0, 0, writer);
      for (int pool = 0; pool < pools; ++pool) {
        for (int block = 0; block < task.blocks(); ++block) {
          (lane_bits(nans) ? pool_tile<true>
                           : pool_tile<false>)(task, kernel_sizes[pool], task.tile(0, block),
                                               task.tile(pooled, block),
                                               positions_of(positions, task, block, pool, pools));
        }
        task.write(out, (pool + 1) * x.channels, pooled, writer);
      }
    });
  });
}

// Tile 0 holds what has flowed back from the later pools, which in a chain passes through this one too.
void pool_backward(const Tensor& grad_out_tensor, const Tensor& grad_x_tensor, const Tensor& positions,
                   bool channels_last, const std::vector<int>& kernel_sizes, bool chained) {
  const int pools = kernel_sizes.size(), pooled = chained ? 0 : 2;
  with_element_type(grad_x_tensor.dtype, [&](auto element) {
    const FeatureMap<decltype(element)> grad_out(grad_out_tensor, channels_last),
        grad_x(grad_x_tensor, channels_last);
    const Writer writer(grad_x_tensor, channels_last ? grad_x.channels : grad_x.pixels);
    for_each_task(grad_x_tensor, channels_last, [&](const Task& task) {
      for (int pool = pools - 1; pool >= 0; --pool) {
        const bool has_later = pool < pools - 1;
        task.read(grad_out, (pool + 1) * grad_x.channels, pooled,
                  [=](const Vector& later, Vector value)
                      YK_LAMBDA { return chained && has_later ? later + value : value; });
        auto ask = task.prefetcher(grad_out, pool * grad_x.channels);
        for (int block = 0; block < task.blocks(); ++block) {
          Vector *const total = task.tile(0, block), *const rows = task.tile(1, 0);
          const Bytes* picks = positions_of(positions, task, block, pool, pools);
          gather_pass<false>(task, kernel_sizes[pool], task.tile(pooled, block), picks,
                             [&](int64_t pixel, Vector sum) YK_LAMBDA {
                               rows[pixel] = sum;
                               ask();
                             });
          gather_pass<true>(task, kernel_sizes[pool], rows, picks, [&](int64_t pixel, Vector sum) YK_LAMBDA {
            ask();
            total[pixel] = !chained && has_later ? total[pixel] + sum : sum;
          });
        }
      }
      task.read(grad_out, 0, 0, [](const Vector& total, Vector value) YK_LAMBDA { return total + value; });
      task.write(grad_x, 0, 0, writer);
    });
  });
}

}  // namespace yk::YK_ISA
