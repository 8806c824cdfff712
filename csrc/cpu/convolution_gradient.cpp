// Both gradients of a convolution in one sweep, as the forward pass's steps transposed.
//
// A block of the output's tiles is turned into the gradients of its products. Times the input's points, those
// add to the filters' gradients. Times the filters, they are the points' gradients, which go back to windows.
//
// The pixels are cut into *parts* by size alone, each with sums of its own, and the input channels into
// *slices*, which share no sum. A task is one slice of one part, so the thread count changes no result.
#include <deque>

#include "cpu/convolution_gradient_maps.h"
#include "cpu/convolution_gradient_product.h"
#include "cpu/convolution_gradient_weights.h"

namespace yk::YK_ISA {
namespace {

// A 1 x 1 convolution as a Winograd method with nothing to transform.
struct Pointwise {
  static constexpr struct {
    int product_of[1], filter_of[1];
  } kAxis{};
  static constexpr Coefficients<1, 1> kInput{{{1}}}, kFilter = kInput, kOutput = kInput;
  static constexpr int kTile = 1, kStride = 1, kFold = 1, kWindow = 1, kPoints = 1, kFilters = 1,
                       kProducts = 1;
};

struct Arguments {
  const std::vector<Operand>& operands;
  const Tensor& weight;
  const Geometry& geometry;
  const std::vector<Incoming>& shares;
  const std::vector<Outgoing>& requests;
  const Tensor& grad_weight;
};

int64_t odd_lines(int64_t floats) { return ceil_div(floats, 16) * 16 | 16; }

template <class Method>
class Backward {
  static constexpr int kTile = Method::kTile, kWindow = Method::kWindow, kFold = Method::kFold,
                       kPhases = kFold * kFold;
  static constexpr int kAdvance = kTile * Method::kStride, kSpill = kWindow - kAdvance;
  static constexpr int kProductSide = Method::kOutput.kColumns, kFilterSide = Method::kFilter.kRows;
  static constexpr bool kIsPointwise = kWindow == 1;
  using Filters = GradientFilters<Method>;

  // Some panels, side by side in a thread's scratch.
  struct Slice {
    int64_t first, last;
  };

  // One thread's scratch.
  struct Memory {
    float *products, *points, *strip, *panels;
    Vector* sums;
  };

  struct Block {
    int64_t first, tiles, next_tiles;
    bool is_first;
    bool is_counted;  // otherwise it belongs to the part before, and only its overlaps are wanted
  };

 public:
  explicit Backward(const Arguments& arguments)
      : weight_(arguments.weight),
        grad_weight_(arguments.grad_weight),
        shares_(arguments.shares.begin(), arguments.shares.end()),
        outputs_(weight_.shape[0]),
        scale_(arguments.operands[0].scale),
        height_(arguments.shares[0].x.shape[2] / scale_),
        width_(arguments.shares[0].x.shape[3] / scale_),
        tiling_(arguments.shares[0].x.shape[0], height_, width_, arguments.geometry, kTile),
        threads_(threads_for(tiling_.count * Method::kPoints * outputs_ * weight_.shape[1] / 16)),
        tile_step_(odd_lines(outputs_ + kLanes - 1)) {
    for (const Outgoing& request : arguments.requests) {
      overlaps_ |= kSpill > 0 && request.gradient;
      prefer_huge_pages(request.gradient);
    }
    cut_parts();
    cut_panels(arguments);
    cut_slices();
    block_tiles_ = kIsPointwise ? 96 : 18;
    product_step_ = odd_lines(block_tiles_ * tile_step_);
    point_step_ = odd_lines(block_tiles_ * widest_);
    // Not by the panels as they were cut: strips set the order of the overlaps' sums.
    const int64_t width =
        std::min<int64_t>(kPanelColumns * kLanes, whole_vectors(weight_.shape[1] * kPhases));
    strip_tiles_ = kIsPointwise ? 0 : std::max<int64_t>(1, 6144 / (kWindow * kAdvance * width));
  }

