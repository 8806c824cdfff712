// The backward pass of a depthwise convolution, one row of the input at a time.
//
// An input pixel and a tap meet the same output gradient in both directions: times the tap it adds to dgrad,
// and times the pixel to wgrad. So one stencil (see conv/depthwise.h) over a ring of output gradients serves
// both. At stride 2 the even and the odd pixels of a row meet different taps, so each *phase* has its own.
//
// The rows are cut into *parts* by their number alone, each with partial sums of its own, so the number of
// threads changes no bit. Channels have no sum in common, and are cut into as many slices as the threads
// need.
#include "cpu/conv/depthwise.h"

#include <deque>

#include "cpu/conv/backward/algorithms.h"
#include "cpu/conv/backward/maps.h"

namespace yk::YK_ISA {
namespace {

constexpr int64_t kPartRows = 20, kMostParts = 64;  // a part reloads the few rows above its first

OutputGrad narrowed(const OutputGrad& whole, int64_t first, int64_t count) {
  using YK_ISA::narrowed;
  return {narrowed(whole.x, 1, first, count),         narrowed(whole.grad_out, 1, first, count),
          narrowed(whole.norm, first, count),         narrowed(whole.grad_weight, 0, first, count),
          narrowed(whole.grad_bias, 0, first, count), whole.count};
}

// Some channels of one operand, and each part's sums for them.
class Slice {
 public:
  Slice(const Operand& operand, const InputGrad& request, int64_t first_of_operand, int64_t offset,
        int64_t channels, const Tensor& weight, const Geometry& geometry, const OutputGrad& output_grad,
        int64_t parts, bool has_wgrad)
      : geometry_(geometry),
        columns_(ceil_div(channels, kLanes)),
        taps_(geometry.kernel[0] * geometry.kernel[1]),
        panel_(operand, request, first_of_operand, offset, channels, columns_ | 1),
        output_grad_(narrowed(output_grad, panel_.first, channels)),
        reader_(output_grad_),
        ring_(ceil_div(geometry.kernel[0], geometry.stride[0]), output_grad.x.shape[3], columns_),
        weights_(columns_ * taps_),
        grad_weights_(has_wgrad ? parts * weights_.size() : 0),
        totals_(parts * channels) {
    pack_depthwise(YK_ISA::narrowed(weight, 0, panel_.first, channels),
                   reinterpret_cast<float*>(weights_.data()));
  }

  // The ring, a row of activated inputs, a row of their gradients, and the sums for the operand's BatchNorm.
  int64_t scratch_floats() const { return ring_.floats() + 2 * row_floats() + 2 * panel_.width(); }

  // Rows are numbered through the whole batch.
  void run(int64_t part, int64_t first_row, int64_t end_row, float* scratch) {
    std::fill(scratch + ring_.floats(), scratch + scratch_floats(), 0.0f);
    float *const inputs = scratch + ring_.floats(), *const gradients = inputs + row_floats();
    TileSums<true> sums{&totals_[part * panel_.channels], panel_.channels,
                        reinterpret_cast<Vector*>(gradients + row_floats())};
    const Input& input = panel_.input();
    const int64_t step = panel_.width(), stride = geometry_.stride[1];
    int64_t loaded = 0;  // the first row of the output that is not yet in the ring
    for (int64_t row = first_row; row < end_row; ++row) {
      const int64_t image = row / input.height, y = row % input.height;
      if (row == first_row || y == 0) loaded = std::max<int64_t>(0, last_reader(y) + 1 - ring_.rows);
      for (; loaded <= last_reader(y) && loaded < output_height(); ++loaded)
        load_row(image, loaded, ring_.row(scratch, loaded));
      if (!grad_weights_.empty()) input.copy({image, y, 0, 1, input.width}, {inputs, 0, step});
      CacheLines lines;
      list_lines(image, y, loaded, lines);
      LinePrefetcher prefetcher(lines, columns_ * ceil_div(input.width, RowStencil::kRun));
      for (int phase = 0; phase < stride; ++phase) {
        const RowStencil stencil = stencil_of(y, phase, scratch);
        const int64_t pixels = ceil_div(input.width - phase, stride);
        for (int64_t column = 0, c = 0; column < columns_; ++column, c += kLanes) {
          if (panel_.request.gradient) {
            stencil.apply(c, reinterpret_cast<float*>(&weights_[column * taps_]), pixels,
                          [&](int64_t x, const Vector* run, int count) YK_LAMBDA {
                            prefetcher.advance();
                            for (int i = 0; i < count; ++i)
                              store(gradients + ((x + i) * stride + phase) * step + c, run[i]);
                          });
          }
          if (!grad_weights_.empty())
            stencil.add_weight_gradient(c, inputs + phase * step + c, stride * step, pixels,
                                        &grad_weights_[(part * columns_ + column) * taps_]);
        }
      }
      if (panel_.request.gradient) panel_.finish(gradients, row * input.width, input.width, sums);
      if (panel_.request.grad_weight) sums.flush();
    }
  }

