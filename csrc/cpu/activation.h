// The activations that follow BatchNorm, with PyTorch's choices at the kinks.
#pragma once

#include "cpu/vector.h"
#include "math/activation.h"

namespace yk::YK_ISA {

constexpr float kLog2E = 1.44269504f;

// 2^t, within 2e-7. A training step evaluates this three times per element, which bounds any layer that fits
// in the cache, so it is leaner than the exponential of math/elementary.h.
YK_INLINE Vector power_of_two(Vector t) {
#ifdef __AVX512F__
  // 2^t = 2^floor(t) * 2^(i / 32) * 2^rest. Rounding t down to 32nds leaves i in the sum's low bits.
  alignas(64) static constexpr float kPowers[32] = {
      1.00000000f, 1.02189715f, 1.04427378f, 1.06714040f, 1.09050773f, 1.11438674f, 1.13878863f, 1.16372486f,
      1.18920712f, 1.21524736f, 1.24185781f, 1.26905096f, 1.29683955f, 1.32523664f, 1.35425555f, 1.38390988f,
      1.41421356f, 1.44518081f, 1.47682615f, 1.50916443f, 1.54221083f, 1.57598085f, 1.61049033f, 1.64575548f,
      1.68179283f, 1.71861930f, 1.75625216f, 1.79470908f, 1.83400809f, 1.87416763f, 1.91520656f, 1.95714412f};
  constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  const Vector rest = _mm512_reduce_ps(t, 5 << 4 | kDown);
  const __m512i i = bit_cast<__m512i>(_mm512_add_round_ps(t, splat<Vector>(kRounder / 32), kDown));
  const Vector power = _mm512_scalef_ps(_mm512_permutex2var_ps(load(kPowers), i, load(kPowers + 16)), t);
  return power * polynomial(rest, 1.0f, 0.69312373f, 0.24265270f);
#else
  t = smaller(splat<Vector>(128.0f), larger(splat<Vector>(-127.0f), t));
  const Vector biased = t + (kRounder + 127), rest = t - (biased - (kRounder + 127));
  using Unsigned = uint32_t __attribute__((vector_size(sizeof(Vector))));
  const Vector power = bit_cast<Vector>(bit_cast<Unsigned>(biased) << 23);
  return power * polynomial(rest, 1.0f, 0.69314700f, 0.24022242f, 0.05550734f, 0.00967151f, 0.00132647f);
#endif
}

YK_INLINE Vector sigmoid_denominator(Vector z) { return 1.0f + power_of_two(z * -kLog2E); }

// Each of these gives an activation's value and derivative at z. The compiler drops the one that is unused.
struct Curve {
  Vector value, slope;
};

// z tanh(ln(1 + e)) with e = e^z, which is z n / (n + 2) with n = e (e + 2).
YK_INLINE Curve mish(Vector z) {
  const Vector bounded = smaller(splat<Vector>(20.0f), z);  // tanh is 1 from here on, and n would overflow
  const Vector e = power_of_two(bounded * kLog2E), n = e * (e + 2.0f), inverse = 1.0f / (n + 2.0f);
  return {z * (n / (n + 2.0f)),
          inverse * (n + bounded * e * inverse * (4.0f * e + 4.0f)) + nan_unless_finite(z)};
}

// z P(z), where P is the normal distribution function. Its tail is P(-|z|) = e^(-z^2 / 2) t p(t), with
// t = 1 / (1 + 5 |z| / 16) and a polynomial p that is a minimax fit on |z| < 13, within 2e-7 (relative).
YK_INLINE Curve gelu(Vector z) {
  const Vector bell = power_of_two(z * z * (-kLog2E / 2)), t = 1.0f / (1.0f + 0.3125f * absolute(z));
  const Vector tail = bell * t *
                      polynomial(t, 0.124666357f, 0.124845399f, 0.110013045f, 0.104341557f, -0.00262678465f,
                                 0.138401624f, -0.134720829f, 0.0350797295f);
  const Vector probability = z < 0.0f ? tail : 1.0f - tail;
  return {z * probability, probability + z * bell * 0.398942280f};  // 1 / sqrt(2 pi)
}

// z (1 + tanh(u)) / 2 with u = sqrt(2 / pi) (z + 0.044715 z^3), which is z sigmoid(2 u).
YK_INLINE Curve gelu_tanh(Vector z) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  auto decay = [](Vector x) YK_LAMBDA {
    return power_of_two(x * polynomial(x * x, -kLog2E * kLinear, -kLog2E * kCubic));
  };
  const Vector bounded = clamp(z, -9.5f, 9.5f), e = decay(bounded), s = 1.0f / (1.0f + e);  // so e is finite
  return {
      z / (1.0f + decay(z)),
      s + bounded * s * (e * s) * polynomial(bounded * bounded, kLinear, 3 * kCubic) + nan_unless_finite(z)};
}

// The long formulas are called and not inlined, so that adding one adds no code to any kernel.
// The function is static, which tells the compiler what registers a call leaves alone.
template <Vector Curve::* kPart>
static __attribute__((noinline, const)) Vector evaluate(ActivationKind kind, Vector z) {
  if (kind == ActivationKind::mish) return mish(z).*kPart;
  return kind == ActivationKind::gelu ? gelu(z).*kPart : gelu_tanh(z).*kPart;
}

YK_INLINE Vector activate(Activation activation, Vector z) {
  const auto [kind, negative_slope] = activation;
  if (kind == ActivationKind::silu) return z / sigmoid_denominator(z);
  if (kind == ActivationKind::leaky_relu) return z > 0.0f ? z : z * negative_slope;
  if (kind == ActivationKind::relu) return maximum(Vector{}, z);
  if (kind == ActivationKind::hardswish) return z * clamp(z + 3.0f, 0.0f, 6.0f) * (1 / 6.0f);
  if (kind == ActivationKind::relu6) return clamp(z, 0.0f, 6.0f);
  return kind == ActivationKind::none ? z : evaluate<&Curve::value>(kind, z);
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
  if (kind == ActivationKind::relu6) return z <= 0.0f ? Vector{} : z >= 6.0f ? Vector{} : gradient;
  return kind == ActivationKind::none ? gradient : gradient * evaluate<&Curve::slope>(kind, z);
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
