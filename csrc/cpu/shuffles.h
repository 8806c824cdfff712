// Moves values between the lanes of registers: interleaving, reductions and transposition.
#pragma once

#include <utility>

#include "cpu/vector.h"

namespace yk::YK_ISA {

// The chosen lanes of two registers side by side.
template <int... Lane, class Register>
YK_INLINE Register shuffle(Register a, Register b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Lane...});
#endif
}

// a[First], b[First], a[First + 1], b[First + 1], ...
template <int First, class Register, int... Lane>
YK_INLINE Register interleave(Register a, Register b, std::integer_sequence<int, Lane...>) {
  return shuffle<(First + Lane / 2 + Lane % 2 * int(sizeof...(Lane)))...>(a, b);
}

// Register `Part` of a[0], b[0], c[0], a[1], b[1], c[1], ...
template <int Part, int... Lane>
YK_INLINE Vector interleave(Vector a, Vector b, Vector c, std::integer_sequence<int, Lane...>) {
  constexpr int kFirst = Part * kLanes;
  const Vector two = shuffle<((kFirst + Lane) / 3 + (kFirst + Lane) % 3 % 2 * kLanes)...>(a, b);
  return shuffle<((kFirst + Lane) % 3 < 2 ? Lane : kLanes + (kFirst + Lane) / 3)...>(two, c);
}

// The low 16 bits of each lane of `a`, and then those of `b`.
template <int... Half>
YK_INLINE Ints low_halves(Ints a, Ints b, std::integer_sequence<int, Half...>) {
  using Halves = int16_t __attribute__((vector_size(sizeof(Ints))));
  return bit_cast<Ints>(shuffle<(2 * Half)...>(bit_cast<Halves>(a), bit_cast<Halves>(b)));
}
YK_INLINE Ints low_halves(Ints a, Ints b) {
  return low_halves(a, b, std::make_integer_sequence<int, 2 * kLanes>{});
}

// Gives every lane the combination of all the lanes.
template <class Register, class Combine>
YK_INLINE Register across_lanes(Register lanes, Combine combine) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 4
  for (int width = 1; width < kLanes; width *= 2)
    lanes = combine(interleave<0>(lanes, lanes, kAll), interleave<kLanes / 2>(lanes, lanes, kAll));
  return lanes;
}

// Reads the registers as one row-major matrix of `Rows` rows and transposes it, by log2(Rows) riffles.
template <int Rows, int Registers>
YK_INLINE void transpose(Vector (&matrix)[Registers]) {
  if constexpr (Rows > 1) {
    constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
    Vector riffled[Registers];
#pragma GCC unroll 16
    for (int i = 0; i < Registers / 2; ++i) {
      riffled[2 * i] = interleave<0>(matrix[i], matrix[i + Registers / 2], kAll);
      riffled[2 * i + 1] = interleave<kLanes / 2>(matrix[i], matrix[i + Registers / 2], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Registers; ++i) matrix[i] = riffled[i];
    transpose<Rows / 2>(matrix);
  }
}

// to[i * to_step] gets from[lane * lane_step + i] in each lane, for i < count.
template <class Element>
YK_INLINE void read_transposed(const Element* from, int64_t lane_step, int lanes, int count, Vector* to,
                               int64_t to_step) {
  Vector square[kLanes];
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane)
    square[lane] = lane < lanes ? load(from + lane * lane_step, count) : Vector{};
  transpose<kLanes>(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i * to_step] = square[i];
  }
}

// to[lane * lane_step + i] gets each lane of from[i], for i < count.
YK_INLINE void write_transposed(float* to, int64_t lane_step, int lanes, int count, const Vector* from) {
  Vector square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) square[i] = i < count ? from[i] : Vector{};
  transpose<kLanes>(square);
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < lanes) store(to + lane * lane_step, square[lane], count);
  }
}

}  // namespace yk::YK_ISA
