// The number formats that registers and tensor cores hold.
#pragma once

#include "math/half.h"
#include "program.h"

namespace ptx {

struct FloatFormat {
  std::string name;
  int bits;
  float (*decode)(uint64_t);
  uint64_t (*encode)(float);  // rounds to the nearest
};

inline float to_float(uint64_t bits) { return bit_cast<float>(static_cast<uint32_t>(bits)); }
inline uint64_t from_float(float value) { return bit_cast<uint32_t>(value); }

template <class Half>
FloatFormat half_format(const char* name) {
  return {name, 16, [](uint64_t bits) { return Half::template widen<float>(bits & 0xffff); },
          [](float value) -> uint64_t { return Half::narrow(value); }};
}

inline const FloatFormat kF32{"f32", 32, to_float, from_float};
inline const FloatFormat kF16 = half_format<yk::Float16>("f16"), kBf16 = half_format<yk::BFloat16>("bf16");
// Tensor cores ignore the last 13 bits.
inline const FloatFormat kTf32{"tf32", 32, [](uint64_t bits) { return to_float(bits & 0xffffe000); },
                               nullptr};

}  // namespace ptx
