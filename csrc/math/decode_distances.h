// The predictions of an anchor-free head. reference/decode_distances.py defines them.
#pragma once

#include "math/anchor_free.h"

namespace yk {

struct DistanceDecoding {
  LevelMaps boxes, scores;
  Tensor strides;     // (levels,)
  Tensor bin_values;  // (bins,), or none if a side has one logit
  Tensor decoded;     // contiguous (images, 4 + classes, anchors)
  bool as_corners;
  int levels, images, classes, bins;
  int widths[kMaxLevels] = {}, first_anchors[kMaxLevels + 1] = {};

  DistanceDecoding(const std::vector<Tensor>& box_maps, const std::vector<Tensor>& score_maps,
                   const GridSizes& sizes, const Tensor& strides, const Tensor& bin_values, bool as_corners,
                   const Tensor& decoded)
      : boxes(box_maps, sizes),
        scores(score_maps, sizes),
        strides(strides),
        bin_values(bin_values),
        decoded(decoded),
        as_corners(as_corners),
        levels(sizes.size()),
        images(box_maps[0].shape[0]),
        classes(score_maps[0].shape[1]),
        bins(box_maps[0].shape[1] / 4) {
    for (int level = 0; level < levels; ++level) {
      widths[level] = sizes[level][1];
      first_anchors[level + 1] = first_anchors[level] + sizes[level][0] * sizes[level][1];
    }
  }

  YK_INLINE int cells(int level) const { return first_anchors[level + 1] - first_anchors[level]; }

  YK_INLINE int64_t decoded_offset(int level, int image, int channel, int cell) const {
    return (int64_t{image} * (4 + classes) + channel) * first_anchors[levels] + first_anchors[level] + cell;
  }

  YK_INLINE float bin_value(int bin) const { return bin_values.get(bin * bin_values.stride[0]); }

  // The box in pixels of the cell in column x and row y. logit(channel) gives each of its box logits.
  template <class T, class Logit>
  YK_INLINE Box<T> box(int level, T x, T y, Logit logit) const {
    Box<T> distances;
    for (int side = 0; side < 4; ++side) {
      const auto of_side = [&](int bin) { return logit(side * bins + bin); };
      distances.at[side] = decode_distance<T>(bins, of_side, [&](int bin) { return bin_value(bin); }).mean;
    }
    const Box<T> corners = box_around<T>(x + 0.5f, y + 0.5f, distances, 1.0f);
    const float stride = strides.get(level * strides.stride[0]);
    Box<T> box;
    for (int axis = 0; axis < 2; ++axis) {
      const T low = corners.at[axis], high = corners.at[axis + 2];
      box.at[axis] = (as_corners ? low : (low + high) * 0.5f) * stride;
      box.at[axis + 2] = (as_corners ? high : high - low) * stride;
    }
    return box;
  }
};

}  // namespace yk
