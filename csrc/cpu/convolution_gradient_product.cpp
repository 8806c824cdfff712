#include "cpu/convolution_gradient_product.h"

namespace yk::YK_ISA {
namespace {

template <int Rows, int Columns>
__attribute__((noinline)) void multiply_groups(const GradientProduct& product, float* all_out, int64_t first,
                                               int64_t groups, Lookahead& shared_lookahead) {
  const int64_t depth = product.depth, row_step = product.row_step, depth_step = product.depth_step;
  Lookahead lookahead = shared_lookahead;  // a copy stays in registers
  for (; groups > 0; --groups, first += Rows) {
    Vector sums[Rows][Columns] = {};
    for (int term = 0; term < product.terms; ++term) {
      const float* rows[Rows];
      unrolled<Rows>([&](int row) YK_LAMBDA { rows[row] = product.left[term] + (first + row) * row_step; });
      accumulate(sums, rows, product.right[term], depth, lookahead, depth_step);
    }
    float* const out = all_out + first * Columns * kLanes;
    if (product.adds)
      unrolled<Rows * Columns>([&](int i)
                                   YK_LAMBDA { sums[i / Columns][i % Columns] += load(out + i * kLanes); });
    unrolled<Rows * Columns>([&](int i)
                                 YK_LAMBDA { store(out + i * kLanes, sums[i / Columns][i % Columns]); });
  }
  shared_lookahead = lookahead;
}

}  // namespace

void GradientProduct::run(float* out, Lookahead& lookahead) const {
  const Groups groups(rows);
  auto multiply = [&](int size, int64_t first, int64_t count) {
    with_constant<kPanelColumns>(columns, [&](auto kColumns) {
      with_constant<kPanelRows>(
          size, [&](auto kRows) { multiply_groups<kRows, kColumns>(*this, out, first, count, lookahead); });
    });
  };
  if (groups.larger) multiply(groups.size + 1, 0, groups.larger);
  multiply(groups.size, groups.larger * (groups.size + 1), groups.count - groups.larger);
}

}  // namespace yk::YK_ISA