  void run() {
    if (panels_.empty()) return;
    const int64_t products = Method::kProducts * product_step_, points = Method::kPoints * point_step_,
                  strip = kWindow * strip_width(strip_tiles_) * widest_, sums = 2 * widest_;
    int64_t panels = 0;
    for (const Slice& slice : slices_)
      panels = std::max(panels, offsets_[slice.last] - offsets_[slice.first]);
    const int64_t tasks = parts_.parts * slices_.size();
    const Scratch& scratch =
        Scratch::of(std::min<int64_t>(threads_, tasks), products + points + strip + sums + panels);
    totals_.resize(parts_.parts * weight_.shape[1]);
    if (grad_weight_) taps_.reset(new Vector[parts_.parts * tap_offsets_.back()]);
    parallel_shares(tasks, threads_, [&](int thread, int64_t begin, int64_t end) {
      Memory memory{scratch[thread]};
      memory.points = memory.products + products;
      memory.strip = memory.points + points;
      memory.sums = reinterpret_cast<Vector*>(memory.strip + strip);
      memory.panels = memory.strip + strip + sums;
      std::fill_n(memory.sums, sums / kLanes, Vector{});
      for (int64_t task = begin; task < end; ++task)
        run_task(task / slices_.size(), slices_[task % slices_.size()], task == begin || slices_.size() > 1,
                 memory);
    });
    sum_parts();
  }

 private:
  static int64_t strip_width(int64_t tiles) { return (tiles - 1) * kAdvance + kWindow; }

  // A part is whole rows of tiles, enough of them to repay its own copy of the weight's gradient. One that
  // starts inside an image repeats the row above it, for the overlaps.
  void cut_parts() {
    const int64_t rows = tiling_.count / tiling_.across, images = rows / tiling_.down;
    int64_t most = std::min({rows, tiling_.count / (kIsPointwise ? 1024 : 256), int64_t{32}});
    if (overlaps_) most = std::min(most, std::max(images, std::min<int64_t>(rows / 8, 8)));
    parts_ = {rows, 1};
    while (2 * parts_.parts <= most) parts_.parts *= 2;
  }

  // Panels are narrowed where some threads would otherwise have none.
  void cut_panels(const Arguments& arguments) {
    constexpr int kColumnChannels = kLanes / kPhases;
    int64_t most = kPanelColumns;
    while (most > 1 && parts_.parts * ceil_div(weight_.shape[1], most * kColumnChannels) < threads_)
      most /= 2;
    int64_t first = 0;
    for (size_t index = 0; index < arguments.operands.size(); ++index) {
      const Operand& operand = arguments.operands[index];
      const int64_t channels = operand.x.shape[1];
      const auto split = EvenSplit::at_most(ceil_div(channels, kColumnChannels), most);
      for (int64_t i = 0; i < split.parts && (grad_weight_ || arguments.requests[index].gradient); ++i) {
        const int64_t begin = split.begin(i) * kColumnChannels,
                      end = std::min(channels, split.begin(i + 1) * kColumnChannels);
        const OutgoingPanel& panel = panels_.emplace_back(operand, arguments.requests[index], first, begin,
                                                          end - begin, split.size(i));
        widest_ = std::max(widest_, panel.width());
        offsets_.push_back(
            offsets_.back() + Filters::floats(outputs_, panel.width()) +
            (overlaps_ ? Overlaps::floats(kWindow, kSpill, panel.input().width, panel.width()) : 0));
        tap_offsets_.push_back(tap_offsets_.back() + Filters::kTaps * outputs_ * panel.columns);
      }
      first += channels;
    }
  }

  // Each slice takes the products' gradients anew, so it is as wide as the cache allows.
  void cut_slices() {
    const int64_t budget = (kIsPointwise ? 1400 : 10000) * 256, panels = panels_.size();
    int64_t count = std::max(ceil_div(offsets_.back(), budget), ceil_div(threads_, parts_.parts));
    while (count * parts_.parts % threads_ && count * parts_.parts < 4 * threads_ && count < panels) ++count;
    const EvenSplit split{panels, std::min(count, panels)};
    for (int64_t i = 0; i < split.parts; ++i) slices_.push_back({split.begin(i), split.begin(i + 1)});
  }

  Filters filters_of(const Slice& slice, int64_t panel, const Memory& memory) const {
    return {memory.panels + offsets_[panel] - offsets_[slice.first], outputs_, panels_[panel]};
  }

