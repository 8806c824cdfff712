// Takes the tiles' labels to where the pixels go.
#pragma once

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "warp.h"

namespace yk::YK_ISA::warp {

using Point = std::array<double, 2>;

struct Corners {
  Point low, high;

  // The box around the four corners under `matrix`. `is_bounded` is cleared if the horizon crosses the box.
  Corners mapped(const Homography& matrix, bool* is_bounded = nullptr) const {
    Corners result{{INFINITY, INFINITY}, {-INFINITY, -INFINITY}};
    int in_front = 0, behind = 0;
    for (const double x : {low[0], high[0]}) {
      for (const double y : {low[1], high[1]}) {
        const auto coordinate = [&](int row) {
          return matrix[row][0] * x + matrix[row][1] * y + matrix[row][2];
        };
        const double depth = coordinate(2);
        in_front += depth > 0, behind += depth < 0;
        for (int axis = 0; axis < 2; ++axis) {
          result.low[axis] = std::min(result.low[axis], coordinate(axis) / depth);
          result.high[axis] = std::max(result.high[axis], coordinate(axis) / depth);
        }
      }
    }
    if (is_bounded) *is_bounded = in_front == 4 || behind == 4;
    return result;
  }
};

using Edges = std::array<float, 2>;

// Only the matrix is applied in double, as in upstream's loaders, so that the targets have their bits.
struct LabelBox {
  Edges low, high;

  void clip(const Edges& size) {
    for (int axis = 0; axis < 2; ++axis) {
      low[axis] = std::min(std::max(low[axis], 0.0f), size[axis]);
      high[axis] = std::min(std::max(high[axis], 0.0f), size[axis]);
    }
  }

  float area(float zoom) const { return (high[0] * zoom - low[0] * zoom) * (high[1] * zoom - low[1] * zoom); }

  // Applies the canvas's matrix, and returns whether enough of the box stays in view.
  bool move(const PictureCanvas& canvas, const Edges& size, const BoxRule& rule) {
    const Corners moved = Corners{{low[0], low[1]}, {high[0], high[1]}}.mapped(*canvas.matrix);
    const double before = area(canvas.zoom);
    Point sides;
    for (int axis = 0; axis < 2; ++axis) {
      const auto clipped = [&](double at) { return std::min<double>(std::max(at, 0.0), size[axis]); };
      sides[axis] = clipped(moved.high[axis]) - clipped(moved.low[axis]);
      low[axis] = clipped(moved.low[axis]), high[axis] = clipped(moved.high[axis]);
    }
    const auto [shorter, longer] = std::minmax(sides[0], sides[1]);
    return shorter > rule.min_side && longer < rule.max_aspect * shorter &&
           shorter * longer > rule.min_area * before;
  }
};

inline std::array<float, 5> read_label(const Array& labels, int64_t row) {
  std::array<float, 5> label;
  for (int i = 0; i < 5; ++i) {
    memcpy(&label[i], labels.data + row * labels.stride[0] + i * labels.stride[1], sizeof(float));
    if (!std::isfinite(label[i])) throw std::invalid_argument("labels must be finite");
  }
  return label;
}

// Writes a row of six floats for each box that stays, and returns where the next row would go.
inline float* move_boxes(const PictureCanvas& canvas, const WarpOptions& options, const Edges& size,
                         float* to) {
  const BoxRule& rule = options.rule;
  for (const PictureTile& tile : canvas.tiles) {
    const auto frame = tile.label_frame.value_or(
        std::array<float, 4>{1.0f * tile.left, 1.0f * tile.top, 1.0f * tile.width, 1.0f * tile.height});
    for (int64_t row = 0; row < tile.labels.shape[0]; ++row) {
      const auto label = read_label(tile.labels, row);
      LabelBox box;
      for (int axis = 0; axis < 2; ++axis) {
        const float centre = label[1 + axis], half = label[3 + axis] / 2;
        box.low[axis] = (centre - half) * frame[2 + axis] + frame[axis];
        box.high[axis] = (centre + half) * frame[2 + axis] + frame[axis];
      }
      if (canvas.clip_boxes) box.clip({1.0f * canvas.width, 1.0f * canvas.height});
      if (rule.drops_empty && canvas.clip_boxes && !(box.area(1) > 0)) continue;
      if (canvas.matrix && !box.move(canvas, size, rule)) continue;
      if (rule.inset) box.clip({float(size[0] - *rule.inset), float(size[1] - *rule.inset)});
      to[0] = options.index, to[1] = label[0];
      for (int axis = 0; axis < 2; ++axis) {
        const float centre = (box.low[axis] + box.high[axis]) / 2 / size[axis];
        to[2 + axis] = (axis == 0 ? options.flip_lr : options.flip_ud) ? 1 - centre : centre;
        to[4 + axis] = (box.high[axis] - box.low[axis]) / size[axis];
      }
      to += 6;
    }
  }
  return to;
}

}  // namespace yk::YK_ISA::warp
