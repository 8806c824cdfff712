// float16 and bfloat16 as bit patterns in the low half of a 32-bit integer. Rounding is to nearest even.
#pragma once

#include "math/elementary.h"

namespace yk {

struct Float16 {
  uint16_t bits;

  template <class T>
  static YK_INLINE T widen(IntOf<T> half) {
    const IntOf<T> magnitude = half & 0x7fff;
    const T subnormal = bit_cast<T>(magnitude + bits_of(0.5f)) - 0.5f;  // 0.5's last place is 2^-24
    const T normal = bit_cast<T>((magnitude << 13) + ((127 - 15) << 23));
    const T special = bit_cast<T>((magnitude << 13) | 0x7f800000);
    const T value = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : special;
    return half > 0x7fff ? -value : value;
  }

  template <class T>
  static YK_INLINE IntOf<T> narrow(T value) {
    const T magnitude = minimum(absolute(value), splat<T>(65536.0f));
    const IntOf<T> wide = bits_of(magnitude);
    const IntOf<T> subnormal = bits_of(magnitude + 0.5f) - bits_of(0.5f);
    const IntOf<T> normal = (wide - ((127 - 15) << 23) + 0xfff + ((wide >> 13) & 1)) >> 13;
    const IntOf<T> half = magnitude < 0x1p-14f ? subnormal : normal;
    return (value == value ? half : half | 0x7e00) | ((bits_of(value) >> 16) & 0x8000);
  }
};

struct BFloat16 {
  uint16_t bits;

  template <class T>
  static YK_INLINE T widen(IntOf<T> half) {
    return bit_cast<T>(half << 16);
  }

  template <class T>
  static YK_INLINE IntOf<T> narrow(T value) {
    const IntOf<T> wide = value == value ? bits_of(value) : IntOf<T>{} + 0x7fc00000;
    return ((wide + 0x7fff + ((wide >> 16) & 1)) >> 16) & 0xffff;
  }
};

YK_INLINE float read(const float* from) { return *from; }
YK_INLINE void write(float* to, float value) { *to = value; }

#ifdef __CUDA_ARCH__  // one instruction each, in place of a dozen
YK_INLINE float read(const Float16* from) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(from->bits));
  return value;
}
YK_INLINE void write(Float16* to, float value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to->bits) : "f"(value));
}
#endif

template <class Half>
YK_INLINE float read(const Half* from) {
  return Half::template widen<float>(from->bits);
}
template <class Half>
YK_INLINE void write(Half* to, float value) {
  to->bits = static_cast<uint16_t>(Half::narrow(value));
}

}  // namespace yk
