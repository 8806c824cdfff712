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
  void* out;
  const void* residual;
  int64_t out_step, residual_step;
  Dtype dtype, residual_dtype;  // the same, if there is no residual
  int channels;
  Activation activation;

  // Calls body(finish), where finish(pixel, sum) completes and stores one register. Whole columns of one
  // dtype with SiLU or no activation get a copy of the body that branches on none of these.
  template <class Body>
  YK_INLINE void write(Body body) const {
    auto with = [&, self = *this](Activation activation, int count, Dtype dtype,
                                  Dtype residual_dtype) YK_LAMBDA {
      body([&](int64_t pixel, Vector sum) YK_LAMBDA {
        Vector y = self.affine.forward(activation, sum);
        if (self.residual) {
          with_map_type(residual_dtype, [&](auto element) YK_LAMBDA {
            y += load(static_cast<const decltype(element)*>(self.residual) + pixel * self.residual_step,
                      count);
          });
        }
        with_map_type(dtype, [&](auto element) YK_LAMBDA {
          store_map(static_cast<decltype(element)*>(self.out) + pixel * self.out_step, y, count);
        });
      });
    };
    auto with_whole = [&](ActivationKind kind) YK_LAMBDA {
      dtype == Dtype::float32 ? with({kind, 0}, kLanes, Dtype::float32, Dtype::float32)
                              : with({kind, 0}, kLanes, Dtype::bfloat16, Dtype::bfloat16);
    };
    const bool is_usual = channels == kLanes && dtype == residual_dtype;
    if (is_usual && activation.kind == ActivationKind::silu) return with_whole(ActivationKind::silu);
    if (is_usual && activation.kind == ActivationKind::none) return with_whole(ActivationKind::none);
    with(activation, channels, dtype, residual_dtype);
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
    for (const auto& [out, norm, residual] : results) {
      const MapLayout<int64_t> layout(out, true), residual_layout(residual, true);
      for (int64_t first = 0; first < layout.channels; first += kLanes) {
        const int count = std::min<int64_t>(kLanes, layout.channels - first);
        columns.push_back({{norm, first, count},
                           out.as<char>() + first * out.element_bytes(),
                           residual ? residual.as<char>() + first * residual.element_bytes() : nullptr,
                           layout.pixel_step,
                           residual_layout.pixel_step,
                           out.dtype,
                           residual ? residual.dtype : out.dtype,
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
