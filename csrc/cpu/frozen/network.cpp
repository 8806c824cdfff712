// Runs a whole network, a few images at a time, so that their maps stay in the cache from layer to layer.
// As long as there are enough images, each thread takes its own, so that no thread waits for another or reads
// another's cache. The threads work together on the images that are left over.
#include <atomic>

#include "cpu/conv/prologue.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

// Upsamples an operand in any layout and dtype into a channels-last map.
void copy(const Operand& operand, const Tensor& out) {
  const std::vector<Operand> operands{operand};
  const Input input(operands);
  parallel_for(out.shape[0] * input.height, threads_for(out.elements()), [&](int64_t row) {
    const int64_t image = row / input.height, y = row % input.height;
    with_map_type(out.dtype, [&](auto element) {
      auto to = window_of<decltype(element)>(out, image);
      to.data = to.at(y, 0);
      input.copy({image, y, 0, 1, input.width}, to);
    });
  });
}

// Some consecutive images on their way through every step.
struct Pass {
  const Network& network;
  const std::vector<Tensor>& tensors;
  float* workspace;
  int64_t first_image, images;

  Tensor map(int number) const {
    if (number < 0) return {};
    const auto [tensor, offset, channels, height, width, start, stop, dtype] = network.maps[number];
    const Tensor whole = tensor >= 0 ? narrowed(tensors[tensor], 0, first_image, images)
                                     : Tensor{workspace + offset * images,
                                              dtype,
                                              4,
                                              {images, channels, height, width},
                                              {height * width * channels, 1, width * channels, channels}};
    return narrowed(whole, 1, start, stop - start);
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

  void operator()(const ElementwiseStep& step) const {
    Tensor source = map(step.source);
    const Tensor out = map(step.output), residual = map(step.residual);
    if (step.scale > 1 || source.dtype != out.dtype || !is_channels_last(source)) {
      copy({source, {}, step.scale}, out);
      if (!step.norm && !residual) return;
      source = out;
    }
    batch_norm_forward(source, residual, out, true, step.norm.value_or(Normalization{}), {});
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
