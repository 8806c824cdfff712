// Packs weights in the order that the micro-kernel reads them: (panel, filter, input channel, output channel
// in the panel). A *filter* is one tap of the kernel, or one of Winograd's transformed taps.
#include "cpu/conv/depthwise.h"
#include "cpu/conv/epilogue.h"
#include "cpu/conv/tasks.h"
#include "cpu/conv/winograd.h"

namespace yk::YK_ISA {
namespace {

struct Range {
  int64_t first;
  int count;
};

// Fills `to` as (input channel, y, x), with an output channel in each lane.
void read_taps(const Tensor& weight, Range outputs, Range inputs, Vector* to) {
  const int64_t *const step = weight.stride, height = weight.shape[2], width = weight.shape[3],
                       taps = height * width;
  const float* const from = weight.as<float>() + outputs.first * step[0] + inputs.first * step[1];
  if (step[1] == taps && step[2] == width && step[3] == 1) {
    for (int64_t i = 0; i < inputs.count * taps; i += kLanes)
      read_transposed(from + i, step[0], outputs.count, std::min<int64_t>(kLanes, inputs.count * taps - i),
                      to + i, 1);
    return;
  }
  for (int64_t tap = 0; tap < taps; ++tap) {
    const float* const first = from + tap_offset(weight, tap);
    if (step[1] == 1) {
      read_transposed(first, step[0], outputs.count, inputs.count, to + tap, taps);
    } else {
      for (int c = 0; c < inputs.count; ++c)
        to[c * taps + tap] = load_strided(first + c * step[1], step[0], outputs.count);
    }
  }
}

// Calls write(taps, to, row_step) for each input channel of each column. `to` is the place of its first
// filter, if every channel takes `rows` rows of each.
template <class Write>
void for_each_kernel(const Tensor& weight, const GroupWidths& widths, int64_t filters, int rows,
                     float* packed, Write write) {
  std::vector<Range> columns;
  int64_t first = 0;
  for (const int64_t channels : widths) {
    for_each_vector(first, first + channels,
                    [&](int64_t output, int count) { columns.push_back({output, count}); });
    first += channels;
  }
  const EvenSplit panels = panels_of(widths);
  const int64_t inputs = weight.shape[1], taps = weight.shape[2] * weight.shape[3],
                chunks = ceil_div(inputs, kLanes);
  const int threads = threads_for(weight.elements());
  const int64_t chunk_size = kLanes * taps;
  const Scratch& scratch = Scratch::of(threads, kPanelColumns * chunk_size * kLanes);
  parallel_ranges(panels.parts * chunks, threads, [&](int thread, int64_t begin, int64_t end) {
    Vector* const kernels = reinterpret_cast<Vector*>(scratch[thread]);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t panel = task / chunks, first_column = panels.begin(panel), width = panels.size(panel);
      const int64_t first_input = task % chunks * kLanes;
      const Range chunk{first_input, static_cast<int>(std::min<int64_t>(kLanes, inputs - first_input))};
      for (int column = 0; column < width; ++column)
        read_taps(weight, columns[first_column + column], chunk, kernels + column * chunk_size);
      float* const to = packed + (first_column * filters * inputs + first_input * width) * rows * kLanes;
      for (int c = 0; c < chunk.count; ++c) {
        for (int column = 0; column < width; ++column)
          write(kernels + column * chunk_size + c * taps, to + (c * rows * width + column) * kLanes,
                width * kLanes);
      }
    }
  });
}

template <class Method>
void pack_transformed(const Tensor& weight, const GroupWidths& widths, float* packed) {
  constexpr int kFold = Method::kFold, kPhases = kFold * kFold, kSide = Method::kFilter.kRows;
  const int64_t depth = weight.shape[1] * kPhases;
  for_each_kernel(
      weight, widths, Method::kFilters, kPhases, packed,
      [=](const Vector* taps, float* to, int64_t row_step) {
        for (int phase = 0; phase < kPhases; ++phase) {
          transform_square<Method::kFilter>(
              [&](int y, int x) YK_LAMBDA {
                return taps[(y * kFold + phase / kFold) * 3 * kFold + x * kFold + phase % kFold];
              },
              [&](int y, int x, Vector value) YK_LAMBDA {
                store(to + (Method::kSchedule.slot_of_filter[y * kSide + x] * depth + phase) * row_step,
                      value);
              });
        }
      });
}

}  // namespace

int64_t packed_weight_size(const Tensor& weight, const GroupWidths& widths, Algorithm algorithm) {
  int64_t filters = weight.shape[2] * weight.shape[3];
  with_winograd(algorithm, [&](auto method) { filters = method.kFilters * method.kFold * method.kFold; });
  return panels_of(widths).total * kLanes * weight.shape[1] * filters;
}

void pack_weight(const Tensor& weight, const GroupWidths& widths, Algorithm algorithm, const Tensor& packed) {
  prefer_huge_pages(packed);
  if (algorithm == Algorithm::depthwise) return pack_depthwise(weight, packed.as<float>());
  with_winograd(algorithm,
                [&](auto method) { pack_transformed<decltype(method)>(weight, widths, packed.as<float>()); });
  if (algorithm != Algorithm::direct) return;
  const int64_t inputs = weight.shape[1], count = weight.shape[2] * weight.shape[3];
  for_each_kernel(weight, widths, count, 1, packed.as<float>(),
                  [=](const Vector* taps, float* to, int64_t row_step) {
                    for (int64_t tap = 0; tap < count; ++tap) store(to + tap * inputs * row_step, taps[tap]);
                  });
}

}  // namespace yk::YK_ISA
