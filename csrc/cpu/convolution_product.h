// The matrix product under every convolution. Rows are pixels or tiles, and are read where they lie.
// Output channels go in *columns* of one register each, and a *panel* is as many columns as are summed at
// once.
#pragma once

#include "cpu/vector.h"

namespace yk::YK_ISA {

// The sums take three quarters of the registers.
constexpr int kPanelRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kPanelColumns = 4;
#else
constexpr int kPanelColumns = 2;
#endif

YK_INLINE int64_t whole_vectors(int64_t floats) { return ceil_div(floats, kLanes) * kLanes; }

// [0, total) in `parts` ranges whose sizes differ by one at most.
struct EvenSplit {
  int64_t total, parts;

  static EvenSplit at_most(int64_t total, int64_t size) { return {total, ceil_div(total, size)}; }

  int64_t begin(int64_t part) const { return total * part / parts; }
  int64_t size(int64_t part) const { return begin(part + 1) - begin(part); }
};

// Rows in groups of nearly one size, since a short group leaves the multipliers idle.
struct Groups {
  int count, size, larger;  // so many have one row more

  explicit Groups(int rows) : count(ceil_div(rows, kPanelRows)), size(rows / count), larger(rows % count) {}
};

// Brings what is needed next into the cache, a little on each step of a product: weights, which are one
// stream, and a list of the maps' cache lines. Asking for many lines at once would stall the product.
class Lookahead {
 public:
  // `lines` is spread over `steps` steps, and no more may follow. It holds at least one address.
  Lookahead(const uintptr_t* lines, int64_t count, int64_t steps)
      : lines_(lines), rate_((count << 32) / steps), weights_(*lines) {}

  void fetch_weights(const float* first, int64_t floats, int64_t steps) {
    weights_ = reinterpret_cast<uintptr_t>(first);
    weight_step_ = ceil_div(floats * sizeof(float), steps);
  }

  YK_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(weights_), 0, 2);
    prefetch_to_write(reinterpret_cast<const void*>(lines_[position_ >> 32]));
    weights_ += weight_step_;
    position_ += rate_;
  }

 private:
  const uintptr_t* lines_;
  uint64_t position_ = 0, rate_;  // in 2^-32 of a line
  uintptr_t weights_, weight_step_ = 0;
};

// How deep a step of a product goes: far enough that a cache line is asked for only every dozen cycles.
constexpr int step_depth(int columns) { return columns > 2 ? 1 : 4 / columns; }

// sums[row][column] += the sum over k < depth of left[row][k * left_step] * right[k * right_step + column].
template <int Rows, int Columns>
YK_INLINE void accumulate(Vector (&sums)[Rows][Columns], const float* const* left, const float* right,
                          int64_t depth, Lookahead& lookahead, int64_t left_step = 1,
                          int64_t right_step = Columns * kLanes) {
  auto step = [&](int64_t k) YK_LAMBDA {
    Vector weights[Columns];
#pragma GCC unroll 4
    for (int column = 0; column < Columns; ++column)
      weights[column] = load(right + k * right_step + column * kLanes);
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const Vector value = splat<Vector>(left[row][k * left_step]);
#pragma GCC unroll 4
      for (int column = 0; column < Columns; ++column) sums[row][column] += value * weights[column];
#ifdef __aarch64__
      asm volatile("");  // GCC would load all the rows first, and spill sums to make room
#endif
    }
  };
  constexpr int kUnrolled = step_depth(Columns);
  int64_t k = 0;
  for (; k + kUnrolled <= depth; k += kUnrolled) {
    lookahead.advance();
#pragma GCC unroll 4
    for (int i = 0; i < kUnrolled; ++i) step(k + i);
  }
  for (; kUnrolled > 1 && k < depth; ++k) step(k);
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
