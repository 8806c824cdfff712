// wgrad of a convolution that reads an image. Its three channels would leave most lanes of dense.cpp idle, so
// here lanes hold output channels. For each row of the kernel, a GEMM multiplies the transposed windows of
// some pixels by those pixels' gradients. As there, the rows are cut into *parts* with sums of their own.
#include "cpu/conv/backward/algorithms.h"
#include "cpu/conv/backward/maps.h"
#include "cpu/gemm/gemm.h"

namespace yk::YK_ISA {

void stem_wgrad(const std::vector<Operand>& operands, const Geometry& geometry, const OutputGrad& output_grad,
                const Tensor& grad_weight) {
  constexpr int64_t kStripPixels = 96, kPartPixels = 1024, kMostParts = 64;
  const Input input(operands);
  const OutputGradReader reader(output_grad);
  const int64_t height = output_grad.x.shape[2], width = output_grad.x.shape[3], outputs = reader.channels;
  const Tiling tiling(output_grad.x.shape[0], height, width, geometry, 1, 1);
  const EvenSplit parts{tiling.count, std::clamp<int64_t>(tiling.count / kPartPixels, 1, kMostParts)};
  const EvenSplit panels = EvenSplit::at_most(ceil_div(outputs, kLanes), kPanelColumns);
  const int64_t row_values = geometry.kernel[1] * input.channels, values = geometry.kernel[0] * row_values;
  const int64_t step = panels.total * kLanes;
  std::vector<float> sums(parts.parts * values * step);  // (part, y, x, input channel, output channel)
  const int threads = threads_for(tiling.count * outputs);
  const int64_t gradient_floats = kStripPixels * step;
  const Scratch& scratch =
      Scratch::of(threads, gradient_floats + geometry.kernel[0] * input.channels *
                                                 (kStripPixels * geometry.stride[1] + geometry.kernel[1]));

  auto add_strip = [&](const Region& pixels, float* memory, float* part_sums) {
    const Region region = tiling.input_of(pixels);
    const Window<float> window{memory + gradient_floats, region.width * input.channels, input.channels};
    input.copy(region, window);
    const int64_t first = (pixels.image * height + pixels.top) * width + pixels.left;
    auto panel_at = [&](int64_t panel) { return memory + panels.begin(panel) * kLanes * kStripPixels; };
    int64_t panel = 0;
    reader.for_each_column([&](int64_t c, auto gradient) YK_LAMBDA {
      panel += c == panels.begin(panel + 1) * kLanes;
      float* const to = panel_at(panel) + c - panels.begin(panel) * kLanes;
      for (int64_t x = 0, count = pixels.width, to_step = panels.size(panel) * kLanes; x < count; ++x)
        store(to + x * to_step, gradient(first + x));
    });
    Prefetcher idle = Prefetcher::idle();
    for (panel = 0; panel < panels.parts; ++panel) {
      for (int y = 0; y < geometry.kernel[0]; ++y) {
        const Gemm<Float32Traits> gemm{1,
                                       static_cast<int>(panels.size(panel)),
                                       row_values,
                                       kFloatBytes,
                                       pixels.width,
                                       geometry.stride[1] * input.channels * kFloatBytes,
                                       true,
                                       {window.at(y, 0)},
                                       {panel_at(panel)}};
        gemm.run(part_sums + y * row_values * step + panels.begin(panel) * kLanes, step, idle);
      }
    }
  };
  parallel_ranges(parts.parts, threads, [&](int thread, int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      tiling.for_each_strip(parts.begin(part), parts.size(part), kStripPixels,
                            [&](const Region& pixels, int64_t) {
                              add_strip(pixels, scratch[thread], &sums[part * values * step]);
                            });
    }
  });

  for (int64_t part = 1; part < parts.parts; ++part) {
    for (int64_t i = 0; i < values * step; ++i) sums[i] += sums[part * values * step + i];
  }
  for (int64_t i = 0; i < values; ++i) {
    float* const to = grad_weight.as<float>() + i % input.channels * grad_weight.stride[1] +
                      tap_offset(grad_weight, i / input.channels);
    for (int64_t output = 0; output < outputs; ++output)
      to[output * grad_weight.stride[0]] = sums[i * step + output];
  }
}

}  // namespace yk::YK_ISA
