// AVX-512's dot products of 16-bit pairs, and the rounding that goes with them.
#pragma once

#include "cpu/vector.h"

namespace yk::YK_ISA {

// Whether this processor has AVX-512's dot products of bfloat16 and of int16 pairs. They are written as
// assembly, so that no file has to be compiled once more for them. Ask this before any of them runs.
YK_INLINE bool has_pair_products() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512bf16");  // every processor with it has VNNI too
#else
  return false;
#endif
}

#ifdef __AVX512F__
// Each lane of the sums gains the dot product of the two pairs in that lane.
YK_INLINE Vector add_bfloat16_products(Vector sums, Ints first, Ints second) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(first), "v"(second));
  return sums;
}
YK_INLINE Ints add_int16_products(Ints sums, Ints first, Ints second) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(first), "v"(second));
  return sums;
}
#endif

// `store` for a convolution's maps. It may flush subnormal bfloat16s to zero, as their dot product does.
template <class Element>
YK_INLINE void store_map(Element* to, Vector values, int count = kLanes) {
#ifdef __AVX512F__
  if (std::is_same_v<Element, BFloat16> && __builtin_expect(has_pair_products(), true)) {
    Shorts rounded;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(values));  // volatile keeps it behind the test
    return store_lanes(to, rounded, count);
  }
#endif
  store(to, values, count);
}

}  // namespace yk::YK_ISA
