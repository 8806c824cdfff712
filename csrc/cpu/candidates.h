// Finds an image's candidates for NMS, and hands them out best first.
#pragma once

#include <cmath>

#include "cpu/vector.h"
#include "math/nms.h"

namespace yk::YK_ISA {

// As a type of this namespace, it also keeps the standard algorithms' code apart per instruction set.
struct IsBetter {
  bool operator()(Key a, Key b) const { return a > b; }
};

// The keys of one thread's part of an image. Rows must be offered in order.
class Candidates {
 public:
  static constexpr int kTile = 512;  // cells whose objectness is read before any of their classes

  static int64_t capacity(int rows, int classes, bool multi_label) {
    return std::min<int64_t>(possible_candidates(rows, classes, multi_label), 2 * kMostCandidates + classes);
  }

  Candidates() = default;
  Candidates(const Nms& nms, Key* keys)
      : nms_(&nms), begin_(keys), end_(keys), floor_(nms.options.confidence_threshold) {}

  const Key* begin() const { return begin_; }
  const Key* end() const { return end_; }

  // Most rows fail on objectness. Those that pass are listed first, so that their classes are on their way
  // from memory by the time they are scored.
  template <class Element>
  void scan(const Level& level, const Tile& tile) {
    const Element* const plane = level.values.as<Element>() + level.offset(tile.image, tile.anchor, 0);
    const Element* const objectness = plane + kObjectness * level.channel_step;
    const int64_t step = level.cell_step;
    const float threshold = nms_->options.confidence_threshold;
    const float bound = level.is_logits ? logit_below(threshold) : threshold;

    int passed[kTile], count = 0;
    if (step == 1) {
      for_each_vector(tile.begin, tile.end, [&](int64_t cell, int lanes) YK_LAMBDA {
        for_each_lane(load(objectness + cell, lanes) > bound, lanes,
                      [&](int lane) YK_LAMBDA { passed[count++] = cell + lane; });
      });
    } else {
      for (int cell = tile.begin; cell < tile.end; ++cell) {
        passed[count] = cell;
        count += read(objectness + cell * step) > bound;
      }
    }

    constexpr int kAhead = 8, kPerLine = 64 / sizeof(Element);
    for (int i = -kAhead; i < count; ++i) {
      if (i + kAhead < count && level.channel_step == 1) {
        const Element* const next = objectness + passed[i + kAhead] * step;
        for (int id = nms_->classes; id > 0; id -= kPerLine) __builtin_prefetch(next + id);
      }
      if (i < 0) continue;
      const Element* const values = objectness + passed[i] * step;
      const float probability = level.probability(read(values));
      if (probability > threshold) {
        offer(level, values + level.channel_step, probability, level.row(tile.anchor, passed[i]));
      }
    }
  }

 private:
  // A logit at or under which the sigmoid, with its rounding, cannot exceed `probability`.
  static float logit_below(double probability) {
    probability *= 1 - 1e-5;
    return std::log(probability / (1 - probability)) - 1e-4;
  }

  template <class Body>
  static YK_INLINE void for_each_lane(Ints holds, int lanes, Body body) {
    for (unsigned bits = lane_bits(holds) & ((1u << lanes) - 1); bits; bits &= bits - 1) {
      body(__builtin_ctz(bits));
    }
  }

  template <class Element>
  YK_INLINE void offer(const Level& level, const Element* classes, float objectness, int row) {
    const Nms& nms = *nms_;
    const bool multi_label = nms.options.multi_label;
    Key best = 0, *end = end_;
    bool has_nan = false;
    for_each_vector(0, nms.classes, [&](int64_t first, int lanes) YK_LAMBDA {
      const Vector values = load_strided(classes + first * level.channel_step, level.channel_step, lanes);
      const Vector scores = level.probability(values) * objectness;
      has_nan |= lane_bits(scores != scores) & ((1u << lanes) - 1);
      for_each_lane(scores > floor_, lanes, [&](int lane) YK_LAMBDA {
        const Key key = nms.key_of(scores[lane], row, first + lane);
        best = std::max(best, key);
        if (multi_label && nms.is_wanted(first + lane)) *end++ = key;
      });
    });
    if (nms.is_sole_candidate(best, row, has_nan)) *end++ = best;
    end_ = end;
    if (end_ - begin_ >= 2 * kMostCandidates) drop_the_worst();
  }

  // Later rows lose ties, so from here on only a score above the worst one left can matter.
  void drop_the_worst() {
    std::nth_element(begin_, begin_ + kMostCandidates - 1, end_, IsBetter{});
    end_ = begin_ + kMostCandidates;
    floor_ = score_of(end_[-1]);
  }

  const Nms* nms_;
  Key *begin_, *end_;
  float floor_;
};

// Calls visit(key, a key that is due soon) on the parts' keys, best first, until it returns false. One
// counting pass deals them into `sorted` by ranges of keys, and a range is sorted only when it is reached.
template <class Visit>
void best_first(const Candidates* parts, int count, Key* sorted, Visit visit) {
  const auto for_each_key = [&](auto body) YK_LAMBDA {
    for (int part = 0; part < count; ++part) {
      for (const Key key : parts[part]) body(key);
    }
  };
  Key best = 0, worst = ~Key{0};
  int total = 0;
  for_each_key([&](Key key) YK_LAMBDA { best = std::max(best, key), worst = std::min(worst, key), ++total; });
  if (total == 0) return;

  constexpr int kMostRanges = 8192;
  const Key limit = std::min(2 * total, kMostRanges);
  int shift = 0;
  while ((best - worst) >> shift >= limit) ++shift;
  const int ranges = ((best - worst) >> shift) + 1;
  int next[kMostRanges + 1];
  std::fill_n(next, ranges + 1, 0);
  for_each_key([&](Key key) YK_LAMBDA { ++next[((best - key) >> shift) + 1]; });
  for (int range = 0; range < ranges; ++range) next[range + 1] += next[range];
  for_each_key([&](Key key) YK_LAMBDA { sorted[next[(best - key) >> shift]++] = key; });

  for (int position = 0, end = 0; position < std::min(total, kMostCandidates); ++position) {
    if (position == end) {
      end = next[(best - sorted[position]) >> shift];
      if (end - position > 1) std::sort(sorted + position, sorted + end, IsBetter{});
    }
    if (!visit(sorted[position], sorted[std::min(position + 8, total - 1)])) return;
  }
}

}  // namespace yk::YK_ISA
