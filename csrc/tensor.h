// A view of memory that Python owns. The ops check shapes, dtypes and devices before they make one.
#pragma once

#include "math/half.h"

namespace yk {

enum class Dtype { float32, float16, bfloat16, other };

struct Tensor {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  Dtype dtype = Dtype::other;
  int rank = 0;
  int64_t shape[kMaxRank] = {};
  int64_t stride[kMaxRank] = {};  // in elements

  // Python's None is a tensor without data.
  YK_INLINE explicit operator bool() const { return data != nullptr; }

  template <class Element>
  YK_INLINE Element* as() const {
    return static_cast<Element*>(data);
  }

  YK_INLINE int64_t elements() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }

  // For floating-point tensors. `bytes` is the size of a dense one.
  YK_INLINE int element_bytes() const { return dtype == Dtype::float32 ? 4 : 2; }
  YK_INLINE int64_t bytes() const { return elements() * element_bytes(); }

  // Single elements of any floating-point dtype, by offset.
  YK_INLINE float get(int64_t offset) const {
    if (dtype == Dtype::float32) return as<float>()[offset];
    return dtype == Dtype::float16 ? read(as<Float16>() + offset) : read(as<BFloat16>() + offset);
  }

  YK_INLINE void set(int64_t offset, float value) const {
    if (dtype == Dtype::float32) return write(as<float>() + offset, value);
    return dtype == Dtype::float16 ? write(as<Float16>() + offset, value)
                                   : write(as<BFloat16>() + offset, value);
  }
};

// Where the elements of an (images, channels, height, width) map lie, if the pixels of an image are equally
// far apart. CUDA kernels count with `int`, which saves registers.
template <class Count>
struct MapLayout {
  Count channels, pixels;                        // pixels per image
  int64_t image_step, channel_step, pixel_step;  // in elements

  MapLayout() = default;

  // PyTorch leaves the stride of an axis of size one arbitrary, so a step is never taken from such an axis.
  MapLayout(const Tensor& map, bool channels_last)
      : channels(map.shape[1]),
        pixels(map.shape[2] * map.shape[3]),
        image_step(map.stride[0]),
        channel_step(channels_last ? 1 : map.stride[1]),
        pixel_step(channels_last ? map.stride[map.shape[3] > 1   ? 3
                                              : map.shape[2] > 1 ? 2
                                                                 : 0]
                                 : 1) {}

  YK_INLINE int64_t offset(Count image, Count pixel) const { return image * image_step + pixel * pixel_step; }
};

YK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace yk
