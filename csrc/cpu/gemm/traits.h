// What the micro-kernel, the GEMM and the packing of a panel know about a data type. Another type is another
// struct with the same members, a name in `Factors`, and a line in `for_each_traits`.
#pragma once

#include <stdexcept>

#include "convolution.h"
#include "cpu/pair_products.h"
#include "cpu/vector.h"

namespace yk::YK_ISA {

struct Float32Traits {
  static constexpr Factors kFactors = Factors::float32;
  static bool is_available() { return true; }

  // The dtype whose accuracy a convolution keeps, and whether it does so with each kind of algorithm.
  static constexpr Dtype kPrecision = Dtype::float32;
  static constexpr bool kSuitsDirect = true, kSuitsWinograd = true;

  // Whether the factors are fixed-point numbers: see conv/fixed_point.h.
  static constexpr bool kIsFixedPoint = false;

  // An element of the left matrix in memory, a register of the packed right matrix, and a register of sums.
  using Input = float;
  using Weights = Vector;
  using Accumulator = Vector;

  // How many consecutive inputs one multiply-add takes.
  static constexpr int kDepth = 1;

  // The tile of sums, in rows and in registers per row. It fills three quarters of the register file.
  static constexpr int kRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
  static constexpr int kColumns = 4;
#else
  static constexpr int kColumns = 2;
#endif

  // Packing: `kDepth` rows of the right matrix, with a column in each lane, become one register.
  static YK_INLINE Weights pack(const Vector* rows) { return rows[0]; }

  // Each lane of the sums gains the dot product of `kDepth` inputs and that lane's weights.
  static YK_INLINE Accumulator multiply_add(Accumulator sums, const Input* inputs, Weights weights) {
    return sums + splat<Vector>(*inputs) * weights;
  }

  // The start of every epilogue, which works in float32.
  static YK_INLINE Vector to_float(Accumulator sums) { return sums; }
};

#ifdef __AVX512F__
// A lane holds the 16-bit weights of two consecutive inputs, and one instruction multiplies both.
struct PairTraits {
  static bool is_available() { return has_pair_products(); }
  static constexpr Dtype kPrecision = Dtype::bfloat16;
  using Weights = Ints;
  static constexpr int kDepth = 2, kRows = Float32Traits::kRows, kColumns = Float32Traits::kColumns;

  static YK_INLINE Ints pair_of(Ints first, Ints second) {
    using Unsigned = uint32_t __attribute__((vector_size(sizeof(Ints))));
    return (first & 0xffff) | bit_cast<Ints>(bit_cast<Unsigned>(second) << 16);
  }
  static YK_INLINE Ints in_every_lane(const void* pair) {
    int32_t bits;
    memcpy(&bits, pair, sizeof bits);
    return Ints{} + bits;
  }
};

// Winograd's output transform would magnify the rounding of its 8-bit mantissas several times.
struct BFloat16Traits : PairTraits {
  static constexpr Factors kFactors = Factors::bfloat16;
  static constexpr bool kSuitsDirect = true, kSuitsWinograd = false, kIsFixedPoint = false;
  using Input = BFloat16;
  using Accumulator = Vector;

  static YK_INLINE Weights pack(const Vector* rows) {
    return pair_of(BFloat16::narrow(rows[0]), BFloat16::narrow(rows[1]));
  }
  static YK_INLINE Accumulator multiply_add(Accumulator sums, const Input* inputs, Weights weights) {
    return add_bfloat16_products(sums, weights, in_every_lane(inputs));
  }
  static YK_INLINE Vector to_float(Accumulator sums) { return sums; }
};

// Its inputs have to be scaled, so a direct convolution could not read them in place.
struct Int16Traits : PairTraits {
  static constexpr Factors kFactors = Factors::int16;
  static constexpr bool kSuitsDirect = false, kSuitsWinograd = true, kIsFixedPoint = true;
  using Input = int16_t;
  using Accumulator = Ints;

  // The nearest integer is left in the low bits of each lane.
  static YK_INLINE Ints rounded(Vector values) { return bit_cast<Ints>(values + kRounder); }

  static YK_INLINE Weights pack(const Vector* rows) { return pair_of(rounded(rows[0]), rounded(rows[1])); }
  static YK_INLINE Accumulator multiply_add(Accumulator sums, const Input* inputs, Weights weights) {
    return add_int16_products(sums, weights, in_every_lane(inputs));
  }
  static YK_INLINE Vector to_float(Accumulator sums) { return __builtin_convertvector(sums, Vector); }
};
#endif

// Calls body(Traits{}) for each kind of factors that this processor can multiply.
template <class Body>
void for_each_traits(Body body) {
  auto offer = [&](auto traits) {
    if (traits.is_available()) body(traits);
  };
  offer(Float32Traits{});
#ifdef __AVX512F__
  offer(BFloat16Traits{});
  offer(Int16Traits{});
#endif
}

// Calls body(Traits{}) for a strategy's factors.
template <class Body>
void with_traits(Strategy strategy, Body body) {
  bool is_found = false;
  for_each_traits([&](auto traits) {
    if (traits.kFactors == strategy.factors) is_found = true, body(traits);
  });
  if (!is_found) throw std::invalid_argument("the weight was packed for another processor");
}

// Every convolution has this tile.
constexpr int kPanelRows = Float32Traits::kRows, kPanelColumns = Float32Traits::kColumns;

}  // namespace yk::YK_ISA
