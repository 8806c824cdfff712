// The steps of math/loss.h on registers, wherever the logits come from. Lanes hold matches for the boxes,
// classes for the class loss, and consecutive cells for objectness.
#pragma once

#include "cpu/vector.h"
#include "math/loss.h"

namespace yk::YK_ISA {

// Scores one register of matches. locate(lane) gives a match's slot and its logits, which are `step` apart.
template <class Locate>
Parts<double> score_matches(const Loss& loss, int level, int count, int64_t step, Locate locate) {
  Box<Vector> box_logits{}, targets{};
  Vector anchors[2] = {}, class_sum{};
  int slots[kLanes];
  for (int lane = 0; lane < count; ++lane) {
    const auto match = locate(lane);
    const int slot = slots[lane] = match.first;
    for (int i = 0; i < 4; ++i) {
      box_logits.at[i][lane] = read(match.second + i * step);
      targets.at[i][lane] = loss.matching.boxes[slot].at[i];
    }
    for (int axis = 0; axis < 2; ++axis)
      anchors[axis][lane] = loss.matching.anchor_size(level, loss.matching.indices[slot].anchor, axis);
    for_each_vector(0, loss.scored_classes(), [&](int64_t first, int classes) YK_LAMBDA {
      const Vector logit = load_strided(match.second + (kFirstClass + first) * step, step, classes);
      const Vector class_ids = lane_numbers() + static_cast<float>(first);
      class_sum += first_lanes(loss.class_term(logit, class_ids, slot).loss, classes);
    });
  }
  const Iou<Vector> iou = loss.box_term(box_logits, anchors, targets);
  for (int lane = 0; lane < count; ++lane) {
    MatchScore& score = loss.scores[slots[lane]];
    score.iou = iou.value[lane];
    for (int i = 0; i < 4; ++i) score.gradient.at[i] = iou.gradient.at[i][lane];
  }
  return {sum_of(first_lanes(1.0f - iou.value, count)), 0, sum_of(class_sum)};
}

YK_INLINE void link_matches(const Loss& loss, int level) {
  const Matching& matching = loss.matching;
  std::fill_n(loss.heads + loss.first_cell[level], loss.cells(level), 0);
  for (int slot = matching.slot(level, 0); slot < matching.slot(level, matching.counts[level]); ++slot) {
    loss.scores[slot].next = std::exchange(loss.heads[loss.cell_of(level, matching.indices[slot])], slot + 1);
  }
}

// The objectness loss of some cells, whose logits stand where their gradients then go.
YK_INLINE double score_cells(const Loss& loss, int64_t first, int64_t end) {
  constexpr int64_t kCellsPerSum = 1024;
  float* const values = loss.objectness_gradients;
  double total = 0;
  for (int64_t begin = first; begin < end; begin += kCellsPerSum) {
    Vector sum{};
    for_each_vector(begin, std::min(begin + kCellsPerSum, end), [&](int64_t cell, int count) YK_LAMBDA {
      Vector target{};
      for (unsigned bits = lane_bits(load_lanes<Ints>(loss.heads + cell, count) != 0); bits;
           bits &= bits - 1) {
        target[__builtin_ctz(bits)] = loss.settle_cell(cell + __builtin_ctz(bits));
      }
      const Bce<Vector> term = loss.objectness_term(load(values + cell, count), target);
      store(values + cell, term.gradient, count);
      sum += first_lanes(term.loss, count);
    });
    total += sum_of(sum);
  }
  return total;
}

YK_INLINE void finish_loss(Loss loss, const Parts<double>* sums, const Tensor& balance, const Tensor& total,
                           const Tensor& parts) {
  if (*loss.matching.status != 0) loss.options.autobalance_level = -1;  // Python is about to raise
  loss.finish(sums, balance.as<float>(), total.as<float>(), parts.as<float>());
}

// The box and class gradients of the cell whose list starts at `slot`. They may overwrite its logits.
template <class Element>
YK_INLINE void write_cell_gradient(const Loss& loss, int slot, Parts<float> weight, const Element* logits,
                                   int64_t step, Element* out, int64_t out_step) {
  for (int i = 0; i < 4; ++i) write(out + i * out_step, weight.box * loss.box_gradient(slot, i));
  for_each_vector(0, loss.scored_classes(), [&](int64_t first, int count) YK_LAMBDA {
    const Vector logit = load_strided(logits + (kFirstClass + first) * step, step, count);
    const Vector sum = loss.class_gradient(logit, lane_numbers() + static_cast<float>(first), slot);
    store_strided(out + (kFirstClass + first) * out_step, out_step, weight.classes * sum, count);
  });
}

}  // namespace yk::YK_ISA
