// BatchNorm, activation and residual. Each direction is a reduction over the map, a little arithmetic per
// channel, and a second sweep that writes the result. The activation is recomputed, never stored.
#include "cpu/affine.h"
#include "cpu/channel_sweep.h"
#include "cpu/memory.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

// The variance is summed about a value near each channel's mean, so that it does not cancel. That is the
// median of three scattered samples, since any one, such as a padded corner, may be an outlier.
template <class Element>
std::vector<float> typical_values(const FeatureMap<Element>& x, int64_t swept_channels) {
  std::vector<float> values(swept_channels + kLanes);
  auto sample = [&](double image, double pixel) { return x.at(image * x.images, 0, pixel * x.pixels); };
  const Element *first = sample(0.17, 0.618), *second = sample(0.51, 0.2718), *third = sample(0.83, 0.4142);
  for (int64_t c = 0, offset = 0; c < x.channels; ++c, offset += x.channel_step) {
    const float a = read(first + offset), b = read(second + offset);
    values[c] = maximum(minimum(a, b), minimum(maximum(a, b), read(third + offset)));
  }
  for (int64_t c = x.channels; c < swept_channels; ++c) values[c] = values[c - x.channels];
  return values;
}

// A function from a place in the tile to its channels' lanes.
template <bool ChannelsLast>
YK_INLINE auto lanes_of(const Affine& affine, const Tile& tile) {
  if constexpr (ChannelsLast) {
    return [tables = affine.tables()](const Place& place) YK_LAMBDA { return tables.from(place.channel); };
  } else {
    return [lanes = affine.tables().only(tile.channel)](const Place&) YK_LAMBDA { return lanes; };
  }
}

template <class Element, bool ChannelsLast>
void forward(const Tensor& x_tensor, const Tensor& residual_tensor, const Tensor& out_tensor,
             const Normalization& norm, const std::optional<RunningStatistics>& running) {
  using Sweep = ChannelSweep<ChannelsLast>;
  const FeatureMap<Element> x(x_tensor, ChannelsLast), residual(residual_tensor, ChannelsLast),
      out(out_tensor, ChannelsLast);
  Sweep sweep(x.images, x.channels, x.pixels, x.is_dense() && residual.is_dense() && out.is_dense());
  Affine affine(sweep.channels());
  const Writer writer(out_tensor, out.run(), out.data != x.data);
  const std::vector<float> pivots = running ? typical_values(x, sweep.channels()) : std::vector<float>();

  auto reduce = [&](const Tile& tile, TileSums<ChannelsLast>& sums) {
    const auto pivot = Sweep::table(pivots, tile);
    sweep.for_each(tile, [=, &sums](const Place& place) YK_LAMBDA {
      const Vector difference = Sweep::mask(place.load(x) - pivot(place), place);
      sums.add(place, difference, difference * difference);
    });
  };
  auto finish = [&](int64_t c, Totals totals) {
    if (c >= x.channels) return affine.copy(c - x.channels, c);
    if (running) {
      const double count = x.images * x.pixels, offset = totals.first / count;
      record_statistics(norm, *running, c, pivots[c] + offset, totals.second / count - offset * offset,
                        count);
    }
    affine.set(norm, c);
  };
  auto write = [&](const Tile& tile) {
    const auto lanes = lanes_of<ChannelsLast>(affine, tile);
    specialize(norm.nonlinearity(), [&](Activation activation) YK_LAMBDA {
      sweep.for_each(tile, [=](const Place& place) YK_LAMBDA {
        Vector y = lanes(place).forward(activation, place.load(x));
        if (residual.data) y += place.load(residual);
        writer.store(place.in(out), y, place.count);
      });
    });
    writer.finish();
  };
  sweep.run(running.has_value(), reduce, finish, out.data != nullptr, write);
  if (running) count_batch(*running);
}

template <class Element, bool ChannelsLast>
void backward(const Tensor& x_tensor, const Tensor& grad_out_tensor, const Tensor& grad_x_tensor,
              const Normalization& norm, bool reduces, float* grad_weight, float* grad_bias, int64_t count) {
  using Sweep = ChannelSweep<ChannelsLast>;
  const FeatureMap<Element> x(x_tensor, ChannelsLast), grad_out(grad_out_tensor, ChannelsLast),
      grad_x(grad_x_tensor, ChannelsLast);
  Sweep sweep(x.images, x.channels, x.pixels, x.is_dense() && grad_out.is_dense() && grad_x.is_dense());
  Affine affine(sweep.channels(), count);
  for (int64_t c = 0; c < sweep.channels(); ++c)
    c < x.channels ? affine.set(norm, c) : affine.copy(c - x.channels, c);
  const Writer writer(grad_x_tensor, grad_x.run());

  // While the maps fit in the cache, the activation's derivative is most of the work. The first sweep then
  // leaves its result in `grad_x` for the second.
  constexpr int64_t kCachedBytes = 4 << 20;
  const bool keeps_derivative =
      std::is_same_v<Element, float> && reduces && grad_x.data && grad_x_tensor.bytes() < kCachedBytes;

  // Calls use(place, its lanes, the activation) over a tile.
  auto for_each_place = [&](const Tile& tile, auto use) YK_LAMBDA {
    const auto lanes = lanes_of<ChannelsLast>(affine, tile);
    specialize(norm.nonlinearity(), [&](Activation activation) YK_LAMBDA {
      sweep.for_each(tile, [=](const Place& place) YK_LAMBDA { use(place, lanes(place), activation); });
    });
  };
  auto reduce = [&](const Tile& tile, TileSums<ChannelsLast>& sums) {
    for_each_place(
        tile, [=, &sums](const Place& place, const AffineLanes& lanes, Activation activation) YK_LAMBDA {
          const auto [first, second] = lanes.terms(activation, place.load(x), place.load(grad_out));
          if (keeps_derivative) store(place.in(grad_x), first, place.count);
          sums.add(place, Sweep::mask(first, place), Sweep::mask(second, place));
        });
  };
  auto finish = [&](int64_t c, Totals totals) {
    if (c >= x.channels) return affine.copy(c - x.channels, c);
    if (reduces) affine.write_gradients(c, totals.first, totals.second, grad_weight, grad_bias);
    affine.read_gradients(c, grad_weight, grad_bias);
  };
  auto write = [&](const Tile& tile) {
    if (keeps_derivative) {
      return sweep.for_each(
          tile, [=, lanes = lanes_of<ChannelsLast>(affine, tile)](const Place& place) YK_LAMBDA {
            store(place.in(grad_x),
                  lanes(place).backward({ActivationKind::none, 0}, place.load(x), place.load(grad_x)),
                  place.count);
          });
    }
    for_each_place(tile, [=](const Place& place, const AffineLanes& lanes, Activation activation) YK_LAMBDA {
      writer.store(place.in(grad_x), lanes.backward(activation, place.load(x), place.load(grad_out)),
                   place.count);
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
