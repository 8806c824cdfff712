// The task-aligned loss, one target or one anchor at a time. reference/task_aligned_loss.py defines it.
//
// Forward: (1) every anchor decodes its distances, and adds its class loss as if it were background;
// (2) each target visits the anchors inside its box, tells each its overlap, and claims the best;
// (3) each claimed anchor settles on an owner; (4) with a second top-k, each target sets a cutoff among the
// anchors that it owns; (5) each owned anchor takes its weight, and adds its terms; (6) the sums become the
// loss. Backward writes each element of the gradients once, from the logits and the workspace.
//
// Whatever several targets write to one anchor, or several anchors to one target, is a count or a maximum of
// integers, so their order does not matter. Steps 1 to 4 must be compiled without FMA contraction, so that
// every device picks the same anchors.
#pragma once

#include "math/anchor_free.h"
#include "math/key.h"
#include "math/loss.h"

namespace yk {

constexpr int kMostClaims = 256;

// reference/task_aligned_loss.py explains the fields.
struct AlignedLossOptions {
  float box, cls, dfl;  // gains
  int topk, topk2;      // a `topk2` of zero keeps every anchor
  float alpha, beta;
  Tensor class_weights;  // optional, contiguous float32
  float grown_side, tiny_side;
};

// A target ranks all of the image's anchors, and those outside its box have a metric of zero. So an anchor
// whose metric is zero stands behind every lower anchor. `best` holds the best candidates, best first; this
// returns how many of them are within the first `limit` of that ranking.
YK_INLINE int count_within(const Key* best, int count, int limit) {
  for (int i = 0; i < count; ++i) {
    if (score_of(best[i]) != 0) continue;
    int ahead = index_of(best[i]);
    for (int j = 0; j < i; ++j) ahead += index_of(best[j]) > index_of(best[i]);
    if (ahead >= limit) return i;
  }
  return count;
}

// The key of a candidate, or none if `count_within` would be sure to reject it.
YK_INLINE Key candidate_key(float metric, int anchor, int limit) {
  return bits_of(metric) != 0 || anchor < limit ? key_of(metric, anchor) : 0;
}

// A row of the targets, as the assignment uses it.
struct Goal {
  Box<float> box;                     // corners in pixels
  int32_t image, label;               // the image is -1 for padding and for a bad row
  int32_t best_metric, best_overlap;  // the bits of the highest among the anchors that it keeps
  Key cutoff;                         // it keeps the anchors whose key is at least this
};

struct Grid {
  int height, width, first_anchor;
  float stride;

  YK_INLINE int cells() const { return height * width; }
};

// The cells of one level whose centres lie inside a box.
struct Window {
  int x, y, width, height;

  YK_INLINE int cells() const { return width * height; }
};

// Where an anchor is. The centre is in cells.
struct AnchorPlace {
  int level, cell;
  float x, y;
};

template <class T>
struct Alignment {
  T overlap, metric;  // neither has its sign bit set, so their bits order as they do
};

// What the gradient of one side of a foreground anchor is made from.
struct SideGradient {
  Distance<float> predicted;
  float wanted;
  float box_slope;        // the derivative of the loss with respect to the distance, through the CIoU
  float distance_weight;  // and with respect to the side's own DFL or L1 term

  template <class T>
  YK_INLINE T of_bin(T logit, T bin) const {
    const T p = exponential(logit - predicted.log_sum), share = maximum(T{}, 1.0f - absolute(bin - wanted));
    return box_slope * p * (bin - predicted.mean) + distance_weight * (p - share);
  }

  YK_INLINE float of_only_bin() const {
    return box_slope + distance_weight * ((predicted.mean > wanted) - (predicted.mean < wanted));
  }
};

// One number for each part of the loss, and for the sum of the anchors' weights.
template <class T>
struct AlignedSums {
  T box, classes, distance, weight;

  template <class Other>
  YK_INLINE void operator+=(const AlignedSums<Other>& other) {
    box += other.box, classes += other.classes, distance += other.distance, weight += other.weight;
  }
};

struct AlignedLoss {
  static constexpr int kRunCells = 256;  // sums are taken over runs of so many cells, and then over the runs

  LevelMaps boxes, scores;
  Tensor targets;
  AlignedLossOptions options;
  Grid grids[kMaxLevels] = {};
  int levels, images, classes, bins, rows, anchors = 0, runs_per_image = 0;
  int64_t* status = nullptr;  // written only if a row is bad; such a row is padding

