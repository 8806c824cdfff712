// BatchNorm, activation and residual. Each direction is a reduction over the map, a little arithmetic per
// channel, and a second sweep that writes the result. The activation is recomputed, never stored.
#include <cmath>

#include "cpu/activation.h"
#include "cpu/channel_sweep.h"
#include "cpu/memory.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

// z = (x - mean) * scale + bias. Folding the mean into the bias would cancel when it dwarfs the spread.
struct Affine {
  std::vector<float> mean, scale, bias, inverse_deviation;

  explicit Affine(int64_t channels)
      : mean(channels + kLanes), scale(mean), bias(mean), inverse_deviation(mean) {}

  void set(const Normalization& norm, int64_t c) {
    mean[c] = norm.mean ? norm.mean.get(c) : 0.0f;
    inverse_deviation[c] = norm.variance ? 1 / std::sqrt(norm.variance.get(c) + norm.epsilon) : 1.0f;
    scale[c] = (norm.weight ? norm.weight.get(c) : 1.0f) * inverse_deviation[c];
    bias[c] = norm.bias ? norm.bias.get(c) : 0.0f;
  }
};

// The variance is summed about a value near each channel's mean, so that it does not cancel. That is the
// median of three scattered samples, since any one, such as a padded corner, may be an outlier.
template <class Element>
std::vector<float> typical_values(const FeatureMap<Element>& x) {
  std::vector<float> values(x.channels + kLanes);
  auto sample = [&](double image, double pixel) { return x.at(image * x.images, 0, pixel * x.pixels); };
  const Element *first = sample(0.17, 0.618), *second = sample(0.51, 0.2718), *third = sample(0.83, 0.4142);
  for (int64_t c = 0, offset = 0; c < x.channels; ++c, offset += x.channel_step) {
    const float a = read(first + offset), b = read(second + offset);
    values[c] = maximum(minimum(a, b), minimum(maximum(a, b), read(third + offset)));
  }
  return values;
}

void blend(const Tensor& running, int64_t c, double value, double momentum) {
  if (running) running.set(c, (1 - momentum) * running.get(c) + momentum * value);
}

template <class Element, bool ChannelsLast>
void forward(const Tensor& x_tensor, const Tensor& residual_tensor, const Tensor& out_tensor,
             const Normalization& norm, const std::optional<RunningStatistics>& running) {
  using Sweep = ChannelSweep<ChannelsLast>;
  const FeatureMap<Element> x(x_tensor, ChannelsLast), residual(residual_tensor, ChannelsLast),
      out(out_tensor, ChannelsLast);
  Sweep sweep(x.images, x.channels, x.pixels);
  Affine affine(x.channels);
  const Writer writer(out_tensor, out.run(), out.data != x.data);
  const std::vector<float> pivots = running ? typical_values(x) : std::vector<float>();

  auto reduce = [&](const Tile& tile, TileSums<ChannelsLast>& sums) {
    const auto pivot = Sweep::table(pivots, tile);
    sweep.for_each(tile, [=, &sums](const Place& place) YK_LAMBDA {
      const Vector difference = Sweep::mask(place.load(x) - pivot(place), place);
      sums.add(place, difference, difference * difference);
    });
  };
  auto finish = [&](int64_t c, Totals totals) {
    if (running) {
      const double count = x.images * x.pixels, offset = totals.first / count;
      const double mean = pivots[c] + offset;
      const double variance = maximum(0.0, totals.second / count - offset * offset);
      norm.mean.set(c, mean);
      norm.variance.set(c, variance);
      blend(running->mean, c, mean, running->momentum);
      blend(running->variance, c, variance * count / (count - 1), running->momentum);
    }
    affine.set(norm, c);
  };
  auto write = [&](const Tile& tile) {
    const auto mean = Sweep::table(affine.mean, tile), scale = Sweep::table(affine.scale, tile),
               bias = Sweep::table(affine.bias, tile);
    specialize(norm.activation, [&](Activation activation) YK_LAMBDA {
      sweep.for_each(tile, [=](const Place& place) YK_LAMBDA {
        Vector y = activate(activation, (place.load(x) - mean(place)) * scale(place) + bias(place));
        if (residual.data) y += place.load(residual);
        writer.store(place.in(out), y, place.count);
      });
    });
    writer.finish();
  };
  sweep.run(running.has_value(), reduce, finish, out.data != nullptr, write);
  if (running && running->batches) ++*running->batches.as<int64_t>();
}

