// A convolution's epilogue: each register of sums is normalised, activated, added to a residual and stored.
#pragma once

#include "cpu/affine.h"
#include "cpu/gemm/micro_kernel.h"
#include "cpu/layout.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace yk::YK_ISA {

// Each output group starts a new column, so that no register straddles two results.
inline EvenSplit panels_of(const GroupWidths& widths) {
  int64_t columns = 0;
  for (const int64_t channels : widths) columns += ceil_div(channels, kLanes);
  return EvenSplit::at_most(columns, kPanelColumns);
}

// Up to a register of one result's channels. Pixels are numbered through the whole batch.
struct Column {
  FoldedAffine affine;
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
        Vector y = self.affine.forward(activation, sum);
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

class BatchStats;

struct Output {
  const std::vector<Result>& results;
  int64_t images, height, width;
  std::vector<Column> columns;
  EvenSplit panels;
  BatchStats* stats = nullptr;  // to take in training: see statistics.h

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
        columns.push_back({{norm, first, count},
                           out.data + first,
                           residual.data ? residual.data + first : nullptr,
                           out.pixel_step,
                           residual.pixel_step,
                           count,
                           norm.nonlinearity()});
      }
    }
    panels = EvenSplit::at_most(columns.size(), kPanelColumns);
  }

  // How often, at most, a group of rows advances the prefetcher on its way through some panels.
  int64_t steps(int64_t first_panel, int64_t last_panel, int64_t depth) const {
    int64_t total = 0;
    for (int64_t panel = first_panel; panel < last_panel; ++panel)
      total += depth / step_depth(panels.size(panel));
    return total;
  }
};

}  // namespace yk::YK_ISA
