// A thread owns a pair of boxes.
#include "cuda/launch.cuh"

namespace yk::cuda {
namespace {

__device__ Box<float> box_at(const Tensor& boxes, int64_t pair) {
  return {{boxes.get(4 * pair), boxes.get(4 * pair + 1), boxes.get(4 * pair + 2), boxes.get(4 * pair + 3)}};
}

__global__ void iou_kernel(Tensor first, Tensor second, Tensor iou, IouKind kind, BoxFormat format) {
  for (int64_t pair = thread_index(); pair < first.shape[0]; pair += thread_count()) {
    iou.set(pair, iou_of(box_at(first, pair), box_at(second, pair), kind, format).value);
  }
}

__global__ void iou_gradient_kernel(Tensor first, Tensor second, Tensor grad_iou, Tensor grad_first,
                                    IouKind kind, BoxFormat format) {
  for (int64_t pair = thread_index(); pair < first.shape[0]; pair += thread_count()) {
    const Box<float> gradient = iou_of(box_at(first, pair), box_at(second, pair), kind, format).gradient;
    const float incoming = grad_iou.get(pair);
    for (int i = 0; i < 4; ++i) grad_first.set(4 * pair + i, incoming * gradient.at[i]);
  }
}

}  // namespace

void box_iou_forward(const Tensor& first, const Tensor& second, const Tensor& iou, IouKind kind,
                     BoxFormat format, Stream stream) {
  launch(iou_kernel, blocks_for(first.shape[0], kThreads), 1, stream, first, second, iou, kind, format);
}

void box_iou_backward(const Tensor& first, const Tensor& second, const Tensor& grad_iou,
                      const Tensor& grad_first, IouKind kind, BoxFormat format, Stream stream) {
  launch(iou_gradient_kernel, blocks_for(first.shape[0], kThreads), 1, stream, first, second, grad_iou,
         grad_first, kind, format);
}

}  // namespace yk::cuda
