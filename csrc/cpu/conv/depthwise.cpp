// The forward pass of a depthwise convolution. depthwise.h describes the method.
#include "cpu/conv/depthwise.h"

#include "cpu/conv/algorithms.h"
#include "cpu/conv/statistics.h"

namespace yk::YK_ISA {

void pack_depthwise(const Tensor& weight, float* packed) {
  with_map_type(weight.dtype, [&](auto element) {
    for_each_vector(0, weight.shape[0], [&](int64_t c, int count) {
      for (int64_t tap = 0; tap < weight.shape[2] * weight.shape[3]; ++tap, packed += kLanes)
        store(packed,
              load_strided(weight.as<decltype(element)>() + c * weight.stride[0] + tap_offset(weight, tap),
                           weight.stride[0], count));
    });
  });
}

// A task is one row of the output. An input that needs no prologue and fills its registers needs no ring.
void convolve_depthwise(const Input& input, const float* packed, const Geometry& geometry,
                        const Output& output) {
  const std::array kernel = geometry.kernel, stride = geometry.stride, padding = geometry.padding;
  const int64_t width = output.width, columns = output.columns.size(), taps = kernel[0] * kernel[1];
  const Tensor& x = input.operands[0].x;
  const bool in_place = input.is_one_plain_map() && x.dtype == Dtype::float32;
  const RowRing ring(kernel[0], in_place ? 0 : input.width, columns);
  const int64_t pixel_step = in_place ? x.stride[3] : ring.pixel_step;
  const int kept_rows = std::max(0, kernel[0] - stride[0]);  // from one output row's window to the next
  const Tiling tiling(output.images, output.height, width, geometry, 1, width);
  const Work work{tiling.count, 1, ceil_div(width * columns * taps, kPanelColumns), 1, ring.floats(), 0};

  for_each_block(output, tiling, work, [&](const Task& task) {
    const int64_t image = task.first_row / output.height, y = task.first_row % output.height;
    if (task.is_first && input.channels % kLanes)
      std::fill_n(task.scratch, ring.floats(), 0.0f);  // spare lanes
    RowStencil stencil(stride[1] * pixel_step, stride[1]);
    for (int down = 0; down < kernel[0]; ++down) {
      const int64_t line = y * stride[0] - padding[0] + down;
      if (line < 0 || line >= input.height) continue;
      float* const row = in_place ? window_of(x, image).at(line, 0) : ring.row(task.scratch, line);
      if (!in_place && (down >= kept_rows || task.is_first || y == 0))
        input.copy({image, line, 0, 1, input.width}, {row, 0, pixel_step});
      for (int across = 0; across < std::min(stride[1], kernel[1]); ++across) {
        const int phase = (across + padding[1] * (stride[1] - 1)) % stride[1];  // of pixel across - padding
        stencil.add({row + phase * pixel_step, ceil_div(input.width - phase, stride[1]),
                     (across - padding[1] - phase) / stride[1], down * kernel[1] + across,
                     ceil_div(kernel[1] - across, stride[1])});
      }
    }
    const NextLines lines(input, output, tiling, {task.first_row, 1, task.next_rows, 0, output.panels.parts},
                          kept_rows);
    LinePrefetcher prefetcher(lines, columns * ceil_div(width, RowStencil::kRun));
    static constexpr int64_t kRunOffsets[RowStencil::kRun] = {0, 1, 2, 3, 4, 5, 6, 7};
    const int64_t row_start = task.first_row * width;
    for (int64_t column = 0; column < columns; ++column) {
      auto write_run = [&](int64_t first, const Vector* sums, int count) YK_LAMBDA {
        prefetcher.advance();
        output.columns[column].write(sums, count, row_start + first, kRunOffsets);
      };
      stencil.apply(column * kLanes, packed + column * taps * kLanes, width, write_run);
    }
  });
}

}  // namespace yk::YK_ISA
