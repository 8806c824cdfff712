// A frozen model's work on the CPU, in float32. See ops/network/{network,predictor}.py.
#pragma once

#include <variant>

#include "convolution.h"

namespace yk {

// One of the caller's tensors, or else a dense channels-last map in the workspace.
struct Map {
  int tensor;      // or -1
  int64_t offset;  // in floats, if the workspace holds one image
  int64_t channels, height, width;
};

// Steps name maps by their numbers.
struct ConvolutionStep {
  std::vector<std::pair<int, int>> sources;  // each with its scale
  std::vector<std::pair<int, Normalization>> outputs;
  int residual;  // or -1
  Tensor packed;
  Geometry geometry;
  Algorithm algorithm;
};

struct PoolStep {
  int source, output;
  std::vector<int> kernel_sizes;
  bool chained;
};

struct Network {
  std::vector<Map> maps;
  std::vector<std::variant<ConvolutionStep, PoolStep>> steps;
};

// A 1 x 1 convolution with one share, packed for the direct algorithm.
struct Linear {
  Tensor packed, bias;
};

struct FrozenLevel {
  Tensor features;  // channels-last
  std::vector<Linear> anchors;
  Linear objectness;  // of every anchor
};

struct FrozenHead {
  std::vector<FrozenLevel> levels;
  Tensor anchors, strides;
  bool classic;
};

}  // namespace yk
