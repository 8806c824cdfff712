// Packs weights in the order that the micro-kernel reads them: (panel, filter, input channel, output channel
// in the panel). A *filter* is one tap of the kernel, or one of Winograd's transformed taps.
#include "cpu/conv/depthwise.h"
#include "cpu/conv/epilogue.h"
#include "cpu/conv/fixed_point.h"
#include "cpu/conv/tasks.h"
#include "cpu/conv/winograd.h"
#include "cpu/shuffles.h"

namespace yk::YK_ISA {
namespace {

struct Range {
  int64_t first;
  int count;
};

// Fills `to` as (input channel, y, x), with an output channel in each lane.
template <class Element>
void read_taps(const Tensor& weight, Range outputs, Range inputs, Vector* to) {
  const int64_t *const step = weight.stride, height = weight.shape[2], width = weight.shape[3],
                       taps = height * width;
  const Element* const from = weight.as<Element>() + outputs.first * step[0] + inputs.first * step[1];
  if (step[1] == taps && step[2] == width && step[3] == 1) {
    for (int64_t i = 0; i < inputs.count * taps; i += kLanes)
      read_transposed(from + i, step[0], outputs.count, std::min<int64_t>(kLanes, inputs.count * taps - i),
                      to + i, 1);
    return;
  }
  for (int64_t tap = 0; tap < taps; ++tap) {
    const Element* const first = from + tap_offset(weight, tap);
    if (step[1] == 1) {
      read_transposed(first, step[0], outputs.count, inputs.count, to + tap, taps);
    } else {
      for (int c = 0; c < inputs.count; ++c)
        to[c * taps + tap] = load_strided(first + c * step[1], step[0], outputs.count);
    }
  }
}

// Reads a weight in chunks of a register's worth of input channels, for one column at a time.
class WeightReader {
 public:
  const int64_t inputs, taps, chunks;
  std::vector<Range> columns;

  WeightReader(const Tensor& weight, const GroupWidths& widths)
      : inputs(weight.shape[1]),
        taps(weight.shape[2] * weight.shape[3]),
        chunks(ceil_div(inputs, kLanes)),
        weight_(weight) {
    int64_t first = 0;
    for (const int64_t channels : widths) {
      for_each_vector(first, first + channels,
                      [&](int64_t output, int count) { columns.push_back({output, count}); });
      first += channels;
    }
  }

  // Fills `kLanes` kernels, with zeros past the last channel, and returns the number of channels.
  int read(int64_t column, int64_t chunk, Vector* to) const {
    const Range own{chunk * kLanes, static_cast<int>(std::min<int64_t>(kLanes, inputs - chunk * kLanes))};
    with_map_type(weight_.dtype,
                  [&](auto element) { read_taps<decltype(element)>(weight_, columns[column], own, to); });
    std::fill(to + own.count * taps, to + kLanes * taps, Vector{});
    return own.count;
  }

  // Calls visit(input channel, its taps), on this thread.
  template <class Visit>
  void for_each_input(int64_t column, Visit visit) const {
    std::vector<Vector> kernels(kLanes * taps);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      for (int c = 0, count = read(column, chunk, kernels.data()); c < count; ++c)
        visit(chunk * kLanes + c, &kernels[c * taps]);
    }
  }

 private:
  const Tensor& weight_;
};

// The kernels of the input channels of one multiply-add, in one column, and the place of their first filter.
struct Kernels {
  const Vector* taps;
  int64_t column, first_input;
  float* to;
  int64_t row_step;
};

// Calls write(Kernels) for all of a weight, if each multiply-add takes `rows` rows of every filter.
template <class Traits, class Write>
void for_each_kernel(const WeightReader& reader, int64_t filters, int rows, float* packed, Write write) {
  const EvenSplit panels = EvenSplit::at_most(reader.columns.size(), kPanelColumns);
  const int64_t depth = ceil_div(reader.inputs, Traits::kDepth), chunk_size = kLanes * reader.taps;
  const int threads = threads_for(panels.total * reader.inputs * chunk_size);
  const Scratch& scratch = Scratch::of(threads, kPanelColumns * chunk_size * kLanes);
  parallel_ranges(panels.parts * reader.chunks, threads, [&](int thread, int64_t begin, int64_t end) {
    Vector* const kernels = reinterpret_cast<Vector*>(scratch[thread]);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t panel = task / reader.chunks, chunk = task % reader.chunks;
      const int64_t first_column = panels.begin(panel), width = panels.size(panel);
      int count = 0;
      for (int column = 0; column < width; ++column)
        count = reader.read(first_column + column, chunk, kernels + column * chunk_size);
      for (int c = 0; c < count; c += Traits::kDepth) {
        const int64_t input = chunk * kLanes + c;
        float* const to =
            packed + (first_column * filters * depth + input / Traits::kDepth * width) * rows * kLanes;
        for (int column = 0; column < width; ++column)
          write(Kernels{kernels + column * chunk_size + c * reader.taps, first_column + column, input,
                        to + column * kLanes, width * kLanes});
      }
    }
  });
}

