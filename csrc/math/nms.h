// Non-maximum suppression, one candidate at a time.
//
// A candidate is a row and a class whose score passes the threshold. Until its turn comes it is only a key,
// so a box is read, or decoded, only if the greedy pass gets that far.
#pragma once

#include "math/key.h"
#include "math/predictions.h"

namespace yk {

constexpr int kMostCandidates = 30000;  // per image: the best take part, and the others are dropped

// How many candidates an image could have.
inline int possible_candidates(int rows, int classes, bool multi_label) {
  return multi_label ? rows * classes : rows;
}

struct NmsOptions {
  float confidence_threshold, iou_threshold;
  bool agnostic, multi_label;
};

struct alignas(16) Candidate {
  Box<float> corners;
  float score;
  int32_t label, row;
  int32_t group;  // only candidates of one group suppress each other
};

template <class T>
YK_INLINE T intersection_of(const Box<T>& a, const Box<T>& b) {
  return maximum(T{}, minimum(a.at[2], b.at[2]) - maximum(a.at[0], b.at[0])) *
         maximum(T{}, minimum(a.at[3], b.at[3]) - maximum(a.at[1], b.at[1]));
}

// Unlike `iou_of`, this has no epsilon. A box that is empty, inverted or not finite gets an IoU of zero or
// NaN with every other, so it neither suppresses nor is suppressed.
template <class T>
YK_INLINE auto overlaps(const Box<T>& a, const Box<T>& b, float threshold) {
  const T intersection = intersection_of(a, b);
  const T areas = (a.at[2] - a.at[0]) * (a.at[3] - a.at[1]) + (b.at[2] - b.at[0]) * (b.at[3] - b.at[1]);
  return intersection / (areas - intersection) > threshold;
}

struct Nms {
  static constexpr int kFirstMask = 6;  // column of the output

  Predictions predictions;
  NmsOptions options;
  const float* wanted;  // per class, one or zero; null if all are wanted
  float* boxes;         // (images, most_kept, 6 + masks)
  int32_t* counts;
  int most_kept, masks, classes;

  Nms(const Predictions& predictions, const NmsOptions& options, const Tensor& wanted, const Tensor& boxes,
      const Tensor& counts)
      : predictions(predictions),
        options(options),
        wanted(wanted.as<float>()),
        boxes(boxes.as<float>()),
        counts(counts.as<int32_t>()),
        most_kept(boxes.shape[1]),
        masks(boxes.shape[2] - kFirstMask),
        classes(predictions.channels - kFirstClass - masks) {}

  YK_INLINE bool is_wanted(int label) const { return !wanted || wanted[label] != 0; }

  // No two keys of an image are equal.
  YK_INLINE Key key_of(float score, int row, int label) const {
    return yk::key_of(score, row * classes + label);
  }

  // Without `multi_label`, a row offers only its best key, if it has one. A NaN score leaves it none.
  YK_INLINE bool is_sole_candidate(Key best, int row, bool has_nan) const {
    return !options.multi_label && best && !has_nan && is_wanted(index_of(best) - row * classes);
  }

  YK_INLINE Candidate candidate(int64_t image, Key key) const {
    const int row = index_of(key) / classes, label = index_of(key) % classes;
    const Box<float> box = predictions.box(predictions.place_of(image, row));
    const Span<float> x = span_of(box, 0, BoxFormat::xywh), y = span_of(box, 1, BoxFormat::xywh);
    return {{{x.low, y.low, x.high, y.high}}, score_of(key), label, row, options.agnostic ? 0 : label};
  }

  YK_INLINE float* output(int64_t image, int position) const {
    return boxes + (image * most_kept + position) * (kFirstMask + masks);
  }

  YK_INLINE void record(int64_t image, int position, const Candidate& kept) const {
    float* const out = output(image, position);
    for (int i = 0; i < 4; ++i) out[i] = kept.corners.at[i];
    out[4] = kept.score, out[5] = kept.label;
    if (masks == 0) return;
    const Place place = predictions.place_of(image, kept.row);
    const float objectness = predictions.probability(place, kObjectness);
    for (int mask = 0; mask < masks; ++mask) {
      out[kFirstMask + mask] = predictions.get(place, kFirstClass + classes + mask) * objectness;
    }
  }
};

}  // namespace yk
