// The backward pass of a head's 1 x 1 convolution, from the gradient of its logits. A detection loss gives a
// gradient to every cell's objectness, but to the other logits of matches alone. So dgrad and wgrad are a
// thin GEMM over all pixels, plus a full one over the few rows that have more. Those are found by reading the
// gradient, so any loss gets the right result.
//
// The pixels are cut into *parts* by their number alone, each with sums of its own for the weight and bias.
#include "cpu/conv/tasks.h"
#include "cpu/gemm/matmul.h"
#include "cpu/layout.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

constexpr int kSweptPixels = 24, kQueuedRows = 96;
constexpr int64_t kPartPixels = 200, kMostParts = 32;

class SparseHead {
 public:
  SparseHead(const Tensor& x, const Tensor& weight, const Tensor& grad_logits, const Tensor& grad_x)
      : x_(x),
        grad_logits_(grad_logits),
        grad_x_(grad_x),
        weight_(weight.as<float>()),
        channels_(x.shape[1]),
        anchors_(grad_logits.shape[1]),
        outputs_(grad_logits.shape[4]),
        cells_(x.shape[2] * x.shape[3]),
        pitch_(odd_lines(channels_)),
        output_pitch_(odd_lines(outputs_)) {}

  void run(const Tensor& grad_weight, const Tensor& grad_bias) const {
    const int64_t pixels = x_.shape[0] * cells_, rows = anchors_ * outputs_;
    const EvenSplit parts{pixels, std::clamp<int64_t>(pixels / kPartPixels, 1, kMostParts)};
    const int64_t weight_floats = grad_weight ? rows * pitch_ : 0,
                  part_floats = weight_floats + anchors_ * output_pitch_;
    const std::unique_ptr<Vector[]> memory(new Vector[parts.parts * part_floats / kLanes]);
    float* const sums = reinterpret_cast<float*>(memory.get());
    const int threads = threads_for(pixels * channels_);
    const Scratch& scratch =
        Scratch::of(threads, kQueuedRows * (2 * pitch_ + output_pitch_) + kSweptPixels * anchors_);
    prefer_huge_pages(grad_x_);
    parallel_claims(parts.parts, threads, [&](const Claim& claim) {
      float *const own = sums + claim.task * part_floats, *const features = scratch[claim.thread];
      std::fill_n(own, part_floats, 0.0f);
      const Part part{grad_weight ? own : nullptr, own + weight_floats, features,
                      features + kQueuedRows * pitch_, features + 2 * kQueuedRows * pitch_};
      run_part(part, parts.begin(claim.task), parts.begin(claim.task + 1));
    });

    auto add_parts = [&](int64_t offset, int64_t count, float* to) {
      for_each_vector(0, count, [&](int64_t i, int lanes) YK_LAMBDA {
        Vector total{};
        for (int64_t part = 0; part < parts.parts; ++part)
          total += load(sums + part * part_floats + offset + i);
        store(to + i, total, lanes);
      });
    };
    parallel_for(grad_weight ? rows : 0, threads_for(parts.parts * weight_floats), [&](int64_t row) {
      add_parts(row * pitch_, channels_, grad_weight.as<float>() + row * channels_);
    });
    for (int anchor = 0; anchor < anchors_; ++anchor)
      add_parts(weight_floats + anchor * output_pitch_, outputs_, grad_bias.as<float>() + anchor * outputs_);
  }

 private:
  // A part's sums, and its thread's float32 copies of the rows that are being multiplied.
  struct Part {
    float *grad_weight, *grad_bias, *features, *grad_features, *grad_logits;
  };
  using Queue = std::vector<int64_t>;  // of one anchor's pixels that have more than an objectness

  void run_part(const Part& part, int64_t begin, int64_t end) const {
    std::vector<Queue> queues(anchors_);
    for (int64_t first = begin; first < end; first += kSweptPixels) {
      const int count = std::min<int64_t>(kSweptPixels, end - first);
      with_element_type(x_.dtype,
                        [&](auto element) { read_pixels<decltype(element)>(part, first, count, queues); });
      multiply(part, kObjectness, outputs_, anchors_, count, anchors_);
      write_features(part, count, false, [=](int i) { return first + i; });
      for (int anchor = 0; anchor < anchors_; ++anchor) {
        if (queues[anchor].size() + kSweptPixels > kQueuedRows || first + count == end)
          run_queue(part, anchor, std::exchange(queues[anchor], {}));
      }
    }
  }

