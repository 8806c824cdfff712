// The Python module. It reads tensors through their Python attributes, so it builds without torch and one
// binary serves every torch release. Each back end is a submodule with the same function names.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels.h"

namespace py = pybind11;

namespace pybind11::detail {

template <>
struct type_caster<yk::Tensor> {
  PYBIND11_TYPE_CASTER(yk::Tensor, const_name("torch.Tensor | None"));

  static inline handle data_ptr, dtype, shape, stride, storage, nbytes, offset, itemsize, is_neg, dtypes[3];

  // The references are kept for the life of the process.
  static void initialize() {
    data_ptr = PyUnicode_InternFromString("data_ptr");
    dtype = PyUnicode_InternFromString("dtype");
    shape = PyUnicode_InternFromString("shape");
    stride = PyUnicode_InternFromString("stride");
    storage = PyUnicode_InternFromString("untyped_storage");
    nbytes = PyUnicode_InternFromString("nbytes");
    offset = PyUnicode_InternFromString("storage_offset");
    itemsize = PyUnicode_InternFromString("itemsize");
    is_neg = PyUnicode_InternFromString("is_neg");
    int index = 0;
    for (const char* name : {"float32", "float16", "bfloat16"}) {
      dtypes[index++] = object(module_::import("torch").attr(name)).release();
    }
  }

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    const tuple sizes = tensor.attr(shape), steps = call(tensor, stride);
    if (sizes.size() > yk::Tensor::kMaxRank) return false;
    value.data = PyLong_AsVoidPtr(call(tensor, data_ptr).ptr());
    const object own_dtype = tensor.attr(dtype);
    for (int index = 0; index < 3; ++index) {
      if (own_dtype.is(dtypes[index])) value.dtype = static_cast<yk::Dtype>(index);
    }
    value.rank = sizes.size();
    for (int axis = 0; axis < value.rank; ++axis) {
      value.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), axis));
      value.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(steps.ptr(), axis));
    }
    if (value.elements() > 0) check_memory(tensor);
    return true;
  }

  // Sharding and offloading free a tensor's storage and leave its shape.
  void check_memory(handle tensor) const {
    int64_t end = call(tensor, offset).cast<int64_t>() + 1;
    for (int axis = 0; axis < value.rank; ++axis) end += (value.shape[axis] - 1) * value.stride[axis];
    const int64_t bytes = end * tensor.attr(itemsize).cast<int64_t>();
    if (!value || bytes > call(call(tensor, storage), nbytes).cast<int64_t>()) {
      throw value_error("a tensor's storage has been freed, or is smaller than its shape needs");
    }
    if (call(tensor, is_neg).ptr() == Py_True)
      throw value_error("a tensor is lazily negated: use resolve_neg()");
  }

  static object call(handle self, handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(self.ptr(), method.ptr());
    if (!result) throw error_already_set();
    return reinterpret_steal<object>(result);
  }
};

// An enum is its position in the matching tuple of names in reference/.
template <class Enum>
struct enum_caster {
  PYBIND11_TYPE_CASTER(Enum, const_name("int"));

  bool load(handle index, bool) {
    value = static_cast<Enum>(index.cast<int>());
    return true;
  }
};
template <>
struct type_caster<yk::IouKind> : enum_caster<yk::IouKind> {};
template <>
struct type_caster<yk::BoxFormat> : enum_caster<yk::BoxFormat> {};
template <>
struct type_caster<yk::ActivationKind> : enum_caster<yk::ActivationKind> {};
template <>
struct type_caster<yk::Algorithm> : enum_caster<yk::Algorithm> {};

// A struct is a NamedTuple of kernels/arguments.py, with the same fields in the same order.
template <class Struct, class... Fields>
struct struct_caster {
  PYBIND11_TYPE_CASTER(Struct, const_name("tuple"));

  bool load(handle fields, bool) {
    make_caster<std::tuple<Fields...>> caster;
    if (!caster.load(fields, true)) return false;
    value = std::apply([](auto... field) { return Struct{field...}; },
                       cast_op<std::tuple<Fields...>>(std::move(caster)));
    return true;
  }
};
template <>
struct type_caster<yk::Normalization> : struct_caster<yk::Normalization, yk::Tensor, yk::Tensor, yk::Tensor,
                                                      yk::Tensor, float, yk::ActivationKind, float> {};
template <>
struct type_caster<yk::RunningStatistics>
    : struct_caster<yk::RunningStatistics, yk::Tensor, yk::Tensor, yk::Tensor, float> {};
template <>
struct type_caster<yk::MatchRule> : struct_caster<yk::MatchRule, int, int, float, bool> {};
template <>
struct type_caster<yk::LossOptions> : struct_caster<yk::LossOptions, float, float, float, float, float, float,
                                                    float, float, float, yk::IouKind, bool, bool, int> {};