  void run_task(int64_t part, const Slice& slice, bool packs, const Memory& memory) {
    for (int64_t panel = slice.first; packs && panel < slice.last; ++panel) {
      if (panels_[panel].outgoing.gradient) filters_of(slice, panel, memory).pack(weight_);
    }
    const int64_t first = parts_.begin(part) * tiling_.across;
    if (overlaps_ && parts_.begin(part) % tiling_.down)
      run_blocks(part, slice, first - tiling_.across, tiling_.across, false, memory);
    run_blocks(part, slice, first, parts_.size(part) * tiling_.across, true, memory);
    for (int64_t panel = slice.first; grad_weight_ && panel < slice.last; ++panel)
      filters_of(slice, panel, memory)
          .unpack_gradient(&taps_[part * tap_offsets_.back() + tap_offsets_[panel]]);
  }

  void run_blocks(int64_t part, const Slice& slice, int64_t first, int64_t tiles, bool is_counted,
                  const Memory& memory) {
    const auto blocks = EvenSplit::at_most(ceil_div(tiles, kPanelRows), block_tiles_ / kPanelRows);
    auto begin = [&](int64_t block) { return first + std::min(tiles, blocks.begin(block) * kPanelRows); };
    for (int64_t i = 0; i < blocks.parts; ++i) {
      const Block block{begin(i), begin(i + 1) - begin(i), begin(i + 2) - begin(i + 1), i == 0, is_counted};
      read_products(block, memory.products);
      for (int64_t index = slice.first; index < slice.last; ++index) {
        const OutgoingPanel& panel = panels_[index];
        const Filters filters = filters_of(slice, index, memory);
        if (grad_weight_ && is_counted) read_points(block, panel, memory);
        CacheLines lines;
        list_lines(block, slice, index, lines);
        multiply(block, panel, filters,
                 filters_of(slice, index + 1 < slice.last ? index + 1 : slice.first, memory), lines, memory);
        if (!panel.outgoing.gradient) continue;
        TileSums<true> sums{&totals_[part * weight_.shape[1] + panel.first], panel.channels, memory.sums};
        write_windows(block, panel, filters.end(), memory, sums);
        sums.flush();
      }
    }
  }

  void read_products(const Block& block, float* products) const {
    const int64_t tile_step = tile_step_, product_step = product_step_, width = width_, scale = scale_;
    for (const IncomingShare& share : shares_) {
      float* to = products;
      tiling_.for_each_strip(
          block.first, block.tiles, kIsPointwise ? 16 : 1, [&](const Region& tile, int64_t tiles) {
            const int64_t corner =
                (tile.image * height_ + tile.top) * scale * width * scale + tile.left * scale;
            const int64_t rows = height_ - tile.top, pixels = width - tile.left;
            share.for_each_column([&](int64_t c, auto gradient) YK_LAMBDA {
              if constexpr (kIsPointwise) {
                for (int64_t y = 0; y < scale; ++y) {
                  for (int64_t x = 0; x < scale; ++x) {
                    for (int64_t i = 0; i < tiles; ++i) {
                      const Vector value = gradient(corner + (y * width + i) * scale + x);
                      store(to + i * tile_step + c, x || y ? load(to + i * tile_step + c) + value : value);
                    }
                  }
                }
              } else {
                transform_square<kTransposed<Method::kOutput>>(
                    [&](int y, int x) YK_LAMBDA {
                      return y < rows && x < pixels ? gradient(corner + y * width + x) : Vector{};
                    },
                    [&](int y, int x, Vector value)
                        YK_LAMBDA { store(to + (y * kProductSide + x) * product_step + c, value); });
              }
            });
            to += tiles * tile_step;
          });
      products += share.x.channels;
    }
  }

  // The lanes past a panel's last channel are multiplied too, and dropped.
  void read_points(const Block& block, const OutgoingPanel& panel, const Memory& memory) const {
    const int64_t width = panel.width(), point_step = point_step_;
    float* to = memory.points;
    if (panel.channels * kPhases < width) {
      kIsPointwise ? std::fill_n(to, block.tiles * width, 0.0f)
                   : std::fill_n(memory.strip, kWindow * strip_width(strip_tiles_) * width, 0.0f);
    }
    tiling_.for_each_strip(
        block.first, block.tiles, kIsPointwise ? block.tiles : strip_tiles_,
        [&](const Region& pixels, int64_t tiles) {
          const Window<float> strip{kIsPointwise ? to : memory.strip, strip_width(tiles) * width, width};
          panel.input().copy<kFold>(tiling_.input_of(pixels), strip);
          for (int64_t i = 0; !kIsPointwise && i < tiles; ++i) {
            for (int64_t c = 0; c < width; c += kLanes) {
              transform_square<Method::kInput>(
                  [&](int y, int x) YK_LAMBDA { return load(strip.at(y, i * kAdvance + x) + c); },
                  [&](int y, int x, Vector value)
                      YK_LAMBDA { store(to + (y * kWindow + x) * point_step + i * width + c, value); });
            }
          }
          to += tiles * width;
        });
  }

