// The Python module. Each back end is a submodule, and all have the same function names.
#include "bindings/contents.h"
#include "bindings/loops.h"
#include "bindings/pictures.h"
#include "bindings/record_casters.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace py = pybind11;

namespace yk {
namespace {

using T = const Tensor&;
using Tensors = const std::vector<Tensor>&;

template <class Function>
void define(py::module_ module, const char* name, Function function) {
  module.def(name, function, py::call_guard<py::gil_scoped_release>());
}

void bind_detection(py::module_ module, BoxIouForward* box_iou_forward, BoxIouBackward* box_iou_backward,
                    BuildTargets* build_targets, LossForward* loss_forward, LossBackward* loss_backward) {
  define(module, "box_iou_forward", box_iou_forward);
  define(module, "box_iou_backward", box_iou_backward);
  define(module, "build_targets",
         [=](T targets, T anchors, const GridSizes& sizes, MatchRule rule, T indices, T boxes, T counts,
             T status, Stream stream) {
           Matching matching(targets, anchors, sizes, rule);
           matching.indices = indices.as<MatchIndex>();
           matching.boxes = boxes.as<Box<float>>();
           matching.counts = counts.as<int32_t>();
           matching.status = status.as<int64_t>();
           build_targets(matching, true, stream);
         });
  module.def("loss_workspace_terms",
             [] { return std::tuple(Loss::kBytesPerCell, Loss::kBytesPerPair, Loss::kBytesPerLevel); });
  define(module, "loss_forward",
         [=](Tensors predictions, T targets, T anchors, const LossOptions& options, T workspace, T balance,
             T total, T parts, T status, Stream stream) {
           Loss loss(predictions, targets, anchors, options, workspace);
           loss.matching.status = status.as<int64_t>();
           loss_forward(loss, balance, total, parts, stream);
         });
  define(module, "loss_backward",
         [=](Tensors predictions, T targets, T anchors, const LossOptions& options, T workspace, T grad_loss,
             Tensors gradients, Stream stream) {
           loss_backward(Loss(predictions, targets, anchors, options, workspace), grad_loss,
                         Levels(gradients), stream);
         });
}

void bind_head_loss(py::module_ module, HeadLossForward* forward, HeadLossScratchBytes* scratch_bytes,
                    HeadLossBackward* backward) {
  define(module, "head_loss_forward",
         [=](const HeadTensors& head, T targets, T anchors, const LossOptions& options, T workspace,
             T balance, T total, T parts, T status, Stream stream) {
           HeadLoss loss(head, targets, anchors, options, workspace);
           loss.matching.status = status.as<int64_t>();
           forward(loss, balance, total, parts, stream);
         });
  module.def("head_loss_scratch_bytes",
             [=](const HeadTensors& head, T targets, T anchors, const LossOptions& options, T workspace) {
               return scratch_bytes(HeadLoss(head, targets, anchors, options, workspace));
             });
  define(module, "head_loss_backward",
         [=](const HeadTensors& head, T targets, T anchors, const LossOptions& options, T workspace,
             T grad_loss, const HeadTensors& gradients, T scratch, Stream stream) {
           backward(HeadLoss(head, targets, anchors, options, workspace), grad_loss, Head(gradients), scratch,
                    stream);
         });
}

void bind_aligned_loss(py::module_ module, AlignedLossForward* forward, AlignedLossBackward* backward) {
  using Strides = const std::vector<float>&;
  using Options = const AlignedLossOptions&;
  module.def("aligned_loss_workspace_bytes", [](Tensors boxes, Tensors scores, T targets,
                                                const GridSizes& sizes, Strides strides, Options options) {
    return AlignedLoss(boxes, scores, targets, sizes, strides, options, {}).workspace_bytes;
  });
  define(module, "aligned_loss_forward",
         [=](Tensors boxes, Tensors scores, T targets, const GridSizes& sizes, Strides strides,
             Options options, T workspace, T total, T parts, T status, Stream stream) {
           AlignedLoss loss(boxes, scores, targets, sizes, strides, options, workspace);
           loss.status = status.as<int64_t>();
           forward(loss, total, parts, stream);
         });
  define(
      module, "aligned_loss_backward",
      [=](Tensors boxes, Tensors scores, T targets, const GridSizes& sizes, Strides strides, Options options,
          T workspace, T grad_loss, Tensors grad_boxes, Tensors grad_scores, Stream stream) {
        backward(AlignedLoss(boxes, scores, targets, sizes, strides, options, workspace), grad_loss,
                 {{grad_boxes, sizes}, {grad_scores, sizes}}, stream);
      });
}

void bind_inference(py::module_ module, Decode* decode, DecodeDistances* decode_distances,
                    NmsWorkspaceBytes* nms_workspace_bytes, Suppress* nms) {
  define(module, "decode",
         [=](Tensors levels, T anchors, T strides, bool classic, T decoded, Tensors copies, Stream stream) {
           decode(Predictions(levels, anchors, strides, classic), decoded, Levels(copies), stream);
         });
  define(module, "decode_distances",
         [=](Tensors boxes, Tensors scores, const GridSizes& sizes, T strides, T bins, bool as_corners,
             T decoded, Stream stream) {
           decode_distances({boxes, scores, sizes, strides, bins, as_corners, decoded}, stream);
         });
  module.def("nms_workspace_bytes", nms_workspace_bytes);
  define(module, "nms",
         [=](Tensors levels, T anchors, T strides, bool classic, const NmsOptions& options, T wanted,
             T workspace, T boxes, T counts, Stream stream) {
           const Predictions predictions(levels, anchors, strides, classic);
           nms(Nms(predictions, options, wanted, boxes, counts), workspace, stream);
         });
}

void bind_layers(py::module_ module, BatchNormForward* batch_norm_forward,
                 BatchNormBackward* batch_norm_backward, PoolForward* pool_forward,
                 PoolBackward* pool_backward) {
  define(module, "pool_forward", pool_forward);
  define(module, "pool_backward", pool_backward);
  define(module, "batch_norm_forward", batch_norm_forward);
  define(module, "batch_norm_backward", batch_norm_backward);
}

// Whether the processor has AMX's bfloat16 tiles, and the system lets programs use them.
bool has_amx() {
#ifdef __x86_64__
  constexpr unsigned kBFloat16Tiles = 1 << 22, kTileState = 3 << 17;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(d & kBFloat16Tiles)) return false;
  asm volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
  return (a & kTileState) == kTileState;
#else
  return false;
#endif
}

void bind_convolutions(py::module_ module, ChooseAlgorithm* choose_algorithm,
                       HasFastProducts* has_fast_products, PackedWeightSize* packed_weight_size,
                       PackWeight* pack_weight, Convolve* convolve, ConvolveWithStats* convolve_with_stats,
                       ConvolutionGradients* convolution_gradients) {
  module.def("choose_algorithm", choose_algorithm, py::arg("weight"), py::arg("geometry"), py::arg("size"),
             py::arg("is_packed_once"), py::arg("precision") = py::module_::import("torch").attr("float32"));
  module.def("has_fast_products", has_fast_products);
  module.def("has_amx", [answer = has_amx()] { return answer; });
  module.def("packed_weight_size", packed_weight_size);
  define(module, "pack_weight", pack_weight);
  define(module, "convolve", convolve);
  define(module, "convolve_with_stats", convolve_with_stats);
  define(module, "convolution_gradients", convolution_gradients);
}

void bind_frozen(py::module_ module, RunNetwork* run_network, Screen* screen, Predict* predict) {
  // Reading the steps takes longer than running a small network. The caller keeps their tensors alive.
  module.def("bind_network", [=](const decltype(Network::maps)& maps, const decltype(Network::steps)& steps) {
    auto run = [=, network = Network{maps, steps}](Tensors tensors, T workspace) {
      run_network(network, tensors, workspace);
    };
    return py::cpp_function(run, py::call_guard<py::gil_scoped_release>());
  });
  define(module, "screen", screen);
  define(module, "predict", predict);
}

// The caller keeps the tensors' memory alive, and binds again when one of them has moved.
void bind_hashing(py::module_ module, HashTensors* hash_tensors) {
  module.def("bind_hash", [=](Tensors tensors) {
    return py::cpp_function([=] { return hash_tensors(tensors); }, py::call_guard<py::gil_scoped_release>());
  });
}

}  // namespace
}  // namespace yk

