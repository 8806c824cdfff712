// BatchNorm's arithmetic on one register, and the per-channel tables that it reads.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/activation.h"
#include "normalization.h"

namespace yk::YK_ISA {

// z = (x - mean) * scale + bias. Folding the mean into the bias would cancel when it dwarfs the spread.
// With g the gradient at z and x^ the normalised x: grad_x = scale * (g - mean(g) - x^ mean(g x^)).
struct AffineLanes {
  Vector mean, scale, bias, offset, slope;
  bool has_batch_stats;  // whether the mean and variance depend on x

  YK_INLINE Vector forward(Activation activation, Vector x) const {
    return activate(activation, (x - mean) * scale + bias);
  }

  // What the gradients of the bias and the weight sum: g, and g * (x - mean).
  YK_INLINE std::pair<Vector, Vector> terms(Activation activation, Vector x, Vector grad_out) const {
    const Vector g = activate_backward(activation, (x - mean) * scale + bias, grad_out);
    return {g, g * (x - mean)};
  }

  YK_INLINE Vector backward(Activation activation, Vector x, Vector grad_out) const {
    Vector g = terms(activation, x, grad_out).first;
    if (has_batch_stats) g -= offset + (x - mean) * slope;
    return g * scale;
  }
};

class Affine {
 public:
  // Unlike a std::vector's, a copy of this stays in registers across stores.
  struct Tables {
    const float* values;
    int64_t step;
    bool has_batch_stats;

    // The channels from `c` on, one in each lane.
    YK_INLINE AffineLanes from(int64_t c) const {
      return lanes([&](int table) YK_LAMBDA { return load(values + table * step + c); });
    }
    YK_INLINE AffineLanes only(int64_t c) const {
      return lanes([&](int table) YK_LAMBDA { return splat<Vector>(values[table * step + c]); });
    }

    template <class Read>
    YK_INLINE AffineLanes lanes(Read read) const {
      return {read(kMean), read(kScale), read(kBias), read(kOffset), read(kSlope), has_batch_stats};
    }
  };

  // `count` is how many values per channel gave the mean and variance, where a gradient needs to know.
  explicit Affine(int64_t channels, int64_t count = 0)
      : step_(ceil_div(channels, kLanes)), count_(count), values_(kTables * step_) {}

  Affine(const Normalization& norm, int64_t channels, int64_t count = 0) : Affine(channels, count) {
    for (int64_t c = 0; c < channels; ++c) set(norm, c);
  }

  void set(const Normalization& norm, int64_t c) {
    at(kMean, c) = norm.mean ? norm.mean.get(c) : 0.0f;
    at(kInverseDeviation, c) = norm.variance ? 1 / std::sqrt(norm.variance.get(c) + norm.epsilon) : 1.0f;
    at(kScale, c) = (norm.weight ? norm.weight.get(c) : 1.0f) * inverse_deviation(c);
    at(kBias, c) = norm.bias ? norm.bias.get(c) : 0.0f;
  }

  void copy(int64_t from, int64_t to) {
    for (int table = 0; table < kTables; ++table) at(table, to) = at(table, from);
  }

  // From the totals of `terms`.
  void write_gradients(int64_t c, double first, double second, float* grad_weight, float* grad_bias) const {
    grad_bias[c] = first;
    grad_weight[c] = second * inverse_deviation(c);
  }

  void read_gradients(int64_t c, const float* grad_weight, const float* grad_bias) {
    if (count_ == 0) return;
    at(kOffset, c) = grad_bias[c] / count_;
    at(kSlope, c) = grad_weight[c] / count_ * inverse_deviation(c);
  }

  Tables tables() const {
    return {reinterpret_cast<const float*>(values_.data()), step_ * kLanes, count_ > 0};
  }

 private:
  enum { kMean, kScale, kBias, kOffset, kSlope, kInverseDeviation, kTables };

  float& at(int table, int64_t c) { return reinterpret_cast<float*>(&values_[table * step_])[c]; }
  float inverse_deviation(int64_t c) const { return tables().values[kInverseDeviation * step_ * kLanes + c]; }

  int64_t step_, count_;
  std::vector<Vector> values_;
};

// The forward pass of AffineLanes as one multiply-add, z = x * scale + shift, for a convolution's epilogue.
struct FoldedAffine {
  Vector scale, shift;

  // For `count` channels from `first` on.
  FoldedAffine(const Normalization& norm, int64_t first, int count) {
    auto values = [&](const Tensor& tensor, float absent) {
      Vector lanes = splat<Vector>(absent);
      if (!tensor) return lanes;
      with_element_type(tensor.dtype,
                        [&](auto element) { lanes = load(tensor.as<decltype(element)>() + first, count); });
      return lanes;
    };
    scale = values(norm.weight, 1);
    if (norm.variance) {
      const Vector variance = values(norm.variance, 1) + norm.epsilon;
      for (int lane = 0; lane < count; ++lane) scale[lane] /= std::sqrt(variance[lane]);
    }
    shift = values(norm.bias, 0) - values(norm.mean, 0) * scale;
  }

  YK_INLINE Vector forward(Activation activation, Vector x) const {
    return activate(activation, x * scale + shift);
  }
};

// Sets a channel's mean and variance to the batch's, and blends them into the running ones.
inline void record_statistics(const Normalization& norm, const RunningStatistics& running, int64_t c,
                              double mean, double variance, double count) {
  auto blend = [&, momentum = double{running.momentum}](const Tensor& values, double value) {
    if (values) values.set(c, (1 - momentum) * values.get(c) + momentum * value);
  };
  variance = maximum(0.0, variance);
  norm.mean.set(c, mean);
  norm.variance.set(c, variance);
  blend(running.mean, mean);
  blend(running.variance, variance * count / (count - 1));
}

inline void count_batch(const RunningStatistics& running) {
  if (running.batches) ++*running.batches.as<int64_t>();
}

}  // namespace yk::YK_ISA
