// A panel's weights in the backward pass, and their gradients. Lanes are input channels here.
#pragma once

#include "cpu/convolution_gradient_maps.h"
#include "cpu/convolution_winograd.h"

namespace yk::YK_ISA {

template <int Rows, int Columns>
constexpr Coefficients<Columns, Rows> transposed(const Coefficients<Rows, Columns>& matrix) {
  Coefficients<Columns, Rows> result;
  for (int i = 0; i < Rows * Columns; ++i)
    result.at[i % Columns][i / Columns] = matrix.at[i / Columns][i % Columns];
  return result;
}

template <const auto& kMatrix>
constexpr auto kTransposed = transposed(kMatrix);

// In one thread's scratch, as (filter, its gradient or its values, output channel, lane): the order of their
// use.
template <class Method>
class GradientFilters {
  static constexpr int kSide = Method::kFilter.kRows, kTapSide = Method::kFilter.kColumns,
                       kFold = Method::kFold;

 public:
  static constexpr int kTaps = kTapSide * kTapSide;

  static int64_t floats(int64_t outputs, int64_t width) { return Method::kFilters * step(outputs, width); }

  GradientFilters(float* memory, int64_t outputs, const OutgoingPanel& panel)
      : memory_(memory),
        outputs_(outputs),
        width_(panel.width()),
        step_(step(outputs, width_)),
        panel_(panel) {}

  int64_t size() const { return outputs_ * width_; }
  float* gradient(int filter) const { return memory_ + filter * step_; }
  float* values(int filter) const { return gradient(filter) + size(); }
  float* end() const { return gradient(Method::kFilters); }

  void pack(const Tensor& weight) const {
    const int64_t lane_step = weight.stride[1], row_step = weight.stride[2], tap_step = weight.stride[3],
                  step = step_;
    for (int64_t output = 0; output < outputs_; ++output) {
      const float* const from = weight.as<float>() + output * weight.stride[0] + panel_.first * lane_step;
      float* const to = values(0) + output * width_;
      for (int64_t c = 0; c < width_; c += kLanes) {
        const int count = std::min<int64_t>(kLanes, panel_.channels - c);
        Vector taps[kTaps];
        for (int tap = 0; tap < kTaps; ++tap)
          taps[tap] = load_strided(
              from + c * lane_step + tap / kTapSide * row_step + tap % kTapSide * tap_step, lane_step, count);
        transform_square<Method::kFilter>([&](int y, int x) YK_LAMBDA { return taps[y * kTapSide + x]; },
                                          [&](int y, int x, Vector value)
                                              YK_LAMBDA { store(to + (y * kSide + x) * step + c, value); });
      }
    }
  }

  // To (output channel, column, tap).
  void unpack_gradient(Vector* to) const {
    const int64_t step = step_;
    for (const float *from = gradient(0), *const last = from + size(); from < last;
         from += kLanes, to += kTaps) {
      transform_square<kTransposed<Method::kFilter>>(
          [&](int y, int x) YK_LAMBDA { return load(from + (y * kSide + x) * step); },
          [&](int y, int x, Vector value) YK_LAMBDA { to[y * kTapSide + x] = value; });
    }
  }

  // Sums what `unpack_gradient` gave for each part, for some output channels.
  static void write_gradient(const Vector* from, int64_t parts, int64_t part_step, const OutgoingPanel& panel,
                             int64_t begin, int64_t end, const Tensor grad_weight) {
    constexpr int kPhases = kFold * kFold;
    const int64_t* const step = grad_weight.stride;
    from += begin * panel.columns * kTaps;
    for (int64_t output = begin; output < end; ++output) {
      for (int64_t c = 0; c < panel.channels; c += kLanes / kPhases) {
        float* const kernels = grad_weight.as<float>() + output * step[0] + (panel.first + c) * step[1];
        const int count = std::min<int64_t>(kLanes / kPhases, panel.channels - c);
        for (int tap = 0; tap < kTaps; ++tap, ++from) {
          Vector sum = *from;
          for (int64_t part = 1; part < parts; ++part) sum += from[part * part_step];
          float* const to = kernels + tap / kTapSide * kFold * step[2] + tap % kTapSide * kFold * step[3];
          if constexpr (kFold == 1) {
            store_strided(to, step[1], sum, count);
          } else {
            for (int lane = 0; lane < count * kPhases; ++lane)
              to[lane / kPhases * step[1] + lane % kPhases / kFold * step[2] + lane % kFold * step[3]] =
                  sum[lane];
          }
        }
      }
    }
  }

 private:
  static int64_t step(int64_t outputs, int64_t width) { return ceil_div(2 * outputs * width, 16) * 16 | 16; }

  float* const memory_;
  const int64_t outputs_, width_, step_;
  const OutgoingPanel& panel_;
};

}  // namespace yk::YK_ISA
