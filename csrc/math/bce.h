// Binary cross-entropy on a logit, with a weight on the positive term and an optional focal factor.
#pragma once

#include "math/elementary.h"

namespace yk {

template <class T>
struct Bce {
  T loss, gradient;
};

template <class T>
YK_INLINE Bce<T> bce_of(T logit, T target, float positive_weight, float focal_gamma) {
  // p and 1 - p both come from e^-|x|, so neither loses its digits to a subtraction.
  const T small = exponential(-absolute(logit));
  const T likelier = 1.0f / (1.0f + small), rarer = small * likelier;
  const T p = logit > 0.0f ? likelier : rarer, not_p = logit > 0.0f ? rarer : likelier;
  const T positive = positive_weight * target, negative = 1.0f - target;
  T loss = (positive + negative) * log_one_plus(small) + (logit > 0.0f ? negative : -positive) * logit;
  T gradient = negative * p - positive * not_p;

  if (focal_gamma > 0) {
    const T miss = maximum(splat<T>(1e-30f), target * not_p + negative * p);  // 1 - p_t
    const T factor = (0.25f * target + 0.75f * negative) * exponential(focal_gamma * logarithm(miss));
    const T d_miss = (negative - target) * p * not_p;
    gradient = factor * (gradient + loss * focal_gamma * (d_miss / miss));
    loss *= factor;
  }
  return {loss, gradient + nan_if_nan(logit)};
}

}  // namespace yk
