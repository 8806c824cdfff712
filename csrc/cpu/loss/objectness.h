// The dense part of math/head_loss.h: sweeps over a run of one image's pixels, bound by memory. Lanes hold
// channels where the features are channels-last, and pixels where they are planar.
#pragma once

#include "cpu/memory.h"
#include "cpu/shuffles.h"
#include "cpu/vector.h"
#include "math/head_loss.h"

namespace yk::YK_ISA {

constexpr int kLongestRun = 1024;

struct Run {
  int level, image, first, pixels;
};

// What the backward sweep adds at matched cells, and where its results go.
struct RunGradients {
  float weight;                        // of the level's objectness loss
  const float* const* cell_gradients;  // by the slot at the head of a cell's list: its part of the features'
  const Features& features;            // optional
  const Writer& writer;
  float* sums;  // for each anchor, its objectness weights' gradient and then its bias's, in `pitch` floats
  int pitch;
};

// Calls body(first, count) for groups of anchors, with a constant count, so that a group's sums fit
// registers.
template <class Body>
YK_INLINE void for_each_anchor_group(int anchors, Body body) {
  int first = 0;
  for (; first + 3 <= anchors; first += 3) body(first, std::integral_constant<int, 3>{});
  for (; first < anchors; ++first) body(first, std::integral_constant<int, 1>{});
}

template <class Element>
YK_INLINE int64_t lookahead_of(const Features& map) {
  constexpr int64_t kBytes = 8192;
  return map.is_channels_last() ? ceil_div(kBytes, map.channels * sizeof(Element)) * map.pixel_step
                                : 4 * map.channel_step;
}

template <class Element, int Anchors>
void objectness_channels_last(const HeadLoss& loss, const Run& run, int first_anchor) {
  const Features map = loss.head.features[run.level];
  const int64_t lookahead = lookahead_of<Element>(map);
  const float* weights[Anchors];
  for (int a = 0; a < Anchors; ++a) weights[a] = loss.weight_row(run.level, first_anchor + a, kObjectness);
  for_each_vector(run.first, run.first + run.pixels, [&](int64_t first, int pixels) {
    Vector squares[Anchors][kLanes];
    for (int pixel = 0; pixel < kLanes; ++pixel) {
      const Element* x = map.at<Element>(run.image, first + std::min(pixel, pixels - 1));
      Vector sums[Anchors] = {};
      for_each_vector(0, map.channels, [&](int64_t channel, int count) YK_LAMBDA {
        prefetch(x + channel + lookahead);
        const Vector values = load(x + channel, count);
        for (int a = 0; a < Anchors; ++a) sums[a] += values * load(weights[a] + channel, count);
      });
      for (int a = 0; a < Anchors; ++a) squares[a][pixel] = sums[a];
    }
    for (int a = 0; a < Anchors; ++a) {
      transpose<kLanes>(squares[a]);
      Vector logits = splat<Vector>(loss.bias(run.level, first_anchor + a, kObjectness));
      for (const Vector& part : squares[a]) logits += part;
      store(loss.objectness_gradients + loss.cell_at(run.level, run.image, first_anchor + a, first), logits,
            pixels);
    }
  });
}

template <class Element, int Anchors>
void objectness_planar(const HeadLoss& loss, const Run& run, int first_anchor) {
  const Features map = loss.head.features[run.level];
  const int64_t lookahead = lookahead_of<Element>(map);
  Vector sums[kLongestRun / kLanes][Anchors] = {};
  for (int channel = 0; channel < map.channels; ++channel) {
    const Element* x = map.at<Element>(run.image, run.first) + channel * map.channel_step;
    float weights[Anchors];
    for (int a = 0; a < Anchors; ++a)
      weights[a] = loss.weight_row(run.level, first_anchor + a, kObjectness)[channel];
    for_each_vector(0, run.pixels, [&](int64_t pixel, int count) YK_LAMBDA {
      prefetch(x + pixel + lookahead);
      const Vector values = load(x + pixel, count);
      for (int a = 0; a < Anchors; ++a) sums[pixel / kLanes][a] += weights[a] * values;
    });
  }
  for (int a = 0; a < Anchors; ++a) {
    float* logits =
        loss.objectness_gradients + loss.cell_at(run.level, run.image, first_anchor + a, run.first);
    const float bias = loss.bias(run.level, first_anchor + a, kObjectness);
    for_each_vector(0, run.pixels, [&](int64_t pixel, int count) YK_LAMBDA {
      store(logits + pixel, sums[pixel / kLanes][a] + bias, count);
    });
  }
}

// Puts the run's objectness logits where their gradients will go.
template <class Element>
void compute_objectness(const HeadLoss& loss, const Run& run) {
  for_each_anchor_group(loss.matching.anchors, [&](int first, auto count) {
    if (loss.head.features[run.level].is_channels_last())
      return objectness_channels_last<Element, count>(loss, run, first);
    objectness_planar<Element, count>(loss, run, first);
  });
}

// Some consecutive pixels, which share each load of the weights and each update of the sums. `Anchors` is an
// int, or a constant that unrolls the loops over them.
template <class Element, int Pixels, class Anchors>
YK_INLINE void gradients_of_pixels(const HeadLoss& loss, const Run& run, int first, const RunGradients& out,
                                   Anchors anchors) {
  const Features map = loss.head.features[run.level], gradient = out.features;
  const Writer writer = out.writer;
  const int64_t lookahead = lookahead_of<Element>(map), weight_step = loss.outputs * map.channels,
                pitch = out.pitch;
  const int64_t cell = loss.cell_at(run.level, run.image, 0, first);
  const float *const weights = loss.weight_row(run.level, 0, kObjectness), scale = out.weight;
  const float* const slopes = loss.objectness_gradients + cell;
  const int32_t* const links = loss.heads + cell;
  float* const sums = out.sums;
  int32_t is_matched = 0;
  for (int a = 0; a < anchors; ++a) {
    for (int p = 0; p < Pixels; ++p) is_matched |= links[a * map.pixels + p];
  }
  const Element* const x = map.at<Element>(run.image, first);
  for_each_vector(0, map.channels, [&](int64_t channel, int count) YK_LAMBDA {
    Vector values[Pixels], totals[Pixels] = {};
#pragma GCC unroll 4
    for (int p = 0; p < Pixels; ++p) {
      prefetch(x + p * map.pixel_step + channel + lookahead);
      values[p] = load(x + p * map.pixel_step + channel, count);
    }
    for (int a = 0; a < anchors; ++a) {
      const Vector weight = scale * load(weights + a * weight_step + channel, count);
      Vector sum{};
#pragma GCC unroll 4
      for (int p = 0; p < Pixels; ++p) {
        sum += slopes[a * map.pixels + p] * values[p];
        totals[p] += slopes[a * map.pixels + p] * weight;
      }
      store(sums + a * pitch + channel, load(sums + a * pitch + channel) + scale * sum);
    }
    if (!gradient.data) return;
#pragma GCC unroll 4
    for (int p = 0; p < Pixels; ++p) {
      for (int a = 0; is_matched && a < anchors; ++a) {
        if (const int link = links[a * map.pixels + p])
          totals[p] += load(out.cell_gradients[link - 1] + channel, count);
      }
      writer.store(gradient.at<Element>(run.image, first + p) + channel, totals[p], count);
    }
  });
}

template <class Element, class Anchors>
void gradients_channels_last(const HeadLoss& loss, const Run& run, const RunGradients& out, Anchors anchors) {
  int pixel = run.first;
  for (; pixel + 4 <= run.first + run.pixels; pixel += 4)
    gradients_of_pixels<Element, 4>(loss, run, pixel, out, anchors);
  for (; pixel < run.first + run.pixels; ++pixel)
    gradients_of_pixels<Element, 1>(loss, run, pixel, out, anchors);
}

template <class Element>
void gradients_planar(const HeadLoss& loss, const Run& run, const RunGradients& out) {
  const Features map = loss.head.features[run.level], gradient = out.features;
  const int64_t lookahead = lookahead_of<Element>(map),
                first_cell = loss.cell_at(run.level, run.image, 0, run.first);
  const int anchors = loss.matching.anchors;
  int matched[kLongestRun], matches = 0;
  for (int pixel = 0; pixel < run.pixels; ++pixel) {
    bool is_matched = false;
    for (int a = 0; a < anchors; ++a) is_matched |= loss.heads[first_cell + a * map.pixels + pixel] != 0;
    if (is_matched) matched[matches++] = pixel;
  }
  for (int channel = 0; channel < map.channels; ++channel) {
    const Element* const x = map.at<Element>(run.image, run.first) + channel * map.channel_step;
    alignas(Vector) float totals[kLongestRun];
    for_each_anchor_group(anchors, [&](int first, auto group) YK_LAMBDA {
      const float *const slopes = loss.objectness_gradients + first_cell + first * map.pixels,
                         scale = out.weight;
      float weights[group];
      Vector sums[group] = {};
      for (int a = 0; a < group; ++a)
        weights[a] = loss.weight_row(run.level, first + a, kObjectness)[channel];
      for_each_vector(0, run.pixels, [&](int64_t pixel, int count) YK_LAMBDA {
        prefetch(x + pixel + lookahead);
        const Vector values = load(x + pixel, count);
        Vector total = first ? load(totals + pixel) : Vector{};
        for (int a = 0; a < group; ++a) {
          const Vector slope = scale * load(slopes + a * map.pixels + pixel, count);
          sums[a] += slope * values;
          total += slope * weights[a];
        }
        store(totals + pixel, total);
      });
      for (int a = 0; a < group; ++a) out.sums[(first + a) * out.pitch + channel] = sum_of(sums[a]);
    });
    if (!gradient.data) continue;
    for (int i = 0; i < matches; ++i) {
      for (int a = 0; a < anchors; ++a) {
        const int link = loss.heads[first_cell + a * map.pixels + matched[i]];
        if (link) totals[matched[i]] += out.cell_gradients[link - 1][channel];
      }
    }
    Element* const to = gradient.at<Element>(run.image, run.first) + channel * gradient.channel_step;
    for_each_vector(0, run.pixels, [&](int64_t pixel, int count) YK_LAMBDA {
      out.writer.store(to + pixel, load(totals + pixel), count);
    });
  }
}

// Writes the run's part of the features' gradient, and its sums for the objectness weights and biases.
template <class Element>
void write_gradients(const HeadLoss& loss, const Run& run, const RunGradients& out) {
  const Features& map = loss.head.features[run.level];
  const int anchors = loss.matching.anchors;
  std::fill_n(out.sums, anchors * out.pitch, 0.0f);
  if (!map.is_channels_last()) {
    gradients_planar<Element>(loss, run, out);
  } else if (anchors == 3) {
    gradients_channels_last<Element>(loss, run, out, std::integral_constant<int, 3>{});
  } else {
    gradients_channels_last<Element>(loss, run, out, anchors);
  }
  for (int a = 0; a < anchors; ++a) {
    const float* slopes = loss.objectness_gradients + loss.cell_at(run.level, run.image, a, run.first);
    Vector sum{};
    for_each_vector(0, run.pixels,
                    [&](int64_t pixel, int count) YK_LAMBDA { sum += load(slopes + pixel, count); });
    out.sums[a * out.pitch + map.channels] = out.weight * sum_of(sum);
  }
}

}  // namespace yk::YK_ISA
