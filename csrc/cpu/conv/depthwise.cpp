// The stencil of depthwise.h, and the forward pass.
#include "cpu/conv/depthwise.h"

#include "cpu/conv/algorithms.h"
#include "cpu/conv/statistics.h"

namespace yk::YK_ISA {

namespace {

// Calls use(x, i, pixel x + i) for each x < Pixels and i < Taps, and loads each pixel once.
template <int Pixels, int Taps, class Use>
YK_INLINE void slide(const float* pixels, int64_t step, Use use) {
#pragma GCC unroll 16
  for (int position = 0; position < Pixels + Taps - 1; ++position, pixels += step) {
    const Vector value = load(pixels);
#pragma GCC unroll 8
    for (int i = 0; i < Taps; ++i) {
      if (position >= i && position - i < Pixels) use(position - i, i, value);
    }
  }
}

}  // namespace

Prefetcher RowStencil::spread(const CacheLines& lines, int64_t columns, int64_t pixels) {
  const int64_t visits = std::max<int64_t>(1, columns * ceil_div(pixels, 2 * kGroup) * terms_.size());
  advances_ = ceil_div(lines.count(), visits);
  return lines.spread_over(visits * advances_);
}

void RowStencil::apply(int64_t channel, const float* weights, int64_t pixels, float* out, int64_t out_step,
                       Prefetcher& shared) const {
  const int64_t step = pixel_step_, weight_step = tap_step_ * kLanes;
  Prefetcher prefetcher = shared;  // a copy stays in registers
  auto sum_pixels = [&](int64_t first, auto kPixels) YK_LAMBDA {
    Vector sums[kPixels] = {};
    for (const Term& term : terms_) {
      for (int i = 0; i < advances_; ++i) prefetcher.advance();
      with_constant<kMostTaps>(term.taps, [&](auto kTaps) YK_LAMBDA {
        Vector taps[kTaps];
        unrolled<kTaps>(
            [&](int i) YK_LAMBDA { taps[i] = load(weights + term.first_tap * kLanes + i * weight_step); });
        slide<kPixels, kTaps>(term.pixels + first * step + channel, step,
                              [&](int x, int i, Vector value) YK_LAMBDA { sums[x] += taps[i] * value; });
      });
    }
    unrolled<kPixels>([&](int x) YK_LAMBDA { store(out + (first + x) * out_step, sums[x]); });
  };
  int64_t x = 0;
  for (; x + kGroup < pixels; x += 2 * kGroup) sum_pixels(x, std::integral_constant<int, 2 * kGroup>{});
  if (x < pixels) sum_pixels(x, std::integral_constant<int, kGroup>{});
  shared = prefetcher;
}

void RowStencil::add_weight_gradient(int64_t channel, const float* factors, int64_t factor_step,
                                     int64_t pixels, Vector* grad_weights) const {
  constexpr int kChains =
      kPanelColumns;  // of sums per tap, to hide the latency as far as the registers allow
  const int64_t step = pixel_step_;
  for (const Term& term : terms_) {
    with_constant<kMostTaps>(term.taps, [&](auto kTaps) YK_LAMBDA {
      Vector sums[kTaps][kChains] = {};
      for (int64_t first = 0; first < pixels; first += kGroup) {
        Vector own[kGroup];
        unrolled<kGroup>([&](int x) YK_LAMBDA { own[x] = load(factors + (first + x) * factor_step); });
        slide<kGroup, kTaps>(term.pixels + first * step + channel, step,
                             [&](int x, int i, Vector value)
                                 YK_LAMBDA { sums[i][x % kChains] += own[x] * value; });
      }
      unrolled<kTaps>([&](int i) YK_LAMBDA {
        unrolled<kChains - 1>([&](int chain) YK_LAMBDA { sums[i][0] += sums[i][chain + 1]; });
        grad_weights[term.first_tap + i * tap_step_] += sums[i][0];
      });
    });
  }
}

void pack_depthwise(const Tensor& weight, float* packed) {
  for_each_vector(0, weight.shape[0], [&](int64_t c, int count) {
    for (int64_t tap = 0; tap < weight.shape[2] * weight.shape[3]; ++tap, packed += kLanes)
      store(packed, load_strided(weight.as<float>() + c * weight.stride[0] + tap_offset(weight, tap),
                                 weight.stride[0], count));
  });
}

// A task is one row of the output.
void convolve_depthwise(const Input& input, const float* packed, const Geometry& geometry,
                        const Output& output) {
  const std::array kernel = geometry.kernel, stride = geometry.stride, padding = geometry.padding;
  const int64_t width = output.width, columns = output.columns.size(), taps = kernel[0] * kernel[1];
  const int64_t reach = (RowStencil::padded(width) - 1) * stride[1] + kernel[1] - padding[1];
  const RowRing ring{kernel[0], input.height, padding[1], std::max(reach, input.width),
                     (columns | 1) * kLanes};
  const int kept_rows = std::max(0, kernel[0] - stride[0]);  // from one output row's window to the next
  const Tiling tiling(output.images, output.height, width, geometry, 1, width);
  const Work work{tiling.count,
                  1,
                  ceil_div(width * columns * taps, kPanelColumns),
                  1,
                  ring.floats() + RowStencil::padded(width) * kLanes,
                  0};

  for_each_block(output, tiling, work, [&](const Task& task) {
    const int64_t image = task.first_row / output.height, y = task.first_row % output.height,
                  top = y * stride[0] - padding[0];
    if (task.is_first) std::fill_n(task.scratch, ring.floats(), 0.0f);
    RowStencil stencil(stride[1] * ring.pixel_step, stride[1]);
    for (int down = 0; down < kernel[0]; ++down) {
      float* const row = ring.row(task.scratch, top + down);
      if (ring.contains(top + down) && (down >= kept_rows || task.is_first || y == 0))
        input.copy({image, top + down, 0, 1, input.width}, {row, 0, ring.pixel_step});
      for (int across = 0; across < std::min(stride[1], kernel[1]); ++across)
        stencil.add_term(row + (across - padding[1]) * ring.pixel_step, down * kernel[1] + across,
                         ceil_div(kernel[1] - across, stride[1]));
    }
    const NextLines lines(input, output, tiling, {task.first_row, 1, task.next_rows, 0, output.panels.parts},
                          kept_rows);
    Prefetcher prefetcher = stencil.spread(lines, columns, width);
    float* const sums = task.scratch + ring.floats();
    for (int64_t column = 0; column < columns; ++column) {
      stencil.apply(column * kLanes, packed + column * taps * kLanes, width, sums, kLanes, prefetcher);
      output.columns[column].write([&, first = task.first_row * width, width = width](auto finish) YK_LAMBDA {
        for (int64_t x = 0; x < width; ++x) finish(first + x, load(sums + x * kLanes));
      });
    }
  });
}

}  // namespace yk::YK_ISA
