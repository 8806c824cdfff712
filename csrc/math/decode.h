// A predicted box from its four logits: the centre relative to its cell, the size in the anchor's units.
#pragma once

#include "math/iou.h"

namespace yk {

template <class T>
struct Decoded {
  Box<T> box, slope;  // the slope is each number's derivative with respect to its own logit
};

template <class T>
YK_INLINE Decoded<T> decode_box(const Box<T>& logits, const T (&anchor)[2], bool classic) {
  Decoded<T> result;
  for (int axis = 0; axis < 2; ++axis) {
    const T centre = sigmoid(logits.at[axis]), d_centre = centre * sigmoid(-logits.at[axis]);
    result.box.at[axis] = classic ? centre : 2.0f * centre - 0.5f;
    result.slope.at[axis] = classic ? d_centre : 2.0f * d_centre;

    const T logit = logits.at[axis + 2];
    T &size = result.box.at[axis + 2], &d_size = result.slope.at[axis + 2];
    if (classic) {
      const T growth = exponential(logit);
      size = minimum(splat<T>(1000.0f), growth) * anchor[axis];
      d_size = growth > 1000.0f ? T{} : size;
    } else {
      const T root = 2.0f * sigmoid(logit);
      size = root * root * anchor[axis];
      d_size = 2.0f * size * sigmoid(-logit);
    }
  }
  return result;
}

}  // namespace yk
