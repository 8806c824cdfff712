#include "cpu/conv/backward/transforms.h"
#include "cpu/shuffles.h"

#include <stdexcept>

#include "cpu/conv/winograd.h"

namespace yk::YK_ISA {
namespace {

template <int Size>
constexpr Coefficients<Size, Size> identity() {
  Coefficients<Size, Size> matrix;
  for (int i = 0; i < Size; ++i) matrix.at[i][i] = 1;
  return matrix;
}

// A direct convolution as a Winograd method with nothing to transform. A tile is one pixel, its points are
// the pixels of its window, and the filters are the taps.
template <int Taps, int Stride>
struct Direct {
  struct Axis {
    int product_of[Taps] = {}, filter_of[Taps] = {};

    constexpr Axis() {
      for (int i = 0; i < Taps; ++i) filter_of[i] = i;
    }
  };
  static constexpr Axis kAxis{};
  static constexpr auto kInput = identity<Taps>(), kFilter = kInput;
  static constexpr auto kOutput = identity<1>();
  static constexpr int kTile = 1, kStride = Stride, kFold = 1, kWindow = Taps;
};

template <int Rows, int Columns>
constexpr Coefficients<Columns, Rows> transposed(const Coefficients<Rows, Columns>& matrix) {
  Coefficients<Columns, Rows> result;
  for (int i = 0; i < Rows * Columns; ++i)
    result.at[i % Columns][i / Columns] = matrix.at[i / Columns][i % Columns];
  return result;
}

template <const auto& kMatrix>
constexpr auto kTransposed = transposed(kMatrix);

template <class Method, class Traits>
class MethodTransforms final : public Transforms {
  static constexpr int kTile = Method::kTile, kWindow = Method::kWindow, kFold = Method::kFold,
                       kPhases = kFold * kFold;
  static constexpr int kAdvance = kTile * Method::kStride, kSpill = kWindow - kAdvance;
  static constexpr int kProductSide = Method::kOutput.kColumns, kFilterSide = Method::kFilter.kRows;
  static constexpr int kTapSide = Method::kFilter.kColumns, kTaps = kTapSide * kTapSide;
  static constexpr bool kIsPointwise = kWindow == 1;
  static_assert(kTile == 1 || Traits::kSuitsWinograd);
  // A direct convolution takes this many pixels through one register of channels before it goes to the next.
  static constexpr int64_t kRun = 16;

 public:
  MethodTransforms() {
    factors = Traits::kFactors;
    sides = {kTile, kWindow, kAdvance, kProductSide, kFilterSide, kTapSide, kFold, Traits::kDepth};
    terms.resize(kFilterSide * kFilterSide);
    const auto& axis = Method::kAxis;
    for (int point = 0; point < kWindow * kWindow; ++point) {
      const int y = point / kWindow, x = point % kWindow;
      terms[axis.filter_of[y] * kFilterSide + axis.filter_of[x]].push_back(
          {point, axis.product_of[y] * kProductSide + axis.product_of[x]});
    }
  }

  void read_products(const Partition& partition, const TileBlock& block, float* memory) const override {
    Products<Traits> products(partition, memory);
    for (const OutputGradReader& group : partition.groups) {
      if constexpr (kTile > 1) {
        read_tiles(partition, block, group, products);
      } else if constexpr (Traits::kDepth == 1) {
        read_cells(partition, block, group, products);
      } else {
        const bool has_pairs = partition.scale == 1 && block.tiles % 2 == 0;
        has_pairs ? read_pairs(block, group, products) : read_cells(partition, block, group, products);
      }
      products = products.from_channel(group.channels);
    }
    // In dgrad, a last channel with no partner is paired with zeros.
    for (int64_t i = 0; partition.outputs % Traits::kDepth && i < block.tiles; ++i)
      *products.by_row(i, 0) = {};
  }

