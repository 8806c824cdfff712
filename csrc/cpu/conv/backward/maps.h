// The maps at both ends of a convolution's backward pass, with BatchNorm's backward pass fused into each.
#pragma once

#include "cpu/channel_sweep.h"
#include "cpu/conv/tiling.h"
#include "cpu/pair_products.h"

namespace yk::YK_ISA {

// The prologue. It computes the gradient at the convolution's output from the one at the activation's output,
// a register at a time, so that the former is never stored.
struct OutputGradReader {
  const OutputGrad& source;
  int64_t channels;
  Affine affine;

  explicit OutputGradReader(const OutputGrad& source)
      : source(source), channels(source.x.shape[1]), affine(source.norm, channels, source.count) {
    for (int64_t c = 0; c < channels; ++c)
      affine.read_gradients(c, source.grad_weight.as<float>(), source.grad_bias.as<float>());
  }

  // Calls body(c, gradient) for each register of channels, where gradient(pixel) is at the convolution's
  // output. Pixels are numbered through the whole batch.
  template <class Body>
  YK_INLINE void for_each_column(Body body) const {
    const Affine::Tables tables = affine.tables();
    with_map_type(source.x.dtype, [&](auto element) YK_LAMBDA {
      const FeatureMap<decltype(element)> x(source.x, true), grad_out(source.grad_out, true);
      for (int64_t c = 0; c < x.channels; c += kLanes) {
        const AffineLanes lanes = tables.from(c);
        specialize(source.norm.nonlinearity(), std::min<int64_t>(kLanes, x.channels - c),
                   [&](Activation activation, int count) YK_LAMBDA {
                     body(c, [&](int64_t pixel) YK_LAMBDA {
                       return lanes.backward(activation, load(x.data + pixel * x.pixel_step + c, count),
                                             load(grad_out.data + pixel * grad_out.pixel_step + c, count));
                     });
                   });
      }
    });
  }
};

// Some channels of one operand, and the epilogue of their dgrad. That adds the addend, stores the result, and
// takes the sums that the backward pass of the operand's own BatchNorm will need.
class InputPanel {
 public:
  const int64_t first, channels;  // among the weight's input channels
  const int columns;
  const InputGrad request;

  InputPanel(const Operand& operand, const InputGrad& whole, int64_t first_of_operand, int64_t offset,
             int64_t channels, int columns)
      : first(first_of_operand + offset),
        channels(channels),
        columns(columns),
        request{narrowed(whole.gradient, 1, offset, channels), narrowed(whole.addend, 1, offset, channels),
                narrowed(whole.grad_weight, 0, offset, channels),
                narrowed(whole.grad_bias, 0, offset, channels)},
        operands_{narrowed_operand(operand, offset, channels)},
        input_(operands_) {}

  InputPanel(const InputPanel&) = delete;

  const Input& input() const { return input_; }
  const Tensor& x() const { return operands_[0].x; }
  int64_t width() const { return columns * kLanes; }

  // Completes and stores the gradients of some pixels in a row, which `values` holds `width` apart.
  void finish(const float* values, int64_t pixel, int64_t pixels, TileSums<true>& sums) const {
    with_map_type(request.gradient.dtype,
                  [&](auto element) { finish_as<decltype(element)>(values, pixel, pixels, sums); });
  }

  // Adds up the sums that `finish` took in several parts of the map, whose totals lie `part_step` apart.
  void write_norm_gradients(const Totals* totals, int64_t parts, int64_t part_step) const {
    for (int64_t c = 0; request.grad_weight && c < channels; ++c) {
      Totals total{};
      for (int64_t part = 0; part < parts; ++part) total += totals[part * part_step + c];
      input_.affines[0].write_gradients(c, total.first, total.second, request.grad_weight.as<float>(),
                                        request.grad_bias.as<float>());
    }
  }

