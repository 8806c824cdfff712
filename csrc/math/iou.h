// IoU, GIoU, DIoU and CIoU of a pair of boxes, and their gradients.
#pragma once

#include "math/elementary.h"

namespace yk {

enum class IouKind { iou, giou, diou, ciou };
enum class BoxFormat { xywh, xyxy };

// A box's four numbers in one of the formats, or the gradient with respect to them.
template <class T>
struct Box {
  T at[4];
};

// A box along one axis. The fields are redundant, so that each format keeps its own numbers exact.
template <class T>
struct Span {
  T low, high, centre, size;
};

template <class T>
YK_INLINE Span<T> span_of(const Box<T>& box, int axis, BoxFormat format) {
  const T first = box.at[axis], second = box.at[axis + 2];
  if (format == BoxFormat::xywh) return {first - second * 0.5f, first + second * 0.5f, first, second};
  return {first, second, (first + second) * 0.5f, second - first};
}

// atan(width / height) and its gradient. A box that has collapsed to a point has a constant angle of zero.
template <class T>
struct Aspect {
  T angle, gradient[2];

  YK_INLINE Aspect(T width, T height) {
    const T scale = maximum(absolute(width), absolute(height));  // the raw squares would underflow
    const auto is_point = scale < 1e-30f;
    const T w = width / scale, h = height / scale;
    const T slope = 1.0f / ((w * w + h * h) * scale);
    angle = is_point ? T{} : arctangent(width, height);
    gradient[0] = is_point ? T{} : h * slope;
    gradient[1] = is_point ? T{} : -w * slope;
  }
};

// The gradient of min(a, b) with respect to a. A tie splits it evenly.
template <class T>
YK_INLINE T share_of_minimum(T a, T b) {
  return a < b ? splat<T>(1.0f) : a == b ? splat<T>(0.5f) : T{};
}

template <class T>
struct Iou {
  T value;
  Box<T> gradient;  // of the value with respect to the first box; swap the boxes for the second's
};

template <class T>
YK_INLINE Iou<T> iou_of(const Box<T>& first, const Box<T>& second, IouKind kind, BoxFormat format) {
  constexpr float kEpsilon = 1e-7f;
  Span<T> a[2], b[2];
  T reach[2], overlap[2], hull[2], poison{};
  for (int axis = 0; axis < 2; ++axis) {
    a[axis] = span_of(first, axis, format);
    b[axis] = span_of(second, axis, format);
    reach[axis] = minimum(a[axis].high, b[axis].high) - maximum(a[axis].low, b[axis].low);
    overlap[axis] = maximum(T{}, reach[axis]);
    hull[axis] = maximum(a[axis].high, b[axis].high) - minimum(a[axis].low, b[axis].low);
    poison += nan_unless_finite(a[axis].low + a[axis].high + b[axis].low + b[axis].high);
  }
  const T intersection = overlap[0] * overlap[1];
  const T united = a[0].size * a[1].size + b[0].size * b[1].size - intersection + kEpsilon;
  const T iou = intersection / united;

  // Each penalty adds to the value and to the gradients (d_) of the quantities that it reads.
  T value = iou, d_united = -iou / united, d_hull[2] = {}, d_centre[2] = {}, d_size[2] = {};
  if (kind == IouKind::giou) {
    const T area = hull[0] * hull[1] + kEpsilon;
    value -= (area - united) / area;
    d_united += 1.0f / area;
    for (int axis = 0; axis < 2; ++axis) d_hull[axis] = -(united / area) * (hull[1 - axis] / area);
  }
  if (kind == IouKind::diou || kind == IouKind::ciou) {
    const T apart[2] = {a[0].centre - b[0].centre, a[1].centre - b[1].centre};
    const T diagonal = hull[0] * hull[0] + hull[1] * hull[1] + kEpsilon;
    const T penalty = (apart[0] * apart[0] + apart[1] * apart[1]) / diagonal;
    value -= penalty;
    for (int axis = 0; axis < 2; ++axis) {
      d_centre[axis] = -2.0f * apart[axis] / diagonal;
      d_hull[axis] = 2.0f * penalty * hull[axis] / diagonal;
    }
  }
  if (kind == IouKind::ciou) {
    constexpr float kScale = 4 / (kPi * kPi);
    const Aspect<T> aspect(a[0].size, a[1].size);
    const T turn = Aspect<T>(b[0].size, b[1].size).angle - aspect.angle;
    const T v = kScale * turn * turn;
    const T alpha = v / (maximum(T{}, 1.0f - iou) + v + kEpsilon);  // held constant in the gradient
    value -= alpha * v;
    for (int axis = 0; axis < 2; ++axis) d_size[axis] = 2 * kScale * alpha * turn * aspect.gradient[axis];
  }

  Iou<T> result{value + poison, {}};
  const T d_intersection = 1.0f / united - d_united;
  for (int axis = 0; axis < 2; ++axis) {
    const T d_reach = reach[axis] >= 0.0f ? d_intersection * overlap[1 - axis] : T{};
    const T inner_low = share_of_minimum(b[axis].low, a[axis].low);
    const T inner_high = share_of_minimum(a[axis].high, b[axis].high);
    const Span<T> d = {-d_reach * inner_low - d_hull[axis] * (1.0f - inner_low),
                       d_reach * inner_high + d_hull[axis] * (1.0f - inner_high), d_centre[axis] + poison,
                       d_size[axis] + d_united * a[1 - axis].size + poison};
    const bool is_centred = format == BoxFormat::xywh;
    result.gradient.at[axis] = is_centred ? d.low + d.high + d.centre : d.low + d.centre * 0.5f - d.size;
    result.gradient.at[axis + 2] =
        is_centred ? (d.high - d.low) * 0.5f + d.size : d.high + d.centre * 0.5f + d.size;
  }
  return result;
}

}  // namespace yk
