// The backward pass of a dense convolution. One sweep computes both wgrad and dgrad, in Winograd's domain.
//
// For each block of tiles, the transposed output transform turns the output's gradient into the gradients of
// the products. A GEMM of those and the input's points adds to the gradients of the transformed filters
// (wgrad). A GEMM of those and the filters gives the gradients of the points, which the transposed input
// transform takes back to pixels (dgrad). A direct convolution is the method whose transforms only copy.
#include "cpu/conv/backward/algorithms.h"
#include "cpu/conv/backward/transforms.h"
#include "cpu/gemm/gemm.h"

namespace yk::YK_ISA {
namespace {

template <class Traits>
class Backward {
  // One slice of one part (see partition.h), and the arrays in its thread's scratch memory.
  struct SliceTask {
    int64_t part, first_panel, last_panel;
    float *products, *points, *grad_points, *strip, *sums, *panels;
  };

 public:
  Backward(const Transforms& transforms, const Partition& partition, const Tensor& weight,
           const Tensor& grad_weight)
      : transforms_(transforms),
        partition_(partition),
        sides_(partition.sides),
        weight_(weight),
        grad_weight_(grad_weight),
        panel_taps_(partition.outputs * partition.widest / kLanes * sides_.taps * sides_.taps),
        part_taps_(partition.panels.size() * panel_taps_),
        totals_(partition.parts.parts * partition.inputs),
        taps_(grad_weight && partition.parts.parts > 1 ? new Vector[partition.parts.parts * part_taps_]
                                                       : nullptr) {}

  void run() {
    const EvenSplit& slices = partition_.slices;
    const int64_t tasks = partition_.parts.parts * slices.parts;
    const int64_t products = sides_.products * sides_.products * partition_.product_step;
    const int64_t points = sides_.window * sides_.window * partition_.point_step;
    const int64_t grad_points = partition_.is_chunked ? points : 0;  // otherwise they take the points' place
    const int64_t strip = sides_.window * sides_.strip_width(partition_.strip_tiles) * partition_.widest;
    const int64_t sums = 2 * partition_.widest;
    const int64_t kept_panels = partition_.is_chunked ? 1 : ceil_div(slices.total, slices.parts);
    const int64_t panels = kept_panels * partition_.panel_floats();
    const Scratch& scratch = Scratch::of(std::min<int64_t>(partition_.threads, tasks),
                                         products + points + grad_points + strip + sums + panels);
    parallel_claims(tasks, partition_.threads, [&](const Claim& claim) {
      SliceTask task;
      task.products = scratch[claim.thread];
      task.points = task.products + products;
      task.grad_points = task.points + grad_points;
      task.strip = task.grad_points + points;
      task.sums = task.strip + strip;
      task.panels = std::fill_n(task.sums, sums, 0.0f);
      task.part = claim.task / slices.parts;
      task.first_panel = slices.begin(claim.task % slices.parts);
      task.last_panel = slices.begin(claim.task % slices.parts + 1);
      run_task(task, slices.parts == 1 && !claim.is_first(), slices.parts == 1 && claim.follows_on());
    });
    sum_parts();
  }

 private:
  Filters filters_of(const SliceTask& task, int64_t panel, int64_t first_output = 0) const {
    return {task.panels + (partition_.is_chunked ? 0 : panel - task.first_panel) * partition_.panel_floats(),
            first_output, std::min(partition_.chunk_outputs, partition_.outputs - first_output),
            partition_.panels[panel].width()};
  }

  bool takes_wgrad(const InputPanel& panel) const { return grad_weight_ && !partition_.skips_wgrad(panel); }

  void read_filters(int64_t panel, const Filters& filters) const {
    if (partition_.panels[panel].request.gradient)
      transforms_.read_filters(weight_, partition_.panels[panel], filters);
  }

  void write_filters(const SliceTask& task, int64_t panel, const Filters& filters) const {
    Vector* const taps = taps_ ? &taps_[task.part * part_taps_ + panel * panel_taps_] : nullptr;
    if (takes_wgrad(partition_.panels[panel]))
      transforms_.write_filters(filters, partition_.panels[panel], taps, grad_weight_);
  }

  // The thread's last task may have left this one's filters in the scratch, and the part above's overlaps.
  void run_task(const SliceTask& task, bool has_filters, bool has_overlaps) {
    const int64_t last_kept = partition_.is_chunked ? task.first_panel : task.last_panel;
    for (int64_t panel = task.first_panel; panel < last_kept && !has_filters; ++panel)
      read_filters(panel, filters_of(task, panel));
    if (partition_.overlaps && !has_overlaps && partition_.parts.begin(task.part) % partition_.tiling.down)
      run_blocks(task, task.part - 1);
    run_blocks(task, task.part);
    for (int64_t panel = task.first_panel; panel < last_kept; ++panel)
      write_filters(task, panel, filters_of(task, panel));
  }

