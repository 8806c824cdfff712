// Reads Python's records and enums as the structs of the same names.
#pragma once

#include <pybind11/stl.h>

#include <sstream>

#include "bindings/tensor_caster.h"
#include "kernels.h"

namespace pybind11::detail {

// An enum arrives as an int: its position in a tuple of names in reference/.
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

// Python holds a strategy as an opaque number. For float32 factors, it is the algorithm's.
template <>
struct type_caster<yk::Strategy> {
  PYBIND11_TYPE_CASTER(yk::Strategy, const_name("int"));
  static constexpr int kAlgorithms = 16;

  bool load(handle source, bool) {
    const int number = source.cast<int>();
    value = {static_cast<yk::Algorithm>(number % kAlgorithms),
             static_cast<yk::Factors>(number / kAlgorithms)};
    return true;
  }
  static handle cast(yk::Strategy strategy, return_value_policy, handle) {
    return PyLong_FromLong(int(strategy.factors) * kAlgorithms + int(strategy.algorithm));
  }
};

// "a, b" as the Python strings "a" and "b", which are kept for the life of the process.
inline std::vector<handle> interned(const char* list) {
  std::vector<handle> names;
  std::istringstream stream(list);
  for (std::string name; std::getline(stream >> std::ws, name, ',');)
    names.push_back(PyUnicode_InternFromString(name.c_str()));
  return names;
}

template <class Field>
bool load_field(handle record, handle name, Field& field) {
  const object source = getattr(record, name, handle());
  make_caster<Field> caster;
  if (!source || !caster.load(source, true)) return false;
  field = cast_op<Field&&>(std::move(caster));
  return true;
}

template <class... Fields>
bool load_fields(handle record, const std::vector<handle>& names, Fields&... fields) {
  size_t index = 0;
  return (load_field(record, names[index++], fields) && ...);
}

// Each listed member of the struct is read from the Python attribute of the same name. The members are in
// scope because `Reader` derives from the struct.
#define YK_RECORD(Struct, ...)                                                  \
  template <>                                                                   \
  struct type_caster<yk::Struct> {                                              \
    PYBIND11_TYPE_CASTER(yk::Struct, const_name(#Struct "(" #__VA_ARGS__ ")")); \
    struct Reader : yk::Struct {                                                \
      bool read(handle record) {                                                \
        static const std::vector<handle> names = interned(#__VA_ARGS__);        \
        return load_fields(record, names, __VA_ARGS__);                         \
      }                                                                         \
    };                                                                          \
    bool load(handle record, bool) {                                            \
      Reader reader{};                                                          \
      if (!reader.read(record)) return false;                                   \
      value = std::move(reader);                                                \
      return true;                                                              \
    }                                                                           \
  }

YK_RECORD(Normalization, weight, bias, mean, variance, epsilon, activation, negative_slope);
YK_RECORD(RunningStatistics, mean, variance, batches, momentum);
YK_RECORD(MatchRule, images, classes, anchor_threshold, classic);
YK_RECORD(LossOptions, box, obj, cls, obj_pw, cls_pw, fl_gamma, label_smoothing, gr, anchor_t, iou,
          sort_obj_iou, classic, autobalance_level);
YK_RECORD(AlignedLossOptions, box, cls, dfl, topk, topk2, alpha, beta, class_weights, grown_side, tiny_side);
YK_RECORD(NmsOptions, confidence_threshold, iou_threshold, agnostic, multi_label);

YK_RECORD(Geometry, kernel, stride, padding, groups);
YK_RECORD(Operand, x, norm, scale);
YK_RECORD(Result, out, norm, residual);
YK_RECORD(OutputGroup, channels, norm, running);
YK_RECORD(OutputGrad, x, grad_out, norm, grad_weight, grad_bias, count);
YK_RECORD(InputGrad, gradient, addend, grad_weight, grad_bias);

YK_RECORD(MapView, tensor, offset, channels, height, width, start, stop, dtype);
YK_RECORD(ConvolutionStep, sources, outputs, residual, packed, geometry, algorithm);
YK_RECORD(PoolStep, source, output, kernel_sizes, chained);
YK_RECORD(ElementwiseStep, source, scale, norm, residual, output);
YK_RECORD(Linear, packed, bias, algorithm);
YK_RECORD(FrozenLevel, features, anchors, objectness, logits);
YK_RECORD(FrozenHead, levels, anchors, strides, classic);

}  // namespace pybind11::detail
