// A convolution's epilogue: each register of sums is normalised, activated, added to a residual and stored.
#pragma once

#include "cpu/affine.h"
#include "cpu/gemm/micro_kernel.h"
#include "cpu/layout.h"
#include "cpu/pair_products.h"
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

  // `write` for this kind of column. See epilogue.cpp.
  using Writer = void(const Column&, const Vector* sums, int count, int64_t first, const int64_t* offsets,
                      Vector unit);
  Writer* writer = nullptr;

  // Whether it fills a register, and has one dtype.
  YK_INLINE bool is_whole() const { return channels == kLanes && dtype == residual_dtype; }

  // A copy of a whole column. Constant arguments take the branches out of its `finish`.
  YK_INLINE Column as_whole(ActivationKind kind, Dtype own) const {
    Column known = *this;
    known.activation.kind = kind, known.dtype = known.residual_dtype = own, known.channels = kLanes;
    return known;
  }

  // A copy for sums in which 1 stands for `unit`.
  YK_INLINE Column scaled(Vector unit) const {
    Column copy = *this;
    copy.affine.scale *= unit;
    return copy;
  }

  // Completes and stores one register.
  YK_INLINE void finish(int64_t pixel, Vector sum) const {
    Vector y = affine.forward(activation, sum);
    if (residual) {
      with_map_type(residual_dtype, [&](auto element) YK_LAMBDA {
        y += load(static_cast<const decltype(element)*>(residual) + pixel * residual_step, channels);
      });
    }
    with_map_type(dtype, [&](auto element) YK_LAMBDA {
      store_map(static_cast<decltype(element)*>(out) + pixel * out_step, y, channels);
    });
  }

  // Finishes `count` registers, whose pixels are first + offsets[i].
  YK_INLINE void write(const Vector* sums, int count, int64_t first, const int64_t* offsets,
                       Vector unit = splat<Vector>(1.0f)) const {
    writer(*this, sums, count, first, offsets, unit);
  }
};

class BatchStats;

struct Output {
  const std::vector<Result>& results;
  int64_t images, height, width;
  std::vector<Column> columns;
  EvenSplit panels;
  BatchStats* stats = nullptr;  // to take in training: see statistics.h

  explicit Output(const std::vector<Result>& results);

  // How often, at most, a group of rows advances the prefetcher on its way through some panels.
  int64_t steps(int64_t first_panel, int64_t last_panel, int64_t depth) const {
    int64_t total = 0;
    for (int64_t panel = first_panel; panel < last_panel; ++panel)
      total += depth / step_depth(panels.size(panel));
    return total;
  }
};

}  // namespace yk::YK_ISA
