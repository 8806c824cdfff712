// The two layouts of a feature map, as runtime/layout.py hands them over. Either may be a slice of channels.
//
// Planar (NCHW): each channel of each image is one contiguous run of pixels.
// Channels-last (NHWC): each pixel is one contiguous run of channels, and all pixels are equally far apart.
#pragma once

#include <algorithm>
#include <numeric>

#include "normalization.h"

namespace yk::YK_ISA {

// As torch.narrow, for a floating-point tensor or none.
inline Tensor narrowed(Tensor tensor, int axis, int64_t first, int64_t count) {
  if (!tensor) return tensor;
  tensor.data = tensor.as<char>() + first * tensor.stride[axis] * tensor.element_bytes();
  tensor.shape[axis] = count;
  return tensor;
}

inline Normalization narrowed(Normalization norm, int64_t first, int64_t count) {
  for (Tensor* tensor : {&norm.weight, &norm.bias, &norm.mean, &norm.variance})
    *tensor = narrowed(*tensor, 0, first, count);
  return norm;
}

template <class Element>
struct FeatureMap : MapLayout<int64_t> {
  Element* data;
  int64_t images;
  int64_t lookahead;  // how far ahead of a sweep to prefetch: the processor's own prefetcher stays too close

  FeatureMap(const Tensor& map, bool channels_last)
      : MapLayout(map, channels_last),
        data(map.as<Element>()),
        images(map.shape[0]),
        lookahead(channels_last
                      ? ceil_div(8192, std::max<int64_t>(1, channels) * sizeof(Element)) * pixel_step
                      : 4096 / sizeof(Element)) {}

  // Whether a channels-last map, if there is one, has no gaps between its pixels.
  bool is_dense() const { return !data || pixel_step == channels; }

  // The map is made of contiguous runs of this many elements, each at a multiple of it.
  int64_t run() const {
    return pixel_step > 1 ? std::gcd(channels, pixel_step)
           : images > 1   ? std::gcd(pixels, image_step)
                          : pixels;
  }

  YK_INLINE Element* at(int64_t image, int64_t channel, int64_t pixel) const {
    return data + offset(image, pixel) + channel * channel_step;
  }
};

}  // namespace yk::YK_ISA