  // What is touched between this panel's products and the next one's, and a share of the next block's tiles.
  void list_lines(const Block& block, const Slice& slice, int64_t index, CacheLines& lines) const {
    auto for_each_region = [&](int64_t first, int64_t tiles, auto body) {
      tiling_.for_each_strip(first, tiles, tiles, [&](const Region& pixels, int64_t) { body(pixels); });
    };
    // The rows that a window shares with the one above it have been touched.
    auto new_rows = [&](const Region& pixels) {
      Region region = tiling_.input_of(pixels);
      region.top += kSpill * kFold, region.height -= kSpill * kFold;
      return region;
    };
    const OutgoingPanel& panel = panels_[index];
    for_each_region(block.first, panel.outgoing.gradient ? block.tiles : 0, [&](const Region& pixels) {
      Region region = tiling_.input_of(pixels);
      region.height = kAdvance;
      lines.add(panel.outgoing.gradient, region, 0, panel.channels);
      if (panel.outgoing.addend) lines.add(panel.outgoing.addend, region, 0, panel.channels);
    });
    const bool is_last = index + 1 == slice.last;
    const OutgoingPanel& next = panels_[is_last ? slice.first : index + 1];
    const EvenSplit tiles{block.next_tiles, slice.last - slice.first};
    for_each_region(block.first + block.tiles + tiles.begin(index - slice.first),
                    tiles.size(index - slice.first), [&](const Region& pixels) {
                      const Region region{pixels.image, pixels.top * scale_, pixels.left * scale_,
                                          pixels.height * scale_, pixels.width * scale_};
                      for (const IncomingShare& share : shares_) {
                        for (const Tensor* map : {&share.incoming.x, &share.incoming.grad_out})
                          lines.add(*map, region, 0, share.x.channels);
                      }
                    });
    for_each_region(block.first + (is_last ? block.tiles : 0), is_last ? block.next_tiles : block.tiles,
                    [&](const Region& pixels) { lines.add(next.x(), new_rows(pixels), 0, next.channels); });
  }

  // The points' gradients take the place of the points.
  void multiply(const Block& block, const OutgoingPanel& panel, const Filters& filters, const Filters& next,
                const CacheLines& lines, const Memory& memory) const {
    const bool learns = grad_weight_ && block.is_counted, propagates(panel.outgoing.gradient);
    GradientProduct to_filter{{}, {},          1,          panel.columns, outputs_,
                              1,  block.tiles, tile_step_, nullptr,       !block.is_first};
    GradientProduct to_point{{}, {}, 1, panel.columns, block.tiles, tile_step_, outputs_, 1, nullptr, false};
    Lookahead lookahead =
        lines.spread_over(Method::kPoints * (learns * to_filter.steps() + propagates * to_point.steps()));
    for (int filter = 0; filter < Method::kFilters; ++filter) {
      float* points[GradientProduct::kMostTerms];
      int terms = 0;
      for (int y = 0; y < kWindow; ++y) {
        for (int x = 0; Method::kAxis.filter_of[y] == filter / kFilterSide && x < kWindow; ++x) {
          if (Method::kAxis.filter_of[x] != filter % kFilterSide) continue;
          const int product = Method::kAxis.product_of[y] * kProductSide + Method::kAxis.product_of[x];
          to_filter.left[terms] = memory.products + product * product_step_;
          to_filter.right[terms] = points[terms] = memory.points + (y * kWindow + x) * point_step_;
          ++terms;
        }
      }
      const Filters& following = filter + 1 < Method::kFilters ? filters : next;
      const int upcoming = (filter + 1) % Method::kFilters;
      if (learns) {
        to_filter.terms = terms;
        to_filter.out = filters.gradient(filter);
        lookahead.fetch_weights(propagates ? filters.values(filter) : following.gradient(upcoming),
                                filters.size(), 1 + to_filter.steps());
        to_filter.run(lookahead);
      }
      lookahead.fetch_weights(learns ? following.gradient(upcoming) : following.values(upcoming),
                              following.size(), 1 + terms * to_point.steps());
      for (int term = 0; propagates && term < terms; ++term) {
        to_point.left[0] = to_filter.left[term];
        to_point.right[0] = filters.values(filter);
        to_point.out = points[term];
        to_point.run(lookahead);
      }
    }
  }