  // Copies the features and the objectness's gradients, and queues the rows that have more.
  template <class Element>
  void read_pixels(const Part& part, int64_t first, int count, std::vector<Queue>& queues) const {
    const int64_t outputs = outputs_;
    const Ints is_other = lane_numbers() != float(kObjectness % kLanes);
    for (int i = 0; i < count; ++i) {
      if (part.grad_weight) read_features<Element>(part, i, first + i, kSweptPixels);
      for (int anchor = 0; anchor < anchors_; ++anchor) {
        const Element* const row = logits_of<Element>(anchor, first + i);
        Ints has_more{};
        for_each_vector(0, outputs, [&](int64_t c, int lanes) YK_LAMBDA {
          prefetch(row + kSweptPixels * outputs + c);
          const Ints is_set = load(row + c, lanes) != 0.0f;
          has_more |= c == kObjectness / kLanes * kLanes ? is_set & is_other : is_set;
        });
        if (lane_bits(has_more)) queues[anchor].push_back(first + i);
        part.grad_bias[anchor * output_pitch_ + kObjectness] += part.grad_logits[i * anchors_ + anchor] =
            read(row + kObjectness);
      }
    }
  }

  void run_queue(const Part& part, int anchor, const Queue& pixels) const {
    const int count = pixels.size();
    if (count == 0) return;
    with_element_type(x_.dtype, [&](auto element) {
      for (int i = 0; i < count; ++i) {
        if (part.grad_weight) read_features<decltype(element)>(part, i, pixels[i], 0);
        float *const row = part.grad_logits + i * output_pitch_, *const bias =
                                                                     part.grad_bias + anchor * output_pitch_;
        copy(row, logits_of<decltype(element)>(anchor, pixels[i]), outputs_, 0);
        row[kObjectness] = 0;
        for (int64_t c = 0; c < outputs_; c += kLanes) store(bias + c, load(bias + c) + load(row + c));
      }
    });
    multiply(part, anchor * outputs_, 1, outputs_, count, output_pitch_);
    write_features(part, count, true, [&](int i) { return pixels[i]; });
  }

  // wgrad and dgrad of so many copied pixels, for `rows` rows of the weight that lie `row_step` apart.
  void multiply(const Part& part, int64_t first_row, int64_t row_step, int rows, int pixels,
                int64_t logits_pitch) const {
    const Matrix<float> logits{part.grad_logits, logits_pitch, 1};
    if (part.grad_weight)
      matmul<Float32Traits>(part.grad_weight + first_row * pitch_, row_step * pitch_, true,
                            logits.transposed(), {part.features, pitch_, 1}, rows, pixels, channels_);
    if (grad_x_)
      matmul<Float32Traits>(part.grad_features, pitch_, false, logits,
                            {weight_ + first_row * channels_, row_step * channels_, 1}, pixels, rows,
                            channels_);
  }

  template <class Element>
  YK_INLINE const Element* logits_of(int anchor, int64_t pixel) const {
    return grad_logits_.as<Element>() +
           (pixel + (pixel / cells_ * (anchors_ - 1) + anchor) * cells_) * outputs_;
  }

  template <class Element>
  YK_INLINE void read_features(const Part& part, int row, int64_t pixel, int64_t pixels_ahead) const {
    copy(part.features + row * pitch_, x_.as<Element>() + pixel * channels_, channels_,
         pixels_ahead * channels_);
  }

  // Fills whole registers.
  template <class Element>
  static YK_INLINE void copy(float* to, const Element* from, int64_t count, int64_t lookahead) {
    for_each_vector(0, count, [&](int64_t c, int lanes) YK_LAMBDA {
      prefetch(from + lookahead + c);
      store(to + c, load(from + c, lanes));
    });
  }

  template <class PixelOf>
  void write_features(const Part& part, int count, bool adds, PixelOf pixel_of) const {
    with_element_type(x_.dtype, [&, channels = channels_](auto element) {
      for (int i = 0; grad_x_ && i < count; ++i) {
        auto* const to = grad_x_.as<decltype(element)>() + pixel_of(i) * channels;
        const float* const from = part.grad_features + i * pitch_;
        for_each_vector(0, channels, [&](int64_t c, int lanes) YK_LAMBDA {
          if (!adds) prefetch(to + kSweptPixels * channels + c);
          store(to + c, adds ? load(from + c) + load(to + c, lanes) : load(from + c), lanes);
        });
      }
    });
  }

  const Tensor &x_, &grad_logits_, &grad_x_;
  const float* const weight_;
  const int64_t channels_, anchors_, outputs_, cells_, pitch_, output_pitch_;
};

}  // namespace

void sparse_head_gradients(const Tensor& x, const Tensor& weight, const Tensor& grad_logits,
                           const Tensor& grad_x, const Tensor& grad_weight, const Tensor& grad_bias) {
  SparseHead(x, weight, grad_logits, grad_x).run(grad_weight, grad_bias);
}

}  // namespace yk::YK_ISA
