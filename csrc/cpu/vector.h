// A register of floats, and its loads and stores. Every file in cpu/ is compiled once per instruction set,
// with YK_ISA naming the namespace. Intrinsics appear here and in a few hot loops, each beside a portable
// form.
#pragma once

#include <algorithm>
#include <utility>

#include "tensor.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define YK_LAMBDA __attribute__((always_inline))

namespace yk::YK_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int64_t kFloatBytes = sizeof(float);

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Ints = IntOf<Vector>;
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

YK_INLINE int64_t whole_vectors(int64_t floats) { return ceil_div(floats, kLanes) * kLanes; }

// Calls body(Element{}) with the C++ type of a floating-point dtype.
template <class Body>
void with_element_type(Dtype dtype, Body body) {
  if (dtype == Dtype::float32) return body(float{});
  return dtype == Dtype::float16 ? body(Float16{}) : body(BFloat16{});
}

// The same for the dtypes that a convolution's maps and weights may have.
template <class Body>
YK_INLINE void with_map_type(Dtype dtype, Body body) {
  dtype == Dtype::bfloat16 ? body(BFloat16{}) : body(float{});
}

YK_INLINE Vector lane_numbers() {
  Vector numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

struct CellPlaces {
  Vector x, y;
};

// The columns and rows of a register's worth of a grid's cells, from the cell numbered `first`.
YK_INLINE CellPlaces cell_places(int first, int width) {
  CellPlaces places;
  for (int lane = 0, column = first % width, row = first / width; lane < kLanes; ++lane) {
    places.x[lane] = column, places.y[lane] = row;
    if (++column == width) column = 0, ++row;
  }
  return places;
}

YK_INLINE Vector first_lanes(Vector values, int count) {
  return count == kLanes ? values : lane_numbers() < static_cast<float>(count) ? values : Vector{};
}

YK_INLINE float sum_of(Vector values) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) values[lane] += values[lane + half];
  }
  return values[0];
}

// Bit i is set where lane i of a comparison holds.
YK_INLINE unsigned lane_bits(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(bit_cast<__m512i>(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bit_cast<__m256>(mask));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & (1 << lane);
  return bits;
#endif
}

#if defined(__AVX2__) && !defined(__AVX512F__)
YK_INLINE __m256i lane_mask(int count) { return bit_cast<__m256i>(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count); }
#endif

// The first `count` lanes of a register, from and to memory. Nothing past them is touched; loads give zeros.
template <class Register>
YK_INLINE Register load_lanes(const void* from, int count) {
  Register lanes{};
  if (count == kLanes) {
    memcpy(&lanes, from, sizeof lanes);
    return lanes;
  }
#ifdef __AVX512F__
  if constexpr (sizeof lanes == 64) return bit_cast<Register>(_mm512_maskz_loadu_ps((1 << count) - 1, from));
  if constexpr (sizeof lanes == 32)
    return bit_cast<Register>(_mm256_maskz_loadu_epi16((1 << count) - 1, from));
#elif defined(__AVX2__)
  if constexpr (sizeof lanes == 32)
    return bit_cast<Register>(_mm256_maskload_ps(static_cast<const float*>(from), lane_mask(count)));
#endif
  memcpy(&lanes, from, count * (sizeof lanes / kLanes));
  return lanes;
}

template <class Register>
YK_INLINE void store_lanes(void* to, Register lanes, int count) {
  if (count == kLanes) {
    memcpy(to, &lanes, sizeof lanes);
    return;
  }
#ifdef __AVX512F__
  if constexpr (sizeof lanes == 64)
    return _mm512_mask_storeu_ps(to, (1 << count) - 1, bit_cast<__m512>(lanes));
  if constexpr (sizeof lanes == 32)
    return _mm256_mask_storeu_epi16(to, (1 << count) - 1, bit_cast<__m256i>(lanes));
#elif defined(__AVX2__)
  if constexpr (sizeof lanes == 32)
    return _mm256_maskstore_ps(static_cast<float*>(to), lane_mask(count), bit_cast<__m256>(lanes));
#endif
  memcpy(to, &lanes, count * (sizeof lanes / kLanes));
}

// Lane-wise integer conversions. GCC splits the portable ones into halves on x86.
template <class Narrow>
YK_INLINE Ints to_ints(Narrow lanes) {
#if defined(__AVX512F__)
  if constexpr (sizeof lanes == 32) return bit_cast<Ints>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(lanes)));
  if constexpr (sizeof lanes == 16) return bit_cast<Ints>(_mm512_cvtepu8_epi32(bit_cast<__m128i>(lanes)));
#elif defined(__AVX2__)
  if constexpr (sizeof lanes == 16) return bit_cast<Ints>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(lanes)));
  if constexpr (sizeof lanes == 8) {
    return bit_cast<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(lanes))));
  }
