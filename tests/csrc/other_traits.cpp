// Multiplies matrices through csrc/cpu/gemm with traits of another kind than float32's: pairs of 8-bit inputs
// and 16-bit weights, summed in 32-bit integers, on a tile of another shape. Prints the number of wrong sums.
#include <cstdio>
#include <vector>

#include "cpu/gemm/matmul.h"

using namespace yk::YK_ISA;

struct IntegerTraits {
  using Input = int8_t;
  using Weights = Ints;
  using Accumulator = Ints;
  static constexpr int kDepth = 2, kRows = 3, kColumns = 2;

  static Weights pack(const Vector* rows) {
    return (__builtin_convertvector(rows[0], Ints) & 0xffff) | __builtin_convertvector(rows[1], Ints) << 16;
  }
  static Accumulator multiply_add(Accumulator sums, const Input* inputs, Weights weights) {
    return sums + int{inputs[0]} * (weights << 16 >> 16) + int{inputs[1]} * (weights >> 16);
  }
  static Vector to_float(Accumulator sums) { return __builtin_convertvector(sums, Vector); }
};

int main() {
  constexpr int kRows = 53, kDepth = 134, kWidth = 19;
  std::vector<int8_t> left(kRows * kDepth);
  std::vector<float> values(kDepth * kWidth), out(kRows * kWidth);
  for (size_t i = 0; i < left.size(); ++i) left[i] = int(i * 37 % 255) - 127;
  for (size_t i = 0; i < values.size(); ++i) values[i] = int(i * 101 % 601) - 300;
  int wrong = 0;
  for (const Matrix<float> right : {Matrix<float>{values.data(), kWidth, 1}, {values.data(), 1, kDepth}}) {
    matmul<IntegerTraits>(out.data(), kWidth, false, {left.data(), kDepth, 1}, right, kRows, kDepth, kWidth);
    for (int i = 0; i < kRows * kWidth; ++i) {
      float sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += left[i / kWidth * kDepth + k] * *right.at(k, i % kWidth);
      wrong += sum != out[i];
    }
  }
  std::printf("%d of %d\n", wrong, 2 * kRows * kWidth);
}