  // The workspace, which the backward pass only reads. Most arrays have a slot for each image and anchor.
  float *distances[4], *log_sums[4];
  Key* closest;        // the highest overlap among the targets that contain the anchor, and that target's row
  int32_t* claims;     // how many targets claim the anchor
  int32_t* owners;     // the row of a claimant, and after step 3 of the owner; -1 for none
  float* overlaps;     // with the owner
  float* weights;      // zero for background. From step 3 to step 5, the metric
  Box<float>* slopes;  // the derivative of 1 - CIoU with respect to the distances
  Goal* goals;         // per row
  AlignedSums<float>* partial_sums;  // per run
  float* scale;                      // the batch size over the sum of the weights
  int64_t workspace_bytes;

  AlignedLoss(const std::vector<Tensor>& box_maps, const std::vector<Tensor>& score_maps,
              const Tensor& targets, const GridSizes& sizes, const std::vector<float>& strides,
              const AlignedLossOptions& options, const Tensor& workspace)
      : boxes(box_maps, sizes),
        scores(score_maps, sizes),
        targets(targets),
        options(options),
        levels(sizes.size()),
        images(box_maps[0].shape[0]),
        classes(score_maps[0].shape[1]),
        bins(box_maps[0].shape[1] / 4),
        rows(targets.shape[0]) {
    for (int level = 0; level < levels; ++level) {
      grids[level] = {sizes[level][0], sizes[level][1], anchors, strides[level]};
      anchors += grids[level].cells();
      runs_per_image += ceil_div(grids[level].cells(), kRunCells);
    }
    Arena arena(workspace);
    const auto carve_slots = [&](auto*&... arrays) { (arena.carve(arrays, slots()), ...); };
    for (int side = 0; side < 4; ++side) carve_slots(distances[side], log_sums[side]);
    carve_slots(closest, claims, owners, overlaps, weights, slopes);
    arena.carve(goals, rows);
    arena.carve(partial_sums, runs());
    arena.carve(scale, 1);
    workspace_bytes = arena.bytes();
  }

  YK_INLINE int slots() const { return images * anchors; }
  YK_INLINE int slot(int image, int anchor) const { return image * anchors + anchor; }
  YK_INLINE int first_anchor(const CellRun& run) const { return grids[run.level].first_anchor + run.first; }
  YK_INLINE int first_slot(const CellRun& run) const { return slot(run.image, first_anchor(run)); }

  YK_INLINE int runs() const { return images * runs_per_image; }

  YK_INLINE CellRun run(int number) const {
    int level = 0, first = number % runs_per_image * kRunCells;
    while (first >= grids[level].cells()) first -= ceil_div(grids[level++].cells(), kRunCells) * kRunCells;
    return {number / runs_per_image, level, first, minimum(int{kRunCells}, grids[level].cells() - first)};
  }

  YK_INLINE AnchorPlace place_of(int anchor) const {
    int level = levels - 1;
    while (anchor < grids[level].first_anchor) --level;
    const int cell = anchor - grids[level].first_anchor, width = grids[level].width;
    return {level, cell, cell % width + 0.5f, cell / width + 0.5f};
  }

  YK_INLINE float image_size(int axis) const {
    return (axis == 0 ? grids[0].width : grids[0].height) * grids[0].stride;
  }

  YK_INLINE float class_weight(int label) const {
    return options.class_weights ? options.class_weights.as<float>()[label] : 1.0f;
  }

  template <class T>
  static YK_INLINE Bce<T> class_term(T logit, T target) {
    return bce_of(logit, target, 1.0f, 0.0f);
  }

  YK_INLINE int64_t status_of(int row) const {
    const Fault fault = fault_of(read_target(targets, row), images, classes);
    return fault == Fault::none ? kNoFault : status_word(row, fault);
  }

