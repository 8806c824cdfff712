// Runs a whole network, a few images at a time, so that their maps stay in the cache from layer to layer.
// While there are images for all, each thread takes its own: no thread then waits for, or reads from,
// another.
#include <atomic>

#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

struct Pass {
  const Network& network;
  const std::vector<Tensor>& tensors;
  float* workspace;
  int64_t first_image, images;

  Tensor map(int number) const {
    if (number < 0) return {};
    const auto [tensor, offset, channels, height, width] = network.maps[number];
    if (tensor < 0) {
      return {workspace + offset * images,
              Dtype::float32,
              4,
              {images, channels, height, width},
              {height * width * channels, 1, width * channels, channels}};
    }
    Tensor part = tensors[tensor];
    part.data = part.as<float>() + first_image * part.stride[0];
    part.shape[0] = images;
    return part;
  }

  void operator()(const ConvolutionStep& step) const {
    std::vector<Operand> operands;
    std::vector<Result> results;
    for (const auto& [number, scale] : step.sources) operands.push_back({map(number), {}, scale});
    for (const auto& [number, norm] : step.outputs)
      results.push_back({map(number), norm, map(step.residual)});
    convolve(operands, step.packed, step.geometry, step.algorithm, results);
  }

  void operator()(const PoolStep& step) const {
    pool_forward(map(step.source), map(step.output), {}, true, step.kernel_sizes, step.chained);
  }

  void run() const {
    for (const auto& step : network.steps) std::visit(*this, step);
  }
};

}  // namespace

void run_network(const Network& network, const std::vector<Tensor>& tensors, const Tensor& workspace) {
  const int64_t images = tensors[0].shape[0], threads = workspace.shape[0], group = workspace.shape[1];
  const int64_t shared_from = threads > 1 ? images / (threads * group) * (threads * group) : 0;
  prefer_huge_pages(workspace);
  std::atomic<int64_t> next = 0;
  if (shared_from > 0) {
    parallel_for(threads, threads, [&](int64_t thread) {
      for (int64_t first; (first = next.fetch_add(group)) < shared_from;)
        Pass{network, tensors, workspace.as<float>() + thread * workspace.stride[0], first, group}.run();
    });
  }
  for (int64_t first = shared_from; first < images; first += group)
    Pass{network, tensors, workspace.as<float>(), first, std::min(group, images - first)}.run();
}

}  // namespace yk::YK_ISA
