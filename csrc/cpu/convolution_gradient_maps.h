// The maps at both ends of a convolution's backward pass, with BatchNorm's backward pass folded into each.
#pragma once

#include "convolution_training.h"
#include "cpu/channel_sweep.h"
#include "cpu/convolution_blocks.h"

namespace yk::YK_ISA {

// Some of the convolution's output channels. Their gradient is never written out.
struct IncomingShare {
  const Incoming& incoming;
  FeatureMap<float> x, grad_out;
  Affine affine;

  explicit IncomingShare(const Incoming& incoming)
      : incoming(incoming),
        x(incoming.x, true),
        grad_out(incoming.grad_out, true),
        affine(incoming.norm, x.channels, incoming.count) {
    for (int64_t c = 0; c < x.channels; ++c)
      affine.read_gradients(c, incoming.grad_weight.as<float>(), incoming.grad_bias.as<float>());
  }

  // Calls body(c, gradient) for each register of channels, where gradient(pixel) is at the convolution's
  // output. Pixels are numbered through the whole batch.
  template <class Body>
  YK_INLINE void for_each_column(Body body) const {
    const Affine::Tables tables = affine.tables();
    const FeatureMap<float> x = this->x, grad_out = this->grad_out;
    for (int64_t c = 0; c < x.channels; c += kLanes) {
      const AffineLanes lanes = tables.from(c);
      specialize(incoming.norm.activation, std::min<int64_t>(kLanes, x.channels - c),
                 [&](Activation activation, int count) YK_LAMBDA {
                   body(c, [&](int64_t pixel) YK_LAMBDA {
                     return lanes.backward(activation, load(x.data + pixel * x.pixel_step + c, count),
                                           load(grad_out.data + pixel * grad_out.pixel_step + c, count));
                   });
                 });
    }
  }
};

// As many of one operand's channels as are multiplied at once, and what becomes of their gradient.
class OutgoingPanel {
 public:
  const int64_t first, channels;  // among the weight's input channels
  const int columns;
  const Outgoing outgoing;

  OutgoingPanel(const Operand& operand, const Outgoing& whole, int64_t first_of_operand, int64_t offset,
                int64_t channels, int columns)
      : first(first_of_operand + offset),
        channels(channels),
        columns(columns),
        outgoing{narrowed(whole.gradient, 1, offset, channels), narrowed(whole.addend, 1, offset, channels),
                 narrowed(whole.grad_weight, 0, offset, channels),
                 narrowed(whole.grad_bias, 0, offset, channels)},
        operands_{narrowed_operand(operand, offset, channels)},
        input_(operands_) {}

  OutgoingPanel(const OutgoingPanel&) = delete;

  const Input& input() const { return input_; }
  const Tensor& x() const { return operands_[0].x; }
  int64_t width() const { return columns * kLanes; }

  // Completes and stores the gradients of some pixels in a row, which `values` holds `width` apart.
  void finish(const float* values, int64_t pixel, int64_t pixels, TileSums<true>& sums) const {
    const FeatureMap<float> x(this->x(), true), out(outgoing.gradient, true), addend(outgoing.addend, true);
    const int64_t step = width();
    const bool takes_sums(outgoing.grad_weight);
    const Activation own = takes_sums ? operands_[0].norm->activation : Activation{ActivationKind::silu, 0};
    for (int64_t c = 0; c < channels; c += kLanes) {
      const AffineLanes lanes = takes_sums ? input_.affines[0].tables().from(c) : AffineLanes{};
      Vector first_sum{}, second_sum{};
      specialize(own, std::min<int64_t>(kLanes, channels - c),
                 [&](Activation activation, int count) YK_LAMBDA {
                   for (int64_t i = 0; i < pixels; ++i) {
                     Vector gradient = load(values + i * step + c);
                     if (addend.data) gradient += load(addend.at(0, c, pixel + i), count);
                     store(out.at(0, c, pixel + i), gradient, count);
                     if (!takes_sums) continue;
                     const auto [first_term, second_term] =
                         lanes.terms(activation, load(x.at(0, c, pixel + i), count), gradient);
                     first_sum += first_term, second_sum += second_term;
                   }
                 });
      sums.add(Place{0, c}, first_sum, second_sum);
    }
  }

  void write_norm_gradients(int64_t c, Totals totals) const {
    input_.affines[0].write_gradients(c, totals.first, totals.second, outgoing.grad_weight.as<float>(),
                                      outgoing.grad_bias.as<float>());
  }

 private:
  static Operand narrowed_operand(Operand operand, int64_t first, int64_t count) {
    operand.x = narrowed(operand.x, 1, first, count);
    operand.scale = 1;
    if (auto& norm = operand.norm) {
      for (Tensor* tensor : {&norm->weight, &norm->bias, &norm->mean, &norm->variance})
        *tensor = narrowed(*tensor, 0, first, count);
    }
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

  Overlaps(const OutgoingPanel& panel, int64_t window, int64_t spill, float* memory)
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

  const OutgoingPanel& panel_;
  const int64_t window_, spill_;
  const Window<float> left_, above_;
};

}  // namespace yk::YK_ISA