#endif
  return __builtin_convertvector(lanes, Ints);
}

// Each lane's value must fit. GCC narrows AVX2 registers one lane at a time.
template <class Narrow>
YK_INLINE Narrow from_ints(Ints lanes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i whole = bit_cast<__m256i>(lanes);
  const __m128i shorts = _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  if constexpr (sizeof(Narrow) == 16) return bit_cast<Narrow>(shorts);
  if constexpr (sizeof(Narrow) == 8)
    return bit_cast<Narrow>(_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#endif
  return __builtin_convertvector(lanes, Narrow);
}

// `maximum` and `minimum` as one instruction, which GCC misses beside a constant or a shared comparison.
YK_INLINE Vector larger(Vector a, Vector b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return maximum(a, b);
#endif
}

YK_INLINE Vector smaller(Vector a, Vector b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_min_ps(a, b);
#else
  return minimum(a, b);
#endif
}

template <class Half>
YK_INLINE Vector widen(Shorts halves) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Half, Float16>) return _mm512_cvtph_ps(bit_cast<__m256i>(halves));
  if constexpr (std::is_same_v<Half, BFloat16>) {  // one shuffle moves each value to the top of its lane
    const Ints sources = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return bit_cast<Vector>(_mm512_maskz_permutexvar_epi16(
        0xaaaaaaaa, bit_cast<__m512i>(sources), _mm512_castsi256_si512(bit_cast<__m256i>(halves))));
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Half, Float16>) return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
#endif
  return Half::template widen<Vector>(to_ints(halves));
}

template <class Half>
YK_INLINE Shorts narrow(Vector values) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Half, Float16>) return bit_cast<Shorts>(_mm512_cvtps_ph(values, 0));
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Half, Float16>) return bit_cast<Shorts>(_mm256_cvtps_ph(values, 0));
#endif
  return from_ints<Shorts>(Half::narrow(values));
}

template <class Element>
YK_INLINE Vector load(const Element* from, int count = kLanes) {
  if constexpr (std::is_same_v<Element, float>) {
    return load_lanes<Vector>(from, count);
  } else {
    return widen<Element>(load_lanes<Shorts>(from, count));
  }
}

template <class Element>
YK_INLINE void store(Element* to, Vector values, int count = kLanes) {
  if constexpr (std::is_same_v<Element, float>) {
    store_lanes(to, values, count);
  } else {
    store_lanes(to, narrow<Element>(values), count);
  }
}

// Writes a whole, aligned register past the caches. Other threads see it only after `finish_streaming`.
template <class Element>
YK_INLINE void stream(Element* to, Vector values) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Element, float>) {
    _mm512_stream_ps(to, values);
  } else {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), bit_cast<__m256i>(narrow<Element>(values)));
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Element, float>) {
    _mm256_stream_ps(to, values);
  } else {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), bit_cast<__m128i>(narrow<Element>(values)));
  }
#else
  store(to, values);
#endif
}

// Asks for a cache line, and takes it from the other cores. GCC's own form needs a flag that AVX2 lacks.
YK_INLINE void prefetch_to_write(const void* address) {
#ifdef __AVX2__
  asm("prefetchw (%0)" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

YK_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

template <class Element>
YK_INLINE Vector load_strided(const Element* from, int64_t stride, int count) {
  if (stride == 1) return load(from, count);
  Element packed[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) packed[lane] = from[lane * stride];
  return load(packed);
}

template <class Element>
YK_INLINE void store_strided(Element* to, int64_t stride, Vector values, int count) {
  if (stride == 1) return store(to, values, count);
  Element packed[kLanes];
  store(packed, values);
  for (int lane = 0; lane < count; ++lane) to[lane * stride] = packed[lane];
}

// Calls body(index, count) for each register's worth of [begin, end), with a constant count for whole ones.
template <class Body>
YK_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  for (; begin + kLanes <= end; begin += kLanes) body(begin, kLanes);
  if (begin < end) body(begin, static_cast<int>(end - begin));
}

// Calls body(std::integral_constant<int, i>) for each i in [0, Count).
template <class Body, int... Index>
YK_INLINE void unrolled(Body body, std::integer_sequence<int, Index...>) {
  (body(std::integral_constant<int, Index>{}), ...);
}
template <int Count, class Body>
YK_INLINE void unrolled(Body body) {
  unrolled(body, std::make_integer_sequence<int, Count>{});
}

// Calls body(std::integral_constant<int, count>), for a count from 1 to Largest.
template <int Largest, class Body>
YK_INLINE void with_constant(int count, Body body) {
  if (count == Largest) return body(std::integral_constant<int, Largest>{});
  if constexpr (Largest > 1) with_constant<Largest - 1>(count, body);
}

}  // namespace yk::YK_ISA