  void write_windows(const Block& block, const OutgoingPanel& panel, float* overlap_memory,
                     const Memory& memory, TileSums<true>& sums) const {
    const int64_t width = panel.width(), point_step = point_step_;
    const float* from = memory.points;
    if constexpr (kIsPointwise) {
      for (int64_t i = 0; i < block.tiles; i += 16)
        panel.finish(from + i * width, block.first + i, std::min<int64_t>(16, block.tiles - i), sums);
    } else if constexpr (kFold == 1) {
      const Overlaps overlaps(panel, kWindow, kSpill, overlap_memory);
      tiling_.for_each_strip(
          block.first, block.tiles, strip_tiles_, [&](const Region& pixels, int64_t tiles) {
            const Window<float> strip{memory.strip, strip_width(tiles) * width, width};
            for (int64_t i = 0; i < tiles; ++i, from += width) {
              for (int64_t c = 0; c < width; c += kLanes) {
                transform_square<kTransposed<Method::kInput>>(
                    [&](int y, int x) YK_LAMBDA { return load(from + (y * kWindow + x) * point_step + c); },
                    [&](int y, int x, Vector value) YK_LAMBDA {
                      float* const to = strip.at(y, i * kAdvance + x) + c;
                      store(to, x < kSpill && i > 0 ? load(to) + value : value);
                    });
              }
            }
            overlaps.settle(strip, tiling_.input_of(pixels), pixels.top + kTile >= height_,
                            pixels.left + pixels.width >= width_, block.is_counted, sums);
          });
    }
  }

  void sum_parts() const {
    for (const OutgoingPanel& panel : panels_) {
      for (int64_t c = 0; panel.outgoing.grad_weight && c < panel.channels; ++c) {
        Totals totals{};
        for (int64_t part = 0; part < parts_.parts; ++part)
          totals += totals_[part * weight_.shape[1] + panel.first + c];
        panel.write_norm_gradients(c, totals);
      }
    }
    if (!grad_weight_) return;
    parallel_shares(
        outputs_, threads_for(parts_.parts * grad_weight_.elements()), [&](int, int64_t begin, int64_t end) {
          for (size_t panel = 0; panel < panels_.size(); ++panel)
            Filters::write_gradient(&taps_[tap_offsets_[panel]], parts_.parts, tap_offsets_.back(),
                                    panels_[panel], begin, end, grad_weight_);
        });
  }

  const Tensor &weight_, &grad_weight_;
  const std::vector<IncomingShare> shares_;
  const int64_t outputs_, scale_, height_, width_;  // an enlarged operand's tiles are its own pixels
  const Tiling tiling_;
  const int threads_;
  const int64_t tile_step_;  // an odd number of cache lines, like the other steps, to spread over the sets
  bool overlaps_ = false;
  int64_t widest_ = 0, block_tiles_, product_step_, point_step_, strip_tiles_;
  EvenSplit parts_;
  std::deque<OutgoingPanel> panels_;
  std::vector<int64_t> offsets_{0}, tap_offsets_{0};  // of each panel: in scratch, and in a part's taps
  std::vector<Slice> slices_;
  std::vector<Totals> totals_;      // (part, input channel)
  std::unique_ptr<Vector[]> taps_;  // each part's gradient of the weight
};

}  // namespace

void convolve_backward(const std::vector<Operand>& operands, const Tensor& weight, const Geometry& geometry,
                       const std::vector<Incoming>& shares, const std::vector<Outgoing>& requests,
                       const Tensor& grad_weight) {
  const Arguments arguments{operands, weight, geometry, shares, requests, grad_weight};
  if (geometry.is_pointwise()) return Backward<Pointwise>(arguments).run();
  if (geometry.is_square(3, 1)) return Backward<Winograd<4, 1>>(arguments).run();
  if (geometry.is_square(3, 2)) return Backward<Winograd<4, 2>>(arguments).run();
  Backward<Winograd<4, 1, 2>>(arguments).run();
}

}  // namespace yk::YK_ISA
