// The loss of math/loss.h, on logits that are computed from the head's input where they are needed.
//
// Objectness is needed at every cell: one dot product per pixel and anchor, in one sweep of the features in
// each direction. Boxes and classes are needed at matched cells: a matrix product of those cells' features
// and their anchor's weights. Backward repeats that product, so nothing is kept beyond the loss's workspace.
#pragma once

#include "math/loss.h"

namespace yk {

// Each level's features, weight and bias, or their gradients. Features are of one dtype, and planar or
// channels-last. The others are contiguous float32, with a row for each anchor and output.
using HeadTensors = std::array<std::vector<Tensor>, 3>;

// A level's features or their gradient, which can also be addressed by a match.
struct Features : MapLayout<int> {
  void* data;
  int width;

  Features() = default;
  explicit Features(const Tensor& map)
      : MapLayout(map, map.stride[1] == 1 && map.shape[1] > 1), data(map.data), width(map.shape[3]) {}

  YK_INLINE bool is_channels_last() const { return channel_step == 1 && channels > 1; }

  YK_INLINE int pixel_of(const MatchIndex& index) const { return index.y * width + index.x; }

  using MapLayout::offset;
  YK_INLINE int64_t offset(const MatchIndex& index) const { return offset(index.image, pixel_of(index)); }

  template <class Element>
  YK_INLINE Element* at(int image, int pixel) const {
    return static_cast<Element*>(data) + offset(image, pixel);
  }

  template <class Element>
  YK_INLINE Element* at(const MatchIndex& index) const {
    return at<Element>(index.image, pixel_of(index));
  }
};

struct Head {
  Dtype dtype;  // of the features
  Features features[kMaxLevels] = {};
  float *weights[kMaxLevels] = {}, *biases[kMaxLevels] = {};

  explicit Head(const HeadTensors& tensors) : dtype(tensors[0][0].dtype) {
    for (size_t level = 0; level < tensors[0].size(); ++level) {
      features[level] = Features(tensors[0][level]);
      weights[level] = tensors[1][level].as<float>();
      biases[level] = tensors[2][level].as<float>();
    }
  }
};

// A Loss whose logits are computed from the features. Its `logits` have shapes but no data.
struct HeadLoss : Loss {
  Head head;
  int outputs;  // per anchor

  HeadLoss(const HeadTensors& tensors, const Tensor& targets, const Tensor& anchors,
           const LossOptions& options, const Tensor& workspace)
      : Loss(logit_shapes(tensors, anchors.shape[1]), targets, anchors, options, workspace),
        head(tensors),
        outputs(logits.at[0].shape[4]) {}

  // Where an anchor's output has its bias and, times the channels, its weights.
  YK_INLINE int row(int anchor, int output) const { return anchor * outputs + output; }

  YK_INLINE const float* weight_row(int level, int anchor, int output) const {
    return head.weights[level] + row(anchor, output) * head.features[level].channels;
  }

  YK_INLINE float bias(int level, int anchor, int output) const {
    return head.biases[level][row(anchor, output)];
  }

  YK_INLINE int64_t cell_at(int level, int image, int anchor, int pixel) const {
    return cell_of(level, {image, anchor, 0, pixel, 0});
  }

 private:
  static std::vector<Tensor> logit_shapes(const HeadTensors& tensors, int64_t anchors) {
    std::vector<Tensor> levels;
    for (const Tensor& map : tensors[0]) {
      const int64_t outputs = tensors[2][0].shape[0] / anchors;
      levels.push_back({nullptr, map.dtype, 5, {map.shape[0], anchors, map.shape[2], map.shape[3], outputs}});
    }
    return levels;
  }
};

}  // namespace yk