  // Of the part above, only the blocks that reach its last row are repeated. They are cut as in that part's
  // own task, so the overlaps get the same bits.
  void run_blocks(const SliceTask& task, int64_t part) {
    const int64_t across = partition_.tiling.across, first = partition_.parts.begin(part) * across,
                  tiles = partition_.parts.size(part) * across;
    const bool is_counted = part == task.part;
    const Blocks blocks(tiles, partition_.block_tiles);
    for (int64_t i = 0; i < blocks.count(); ++i) {
      if (!is_counted && blocks.begin(i + 1) <= tiles - across) continue;
      const TileBlock block{first + blocks.begin(i), blocks.size(i), blocks.size(i + 1), i == 0, is_counted};
      transforms_.read_products(partition_, block, task.products);
      for (int64_t panel = task.first_panel; panel < task.last_panel; ++panel) run_panel(task, block, panel);
    }
  }

  void run_panel(const SliceTask& task, const TileBlock& block, int64_t index) {
    const InputPanel& panel = partition_.panels[index];
    const int64_t next = index + 1 < task.last_panel ? index + 1 : task.first_panel;
    if (takes_wgrad(panel) && block.is_counted)
      transforms_.read_points(partition_, block, panel, task.strip, task.points);
    CacheLines lines;
    list_lines(task, block, index, next, lines);
    int64_t steps = 0;
    for (int64_t output = 0; output < partition_.outputs; output += partition_.chunk_outputs) {
      const auto [wgrad, dgrad] = gemms_of(block, panel, filters_of(task, index, output));
      steps += sides_.window * sides_.window * (wgrad.steps() + dgrad.steps());
    }
    Prefetcher prefetcher = lines.spread_over(steps);
    for (int64_t output = 0; output < partition_.outputs; output += partition_.chunk_outputs) {
      const Filters filters = filters_of(task, index, output);
      if (partition_.is_chunked) read_filters(index, filters);
      multiply(task, block, panel, filters, filters_of(task, next), prefetcher);
      if (partition_.is_chunked) write_filters(task, index, filters);
    }
    if (!panel.request.gradient) return;
    TileSums<true> sums{&totals_[task.part * partition_.inputs + panel.first], panel.channels,
                        reinterpret_cast<Vector*>(task.sums)};
    float* const overlaps = filters_of(task, index).memory + partition_.filter_floats();
    transforms_.write_windows(partition_, block, panel, task.grad_points, task.strip, overlaps, sums);
    sums.flush();
  }

  // Lists what to prefetch during this panel's GEMMs: the lines that are touched before the next panel's
  // start, and a fraction of the next block's output gradient.
  void list_lines(const SliceTask& task, const TileBlock& block, int64_t index, int64_t next,
                  CacheLines& lines) const {
    const Tiling& tiling = partition_.tiling;
    auto for_each_region = [&](int64_t first, int64_t tiles, auto body) {
      tiling.for_each_strip(first, tiles, tiles, [&](const Region& pixels, int64_t) { body(pixels); });
    };
    const InputPanel &panel = partition_.panels[index], &next_panel = partition_.panels[next];
    for_each_region(block.first, panel.request.gradient ? block.tiles : 0, [&](const Region& pixels) {
      Region region = tiling.input_of(pixels);
      region.height = sides_.advance;
      lines.add(panel.request.gradient, region, 0, panel.channels);
      if (panel.request.addend) lines.add(panel.request.addend, region, 0, panel.channels);
    });
    const EvenSplit tiles{block.next_tiles, task.last_panel - task.first_panel};
    const int64_t end = block.first + block.tiles, scale = partition_.scale, own = index - task.first_panel;
    for_each_region(end + tiles.begin(own), tiles.size(own), [&](const Region& pixels) {
      const auto [image, top, left, height, width] = pixels;
      for (const OutputGradReader& group : partition_.groups) {
        for (const Tensor* map : {&group.source.x, &group.source.grad_out})
          lines.add(*map, {image, top * scale, left * scale, height * scale, width * scale}, 0,
                    group.channels);
      }
    });
    for_each_region(next > index ? block.first : end, next > index ? block.tiles : block.next_tiles,
                    [&](const Region& pixels) {
                      Region region = tiling.input_of(pixels);
                      const int64_t touched = sides_.spill() * sides_.fold;  // by the windows above
                      region.top += touched, region.height -= touched;
                      lines.add(next_panel.x(), region, 0, next_panel.channels);
                    });
  }