// Where the channels do not fill whole multiply-adds, those run on from one tap to the next along each row of
// the kernel. That is how a row of pixels lies in memory.
template <class Traits>
void pack_rows(const WeightReader& reader, int64_t height, float* packed) {
  const int64_t width = reader.taps / height, row_depth = ceil_div(width * reader.inputs, Traits::kDepth),
                depth = height * row_depth;
  const EvenSplit panels = EvenSplit::at_most(reader.columns.size(), kPanelColumns);
  parallel_for(panels.total, threads_for(panels.total * depth * kLanes), [&](int64_t column) {
    std::vector<Vector> rows(depth * Traits::kDepth);
    reader.for_each_input(column, [&](int64_t input, const Vector* taps) {
      for (int tap = 0; tap < reader.taps; ++tap)
        rows[tap / width * row_depth * Traits::kDepth + tap % width * reader.inputs + input] = taps[tap];
    });
    const int64_t panel = panels.part_of(column), first = panels.begin(panel);
    for (int64_t k = 0; k < depth; ++k)
      store_lanes(packed + (first * depth + k * panels.size(panel) + column - first) * kLanes,
                  Traits::pack(&rows[k * Traits::kDepth]), kLanes);
  });
}

template <class Traits>
void pack_taps(const WeightReader& reader, int64_t height, float* packed) {
  if constexpr (Traits::kDepth > 1) {
    if (reader.inputs % Traits::kDepth) return pack_rows<Traits>(reader, height, packed);
  }
  const int64_t taps = reader.taps, depth = ceil_div(reader.inputs, Traits::kDepth);
  for_each_kernel<Traits>(reader, taps, 1, packed, [=](const Kernels own) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      Vector rows[Traits::kDepth];
      for (int i = 0; i < Traits::kDepth; ++i) rows[i] = own.taps[i * taps + tap];
      store_lanes(own.to + tap * depth * own.row_step, Traits::pack(rows), kLanes);
    }
  });
}

// Calls write(slot, filter) for one phase of a kernel.
template <class Method, class Write>
YK_INLINE void transform_kernel(const Vector* taps, int phase, Write write) {
  constexpr int kFold = Method::kFold;
  transform_square<Method::kFilter>(
      [&](int y, int x)
          YK_LAMBDA { return taps[(y * kFold + phase / kFold) * 3 * kFold + x * kFold + phase % kFold]; },
      [&](int y, int x, Vector value)
          YK_LAMBDA { write(Method::kSchedule.slot_of_filter[y * Method::kFilter.kRows + x], value); });
}

template <class Method>
void pack_transformed(const WeightReader& reader, float* packed) {
  constexpr int kPhases = Method::kFold * Method::kFold;
  const int64_t depth = reader.inputs * kPhases;
  for_each_kernel<Float32Traits>(reader, Method::kFilters, kPhases, packed, [=](const Kernels own) {
    for (int phase = 0; phase < kPhases; ++phase) {
      transform_kernel<Method>(own.taps, phase, [&](int slot, Vector filter) YK_LAMBDA {
        store(own.to + (slot * depth + phase) * own.row_step, filter);
      });
    }
  });
}

// Sets each input channel's importance to the largest share that one of its weights has of an output
// channel's largest weight. Leaves those largest weights in `scales.units`.
void find_importances(const WeightReader& reader, FixedPointScales<float> scales) {
  std::vector<Peak> shares(reader.inputs);
  for (size_t column = 0; column < reader.columns.size(); ++column) {
    Peak peak;
    reader.for_each_input(column, [&](int64_t, const Vector* taps) {
      for (int tap = 0; tap < reader.taps; ++tap) peak.add(taps[tap]);
    });
    const Vector largest = peak.lanes() + FLT_MIN;
    store(scales.units + column * kLanes, largest);
    reader.for_each_input(column, [&](int64_t input, const Vector* taps) {
      for (int tap = 0; tap < reader.taps; ++tap)
        shares[input].add(larger(absolute(taps[tap]) / largest, Vector{}));
    });
  }
  constexpr float kLeast = 1e-12f;  // so that it can be divided by
  for (int64_t input = 0; input < whole_vectors(reader.inputs); ++input)
    scales.importances[input] = kLeast + (input < reader.inputs ? shares[input].overall() : 0);
}

