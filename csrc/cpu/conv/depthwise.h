// What the forward and backward passes of a depthwise convolution share. Lanes hold channels.
//
// A thread walks down the image a row at a time. Each row that it reads goes through the prologue once, into
// a ring of the last few rows. One row of the result is then a stencil over the ring. That holds for dgrad
// too, whose ring holds the output's gradient and whose kernel is flipped.
#pragma once

#include <stdexcept>

#include "convolution.h"
#include "cpu/conv/tiling.h"

namespace yk::YK_ISA {

inline void check_depthwise(const Tensor& weight, const Geometry& geometry) {
  if (weight.shape[0] != geometry.groups || weight.shape[1] != 1)
    throw std::invalid_argument(
        "the CPU kernels take a grouped convolution only if it has one group per channel");
}

// Fills `packed` as (column, tap, lane).
void pack_depthwise(const Tensor& weight, float* packed);

// Prefetches a list of cache lines in so many equal portions.
class LinePrefetcher {
 public:
  LinePrefetcher(const CacheLines& lines, int64_t portions)
      : next_(lines.begin()), end_(lines.end()), portion_(ceil_div(end_ - next_, portions)) {}

  YK_INLINE void advance() {
    for (const uintptr_t* const end = next_ + std::min<int64_t>(portion_, end_ - next_); next_ < end; ++next_)
      prefetch(reinterpret_cast<const void*>(*next_));
  }

 private:
  const uintptr_t *next_, *end_;
  int64_t portion_;
};

// The layout of a ring. Its steps are odd numbers of registers or lines, which spreads it over the cache's
// sets.
struct RowRing {
  int64_t rows, pixel_step, row_step;

  RowRing(int64_t rows, int64_t width, int64_t columns)
      : rows(rows), pixel_step((columns | 1) * kLanes), row_step(odd_lines(width * pixel_step)) {}

  int64_t floats() const { return rows * row_step; }
  float* row(float* memory, int64_t y) const { return memory + y % rows * row_step; }
};

// out[x] = the sum over the terms, and over i < taps, of weights[first_tap + i * tap_step] * pixels[first + x
// + i], where pixels outside a term's row are zeros.
//
// At stride 1 a term is a row of the kernel. At stride 2 it is the even or the odd taps of a row, over the
// even or the odd pixels. Either way neighbouring outputs share their inputs, which are loaded once.
class RowStencil {
 public:
  static constexpr int kRun = 8, kShortRun = kRun / 2;  // outputs that are summed at once

  struct Term {
    const float* pixels;
    int64_t width, first, first_tap, taps;
  };

  RowStencil(int64_t pixel_step, int tap_step) : pixel_step_(pixel_step), tap_step_(tap_step) {
    terms_.reserve(16);
  }

  void add(const Term& term) {
    for (int64_t i = 0; i < term.taps; i += kMostTaps)
      terms_.emplace_back() = {term.pixels, term.width, term.first + i, term.first_tap + i * tap_step_,
                               std::min<int64_t>(kMostTaps, term.taps - i)};
    inner_begin_ = std::max(inner_begin_, -term.first);
    inner_end_ = std::min(inner_end_, term.width - term.first - term.taps + 1);
  }

  // For the register of channels from `channel` on, whose weights are a register per tap.
  // Calls finish(x, sums, count) for each run of `out`.
  template <class Finish>
  YK_INLINE void apply(int64_t channel, const float* weights, int64_t width, Finish finish) const {
    for (int64_t x = 0; x < width; x += kRun) {
      Vector sums[kRun];
      if (is_inner(x, kRun)) {
        sum_run<kRun, false>(x, channel, weights, sums);
      } else if (width - x > kShortRun) {
        sum_run<kRun, true>(x, channel, weights, sums);
      } else {
        sum_run<kShortRun, true>(x, channel, weights, sums);
      }
      finish(x, sums, static_cast<int>(std::min<int64_t>(kRun, width - x)));
    }
  }

  // Adds the gradient of those weights, given the gradient of `out`. Zeros must fill its last short run.
  YK_INLINE void add_weight_gradient(int64_t channel, const float* grad_out, int64_t grad_step, int64_t width,
                                     Vector* grad_weights) const {
    constexpr int kChains =
        kPanelColumns;  // sums per tap, which hide the latency as far as the registers allow
    for (const Term& term : terms_) {
      with_constant<kMostTaps>(term.taps, [&](auto kTaps) YK_LAMBDA {
        Vector sums[kTaps][kChains] = {};
        for (int64_t first = 0; first < width; first += kShortRun) {
          Vector factors[kShortRun];
          unrolled<kShortRun>([&](int x)
                                  YK_LAMBDA { factors[x] = load(grad_out + (first + x) * grad_step); });
          auto use = [&](int x, int i, Vector value)
                         YK_LAMBDA { sums[i][x % kChains] += factors[x] * value; };
          is_inner(first, kShortRun) ? slide<kShortRun, kTaps, false>(term, first, channel, use)
                                     : slide<kShortRun, kTaps, true>(term, first, channel, use);
        }
        unrolled<kTaps>([&](int i) YK_LAMBDA {
          unrolled<kChains - 1>([&](int chain) YK_LAMBDA { sums[i][0] += sums[i][chain + 1]; });
          grad_weights[term.first_tap + i * tap_step_] += sums[i][0];
        });
      });
    }
  }

 private:
  static constexpr int kMostTaps = 5;

  // Whether these outputs read no padding.
  YK_INLINE bool is_inner(int64_t x, int count) const { return x >= inner_begin_ && x + count <= inner_end_; }

  // Calls use(x, i, the pixel that tap i of output first + x reads) for each x < Outputs and i < Taps.
  template <int Outputs, int Taps, bool IsPadded, class Use>
  YK_INLINE void slide(const Term& term, int64_t first, int64_t channel, Use use) const {
    const int64_t start = term.first + first, step = pixel_step_;
    const float* pixel = term.pixels + start * step + channel;
#pragma GCC unroll 16
    for (int position = 0; position < Outputs + Taps - 1; ++position, pixel += step) {
      const Vector value =
          !IsPadded || uint64_t(start + position) < uint64_t(term.width) ? load(pixel) : Vector{};
#pragma GCC unroll 8
      for (int i = 0; i < Taps; ++i) {
        if (position >= i && position - i < Outputs) use(position - i, i, value);
      }
    }
  }

  template <int Outputs, bool IsPadded>
  YK_INLINE void sum_run(int64_t first, int64_t channel, const float* weights, Vector* out) const {
    Vector sums[Outputs] = {};
    for (const Term& term : terms_) {
      with_constant<kMostTaps>(term.taps, [&](auto kTaps) YK_LAMBDA {
        Vector taps[kTaps];
        unrolled<kTaps>(
            [&](int i) YK_LAMBDA { taps[i] = load(weights + (term.first_tap + i * tap_step_) * kLanes); });
        slide<Outputs, kTaps, IsPadded>(
            term, first, channel, [&](int x, int i, Vector value) YK_LAMBDA { sums[x] += taps[i] * value; });
      });
    }
    unrolled<Outputs>([&](int x) YK_LAMBDA { out[x] = sums[x]; });
  }

  const int64_t pixel_step_, tap_step_;
  int64_t inner_begin_ = 0, inner_end_ = INT64_MAX;
  std::vector<Term> terms_;
};

}  // namespace yk::YK_ISA
