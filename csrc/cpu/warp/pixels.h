// Pixels in registers. Between the stages of `warp_pictures`, a pixel is one 32-bit word, with red in its
// lowest byte, then green and blue. The fourth may hold anything. Each intrinsic here stands beside a
// portable form.
#pragma once

#include <memory>

#include "cpu/vector.h"

namespace yk::YK_ISA::warp {

using Pixel = int32_t;

constexpr int kVectorBytes = sizeof(Ints);
constexpr Pixel kChannelMasks[3] = {0xff, 0xff00, 0xff0000};
constexpr float kChannelScales[3] = {1, 256, 65536};

// Uninitialised memory that starts on a cache line, with a register to spare before it and three after.
template <class Element>
class Buffer {
 public:
  explicit Buffer(int64_t count) : memory_(new char[count * sizeof(Element) + 3 * kVectorBytes + 128]) {}

  Element* data() const {
    return reinterpret_cast<Element*>((reinterpret_cast<uintptr_t>(memory_.get()) + 127) & ~uintptr_t{63});
  }

 private:
  std::unique_ptr<char[]> memory_;
};

YK_INLINE Ints load_pixels(const void* from) { return load_lanes<Ints>(from, kLanes); }
YK_INLINE Vector to_floats(Ints lanes) { return __builtin_convertvector(lanes, Vector); }
YK_INLINE Ints truncated(Vector lanes) { return __builtin_convertvector(lanes, Ints); }

// Both are for values of less than 2^22 in size. Ties go to the even neighbour.
YK_INLINE Vector rounded(Vector values) {
#if defined(__AVX512F__)
  return _mm512_roundscale_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return values + 0x1.8p23f - 0x1.8p23f;
#endif
}

YK_INLINE Vector floored(Vector values) {
#if defined(__AVX512F__)
  return _mm512_roundscale_ps(values, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_floor_ps(values);
#else
  const Vector nearest = rounded(values);
  return nearest > values ? nearest - 1.0f : nearest;
#endif
}

// a * b + c. The compiler may not fuse these by itself here, since boxes and mix-up keep NumPy's bits.
YK_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

YK_INLINE Vector multiply_add(Vector a, float b, Vector c) { return multiply_add(a, splat<Vector>(b), c); }

YK_INLINE Vector at_most(Vector values, float high) {
#if defined(__AVX512F__)
  return _mm512_min_ps(values, splat<Vector>(high));
#else
  return smaller(values, splat<Vector>(high));
#endif
}

// A channel times its scale. Filters are linear, so they can work on that and save the shifts.
YK_INLINE Vector scaled_channel(Ints pixels, int channel) {
  return to_floats(pixels & kChannelMasks[channel]);
}

// Half a level of a scaled channel. A sum that starts from it is rounded to the nearest by `from_scaled`.
YK_INLINE Vector half_level(int channel) { return splat<Vector>(kChannelScales[channel] / 2); }

YK_INLINE Ints from_scaled(const Vector (&channels)[3]) {
  Ints pixels = truncated(channels[0]);
  for (int c = 1; c < 3; ++c) pixels |= truncated(channels[c]) & kChannelMasks[c];
  return pixels;
}

// Lane i gets words[order[i] % kLanes].
YK_INLINE Ints permute(Ints words, Ints order) {
#if defined(__AVX512F__)
  return bit_cast<Ints>(_mm512_permutexvar_epi32(bit_cast<__m512i>(order), bit_cast<__m512i>(words)));
#elif defined(__AVX2__)
  return bit_cast<Ints>(_mm256_permutevar8x32_epi32(bit_cast<__m256i>(words), bit_cast<__m256i>(order)));
#else
  Ints result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = words[order[lane] % kLanes];
  return result;
#endif
}

// `permute`, to deal words to or collect them from each 16 bytes. A register of just 16 has them in place.
YK_INLINE Ints permute_across(Ints words, Ints order) { return kLanes == 4 ? words : permute(words, order); }

// Within each 16 bytes of the register, byte i gets the one that byte i of `order` numbers, from 0 to 15.
YK_INLINE Ints shuffle_bytes(Ints words, Ints order) {
#if defined(__AVX512F__)
  return bit_cast<Ints>(_mm512_shuffle_epi8(bit_cast<__m512i>(words), bit_cast<__m512i>(order)));
#elif defined(__AVX2__)
  return bit_cast<Ints>(_mm256_shuffle_epi8(bit_cast<__m256i>(words), bit_cast<__m256i>(order)));
#else
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  const Sixteen bytes = bit_cast<Sixteen>(words), numbers = bit_cast<Sixteen>(order);
#ifdef __clang__
  Sixteen result;
  for (int i = 0; i < 16; ++i) result[i] = bytes[numbers[i] % 16];
  return bit_cast<Ints>(result);
#else
  return bit_cast<Ints>(__builtin_shuffle(bytes, numbers));
#endif
#endif
}

// Lane i gets from[offsets[i]], where no offset exceeds `largest`. It may read two registers past that.
// Permuting whole registers is several times faster than a gather instruction while the offsets are close.
YK_INLINE Ints pick(const Pixel* from, const int32_t* offsets, int largest) {
#if defined(__AVX512F__)
  const Ints order = load_pixels(offsets);
  const auto window = [&](int first) YK_LAMBDA {
    return bit_cast<Ints>(_mm512_permutex2var_epi32(_mm512_loadu_si512(from + first),
                                                    bit_cast<__m512i>(order),
                                                    _mm512_loadu_si512(from + first + kLanes)));
  };
  Ints result = window(0);
  for (int first = 2 * kLanes; first <= largest; first += 2 * kLanes)
    result = order < first ? result : window(first);
  return result;
#elif defined(__AVX2__)
  const Ints order = load_pixels(offsets);
  Ints result = permute(load_pixels(from), order);
  for (int first = kLanes; first <= largest; first += kLanes)
    result = order < first ? result : permute(load_pixels(from + first), order);
  return result;
#else
  return Ints{from[offsets[0]], from[offsets[1]], from[offsets[2]], from[offsets[3]]};
#endif
}

inline void fill_pixels(Pixel* to, int64_t count, Pixel value) {
  for_each_vector(0, count,
                  [&](int64_t x, int lanes) YK_LAMBDA { store_lanes(to + x, Ints{} + value, lanes); });
}

}  // namespace yk::YK_ISA::warp
