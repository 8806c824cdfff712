// The activations that follow BatchNorm, with PyTorch's choices at the kinks.
#pragma once

#include "cpu/vector.h"
#include "math/activation.h"

namespace yk::YK_ISA {

// 1 + e^-z. A training step evaluates this three times per element, and it bounds any layer that fits in
// the cache, so it is leaner than math/elementary.h: within 2e-7, plus the effect of one rounding of z.
YK_INLINE Vector sigmoid_denominator(Vector z) {
  constexpr float kMinusLog2E = -1.44269504f;
#ifdef __AVX512F__
  // 2^t = 2^floor(t) * 2^(i / 32) * 2^rest. Rounding t down to 32nds leaves i in the sum's low bits.
  alignas(64) static constexpr float kPowers[32] = {
      1.00000000f, 1.02189715f, 1.04427378f, 1.06714040f, 1.09050773f, 1.11438674f, 1.13878863f, 1.16372486f,
      1.18920712f, 1.21524736f, 1.24185781f, 1.26905096f, 1.29683955f, 1.32523664f, 1.35425555f, 1.38390988f,
      1.41421356f, 1.44518081f, 1.47682615f, 1.50916443f, 1.54221083f, 1.57598085f, 1.61049033f, 1.64575548f,
      1.68179283f, 1.71861930f, 1.75625216f, 1.79470908f, 1.83400809f, 1.87416763f, 1.91520656f, 1.95714412f};
  constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  const Vector t = z * kMinusLog2E, rest = _mm512_reduce_ps(t, 5 << 4 | kDown);
  const __m512i i = bit_cast<__m512i>(_mm512_add_round_ps(t, splat<Vector>(kRounder / 32), kDown));
  const Vector power = _mm512_scalef_ps(_mm512_permutex2var_ps(load(kPowers), i, load(kPowers + 16)), t);
  return 1.0f + power * polynomial(rest, 1.0f, 0.69312373f, 0.24265270f);
#else
  const Vector t = smaller(splat<Vector>(128.0f), larger(splat<Vector>(-127.0f), z * kMinusLog2E));
  const Vector biased = t + (kRounder + 127), rest = t - (biased - (kRounder + 127));
  using Unsigned = uint32_t __attribute__((vector_size(sizeof(Vector))));
  const Vector power = bit_cast<Vector>(bit_cast<Unsigned>(biased) << 23);
  return 1.0f +
         power * polynomial(rest, 1.0f, 0.69314700f, 0.24022242f, 0.05550734f, 0.00967151f, 0.00132647f);
#endif
}

YK_INLINE Vector activate(Activation activation, Vector z) {
  const auto [kind, negative_slope] = activation;
  if (kind == ActivationKind::silu) return z / sigmoid_denominator(z);
  if (kind == ActivationKind::leaky_relu) return z > 0.0f ? z : z * negative_slope;
  if (kind == ActivationKind::relu) return maximum(Vector{}, z);
  if (kind == ActivationKind::hardswish) return z * clamp(z + 3.0f, 0.0f, 6.0f) * (1 / 6.0f);
  return z;
}

// The gradient at the input z, from the gradient at the output.
YK_INLINE Vector activate_backward(Activation activation, Vector z, Vector gradient) {
  const auto [kind, negative_slope] = activation;
  if (kind == ActivationKind::silu) {
    const Vector s = 1.0f / sigmoid_denominator(z);
    return gradient * s * (1.0f + z * (1.0f - s));
  }
  if (kind == ActivationKind::leaky_relu) return z > 0.0f ? gradient : gradient * negative_slope;
  if (kind == ActivationKind::relu) return z <= 0.0f ? Vector{} : gradient;
  if (kind == ActivationKind::hardswish) {
    return z <= -3.0f ? Vector{} : z >= 3.0f ? gradient : gradient * (z * (1 / 3.0f) + 0.5f);
  }
  return gradient;
}

// Calls body(activation), giving SiLU a copy of the body in which the kind is a constant.
template <class Body>
YK_INLINE void specialize(Activation activation, Body body) {
  activation.kind == ActivationKind::silu ? body(Activation{ActivationKind::silu, 0}) : body(activation);
}

// Calls body(activation, count), with a copy of the body for whole registers with SiLU.
template <class Body>
YK_INLINE void specialize(Activation activation, int count, Body body) {
  if (count == kLanes && activation.kind == ActivationKind::silu)
    return body(Activation{ActivationKind::silu, 0}, kLanes);
  body(activation, count);
}

}  // namespace yk::YK_ISA
