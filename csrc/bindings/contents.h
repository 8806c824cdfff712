// The comparison behind runtime/contents.py. Unlike Python, it need not touch each object to count a
// reference, which costs a cache miss once a network's pass has emptied the cache.
#pragma once

#include <pybind11/pybind11.h>

namespace yk {

inline bool holds_the_same(const pybind11::list& tables, const pybind11::list& held) {
  Py_ssize_t count = 0;
  auto is_next = [&](PyObject* item) {
    return count < PyList_GET_SIZE(held.ptr()) && PyList_GET_ITEM(held.ptr(), count++) == item;
  };
  for (const pybind11::handle table : tables) {
    const bool is_dict = PyDict_Check(table.ptr());
    if (is_dict && PyDict_GET_SIZE(table.ptr()) == 0) continue;
    if (PyDict_CheckExact(table.ptr())) {  // an OrderedDict has an order of its own
      PyObject* value;
      for (Py_ssize_t position = 0; PyDict_Next(table.ptr(), &position, nullptr, &value);)
        if (!is_next(value)) return false;
    } else {
      auto items = pybind11::reinterpret_borrow<pybind11::object>(table);
      if (is_dict) items = items.attr("values")();
      for (const pybind11::handle item : items)
        if (!is_next(item.ptr())) return false;
    }
  }
  return count == PyList_GET_SIZE(held.ptr());
}

}  // namespace yk