  // The lanes past a panel's last channel are multiplied too, and dropped.
  void read_points(const Partition& partition, const TileBlock& block, const InputPanel& panel,
                   float* strip_memory, float* points) const override {
    constexpr bool kNeedsStrip = !kIsPointwise || Traits::kDepth > 1;
    const int64_t width = panel.width(), point_step = partition.point_step;
    const int64_t longest = kNeedsStrip ? partition.strip_tiles : block.tiles;
    if (panel.channels * kPhases < width)
      std::fill_n(kNeedsStrip ? strip_memory : points, kWindow * sides.strip_width(longest) * width, 0.0f);
    uint64_t done = 0;
    partition.tiling.for_each_strip(
        block.first, block.tiles, longest, [&](const Region& pixels, int64_t tiles) {
          const Window<float> strip{kNeedsStrip ? strip_memory : points + done * width,
                                    sides.strip_width(tiles) * width, width};
          panel.input().copy<kFold>(partition.tiling.input_of(pixels), strip);
          for (int64_t i = 0; kNeedsStrip && i < tiles; ++i) {
            const uint64_t tile = done + i;
            float* const to = points + tile / Traits::kDepth * width;
            for (int64_t c = 0; c < width; c += kLanes) {
              transform_window<Method::kInput>(
                  [=](int y, int x) YK_LAMBDA { return load(strip.at(y, i * kAdvance + x) + c); },
                  [=](int y, int x, Vector value) YK_LAMBDA {
                    store_by_depth<Traits>(to + (y * kWindow + x) * point_step + c, tile, value);
                  });
            }
          }
          done += tiles;
        });
  }

  void write_windows(const Partition& partition, const TileBlock& block, const InputPanel& panel,
                     const float* from, float* strip_memory, float* overlap_memory,
                     TileSums<true>& sums) const override {
    const int64_t width = panel.width(), point_step = partition.point_step;
    if constexpr (kIsPointwise) {
      for (int64_t i = 0; i < block.tiles; i += kRun)
        panel.finish(from + i * width, block.first + i, std::min(kRun, block.tiles - i), sums);
    } else if constexpr (kFold == 1) {
      const Overlaps overlaps(panel, kWindow, kSpill, overlap_memory);
      auto write = [&](const Region& pixels, int64_t tiles) {
        const Window<float> strip{strip_memory, sides.strip_width(tiles) * width, width};
        for (int64_t i = 0; i < tiles; ++i, from += width) {
          for (int64_t c = 0; c < width; c += kLanes) {
            transform_window<kTransposed<Method::kInput>>(
                [&](int y, int x) YK_LAMBDA { return load(from + (y * kWindow + x) * point_step + c); },
                [&](int y, int x, Vector value) YK_LAMBDA {
                  float* const to = strip.at(y, i * kAdvance + x) + c;
                  store(to, x < kSpill && i > 0 ? load(to) + value : value);
                });
          }
        }
        overlaps.settle(strip, partition.tiling.input_of(pixels), pixels.top + kTile >= partition.height,
                        pixels.left + pixels.width >= partition.width, block.is_counted, sums);
      };
      partition.tiling.for_each_strip(block.first, block.tiles, partition.strip_tiles, write);
    }
  }

  void read_filters(const Tensor& weight, const InputPanel& panel, const Filters& filters) const override {
    if constexpr (kFold == 1) {
      const int64_t step = filters.step(), width = filters.width;
      uint64_t output = 0;
      int64_t lane = 0;
      with_map_type(weight.dtype, [&](auto element) {
        for_each_column<decltype(element)>(
            weight, panel, filters.first_output, filters.outputs, [&](const auto& kernels) YK_LAMBDA {
              Vector taps[kTaps];
              kernels.read(taps);
              float* const to = filters.values(0) + output / Traits::kDepth * width + lane;
              transform_window<Method::kFilter>(
                  [&](int y, int x) YK_LAMBDA { return taps[y * kTapSide + x]; },
                  [&](int y, int x, Vector value) YK_LAMBDA {
                    store_by_depth<Traits>(to + (y * kFilterSide + x) * step, output, value);
                  });
              if ((lane += kLanes) == width) lane = 0, ++output;
            });
      });
    }
  }