#define YK_BIND_DETECTION(name)                                                                            \
  bind_detection(module.def_submodule(#name), name::box_iou_forward, name::box_iou_backward,               \
                 name::build_targets, name::loss_forward, name::loss_backward);                            \
  bind_head_loss(module.def_submodule(#name), name::head_loss_forward, name::head_loss_scratch_bytes,      \
                 name::head_loss_backward);                                                                \
  bind_aligned_loss(module.def_submodule(#name), name::aligned_loss_forward, name::aligned_loss_backward); \
  bind_inference(module.def_submodule(#name), name::decode, name::decode_distances,                        \
                 name::nms_workspace_bytes, name::nms)
#define YK_BIND_CPU(name)                                                                                   \
  YK_BIND_DETECTION(name);                                                                                  \
  bind_layers(module.def_submodule(#name), name::batch_norm_forward, name::batch_norm_backward,             \
              name::pool_forward, name::pool_backward);                                                     \
  bind_convolutions(module.def_submodule(#name), name::choose_algorithm, name::has_fast_products,           \
                    name::packed_weight_size, name::pack_weight, name::convolve, name::convolve_with_stats, \
                    name::convolution_gradients);                                                           \
  define(module.def_submodule(#name), "sparse_head_gradients", name::sparse_head_gradients);                \
  module.def_submodule(#name).def("holds_the_same", holds_the_same);                                        \
  bind_loops(module.def_submodule(#name), name::trace_loops);                                               \
  bind_warp(module.def_submodule(#name), name::warp_pictures);                                              \
  bind_hashing(module.def_submodule(#name), name::hash_tensors);                                            \
  bind_frozen(module.def_submodule(#name), name::run_network, name::screen, name::predict)

// A CPU submodule exists only if this processor can run it.
PYBIND11_MODULE(_C, module) {
  using namespace yk;
  py::detail::type_caster<Tensor>::initialize();
#ifdef YK_WITH_BASELINE
  YK_BIND_CPU(baseline);
#endif
#ifdef YK_WITH_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    YK_BIND_CPU(avx2);
  }
#endif
#ifdef YK_WITH_AVX512
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    YK_BIND_CPU(avx512);
  }
#endif
#ifdef YK_WITH_CUDA
  YK_BIND_DETECTION(cuda);
#endif
}
