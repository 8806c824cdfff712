// The logits of an anchor-free head, and the boxes that they stand for. Its loss and its decode share these.
#pragma once

#include "math/loss.h"

namespace yk {

constexpr int kMostBins = 64;

// Consecutive cells of one image and level.
struct CellRun {
  int image, level, first, count;
};

// An (images, channels, cells) view of each level.
struct LevelMaps {
  Tensor at[kMaxLevels];

  // From one (images, channels, anchors) tensor, or from each level's (images, channels, height, width) map,
  // whose cells must be equally far apart.
  LevelMaps(const std::vector<Tensor>& tensors, const GridSizes& sizes) {
    int64_t first = 0;
    for (size_t level = 0; level < sizes.size(); ++level) {
      Tensor& map = at[level] = tensors[tensors[0].rank == 3 ? 0 : level];
      if (map.rank == 3) map.data = map.as<char>() + first * map.stride[2] * map.element_bytes();
      if (map.rank == 4 && map.shape[3] > 1) map.stride[2] = map.stride[3];
      map.rank = 3;
      first += map.shape[2] = sizes[level][0] * sizes[level][1];
    }
  }

  YK_INLINE int64_t offset(int level, int image, int channel, int cell) const {
    const int64_t* stride = at[level].stride;
    return image * stride[0] + channel * stride[1] + cell * stride[2];
  }

  YK_INLINE float get(int level, int image, int channel, int cell) const {
    return at[level].get(offset(level, image, channel, cell));
  }
};

template <class T>
struct Distance {
  T mean, log_sum;  // of the softmax over the bins, and of its denominator
};

struct BinNumber {
  YK_INLINE float operator()(int bin) const { return bin; }
};

// logit(bin) gives each of a side's logits, and value(bin) the distance that it stands for.
template <class T, class Logit, class Value = BinNumber>
YK_INLINE Distance<T> decode_distance(int bins, Logit logit, Value value = {}) {
  T peak = logit(0), sum{}, moment{};
  if (bins == 1) return {peak, T{}};
  for (int bin = 1; bin < bins; ++bin) peak = maximum<T>(peak, logit(bin));
  for (int bin = 0; bin < bins; ++bin) {
    const T term = exponential<T>(logit(bin) - peak);
    sum += term;
    moment += term * value(bin);
  }
  return {moment / sum, peak + logarithm(sum)};
}

// The corners that lie at these distances to the left of, above, to the right of and below a point.
template <class T>
YK_INLINE Box<T> box_around(T x, T y, const Box<T>& distances, float scale) {
  return {{(x - distances.at[0]) * scale, (y - distances.at[1]) * scale, (x + distances.at[2]) * scale,
           (y + distances.at[3]) * scale}};
}

}  // namespace yk
