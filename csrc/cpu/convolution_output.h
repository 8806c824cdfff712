// A convolution's results, and the last steps on the way to them: normalisation, activation and residual.
#pragma once

#include <cmath>

#include "cpu/activation.h"
#include "cpu/convolution_product.h"
#include "cpu/layout.h"
#include "kernels.h"

namespace yk::YK_ISA {

// Each share starts a column of its own, so that a register belongs to one result.
inline EvenSplit panels_of(const Shares& shares) {
  int64_t columns = 0;
  for (const int64_t channels : shares) columns += ceil_div(channels, kLanes);
  return EvenSplit::at_most(columns, kPanelColumns);
}

// Up to a register of one result's channels. Pixels are numbered through the whole batch.
struct Column {
  Vector scale, shift;
  float* out;
  const float* residual;
  int64_t out_step, residual_step;
  int channels;
  Activation activation;

  // Calls body(finish), where finish(pixel, sum) completes and stores one register. Whole columns with SiLU
  // or no activation get a copy of the body that does not branch on either.
  template <class Body>
  YK_INLINE void write(Body body) const {
    auto with = [&, self = *this](Activation activation, int count) YK_LAMBDA {
      body([&](int64_t pixel, Vector sum) YK_LAMBDA {
        Vector y = activate(activation, sum * self.scale + self.shift);
        if (self.residual) y += load(self.residual + pixel * self.residual_step, count);
        store(self.out + pixel * self.out_step, y, count);
      });
    };
    if (channels == kLanes && activation.kind == ActivationKind::silu)
      return with({ActivationKind::silu, 0}, kLanes);
    if (channels == kLanes && activation.kind == ActivationKind::none)
      return with({ActivationKind::none, 0}, kLanes);
    with(activation, channels);
  }
};

class Measurement;

struct Output {
  const std::vector<Result>& results;
  int64_t images, height, width;
  std::vector<Column> columns;
  EvenSplit panels;
  Measurement* measurement = nullptr;  // see convolution_statistics.h

  explicit Output(const std::vector<Result>& results)
      : results(results),
        images(results[0].out.shape[0]),
        height(results[0].out.shape[2]),
        width(results[0].out.shape[3]) {
    for (const Result& result : results) {
      const FeatureMap<float> out(result.out, true), residual(result.residual, true);
      const Normalization& norm = result.norm;
      for (int64_t first = 0; first < out.channels; first += kLanes) {
        const int count = std::min<int64_t>(kLanes, out.channels - first);
        auto values = [&](const Tensor& tensor, float absent) {
          Vector lanes = splat<Vector>(absent);
          if (tensor) {
            with_element_type(tensor.dtype, [&](auto element) {
              lanes = load(tensor.as<decltype(element)>() + first, count);
            });
          }
          return lanes;
        };
        Vector scale = values(norm.weight, 1);
        if (norm.variance) {
          const Vector variance = values(norm.variance, 1) + norm.epsilon;
          for (int lane = 0; lane < count; ++lane) scale[lane] /= std::sqrt(variance[lane]);
        }
        columns.push_back({scale, values(norm.bias, 0) - values(norm.mean, 0) * scale, out.data + first,
                           residual.data ? residual.data + first : nullptr, out.pixel_step,
                           residual.pixel_step, count, norm.activation});
      }
    }
    panels = EvenSplit::at_most(columns.size(), kPanelColumns);
  }

  // How many steps a group of rows takes through some panels, at most.
  int64_t steps(int64_t first_panel, int64_t last_panel, int64_t depth) const {
    int64_t total = 0;
    for (int64_t panel = first_panel; panel < last_panel; ++panel)
      total += depth / step_depth(panels.size(panel));
    return total;
  }
};

}  // namespace yk::YK_ISA
