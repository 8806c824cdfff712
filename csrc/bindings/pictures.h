// Binds `warp_pictures`, the one kernel whose arguments are NumPy arrays.
#pragma once

#include <pybind11/numpy.h>

#include "bindings/record_casters.h"
#include "warp.h"

namespace pybind11::detail {

template <>
struct type_caster<yk::Array> {
  PYBIND11_TYPE_CASTER(yk::Array, const_name("numpy.ndarray | None"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    if (!isinstance<array>(source)) return false;
    const auto given = reinterpret_borrow<array>(source);
    if (given.ndim() > 3) return false;
    value.data = static_cast<uint8_t*>(const_cast<void*>(given.data()));
    value.item_bytes = given.itemsize();
    std::copy_n(given.shape(), given.ndim(), value.shape);
    std::copy_n(given.strides(), given.ndim(), value.stride);
    return true;
  }
};

YK_RECORD(PictureTile, pixels, left, top, width, height, labels, label_frame, area);
YK_RECORD(PictureCanvas, tiles, width, height, matrix, zoom, clip_boxes);
YK_RECORD(HsvGains, hue, saturation, value, hue_shift);
YK_RECORD(BoxRule, min_side, min_area, max_aspect, inset, drops_empty);
YK_RECORD(WarpOptions, canvases, weight, hsv, flip_lr, flip_ud, fill, rule, index);

}  // namespace pybind11::detail

namespace yk {

inline void bind_warp(pybind11::module_ module, WarpPictures* warp_pictures) {
  module.def("warp_pictures", warp_pictures, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace yk