  YK_INLINE void prepare_goal(int row) const {
    const Target target = read_target(targets, row);
    Goal goal = {{}, -1, 0, 0, 0, 0};
    float* const corners = goal.box.at;
    for (int axis = 0; axis < 2; ++axis) {
      const float centre = target.box.at[axis] * image_size(axis),
                  size = target.box.at[axis + 2] * image_size(axis);
      corners[axis] = centre - size * 0.5f, corners[axis + 2] = centre + size * 0.5f;
    }
    if (fault_of(target, images, classes) == Fault::none && target.box.at[2] > 0 && target.box.at[3] > 0 &&
        corners[0] + corners[1] + corners[2] + corners[3] > 0) {
      goal.image = wrapped(target.image, images);
      goal.label = classes > 1 ? wrapped(target.label, classes) : 0;
    }
    goals[row] = goal;
  }

  YK_INLINE Window window_of(const Goal& goal, int level) const {
    constexpr float kMargin = 1e-9f;
    const Grid& grid = grids[level];
    int begin[2], end[2];
    for (int axis = 0; axis < 2; ++axis) {
      const Span<float> span = span_of(goal.box, axis, BoxFormat::xyxy);
      const float half = (span.size < options.tiny_side ? options.grown_side : span.size) * 0.5f;
      const float low = span.centre - half, high = span.centre + half;
      // Each search starts a little short of its answer, and the exact comparison decides.
      const int cells = axis == 0 ? grid.width : grid.height;
      int cell = cell_before(low / grid.stride, cells);
      while (cell < cells && !((cell + 0.5f) * grid.stride - low > kMargin)) ++cell;
      begin[axis] = cell;
      cell = maximum(cell, cell_before(high / grid.stride, cells));
      while (cell < cells && high - (cell + 0.5f) * grid.stride > kMargin) ++cell;
      end[axis] = cell;
    }
    return {begin[0], begin[1], end[0] - begin[0], end[1] - begin[1]};
  }

  // The predicted corners: in pixels for a `scale` of the level's stride, and in cells for 1.
  YK_INLINE Box<float> predicted_box(int slot, const AnchorPlace& place, float scale) const {
    const Box<float> sides = {
        {distances[0][slot], distances[1][slot], distances[2][slot], distances[3][slot]}};
    return box_around(place.x, place.y, sides, scale);
  }

  YK_INLINE float class_logit(const Goal& goal, const AnchorPlace& place) const {
    return scores.get(place.level, goal.image, goal.label, place.cell);
  }

  // A NaN in either input makes the metric NaN, so the anchor is claimed, and an overflow reaches the loss.
  template <class T>
  YK_INLINE Alignment<T> alignment_of(const Box<T>& predicted, const Box<T>& goal, T class_logit) const {
    constexpr float kSmallest = 0x1p-126f;
    const T overlap = absolute(maximum(T{}, iou_of(predicted, goal, IouKind::ciou, BoxFormat::xyxy).value));
    const T score = options.alpha > 0 ? sigmoid(class_logit) : splat<T>(1.0f);
    const T metric = exponential(options.alpha * logarithm(maximum(score, splat<T>(kSmallest))) +
                                 options.beta * logarithm(maximum(overlap, splat<T>(kSmallest))));
    return {overlap, absolute((minimum(score, overlap) >= kSmallest ? metric : T{}) +
                              nan_unless_finite(score + overlap))};
  }

  YK_INLINE int settle_owner(int slot) const {
    return claims[slot] > 1 ? owners[slot] = index_of(closest[slot]) : owners[slot];
  }

  // The key with which the target of this row ranks an anchor for the second top-k.
  YK_INLINE Key owned_key(int row, int image, int anchor) const {
    const int at = slot(image, anchor);
    return owners[at] == row ? candidate_key(weights[at], anchor, options.topk2) : 0;
  }

  // `best` holds the best of the owned anchors' keys, best first.
  YK_INLINE void keep_best(Goal& goal, const Key* best, int count) const {
    count = count_within(best, count, options.topk2);
    goal.cutoff = count > 0 ? best[count - 1] : ~Key{0};
    for (int i = 0; i < count; ++i) {
      goal.best_metric = maximum(goal.best_metric, bits_of(score_of(best[i])));
      goal.best_overlap = maximum(goal.best_overlap, bits_of(overlaps[slot(goal.image, index_of(best[i]))]));
    }
  }

  // Replaces an owned anchor's metric with its weight.
  YK_INLINE float settle_weight(const Goal& goal, int anchor) const {
    float& value = weights[slot(goal.image, anchor)];
    const float best_metric = bit_cast<float>(goal.best_metric),
                best_overlap = bit_cast<float>(goal.best_overlap);
    return value = key_of(value, anchor) >= goal.cutoff ? value * best_overlap / (best_metric + 1e-9f) : 0.0f;
  }

