// The loops over an epilogue. They are compiled here once, and each column picks its own.
#include "cpu/conv/epilogue.h"

namespace yk::YK_ISA {
namespace {

YK_INLINE void write_each(const Column column, const Vector* sums, int count, int64_t first,
                          const int64_t* offsets) {
#pragma GCC unroll 2
  for (int i = 0; i < count; ++i) column.finish(first + offsets[i], sums[i]);
}

void write_any(const Column& column, const Vector* sums, int count, int64_t first, const int64_t* offsets,
               Vector unit) {
  write_each(column.scaled(unit), sums, count, first, offsets);
}

template <ActivationKind kKind, Dtype kDtype, bool kMayAdd>
void write_whole(const Column& column, const Vector* sums, int count, int64_t first, const int64_t* offsets,
                 Vector unit) {
  Column known = column.as_whole(kKind, kDtype).scaled(unit);
  if (!kMayAdd) known.residual = nullptr;
  write_each(known, sums, count, first, offsets);
}

template <Dtype kDtype>
Column::Writer* writer_for(const Column& column) {
  using Kind = ActivationKind;
  const Kind kind = column.activation.kind;
  if (!column.is_whole()) return write_any;
  if (kind == Kind::silu) return write_whole<Kind::silu, kDtype, true>;
  if (kind == Kind::none) return write_whole<Kind::none, kDtype, true>;
  if (column.residual) return write_any;
  if (kind == Kind::relu) return write_whole<Kind::relu, kDtype, false>;
  if (kind == Kind::relu6) return write_whole<Kind::relu6, kDtype, false>;
  if (kind == Kind::leaky_relu) return write_whole<Kind::leaky_relu, kDtype, false>;
  return kind == Kind::hardswish ? write_whole<Kind::hardswish, kDtype, false> : write_any;
}

}  // namespace

Output::Output(const std::vector<Result>& results)
    : results(results),
      images(results[0].out.shape[0]),
      height(results[0].out.shape[2]),
      width(results[0].out.shape[3]) {
  for (const auto& [out, norm, residual] : results) {
    const MapLayout<int64_t> layout(out, true), residual_layout(residual, true);
    for (int64_t first = 0; first < layout.channels; first += kLanes) {
      const int count = std::min<int64_t>(kLanes, layout.channels - first);
      Column column{{norm, first, count},
                    out.as<char>() + first * out.element_bytes(),
                    residual ? residual.as<char>() + first * residual.element_bytes() : nullptr,
                    layout.pixel_step,
                    residual_layout.pixel_step,
                    out.dtype,
                    residual ? residual.dtype : out.dtype,
                    count,
                    norm.nonlinearity()};
      column.writer = out.dtype == Dtype::bfloat16 ? writer_for<Dtype::bfloat16>(column)
                                                   : writer_for<Dtype::float32>(column);
      columns.push_back(column);
    }
  }
  panels = EvenSplit::at_most(columns.size(), kPanelColumns);
}

}  // namespace yk::YK_ISA
