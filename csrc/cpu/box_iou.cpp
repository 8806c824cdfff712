// One pair of boxes per lane. Four registers of consecutive boxes are transposed into one per coordinate.
#include "cpu/parallel.h"
#include "cpu/shuffles.h"
#include "cpu/vector.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

YK_INLINE int lanes_in_register(int index, int boxes) {
  return std::clamp(4 * boxes - index * kLanes, 0, kLanes);
}

template <class Element>
YK_INLINE Box<Vector> load_boxes(const Element* from, int count) {
  Box<Vector> boxes;
  for (int i = 0; i < 4; ++i) boxes.at[i] = load(from + i * kLanes, lanes_in_register(i, count));
  transpose<kLanes>(boxes.at);
  return boxes;
}

template <class Element>
YK_INLINE void store_boxes(Element* to, Box<Vector> boxes, int count) {
  transpose<4>(boxes.at);
  for (int i = 0; i < 4; ++i) store(to + i * kLanes, boxes.at[i], lanes_in_register(i, count));
}

// Calls use(Element{}, iou, pair, count) for every register of pairs.
template <class Use>
void for_each_iou(const Tensor& first, const Tensor& second, IouKind kind, BoxFormat format, Use use) {
  const int64_t pairs = first.shape[0];
  with_element_type(first.dtype, [&](auto element) {
    using Element = decltype(element);
    parallel_ranges(ceil_div(pairs, kLanes), threads_for(4 * pairs), [&](int, int64_t begin, int64_t end) {
      for_each_vector(begin * kLanes, std::min(end * kLanes, pairs), [&](int64_t pair, int count) YK_LAMBDA {
        const Box<Vector> a = load_boxes(first.as<Element>() + 4 * pair, count);
        const Box<Vector> b = load_boxes(second.as<Element>() + 4 * pair, count);
        use(element, iou_of(a, b, kind, format), pair, count);
      });
    });
  });
}

}  // namespace

void box_iou_forward(const Tensor& first, const Tensor& second, const Tensor& iou, IouKind kind,
                     BoxFormat format, Stream) {
  for_each_iou(first, second, kind, format,
               [&](auto element, const Iou<Vector>& result, int64_t pair, int count)
                   YK_LAMBDA { store(iou.as<decltype(element)>() + pair, result.value, count); });
}

void box_iou_backward(const Tensor& first, const Tensor& second, const Tensor& grad_iou,
                      const Tensor& grad_first, IouKind kind, BoxFormat format, Stream) {
  for_each_iou(first, second, kind, format,
               [&](auto element, Iou<Vector> result, int64_t pair, int count) YK_LAMBDA {
                 const Vector incoming = load(grad_iou.as<decltype(element)>() + pair, count);
                 for (Vector& gradient : result.gradient.at) gradient *= incoming;
                 store_boxes(grad_first.as<decltype(element)>() + 4 * pair, result.gradient, count);
               });
}

}  // namespace yk::YK_ISA