template <>
struct type_caster<yk::NmsOptions> : struct_caster<yk::NmsOptions, float, float, bool, bool> {};
template <>
struct type_caster<yk::Geometry>
    : struct_caster<yk::Geometry, std::array<int, 2>, std::array<int, 2>, std::array<int, 2>> {};
template <>
struct type_caster<yk::Operand>
    : struct_caster<yk::Operand, yk::Tensor, std::optional<yk::Normalization>, int> {};
template <>
struct type_caster<yk::Result> : struct_caster<yk::Result, yk::Tensor, yk::Normalization, yk::Tensor> {};
template <>
struct type_caster<yk::Statistics>
    : struct_caster<yk::Statistics, int64_t, yk::Normalization, std::optional<yk::RunningStatistics>> {};
template <>
struct type_caster<yk::Incoming> : struct_caster<yk::Incoming, yk::Tensor, yk::Tensor, yk::Normalization,
                                                 yk::Tensor, yk::Tensor, int64_t> {};
template <>
struct type_caster<yk::Outgoing>
    : struct_caster<yk::Outgoing, yk::Tensor, yk::Tensor, yk::Tensor, yk::Tensor> {};
template <>
struct type_caster<yk::Map> : struct_caster<yk::Map, int, int64_t, int64_t, int64_t, int64_t> {};
template <>
struct type_caster<yk::ConvolutionStep> : struct_caster<yk::ConvolutionStep, std::vector<std::pair<int, int>>,
                                                        std::vector<std::pair<int, yk::Normalization>>, int,
                                                        yk::Tensor, yk::Geometry, yk::Algorithm> {};
template <>
struct type_caster<yk::PoolStep> : struct_caster<yk::PoolStep, int, int, std::vector<int>, bool> {};
template <>
struct type_caster<yk::Linear> : struct_caster<yk::Linear, yk::Tensor, yk::Tensor> {};
template <>
struct type_caster<yk::FrozenLevel>
    : struct_caster<yk::FrozenLevel, yk::Tensor, std::vector<yk::Linear>, yk::Linear> {};
template <>
struct type_caster<yk::FrozenHead>
    : struct_caster<yk::FrozenHead, std::vector<yk::FrozenLevel>, yk::Tensor, yk::Tensor, bool> {};

}  // namespace pybind11::detail

namespace yk {
namespace {

using T = const Tensor&;
using Tensors = const std::vector<Tensor>&;

template <class Function>
void define(py::module_& module, const char* name, Function function) {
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

void bind_inference(py::module_ module, Decode* decode, NmsWorkspaceBytes* nms_workspace_bytes,
                    Suppress* nms) {
  define(module, "decode",
         [=](Tensors levels, T anchors, T strides, bool classic, T decoded, Tensors copies, Stream stream) {
           decode(Predictions(levels, anchors, strides, classic), decoded, Levels(copies), stream);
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

void bind_convolutions(py::module_ module, ChooseAlgorithm* choose_algorithm,
                       PackedWeightSize* packed_weight_size, PackWeight* pack_weight, Convolve* convolve,
                       ConvolveWithStatistics* convolve_with_statistics,
                       ConvolutionGradients* convolution_gradients) {
  module.def("choose_algorithm", [=](T weight, const Geometry& geometry, const std::array<int64_t, 3>& size,
                                     bool is_packed_once) {
    return static_cast<int>(choose_algorithm(weight, geometry, size, is_packed_once));
  });
  module.def("packed_weight_size", packed_weight_size);
  define(module, "pack_weight", pack_weight);
  define(module, "convolve", convolve);
  define(module, "convolve_with_statistics", convolve_with_statistics);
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

}  // namespace
}  // namespace yk

#define YK_BIND_DETECTION(name)                                                                       \
  bind_detection(module.def_submodule(#name), name::box_iou_forward, name::box_iou_backward,          \
                 name::build_targets, name::loss_forward, name::loss_backward);                       \
  bind_head_loss(module.def_submodule(#name), name::head_loss_forward, name::head_loss_scratch_bytes, \
                 name::head_loss_backward);                                                           \
  bind_inference(module.def_submodule(#name), name::decode, name::nms_workspace_bytes, name::nms)
#define YK_BIND_CPU(name)                                                                          \
  YK_BIND_DETECTION(name);                                                                         \
  bind_layers(module.def_submodule(#name), name::batch_norm_forward, name::batch_norm_backward,    \
              name::pool_forward, name::pool_backward);                                            \
  bind_convolutions(module.def_submodule(#name), name::choose_algorithm, name::packed_weight_size, \
                    name::pack_weight, name::convolve, name::convolve_with_statistics,             \
                    name::convolution_gradients);                                                  \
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
