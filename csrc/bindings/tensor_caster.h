// Reads a torch.Tensor through its Python attributes. So the extension builds without torch, and one binary
// serves every torch release.
#pragma once

#include <pybind11/pybind11.h>

#include "tensor.h"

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
    value.dtype = dtype_of(tensor.attr(dtype));
    value.rank = sizes.size();
    for (int axis = 0; axis < value.rank; ++axis) {
      value.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), axis));
      value.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(steps.ptr(), axis));
    }
    if (value.elements() > 0) check_memory(tensor);
    return true;
  }

  static yk::Dtype dtype_of(const object& own) {
    int index = 0;
    while (index < 3 && !own.is(dtypes[index])) ++index;
    return static_cast<yk::Dtype>(index);
  }

  // Sharding and offloading free a tensor's storage and leave its shape.
  void check_memory(handle tensor) const {
    int64_t end = call(tensor, offset).cast<int64_t>() + 1;
    for (int axis = 0; axis < value.rank; ++axis) end += (value.shape[axis] - 1) * value.stride[axis];
    const int64_t bytes = end * (value.dtype == yk::Dtype::other ? tensor.attr(itemsize).cast<int64_t>()
                                                                 : value.element_bytes());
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

template <>
struct type_caster<yk::Dtype> {
  PYBIND11_TYPE_CASTER(yk::Dtype, const_name("torch.dtype"));

  bool load(handle source, bool) {
    value = type_caster<yk::Tensor>::dtype_of(reinterpret_borrow<object>(source));
    return true;
  }
};

}  // namespace pybind11::detail