  YK_INLINE Box<float> in_cells(const Goal& goal, int level) const {
    Box<float> box = goal.box;
    for (float& corner : box.at) corner /= grids[level].stride;
    return box;
  }

  // The CIoU of boxes in cells, and the gradient of 1 - CIoU with respect to the predicted distances.
  template <class T>
  static YK_INLINE Iou<T> box_term(const Box<T>& predicted, const Box<T>& goal) {
    Iou<T> iou = iou_of(predicted, goal, IouKind::ciou, BoxFormat::xyxy);
    for (int side = 2; side < 4; ++side) iou.gradient.at[side] = -iou.gradient.at[side];
    return iou;
  }

  // What an anchor with a weight adds to the sums. Its class target t changes the BCE by -t * logit.
  YK_INLINE AlignedSums<float> terms_of(const Goal& goal, int slot, const AnchorPlace& place,
                                        float iou) const {
    float distance = 0;
    for (int side = 0; side < 4; ++side) {
      const float wanted = wanted_distance(goal, place, side);
      if (bins == 1) {
        distance += side_weight(place.level, side) * absolute(distances[side][slot] - wanted);
        continue;
      }
      const int below = wanted;
      const auto surprise = [&](int bin) {
        return log_sums[side][slot] - boxes.get(place.level, goal.image, side * bins + bin, place.cell);
      };
      distance += side_weight(place.level, side) *
                  ((below + 1 - wanted) * surprise(below) + (wanted - below) * surprise(below + 1));
    }
    const float weight = weights[slot];
    return {weight * (1 - iou), -weight * class_weight(goal.label) * class_logit(goal, place),
            weight * distance, weight};
  }

  YK_INLINE void finish(const AlignedSums<double>& sums, float* loss, float* parts) const {
    const double total_weight = maximum(1.0, sums.weight);
    const double terms[3] = {options.box * sums.box, options.cls * sums.classes, options.dfl * sums.distance};
    for (int i = 0; i < 3; ++i)
      parts[i] = terms[i] / total_weight, loss[i] = terms[i] / total_weight * images;
    *scale = images / total_weight;
  }

  // The derivative of the caller's loss with respect to each sum. `grad_loss` is (3,), with any stride.
  YK_INLINE AlignedSums<float> sum_gradients(const Tensor& grad_loss) const {
    const int64_t step = grad_loss.stride[0];
    return {grad_loss.get(0) * options.box * *scale, grad_loss.get(step) * options.cls * *scale,
            grad_loss.get(2 * step) * options.dfl * *scale, 0};
  }

  // The class whose target is the anchor's weight, or -1 for background.
  YK_INLINE int label_of(int slot) const { return weights[slot] != 0 ? goals[owners[slot]].label : -1; }

  YK_INLINE SideGradient side_gradient(int slot, const AnchorPlace& place, int side,
                                       const AlignedSums<float>& factors) const {
    return {{distances[side][slot], log_sums[side][slot]},
            wanted_distance(goals[owners[slot]], place, side),
            factors.box * weights[slot] * slopes[slot].at[side],
            factors.distance * weights[slot] * side_weight(place.level, side)};
  }

 private:
  // A cell whose centre is safely short of `position`, or the first. NaN gives the first.
  static YK_INLINE int cell_before(float position, int cells) {
    return minimum(maximum(position * (1 - 0x1p-20f) - 1, 0.0f), cells - 1.0f);
  }

  YK_INLINE float wanted_distance(const Goal& goal, const AnchorPlace& place, int side) const {
    const float edge = goal.box.at[side] / grids[place.level].stride, centre = side % 2 ? place.y : place.x;
    const float distance = side < 2 ? centre - edge : edge - centre;
    return bins == 1 ? distance : minimum(maximum(distance, 0.0f), bins - 1.01f);
  }

  // The four sides are averaged, and L1 measures them as fractions of the image.
  YK_INLINE float side_weight(int level, int side) const {
    return bins == 1 ? 0.25f * grids[level].stride / image_size(side % 2) : 0.25f;
  }
};

// Both are dense with their channels innermost, in the dtypes of the logits.
struct AlignedGradients {
  LevelMaps boxes, scores;
};

}  // namespace yk
