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

// The offset of a tap, numbered row by row, in one channel's kernel.
inline int64_t tap_offset(const Tensor& weight, int64_t tap) {
  return tap / weight.shape[3] * weight.stride[2] + tap % weight.shape[3] * weight.stride[3];
}

// Fills `packed` as (column, tap, lane).
void pack_depthwise(const Tensor& weight, float* packed);

void depthwise_gradients(const std::vector<Operand>&, const Tensor& weight, const Geometry&,
                         const OutputGrad&, const std::vector<InputGrad>&, const Tensor& grad_weight);

// The latest rows of an image, with zeros on both sides. Rows above and below the image are all zeros.
struct RowRing {
  int64_t rows, image_height;
  int64_t left, right;  // a row has pixels from -left to right - 1
  int64_t pixel_step;

  int64_t row_step() const { return odd_lines((left + right) * pixel_step); }
  int64_t floats() const { return (rows + 1) * row_step(); }  // which must start as zeros

  bool contains(int64_t y) const { return y >= 0 && y < image_height; }
  float* row(float* memory, int64_t y) const {
    return memory + (contains(y) ? y % rows : rows) * row_step() + left * pixel_step;
  }
};

// out[x] = the sum over the terms, and over i < term.taps, of
//          weights[term.first_tap + i * tap_step] * term.pixels[(x + i) * pixel_step].
//
// At stride 1 a term is a row of the kernel. At stride 2 it is the even or the odd taps of a row, and the
// pixels are two apart. Either way neighbouring outputs share their inputs, which are loaded once.
class RowStencil {
 public:
  // Rows are processed in whole groups of this many pixels, so the memory must reach that far.
  static int64_t padded(int64_t pixels) { return ceil_div(pixels, kGroup) * kGroup; }

  RowStencil(int64_t pixel_step, int tap_step) : pixel_step_(pixel_step), tap_step_(tap_step) {}

  void add_term(const float* pixels, int first_tap, int taps) {
    for (int i = 0; i < taps; i += kMostTaps)
      terms_.push_back({pixels + i * pixel_step_, first_tap + i * tap_step_, std::min(kMostTaps, taps - i)});
  }

  // Spreads the prefetching of some lines over `apply` on `columns` columns of `pixels` pixels.
  Prefetcher spread(const CacheLines& lines, int64_t columns, int64_t pixels);

  // Both work on the register of channels that starts at `channel`. Its taps are a register each.
  void apply(int64_t channel, const float* weights, int64_t pixels, float* out, int64_t out_step,
             Prefetcher&) const;

  // Adds the gradient of the weights, given `factors` as the gradient of `out`.
  void add_weight_gradient(int64_t channel, const float* factors, int64_t factor_step, int64_t pixels,
                           Vector* grad_weights) const;

 private:
  static constexpr int kGroup = 4, kMostTaps = 5;

  struct Term {
    const float* pixels;
    int first_tap, taps;
  };

  int64_t pixel_step_;
  int tap_step_, advances_ = 0;  // of the prefetcher, per term and two groups of pixels
  std::vector<Term> terms_;
};

}  // namespace yk::YK_ISA