  // The GEMMs of wgrad and of dgrad. Each has one term, or none if that gradient is not wanted.
  std::pair<Gemm<Traits>, Gemm<Traits>> gemms_of(const TileBlock& block, const InputPanel& panel,
                                                 const Filters& filters) const {
    const int64_t tile_step = partition_.tile_step * kFloatBytes;
    return {{takes_wgrad(panel) && block.is_counted, panel.columns, filters.outputs, kFloatBytes,
             ceil_div(block.tiles, Traits::kDepth), tile_step, !block.is_first},
            {bool(panel.request.gradient), panel.columns, block.tiles, tile_step / Traits::kDepth,
             ceil_div(filters.outputs, Traits::kDepth), kFloatBytes, filters.first_output > 0}};
  }

  void multiply(const SliceTask& task, const TileBlock& block, const InputPanel& panel,
                const Filters& filters, const Filters& next, Prefetcher& prefetcher) const {
    auto [wgrad, dgrad] = gemms_of(block, panel, filters);
    const bool has_wgrad = wgrad.terms, has_dgrad = dgrad.terms;
    const int count = transforms_.terms.size();
    auto products_of = [&](const Transforms::Term& term) {
      return Products<Traits>(partition_, task.products).of(term.product);
    };
    for (int filter = 0; filter < count; ++filter) {
      const std::vector<Transforms::Term>& terms = transforms_.terms[filter];
      const Filters& following = filter + 1 < count ? filters : next;
      const int upcoming = filter + 1 < count ? filter + 1 : 0;
      for (size_t i = 0; i < terms.size(); ++i) {
        wgrad.left[i] = products_of(terms[i]).by_depth(0, filters.first_output);
        wgrad.right[i] = task.points + terms[i].point * partition_.point_step;
      }
      if (has_wgrad) {
        wgrad.terms = terms.size();
        prefetcher.fetch_weights(has_dgrad ? filters.values(filter) : following.gradient(upcoming),
                                 filters.size() / (has_dgrad ? Traits::kDepth : 1), 1 + wgrad.steps());
        wgrad.run(filters.gradient(filter), filters.width, prefetcher);
      }
      if (!has_dgrad) continue;
      prefetcher.fetch_weights(has_wgrad ? following.gradient(upcoming) : following.values(upcoming),
                               following.size() / (has_wgrad ? 1 : Traits::kDepth),
                               1 + terms.size() * dgrad.steps());
      dgrad.right[0] = filters.values(filter);
      for (size_t i = 0; i < terms.size(); ++i) {
        dgrad.left[0] = products_of(terms[i]).by_row(0, filters.first_output);
        dgrad.run(task.grad_points + terms[i].point * partition_.point_step, filters.width, prefetcher);
      }
    }
  }

  void sum_parts() const {
    const int64_t parts = partition_.parts.parts;
    for (const InputPanel& panel : partition_.panels)
      panel.write_norm_gradients(&totals_[panel.first], parts, partition_.inputs);
    if (!taps_) return;
    parallel_ranges(partition_.outputs, threads_for(parts * grad_weight_.elements()),
                    [&](int, int64_t begin, int64_t end) {
                      for (size_t panel = 0; panel < partition_.panels.size(); ++panel)
                        if (takes_wgrad(partition_.panels[panel]))
                          transforms_.write_taps(&taps_[panel * panel_taps_], parts, part_taps_,
                                                 partition_.panels[panel], begin, end, grad_weight_);
                    });
  }

  const Transforms& transforms_;
  const Partition& partition_;
  const Sides sides_;
  const Tensor &weight_, &grad_weight_;
  const int64_t panel_taps_, part_taps_;
  std::vector<Totals> totals_;            // (part, input channel)
  const std::unique_ptr<Vector[]> taps_;  // (part, panel), if there are several parts
};

}  // namespace

void dense_gradients(const std::vector<Operand>& operands, const Tensor& weight, const Geometry& geometry,
                     const std::vector<OutputGrad>& output_grads, const std::vector<InputGrad>& requests,
                     const Tensor& grad_weight) {
  const Transforms& transforms = Transforms::of(geometry, output_grads[0].x.dtype);
  const Partition partition(transforms.sides, operands, weight, geometry, output_grads, requests,
                            bool(grad_weight));
  if (partition.panels.empty()) return;
  with_direct_traits(transforms.factors, [&](auto traits) {
    Backward<decltype(traits)>(transforms, partition, weight, grad_weight).run();
  });
}

}  // namespace yk::YK_ISA