// With g the gradient at z and x^ the normalised x: grad_x = scale * (g - mean(g) - x^ mean(g x^)).
template <class Element, bool ChannelsLast>
void backward(const Tensor& x_tensor, const Tensor& grad_out_tensor, const Tensor& grad_x_tensor,
              const Normalization& norm, bool reduces, float* grad_weight, float* grad_bias, int64_t count) {
  using Sweep = ChannelSweep<ChannelsLast>;
  const FeatureMap<Element> x(x_tensor, ChannelsLast), grad_out(grad_out_tensor, ChannelsLast),
      grad_x(grad_x_tensor, ChannelsLast);
  Sweep sweep(x.images, x.channels, x.pixels);
  Affine affine(x.channels);
  for (int64_t c = 0; c < x.channels; ++c) affine.set(norm, c);
  std::vector<float> offsets(x.channels + kLanes), slopes(offsets);
  const Writer writer(grad_x_tensor, grad_x.run());

  // Calls use(place, x - mean, g) over a tile.
  auto for_each_gradient = [&](const Tile& tile, auto use) YK_LAMBDA {
    const auto mean = Sweep::table(affine.mean, tile), scale = Sweep::table(affine.scale, tile),
               bias = Sweep::table(affine.bias, tile);
    specialize(norm.activation, [&](Activation activation) YK_LAMBDA {
      sweep.for_each(tile, [=](const Place& place) YK_LAMBDA {
        const Vector centred = place.load(x) - mean(place);
        const Vector z = centred * scale(place) + bias(place);
        use(place, centred, activate_backward(activation, z, place.load(grad_out)));
      });
    });
  };
  auto reduce = [&](const Tile& tile, TileSums<ChannelsLast>& sums) {
    for_each_gradient(tile, [&sums](const Place& place, Vector centred, Vector g) YK_LAMBDA {
      sums.add(place, Sweep::mask(g, place), Sweep::mask(g * centred, place));
    });
  };
  auto finish = [&](int64_t c, Totals totals) {
    if (reduces) {
      grad_bias[c] = totals.first;
      grad_weight[c] = totals.second * affine.inverse_deviation[c];
    }
    if (count > 0) {
      offsets[c] = grad_bias[c] / count;
      slopes[c] = grad_weight[c] / count * affine.inverse_deviation[c];
    }
  };
  auto write = [&](const Tile& tile) {
    const auto scale = Sweep::table(affine.scale, tile), offset = Sweep::table(offsets, tile),
               slope = Sweep::table(slopes, tile);
    for_each_gradient(tile, [=](const Place& place, Vector centred, Vector g) YK_LAMBDA {
      if (count > 0) g -= offset(place) + centred * slope(place);
      writer.store(place.in(grad_x), g * scale(place), place.count);
    });
    writer.finish();
  };
  sweep.run(reduces, reduce, finish, grad_x.data != nullptr, write);
}

}  // namespace

void batch_norm_forward(const Tensor& x, const Tensor& residual, const Tensor& out, bool channels_last,
                        const Normalization& norm, const std::optional<RunningStatistics>& running) {
  with_element_type(x.dtype, [&](auto element) {
    using Element = decltype(element);
    (channels_last ? forward<Element, true> : forward<Element, false>)(x, residual, out, norm, running);
  });
}

void batch_norm_backward(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x, bool channels_last,
                         const Normalization& norm, bool reduce, const Tensor& grad_weight,
                         const Tensor& grad_bias, int64_t count) {
  with_element_type(x.dtype, [&](auto element) {
    using Element = decltype(element);
    (channels_last ? backward<Element, true> : backward<Element, false>)(x, grad_out, grad_x, norm, reduce,
                                                                         grad_weight.as<float>(),
                                                                         grad_bias.as<float>(), count);
  });
}

}  // namespace yk::YK_ISA