  void sum_parts(const Tensor& grad_weight) {
    panel_.write_norm_gradients(totals_.data(), totals_.size() / panel_.channels, panel_.channels);
    if (!grad_weight) return;
    for (size_t first = weights_.size(); first < grad_weights_.size(); first += weights_.size()) {
      for (size_t i = 0; i < weights_.size(); ++i) grad_weights_[i] += grad_weights_[first + i];
    }
    for_each_vector(0, panel_.channels, [&](int64_t c, int count) {
      float* const kernel = grad_weight.as<float>() + (panel_.first + c) * grad_weight.stride[0];
      for (int64_t tap = 0; tap < taps_; ++tap)
        store_strided(kernel + tap_offset(grad_weight, tap), grad_weight.stride[0],
                      grad_weights_[c / kLanes * taps_ + tap], count);
    });
  }

 private:
  int64_t output_height() const { return output_grad_.x.shape[2]; }

  // Each phase is padded to whole short runs.
  int64_t row_floats() const {
    return (panel_.input().width + RowStencil::kShortRun * geometry_.stride[1]) * panel_.width();
  }

  // The last row of the output, if that had no end, whose window starts at or above row y of the input.
  int64_t last_reader(int64_t y) const { return (y + geometry_.padding[0]) / geometry_.stride[0]; }

  void load_row(int64_t image, int64_t y, float* to) const {
    const int64_t width = output_grad_.x.shape[3], first = (image * output_height() + y) * width,
                  step = ring_.pixel_step;
    reader_.for_each_column([=](int64_t c, auto gradient) YK_LAMBDA {
      for (int64_t x = 0; x < width; ++x) store(to + x * step + c, gradient(first + x));
    });
  }

  // Input pixel (y, x) meets tap (down, across) in output ((y + padding - down) / stride, likewise for x),
  // where both are whole numbers. Outputs further right meet taps further left.
  RowStencil stencil_of(int64_t y, int phase, float* scratch) const {
    const auto& [kernel, stride, padding, groups] = geometry_;
    RowStencil stencil(ring_.pixel_step, -stride[1]);
    const int leftmost = (phase + padding[1]) % stride[1], taps = ceil_div(kernel[1] - leftmost, stride[1]);
    const int rightmost = leftmost + (taps - 1) * stride[1],
              first_output = (phase + padding[1] - rightmost) / stride[1];
    for (int down = (y + padding[0]) % stride[0]; down < kernel[0]; down += stride[0]) {
      const int64_t line = (y + padding[0] - down) / stride[0];
      if (line >= 0 && line < output_height())
        stencil.add({ring_.row(scratch, line), output_grad_.x.shape[3], first_output,
                     down * kernel[1] + rightmost, taps});
    }
    return stencil;
  }

  // What is touched between this row's stencils and the next one's.
  void list_lines(int64_t image, int64_t y, int64_t loaded, CacheLines& lines) const {
    auto add = [&](const Tensor& map, int64_t row) {
      if (map) lines.add(map, {image, row, 0, 1, map.shape[3]}, 0, panel_.channels);
    };
    add(panel_.request.gradient, y), add(panel_.request.addend, y), add(panel_.x(), y + 1);
    if (loaded <= last_reader(y + 1)) add(output_grad_.x, loaded), add(output_grad_.grad_out, loaded);
  }

  const Geometry geometry_;
  const int64_t columns_, taps_;
  const InputPanel panel_;
  const OutputGrad output_grad_;
  const OutputGradReader reader_;

  const RowRing ring_;
  std::vector<Vector> weights_, grad_weights_;  // (column, tap) and (part, column, tap)
  std::vector<Totals> totals_;                  // (part, channel)
};

}  // namespace

void depthwise_gradients(const std::vector<Operand>& operands, const Tensor& weight, const Geometry& geometry,
                         const OutputGrad& output_grad, const std::vector<InputGrad>& requests,
                         const Tensor& grad_weight) {
  check_depthwise(weight, geometry);
  const int64_t rows = operands[0].x.shape[0] * operands[0].x.shape[2];
  const EvenSplit parts{rows, std::clamp<int64_t>(rows / kPartRows, 1, kMostParts)};
  const int threads = threads_for(rows * operands[0].x.shape[3] * geometry.groups);
  const int64_t slices_wanted =
      parts.parts >= 4 * threads ? 1 : threads / std::gcd<int64_t>(threads, parts.parts);
  std::deque<Slice> slices;
  int64_t first = 0, floats = 0;
  for (size_t index = 0; index < operands.size(); first += operands[index++].x.shape[1]) {
    if (operands[index].scale != 1)
      throw std::invalid_argument("depthwise gradients take no upsampled operand");
    const int64_t channels = operands[index].x.shape[1], columns = ceil_div(channels, kLanes);
    const EvenSplit split{columns, std::min(columns, slices_wanted)};
    for (int64_t i = 0; i < split.parts && (grad_weight || requests[index].gradient); ++i) {
      const int64_t begin = split.begin(i) * kLanes, end = std::min(channels, split.begin(i + 1) * kLanes);
      slices.emplace_back(operands[index], requests[index], first, begin, end - begin, weight, geometry,
                          output_grad, parts.parts, bool(grad_weight));
      floats = std::max(floats, slices.back().scratch_floats());
    }
  }
  const Scratch& scratch = Scratch::of(threads, floats);
  parallel_ranges(parts.parts * slices.size(), threads, [&](int thread, int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / slices.size();
      slices[task % slices.size()].run(part, parts.begin(part), parts.begin(part + 1), scratch[thread]);
    }
  });
  for (Slice& slice : slices) slice.sum_parts(grad_weight);
}

}  // namespace yk::YK_ISA
