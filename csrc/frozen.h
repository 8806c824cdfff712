// A frozen model's work on the CPU. plan/native.py and families/yolov5/frozen/ fill these in.
#pragma once

#include <variant>

#include "convolution.h"

namespace yk {

// Channels `start` to `stop` of one of the caller's tensors, or of a dense channels-last buffer in the
// workspace. Views of one buffer make a concatenation or a split free.
struct MapView {
  int tensor;                       // or -1 for a buffer
  int64_t offset;                   // of the buffer, in floats, if the workspace holds one image
  int64_t channels, height, width;  // of the buffer
  int64_t start, stop;
  Dtype dtype;  // of the buffer
};

// Steps name maps by their positions in `Network::maps`.
struct ConvolutionStep {
  std::vector<std::pair<int, int>> sources;  // each with its scale
  std::vector<std::pair<int, Normalization>> outputs;
  int residual;  // or -1
  Tensor packed;
  Geometry geometry;
  Strategy algorithm;
};

struct PoolStep {
  int source, output;
  std::vector<int> kernel_sizes;
  bool chained;
};

// output = activation(normalised, upsampled source) + residual. With neither, it is a copy.
// Only the source may have another dtype than the output.
struct ElementwiseStep {
  int source, scale;
  std::optional<Normalization> norm;
  int residual, output;  // the first may be -1
};

struct Network {
  std::vector<MapView> maps;
  std::vector<std::variant<ConvolutionStep, PoolStep, ElementwiseStep>> steps;
};

// A 1 x 1 convolution with one output group, packed for a direct strategy.
struct Linear {
  Tensor packed, bias;
  Strategy algorithm;
};

struct FrozenLevel {
  Tensor features;  // channels-last
  std::vector<Linear> anchors;
  Linear objectness;  // of every anchor
  Tensor logits;  // optional, when all rows are made: contiguous (images, anchors, height, width, channels)
};

struct FrozenHead {
  std::vector<FrozenLevel> levels;
  Tensor anchors, strides;
  bool classic;
};

}  // namespace yk