  void write_filters(const Filters& filters, const InputPanel& panel, Vector* to,
                     const Tensor& grad_weight) const override {
    const int64_t step = filters.step();
    const float* from = filters.gradient(0);
    const bool is_final = !to;
    Vector taps[kTaps];
    if (is_final) to = taps;
    for_each_column<float>(grad_weight, panel, filters.first_output, filters.outputs,
                           [&](const Kernels<float>& kernels) YK_LAMBDA {
                             transform_window<kTransposed<Method::kFilter>>(
                                 [&](int y, int x)
                                     YK_LAMBDA { return load(from + (y * kFilterSide + x) * step); },
                                 [&](int y, int x, Vector value) YK_LAMBDA { to[y * kTapSide + x] = value; });
                             from += kLanes;
                             if (is_final) return kernels.write(taps);
                             to += kTaps;
                           });
  }

  void write_taps(const Vector* from, int64_t parts, int64_t part_step, const InputPanel& panel,
                  int64_t begin, int64_t end, const Tensor& grad_weight) const override {
    from += begin * panel.columns * kTaps;
    for_each_column<float>(grad_weight, panel, begin, end - begin,
                           [&](const Kernels<float>& kernels) YK_LAMBDA {
                             Vector taps[kTaps] = {};
                             for (int64_t part = 0; part < parts; ++part) {
                               for (int tap = 0; tap < kTaps; ++tap)
                                 taps[tap] += from[part * part_step + tap];
                             }
                             kernels.write(taps);
                             from += kTaps;
                           });
  }

 private:
  static void read_tiles(const Partition& partition, const TileBlock& block, const OutputGradReader& group,
                         const Products<Traits> products) {
    const int64_t height = partition.height, width = partition.width;
    int64_t done = 0;
    partition.tiling.for_each_strip(block.first, block.tiles, 1, [&](const Region& tile, int64_t) {
      const int64_t corner = (tile.image * height + tile.top) * width + tile.left;
      const int64_t rows = height - tile.top, pixels = width - tile.left;
      group.for_each_column([=](int64_t c, auto gradient) YK_LAMBDA {
        transform_square<kTransposed<Method::kOutput>>(
            [&](int y, int x)
                YK_LAMBDA { return y < rows && x < pixels ? gradient(corner + y * width + x) : Vector{}; },
            [&](int y, int x, Vector value)
                YK_LAMBDA { products.of(y * kProductSide + x).store(done, c, value); });
      });
      ++done;
    });
  }

  // As `read_cells` with no upsampling, two pixels at a time.
  static void read_pairs(const TileBlock& block, const OutputGradReader& group,
                         const Products<Traits> products) {
    for (int64_t begin = 0, first = block.first; begin < block.tiles; begin += kRun) {
      group.for_each_column([=, end = std::min(block.tiles, begin + kRun)](int64_t c, auto gradient)
                                YK_LAMBDA {
                                  for (int64_t i = begin; i < end; i += 2)
                                    products.store_pair(i, c, gradient(first + i), gradient(first + i + 1));
                                });
    }
  }

  // Each tile is a *cell*: the pixels of the output that share one of an upsampled operand's.
  static void read_cells(const Partition& partition, const TileBlock& block, const OutputGradReader& group,
                         const Products<Traits> products) {
    const int64_t height = partition.height, width = partition.width, scale = partition.scale;
    int64_t done = 0;
    partition.tiling.for_each_strip(block.first, block.tiles, kRun, [&](const Region& cells, int64_t count) {
      const int64_t corner = ((cells.image * height + cells.top) * scale * width + cells.left) * scale;
      group.for_each_column([=](int64_t c, auto gradient) YK_LAMBDA {
        Vector sums[kRun];
        for (int64_t y = 0; y < scale; ++y) {
          for (int64_t x = 0; x < scale; ++x) {
            for (int64_t i = 0; i < count; ++i) {
              Vector value = gradient(corner + (y * width + i) * scale + x);
              if (x || y) value += sums[i];
              if (x + y < 2 * (scale - 1)) {
                sums[i] = value;
              } else {
                products.store(done + i, c, value);
              }
            }
          }
        }
      });
      done += count;
    });
  }