 private:
  template <class Map>
  void finish_as(const float* values, int64_t pixel, int64_t pixels, TileSums<true>& sums) const {
    const FeatureMap<Map> x(this->x(), true), out(request.gradient, true), addend(request.addend, true);
    const int64_t step = width();
    const bool takes_sums(request.grad_weight);
    const Activation own =
        takes_sums ? operands_[0].norm->nonlinearity() : Activation{ActivationKind::silu, 0};
    for (int64_t c = 0; c < channels; c += kLanes) {
      const AffineLanes lanes = takes_sums ? input_.affines[0].tables().from(c) : AffineLanes{};
      Vector first_sum{}, second_sum{};
      specialize(own, std::min<int64_t>(kLanes, channels - c),
                 [&](Activation activation, int count) YK_LAMBDA {
                   for (int64_t i = 0; i < pixels; ++i) {
                     Vector gradient = load(values + i * step + c);
                     if (addend.data) gradient += load(addend.at(0, c, pixel + i), count);
                     store_map(out.at(0, c, pixel + i), gradient, count);
                     if (!takes_sums) continue;
                     const auto [first_term, second_term] =
                         lanes.terms(activation, load(x.at(0, c, pixel + i), count), gradient);
                     first_sum += first_term, second_sum += second_term;
                   }
                 });
      sums.add(Place{0, c}, first_sum, second_sum);
    }
  }

  static Operand narrowed_operand(Operand operand, int64_t first, int64_t count) {
    operand.x = narrowed(operand.x, 1, first, count);
    operand.scale = 1;
    if (operand.norm) operand.norm = narrowed(*operand.norm, first, count);
    return operand;
  }

  const std::vector<Operand> operands_;
  const Input input_;
};

// Neighbouring windows overlap by `spill` pixels, whose gradients are summed here. Strips must come in order.
class Overlaps {
 public:
  static int64_t floats(int64_t window, int64_t spill, int64_t map_width, int64_t width) {
    return spill * (window + map_width) * width;
  }

  Overlaps(const InputPanel& panel, int64_t window, int64_t spill, float* memory)
      : panel_(panel),
        window_(window),
        spill_(spill),
        left_{memory, spill * panel.width(), panel.width()},
        above_{left_.at(window, 0), panel.input().width * panel.width(), panel.width()} {}

  // `strip` holds the sum of its own windows. Finishes the pixels that no later strip reaches, if `finishes`.
  void settle(const Window<float>& strip, const Region& region, bool is_last_row, bool is_last_column,
              bool finishes, TileSums<true>& sums) const {
    const Input& input = panel_.input();
    const int64_t complete = region.width - (is_last_column ? 0 : spill_), advance = window_ - spill_;
    const int64_t left = std::max<int64_t>(0, region.left),
                  pixels = std::min(input.width, region.left + complete) - left;
    for (int64_t y = 0; y < window_ && region.top + y < input.height; ++y) {
      if (region.left >= 0) add(strip.at(y, 0), left_.at(y, 0), spill_);
      if (!is_last_column) copy(left_.at(y, 0), strip.at(y, complete), spill_);
      float* const values = strip.at(y, left - region.left);
      if (y < spill_ && region.top >= 0 && finishes) add(values, above_.at(y, left), pixels);
      if (y >= advance && !is_last_row) {
        copy(above_.at(y - advance, left), values, pixels);
      } else if (finishes && region.top + y >= 0) {
        panel_.finish(values, (region.image * input.height + region.top + y) * input.width + left, pixels,
                      sums);
      }
    }
  }

 private:
  YK_INLINE void add(float* to, const float* from, int64_t pixels) const {
    for (int64_t i = 0, end = pixels * left_.pixel_step; i < end; i += kLanes)
      store(to + i, load(to + i) + load(from + i));
  }

  YK_INLINE void copy(float* to, const float* from, int64_t pixels) const {
    std::copy_n(from, pixels * left_.pixel_step, to);
  }

  const InputPanel& panel_;
  const int64_t window_, spill_;
  const Window<float> left_, above_;
};

}  // namespace yk::YK_ISA
