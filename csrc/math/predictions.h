// A head's output as numbered rows, by level, anchor, y and x, whether it is still logits or already decoded.
#pragma once

#include "math/loss.h"

namespace yk {

// (images, anchors, height, width, channels) logits whose cells are equally far apart, or decoded
// (images, rows, channels), which count as one anchor's cells.
struct Level {
  Tensor values;
  bool is_logits;
  int first_row, anchors, cells, width;
  int64_t anchor_step, cell_step, channel_step;

  Level() = default;
  Level(const Tensor& values, int first_row)
      : values(values),
        is_logits(values.rank == 5),
        first_row(first_row),
        anchors(is_logits ? values.shape[1] : 1),
        cells(is_logits ? values.shape[2] * values.shape[3] : values.shape[1]),
        width(is_logits ? values.shape[3] : cells),
        anchor_step(values.stride[1]),
        cell_step(values.stride[!is_logits  ? 1
                                : width > 1 ? 3
                                            : 2]),  // the stride of an axis of size one is arbitrary
        channel_step(values.stride[values.rank - 1]) {}

  YK_INLINE int64_t offset(int64_t image, int anchor, int cell) const {
    return image * values.stride[0] + anchor * anchor_step + cell * cell_step;
  }

  YK_INLINE int row(int anchor, int cell) const { return first_row + anchor * cells + cell; }

  // A cell's row in a contiguous copy of this level alone.
  YK_INLINE int64_t packed_row(int64_t image, int anchor, int cell) const {
    return (image * anchors + anchor) * cells + cell;
  }

  template <class T>
  YK_INLINE T probability(T value) const {
    return is_logits ? sigmoid(value) : value;
  }
};

// Where a row is.
struct Place {
  int level, anchor, cell;
  int64_t offset;
};

// Consecutive cells of one image and anchor.
struct Tile {
  int64_t image;
  int anchor, begin, end;
};

struct Predictions {
  Level at[kMaxLevels + 1];  // NMS takes its a priori labels as one more level
  Tensor anchors, strides;   // (levels, anchors, 2) in grid units and (levels,), for logits
  bool classic;
  int levels, rows = 0, channels;
  int64_t images;

  Predictions(const std::vector<Tensor>& tensors, const Tensor& anchors, const Tensor& strides, bool classic)
      : anchors(anchors),
        strides(strides),
        classic(classic),
        levels(tensors.size()),
        channels(tensors[0].shape[tensors[0].rank - 1]),
        images(tensors[0].shape[0]) {
    for (int level = 0; level < levels; ++level) {
      at[level] = Level(tensors[level], rows);
      rows += at[level].anchors * at[level].cells;
    }
  }

  YK_INLINE Place place_of(int64_t image, int row) const {
    int level = levels - 1;
    while (row < at[level].first_row) --level;
    const unsigned index = row - at[level].first_row, cells = at[level].cells;
    const int anchor = index < cells ? 0 : index / cells, cell = index - anchor * cells;
    return {level, anchor, cell, at[level].offset(image, anchor, cell)};
  }

  YK_INLINE float get(const Place& place, int channel) const {
    return at[place.level].values.get(place.offset + channel * at[place.level].channel_step);
  }

  YK_INLINE float probability(const Place& place, int channel) const {
    return at[place.level].probability(get(place, channel));
  }

  // A level cut into tiles of at most `size` cells, which are numbered by image, anchor and cell.
  YK_INLINE int64_t tiles_per_image(int level, int size) const {
    return at[level].anchors * ceil_div(at[level].cells, size);
  }

  YK_INLINE Tile tile(int level, int size, int64_t number) const {
    const int64_t per_anchor = ceil_div(at[level].cells, size), plane = number / per_anchor;
    const int begin = number % per_anchor * size;
    return {plane / at[level].anchors, static_cast<int>(plane % at[level].anchors), begin,
            minimum(begin + size, at[level].cells)};
  }

  // The centre and size in pixels, from the box logits of the cell in column x and line y.
  template <class T>
  YK_INLINE Box<T> in_pixels(const Box<T>& logits, int level, int anchor, T x, T y) const {
    const float stride = strides.get(level * strides.stride[0]);
    const int64_t offset = level * anchors.stride[0] + anchor * anchors.stride[1];
    const T size[2] = {splat<T>(anchors.get(offset) * stride),
                       splat<T>(anchors.get(offset + anchors.stride[2]) * stride)};
    const Box<T> box = decode_box(logits, size, classic).box;
    return {{(box.at[0] + x) * stride, (box.at[1] + y) * stride, box.at[2], box.at[3]}};
  }

  // A row's centre and size in pixels.
  YK_INLINE Box<float> box(const Place& place) const {
    const Box<float> values = {{get(place, 0), get(place, 1), get(place, 2), get(place, 3)}};
    if (!at[place.level].is_logits) return values;
    const int width = at[place.level].width;
    return in_pixels<float>(values, place.level, place.anchor, place.cell % width, place.cell / width);
  }
};

}  // namespace yk