  // `transform_square`, for a matrix that is the identity in a direct convolution.
  template <const auto& kMatrix, class Read, class Write>
  static YK_INLINE void transform_window(Read read, Write write) {
    if constexpr (kTile == 1) {
      unrolled<kTaps>([&](int i)
                          YK_LAMBDA { write(i / kWindow, i % kWindow, read(i / kWindow, i % kWindow)); });
    } else {
      transform_square<kMatrix>(read, write);
    }
  }

  // One output channel's kernels for a register of input channels, in a weight or its gradient.
  template <class Element>
  struct Kernels {
    Element* data;
    const int64_t* step;
    int channels;

    // The taps that are moved by whole transposes, if each kernel is contiguous.
    int transposed_taps() const {
      const bool is_planar = !kIsPointwise && kFold == 1 && step[2] == kTapSide && step[3] == 1;
      return !is_planar ? 0 : kTaps < kLanes ? kTaps : kTaps / kLanes * kLanes;
    }
    Element* at(int tap) const {
      return data + (tap / kTapSide * step[2] + tap % kTapSide * step[3]) * kFold;
    }

    // The next output channels are too far away for the processor's own prefetcher.
    YK_INLINE void prefetch_next() const {
      for (int i = 0; i < kTaps * kLanes; i += 64 / sizeof(Element))
        prefetch(data + (kIsPointwise ? 16 : 2) * step[0] + i);
    }

    void read(Vector* taps) const {
      prefetch_next();
      int tap = 0;
      for (; tap < transposed_taps(); tap += kLanes)
        read_transposed(data + tap, step[1], channels, std::min(kTaps, kLanes), taps + tap, 1);
      for (; tap < kTaps; ++tap) taps[tap] = load_strided(at(tap), step[1], channels);
    }

    void write(const Vector* taps) const {
      prefetch_next();
      int tap = 0;
      for (; tap < transposed_taps(); tap += kLanes)
        write_transposed(data + tap, step[1], channels, std::min(kTaps, kLanes), taps + tap);
      for (; tap < kTaps; ++tap) {
        if (kFold == 1) store_strided(at(tap), step[1], taps[tap], channels);
        for (int lane = 0; kFold > 1 && lane < channels * kPhases; ++lane)
          at(tap)[lane / kPhases * step[1] + lane % kPhases / kFold * step[2] + lane % kFold * step[3]] =
              taps[tap][lane];
      }
    }
  };

  template <class Element, class Body>
  static YK_INLINE void for_each_column(const Tensor weight, const InputPanel& panel, int64_t first,
                                        int64_t outputs, Body body) {
    const int64_t channels = panel.channels;
    for (int64_t output = first; output < first + outputs; ++output) {
      Element* const row = weight.as<Element>() + output * weight.stride[0] + panel.first * weight.stride[1];
      for (int64_t c = 0; c < channels; c += kLanes / kPhases)
        body(Kernels<Element>{row + c * weight.stride[1], weight.stride,
                              static_cast<int>(std::min<int64_t>(kLanes / kPhases, channels - c))});
    }
  }
};

template <class Method, class Traits = Float32Traits>
const Transforms& transforms() {
  static const MethodTransforms<Method, Traits> instance;
  return instance;
}

}  // namespace

// bfloat16 products take half the time, but are too coarse for Winograd's transforms. At stride 1 those save
// three quarters of the products, and so stay in float32. At stride 2 they save less than half.
const Transforms& Transforms::of(const Geometry& geometry, Dtype maps) {
#ifdef __AVX512F__
  if (maps == Dtype::bfloat16 && BFloat16Traits::is_available()) {
    if (geometry.is_pointwise()) return transforms<Direct<1, 1>, BFloat16Traits>();
    if (geometry.is_square(3, 2)) return transforms<Direct<3, 2>, BFloat16Traits>();
  }
#endif
  if (geometry.is_pointwise()) return transforms<Direct<1, 1>>();
  if (geometry.is_square(3, 1)) return transforms<Winograd<4, 1>>();
  if (geometry.is_square(3, 2)) return transforms<Winograd<4, 2>>();
  if (geometry.is_square(6, 2)) return transforms<Winograd<4, 1, 2>>();
  throw std::invalid_argument("the CPU kernels have no backward pass for this kernel size and stride");
}

}  // namespace yk::YK_ISA
