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

  // The size of a dense floating-point tensor.
  YK_INLINE int64_t bytes() const { return elements() * (dtype == Dtype::float32 ? 4 : 2); }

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

YK_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace yk
