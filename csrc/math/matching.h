// Which anchors and cells answer for a target. Compile without FMA contraction: every device must take
// the same branches as PyTorch's separate multiplication and subtraction.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "math/iou.h"
#include "tensor.h"

namespace yk {

constexpr int kMaxLevels = 8;
constexpr int kNeighbours = 5;  // centre, left, up, right, down

// A row of the targets tensor.
struct Target {
  float image, label;
  Box<float> box;  // normalised xywh
};

// One row of the `indices` output.
struct MatchIndex {
  int32_t image, anchor, y, x, label;
};

// The causes in the order of FAULTS in reference/build_targets.py.
enum class Fault { none, not_finite, bad_image, bad_class, negative_size };

// Status words order by row, so the smallest is the first fault.
constexpr int64_t kNoFault = INT64_MAX;
YK_INLINE int64_t status_word(int row, Fault fault) { return int64_t{row} << 8 | static_cast<int>(fault); }

// A negative index counts from the end, as in Python.
YK_INLINE int wrapped(int index, int size) { return index < 0 ? index + size : index; }

YK_INLINE Target read_target(const Tensor& targets, int row) {
  float at[6];
  for (int i = 0; i < 6; ++i) at[i] = targets.get(row * targets.stride[0] + i * targets.stride[1]);
  return {at[0], at[1], {{at[2], at[3], at[4], at[5]}}};
}

YK_INLINE bool is_index(float value, int limit) {
  return value >= -limit && value < limit && value == static_cast<int>(value);
}

YK_INLINE Fault fault_of(const Target& target, int images, int classes) {
  if (target.box.at[2] == 0 || target.box.at[3] == 0) return Fault::none;  // padding
  float poison = nan_unless_finite(target.image) + nan_unless_finite(target.label);
  for (float value : target.box.at) poison += nan_unless_finite(value);
  if (poison != 0) return Fault::not_finite;
  if (!is_index(target.image, images)) return Fault::bad_image;
  // With a single class the label is never used, so any whole number will do.
  if (!is_index(target.label, classes > 1 ? classes : 1 << 24)) return Fault::bad_class;
  return target.box.at[2] < 0 || target.box.at[3] < 0 ? Fault::negative_size : Fault::none;
}

using GridSizes = std::vector<std::array<int, 2>>;  // (height, width) per level

struct MatchRule {
  int images, classes;
  float anchor_threshold;
  bool classic;  // YOLOv3: the centre cell and the best anchor alone
};

// One call's inputs and outputs. Level l's matches start at slot l * capacity, ordered by neighbour, then
// anchor, then row.
struct Matching {
  Tensor targets, anchor_sizes;  // (rows, 6) and (levels, anchors, 2), in grid units
  MatchRule rule;
  int rows, levels, anchors, capacity;
  int grid[kMaxLevels][2];  // (width, height)
  MatchIndex* indices = nullptr;
  Box<float>* boxes = nullptr;  // the centre relative to the cell, and the size, in grid units
  int32_t* counts = nullptr;
  int64_t* status = nullptr;  // written only if a row is bad; such a row matches nothing

  Matching(const Tensor& targets, const Tensor& anchor_sizes, const GridSizes& sizes, MatchRule rule)
      : targets(targets),
        anchor_sizes(anchor_sizes),
        rule(rule),
        rows(targets.shape[0]),
        levels(anchor_sizes.shape[0]),
        anchors(anchor_sizes.shape[1]),
        capacity(kNeighbours * anchors * rows),
        grid{} {
    for (int level = 0; level < levels; ++level) {
      grid[level][0] = sizes[level][1];
      grid[level][1] = sizes[level][0];
    }
  }

  YK_INLINE Target target(int row) const { return read_target(targets, row); }
  YK_INLINE Fault fault_of(const Target& target) const {
    return yk::fault_of(target, rule.images, rule.classes);
  }

  YK_INLINE float anchor_size(int level, int anchor, int axis) const {
    const int64_t* stride = anchor_sizes.stride;
    return anchor_sizes.get(level * stride[0] + anchor * stride[1] + axis * stride[2]);
  }

  template <class T>
  YK_INLINE Box<T> on_grid(Box<T> box, int level) const {
    for (int i = 0; i < 4; ++i) box.at[i] *= static_cast<float>(grid[level][i % 2]);
    return box;
  }

  // The rest take a box in grid units. Nonzero where the anchor answers for the box.
  template <class T>
  YK_INLINE IntOf<T> fits(const Box<T>& box, int level, int anchor) const {
    IntOf<T> fit = (box.at[2] > 0.0f) & (box.at[3] > 0.0f);
    if (rule.classic) {
      const T own = size_iou(box, level, anchor);
      for (int other = 0; other < anchors; ++other) {
        const T rival = size_iou(box, level, other);
        fit &= other < anchor ? own > rival : own >= rival;
      }
    } else {
      for (int axis = 0; axis < 2; ++axis) {
        const T ratio = box.at[axis + 2] / anchor_size(level, anchor, axis);
        fit &= maximum(ratio, 1.0f / ratio) < rule.anchor_threshold;
      }
    }
    return fit;
  }

  // Bit n is set where neighbour n answers for the box.
  template <class T>
  YK_INLINE IntOf<T> neighbours(const Box<T>& box, int level) const {
    IntOf<T> bits = IntOf<T>{} + 1;
    if (rule.classic) return bits;
    for (int side = 0; side < 4; ++side) {
      const T centre = box.at[side % 2];
      const T from_edge = side < 2 ? centre : static_cast<float>(grid[level][side % 2]) - centre;
      const T nearest = (from_edge + 0x1p23f) - 0x1p23f;
      const T remainder = from_edge - nearest;  // in [0, 0.5) just when the fraction is
      bits |= ((from_edge > 1.0f) & (remainder >= 0.0f) & (remainder < 0.5f)) ? bits | (2 << side) : bits;
    }
    return bits;
  }

  // The cell's coordinate along one axis, as a float to truncate.
  template <class T>
  YK_INLINE T cell_of(const Box<T>& box, int level, int neighbour, int axis) const {
    const float shift = neighbour == 1 + axis ? 0.5f : neighbour == 3 + axis ? -0.5f : 0.0f;
    return clamp(box.at[axis] - shift, 0.0f, grid[level][axis] - 1.0f);
  }

  YK_INLINE void record(int level, int position, const Target& target, int anchor, int neighbour) const {
    Box<float> box = on_grid(target.box, level);
    const int x = cell_of(box, level, neighbour, 0), y = cell_of(box, level, neighbour, 1);
    box.at[0] -= x;
    box.at[1] -= y;
    indices[slot(level, position)] = {wrapped(target.image, rule.images), anchor, y, x,
                                      static_cast<int>(target.label)};
    boxes[slot(level, position)] = box;
  }

  YK_INLINE int slot(int level, int position) const { return level * capacity + position; }

 private:
  template <class T>
  YK_INLINE T size_iou(const Box<T>& box, int level, int anchor) const {
    const T width = splat<T>(anchor_size(level, anchor, 0)), height = splat<T>(anchor_size(level, anchor, 1));
    const T intersection = minimum(box.at[2], width) * minimum(box.at[3], height);
    return intersection / (box.at[2] * box.at[3] + width * height - intersection);
  }
};

}  // namespace yk
