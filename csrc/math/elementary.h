// Elementary functions for host and device.
//
// Everything in math/ is a template over T, which is `float` in a CUDA thread and a compiler vector of
// floats on the CPU. So the code has no branch on a T: it selects with `?:`, which works lane by lane.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define YK_INLINE __host__ __device__ __forceinline__
#else
#define YK_INLINE inline __attribute__((always_inline))
#endif

namespace yk {

// The 32-bit integer, or vector of them, that is as wide as T.
template <class T>
using IntOf = std::conditional_t<std::is_same_v<T, float>, int32_t, decltype(T{} < T{})>;

constexpr float kPi = 3.14159265358979f;

template <class To, class From>
YK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
YK_INLINE IntOf<T> bits_of(T x) {
  return bit_cast<IntOf<T>>(x);
}

template <class T>
YK_INLINE T splat(float value) {
  return value - T{};
}

// Both return `b` when either argument is NaN.
template <class T>
YK_INLINE T minimum(T a, T b) {
  return a < b ? a : b;
}
template <class T>
YK_INLINE T maximum(T a, T b) {
  return a > b ? a : b;
}

template <class T>
YK_INLINE T clamp(T x, float low, float high) {
  return minimum(splat<T>(high), maximum(splat<T>(low), x));
}

template <class T>
YK_INLINE T absolute(T x) {
  return bit_cast<T>(bits_of(x) & 0x7fffffff);
}

// Zero for a finite x, otherwise NaN. Adding it to a gradient keeps an overflow visible to GradScaler.
template <class T>
YK_INLINE T nan_unless_finite(T x) {
  return x * 0.0f;
}

// The same, but zero for an infinite x too.
template <class T>
YK_INLINE T nan_if_nan(T x) {
  return nan_unless_finite(clamp(x, -1.0f, 1.0f));
}

// c0 + x (c1 + x (c2 + ...)).
template <class T, class... Rest>
YK_INLINE T polynomial(T x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<T>(first);
  } else {
    return first + x * polynomial(x, rest...);
  }
}

// Adding 1.5 * 2^23 rounds a small float to an integer, which then stands in the sum's low bits.
constexpr float kRounder = 12582912.0f;

// e^x = 2^n e^r with |r| <= ln(2) / 2. Within 3e-7 (relative); 0 below -87.7 and infinite above 88.4.
template <class T>
YK_INLINE T exponential(T x) {
  x = clamp(x, -88.0f, 89.0f);
  const T rounded = x * 1.44269504f + kRounder;
  const T n = rounded - kRounder;
  const T r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts; the first product is exact
  const T power = bit_cast<T>(((bits_of(rounded) + 127) & 0xff) << 23);
  return power * polynomial(r, 1.0f, 1.0f, 1 / 2.0f, 1 / 6.0f, 1 / 24.0f, 1 / 120.0f, 1 / 720.0f);
}

template <class T>
YK_INLINE T sigmoid(T x) {
  return 1.0f / (1.0f + exponential(-x));
}

// 1 + z/3 + z^2/5 + ...: atanh(s) / s for z = s^2, and atan(s) / s for z = -s^2. Needs |z| < 0.18.
template <class T>
YK_INLINE T odd_series(T z) {
  return polynomial(z, 1.0f, 1 / 3.0f, 1 / 5.0f, 1 / 7.0f, 1 / 9.0f, 1 / 11.0f, 1 / 13.0f, 1 / 15.0f,
                    1 / 17.0f);
}

// ln(1 + x) for x in [-0.5, 1].
template <class T>
YK_INLINE T log_one_plus(T x) {
  const T s = x / (2.0f + x);
  return 2.0f * s * odd_series(s * s);
}

// ln(x) for a positive, normal x.
template <class T>
YK_INLINE T logarithm(T x) {
  const IntOf<T> exponent = (bits_of(x) - bits_of(0.70710678f)) >> 23;
  const T mantissa = bit_cast<T>(bits_of(x) - exponent * (1 << 23));
  const T n = bit_cast<T>(bits_of(kRounder) + exponent) - kRounder;
  return n * 0.69314718f + log_one_plus(mantissa - 1.0f);
}

// atan(a / b), for a and b that are not both zero.
template <class T>
YK_INLINE T arctangent(T a, T b) {
  const T ratio = minimum(absolute(a), absolute(b)) / maximum(absolute(a), absolute(b));
  const auto is_large = ratio > 0.41421356f;  // tan(pi / 8)
  const T s = is_large ? (ratio - 1.0f) / (ratio + 1.0f) : ratio;
  T angle = s * odd_series(-s * s);
  angle = is_large ? angle + kPi / 4 : angle;
  angle = absolute(a) > absolute(b) ? kPi / 2 - angle : angle;
  return (a < 0.0f) != (b < 0.0f) ? -angle : angle;
}

}  // namespace yk