// Scales each output channel so that, in every product, the norms of its filters add up to kFilterNorm at
// most.
template <class Method>
void find_units(const WeightReader& reader, FixedPointScales<float> scales) {
  constexpr const auto& kSchedule = Method::kSchedule;
  for (size_t column = 0; column < reader.columns.size(); ++column) {
    const Vector largest = load(scales.units + column * kLanes);
    Vector squares[Method::kFilters] = {}, longest = splat<Vector>(1.0f);
    reader.for_each_input(column, [&](int64_t input, const Vector* taps) {
      const Vector inverse = 1.0f / largest;
      const float boost = 1 / scales.importances[input];
      transform_kernel<Method>(taps, 0, [&](int slot, Vector filter) YK_LAMBDA {
        const Vector scaled = filter * inverse * boost;
        squares[slot] += scaled * scaled;
      });
    });
    for (int product = 0; product < Method::kProducts; ++product) {
      Vector length{};
      for (int term = kSchedule.first_term[product]; term < kSchedule.first_term[product + 1]; ++term) {
        for (int lane = 0; lane < kLanes; ++lane)
          length[lane] += std::sqrt(squares[kSchedule.terms[term].slot][lane]);
      }
      longest = larger(length, longest);
    }
    store(scales.units + column * kLanes, largest * (longest / kFilterNorm) + FLT_MIN);
  }
}

template <class Traits, class Method>
void pack_fixed_point(const WeightReader& reader, float* packed) {
  const int64_t depth = ceil_div(reader.inputs, Traits::kDepth), columns = reader.columns.size();
  const FixedPointScales<float> scales(packed + Method::kFilters * depth * columns * kLanes, columns);
  find_importances(reader, scales);
  find_units<Method>(reader, scales);
  for_each_kernel<Traits>(reader, Method::kFilters, 1, packed, [&](const Kernels own) {
    Vector filters[Method::kFilters][Traits::kDepth];
    const Vector inverse = 1.0f / load(scales.units + own.column * kLanes);
    for (int i = 0; i < Traits::kDepth; ++i) {
      const float boost = 1 / scales.importances[own.first_input + i];
      transform_kernel<Method>(own.taps + i * reader.taps, 0, [&](int slot, Vector filter) YK_LAMBDA {
        filters[slot][i] = filter * inverse * boost;
      });
    }
    for (int slot = 0; slot < Method::kFilters; ++slot)
      store_lanes(own.to + slot * depth * own.row_step, Traits::pack(filters[slot]), kLanes);
  });
}

}  // namespace

int64_t packed_weight_size(const Tensor& weight, const GroupWidths& widths, Strategy strategy) {
  const int64_t columns = panels_of(widths).total, inputs = weight.shape[1];
  int64_t size = 0;
  with_traits(strategy, [&](auto traits) {
    int64_t depth = weight.shape[2] * ceil_div(weight.shape[3] * inputs, traits.kDepth);
    with_winograd<decltype(traits)>(strategy.algorithm, [&](auto method) {
      depth = method.kFilters * ceil_div(inputs * method.kFold * method.kFold, traits.kDepth);
    });
    size = columns * kLanes * depth;
    if (traits.kIsFixedPoint) size += FixedPointScales<float>::floats(columns, inputs);
  });
  return size;
}

void pack_weight(const Tensor& weight, const GroupWidths& widths, Strategy strategy, const Tensor& packed) {
  prefer_huge_pages(packed);
  if (strategy.algorithm == Algorithm::depthwise) return pack_depthwise(weight, packed.as<float>());
  const WeightReader reader(weight, widths);
  with_traits(strategy, [&](auto traits) {
    using Traits = decltype(traits);
    if constexpr (Traits::kSuitsDirect) {
      if (strategy.algorithm == Algorithm::direct)
        pack_taps<Traits>(reader, weight.shape[2], packed.as<float>());
    }
    with_winograd<Traits>(strategy.algorithm, [&](auto method) {
      if constexpr (Traits::kIsFixedPoint) {
        pack_fixed_point<Traits, decltype(method)>(reader, packed.as<float>());
      } else {
        pack_transformed<decltype(method)>(reader, packed.as<float>());
      }
    });
  });
}

}  // namespace yk::YK_ISA
