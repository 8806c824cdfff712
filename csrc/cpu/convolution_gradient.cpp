// Both gradients of a convolution in one sweep.
//
// A block of the output's tiles is turned into the gradients of its products. Times the input's points, those
// add to the filters' gradients. Times the filters, they are the points' gradients, which go back to windows.
#include "cpu/convolution_gradient_product.h"
#include "cpu/convolution_gradient_transforms.h"

namespace yk::YK_ISA {
namespace {

class Backward {
  // One slice of one part, and its thread's scratch.
  struct Job {
    int64_t part, first_panel, last_panel;
    float *products, *points, *grad_points, *strip, *sums, *panels;
  };

 public:
  Backward(const Transforms& transforms, const Division& division, const Tensor& weight,
           const Tensor& grad_weight)
      : transforms_(transforms),
        division_(division),
        sides_(division.sides),
        weight_(weight),
        grad_weight_(grad_weight),
        panel_taps_(division.outputs * division.widest / kLanes * sides_.taps * sides_.taps),
        part_taps_(division.panels.size() * panel_taps_),
        totals_(division.parts.parts * division.inputs),
        taps_(grad_weight && division.parts.parts > 1 ? new Vector[division.parts.parts * part_taps_]
                                                      : nullptr) {}

  void run() {
    const EvenSplit& slices = division_.slices;
    const int64_t tasks = division_.parts.parts * slices.parts;
    const int64_t products = sides_.products * sides_.products * division_.product_step;
    const int64_t points = sides_.window * sides_.window * division_.point_step;
    const int64_t grad_points = division_.is_chunked ? points : 0;  // otherwise they take the points' place
    const int64_t strip = sides_.window * sides_.strip_width(division_.strip_tiles) * division_.widest;
    const int64_t sums = 2 * division_.widest;
    const int64_t kept_panels = division_.is_chunked ? 1 : ceil_div(slices.total, slices.parts);
    const int64_t panels = kept_panels * division_.panel_floats();
    const Scratch& scratch = Scratch::of(std::min<int64_t>(division_.threads, tasks),
                                         products + points + grad_points + strip + sums + panels);
    parallel_shares(tasks, division_.threads, [&](int thread, int64_t begin, int64_t end) {
      Job job;
      job.products = scratch[thread];
      job.points = job.products + products;
      job.grad_points = job.points + grad_points;
      job.strip = job.grad_points + points;
      job.sums = job.strip + strip;
      job.panels = std::fill_n(job.sums, sums, 0.0f);
      for (int64_t task = begin; task < end; ++task) {
        job.part = task / slices.parts;
        job.first_panel = slices.begin(task % slices.parts);
        job.last_panel = slices.begin(task % slices.parts + 1);
        run_job(job, task > begin && slices.parts == 1);
      }
    });
    sum_parts();
  }

 private:
  Filters filters_of(const Job& job, int64_t panel, int64_t first_output = 0) const {
    return {job.panels + (division_.is_chunked ? 0 : panel - job.first_panel) * division_.panel_floats(),
            first_output, std::min(division_.chunk_outputs, division_.outputs - first_output),
            division_.panels[panel].width()};
  }

  void read_filters(int64_t panel, const Filters& filters) const {
    if (division_.panels[panel].outgoing.gradient)
      transforms_.read_filters(weight_, division_.panels[panel], filters);
  }

  void write_filters(const Job& job, int64_t panel, const Filters& filters) const {
    Vector* const taps = taps_ ? &taps_[job.part * part_taps_ + panel * panel_taps_] : nullptr;
    if (grad_weight_) transforms_.write_filters(filters, division_.panels[panel], taps, grad_weight_);
  }

  void run_job(const Job& job, bool has_filters) {
    const Tiling& tiling = division_.tiling;
    const int64_t row = division_.parts.begin(job.part), first = row * tiling.across;
    const int64_t last_kept = division_.is_chunked ? job.first_panel : job.last_panel;
    for (int64_t panel = job.first_panel; panel < last_kept && !has_filters; ++panel)
      read_filters(panel, filters_of(job, panel));
    if (division_.overlaps && row % tiling.down) run_blocks(job, first - tiling.across, tiling.across, false);
    run_blocks(job, first, division_.parts.size(job.part) * tiling.across, true);
    for (int64_t panel = job.first_panel; panel < last_kept; ++panel)
      write_filters(job, panel, filters_of(job, panel));
  }

  void run_blocks(const Job& job, int64_t first, int64_t tiles, bool is_counted) {
    const Blocks blocks(tiles, division_.block_tiles);
    for (int64_t i = 0; i < blocks.count(); ++i) {
      const TileBlock block{first + blocks.begin(i), blocks.size(i), blocks.size(i + 1), i == 0, is_counted};
      transforms_.read_products(division_, block, job.products);
      for (int64_t panel = job.first_panel; panel < job.last_panel; ++panel) run_panel(job, block, panel);
    }
  }

  void run_panel(const Job& job, const TileBlock& block, int64_t index) {
    const OutgoingPanel& panel = division_.panels[index];
    const int64_t next = index + 1 < job.last_panel ? index + 1 : job.first_panel;
    if (grad_weight_ && block.is_counted)
      transforms_.read_points(division_, block, panel, job.strip, job.points);
    CacheLines lines;
    list_lines(job, block, index, next, lines);
    int64_t steps = 0;
    for (int64_t output = 0; output < division_.outputs; output += division_.chunk_outputs) {
      const auto [to_filter, to_point] = products_of(block, panel, filters_of(job, index, output));
      steps += sides_.window * sides_.window * (to_filter.steps() + to_point.steps());
    }
    Lookahead lookahead = lines.spread_over(steps);
    for (int64_t output = 0; output < division_.outputs; output += division_.chunk_outputs) {
      const Filters filters = filters_of(job, index, output);
      if (division_.is_chunked) read_filters(index, filters);
      multiply(job, block, panel, filters, filters_of(job, next), lookahead);
      if (division_.is_chunked) write_filters(job, index, filters);
    }
    if (!panel.outgoing.gradient) return;
    TileSums<true> sums{&totals_[job.part * division_.inputs + panel.first], panel.channels,
                        reinterpret_cast<Vector*>(job.sums)};
    float* const overlaps = filters_of(job, index).memory + division_.filter_floats();
    transforms_.write_windows(division_, block, panel, job.grad_points, job.strip, overlaps, sums);
    sums.flush();
  }

  // What is touched between this panel's products and the next one's, and a share of the next block's tiles.
  void list_lines(const Job& job, const TileBlock& block, int64_t index, int64_t next,
                  CacheLines& lines) const {
    const Tiling& tiling = division_.tiling;
    auto for_each_region = [&](int64_t first, int64_t tiles, auto body) {
      tiling.for_each_strip(first, tiles, tiles, [&](const Region& pixels, int64_t) { body(pixels); });
    };
    const OutgoingPanel &panel = division_.panels[index], &next_panel = division_.panels[next];
    for_each_region(block.first, panel.outgoing.gradient ? block.tiles : 0, [&](const Region& pixels) {
      Region region = tiling.input_of(pixels);
      region.height = sides_.advance;
      lines.add(panel.outgoing.gradient, region, 0, panel.channels);
      if (panel.outgoing.addend) lines.add(panel.outgoing.addend, region, 0, panel.channels);
    });
    const EvenSplit tiles{block.next_tiles, job.last_panel - job.first_panel};
    const int64_t end = block.first + block.tiles, scale = division_.scale, own = index - job.first_panel;
    for_each_region(end + tiles.begin(own), tiles.size(own), [&](const Region& pixels) {
      const auto [image, top, left, height, width] = pixels;
      for (const IncomingShare& share : division_.shares) {
        for (const Tensor* map : {&share.incoming.x, &share.incoming.grad_out})
          lines.add(*map, {image, top * scale, left * scale, height * scale, width * scale}, 0,
                    share.x.channels);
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

  // The products toward a filter's gradient and a point's, with one term, or none if they are not wanted.
  std::pair<GradientProduct, GradientProduct> products_of(const TileBlock& block, const OutgoingPanel& panel,
                                                          const Filters& filters) const {
    const int64_t tile_step = division_.tile_step;
    return {{grad_weight_ && block.is_counted, panel.columns, filters.outputs, 1, block.tiles, tile_step,
             !block.is_first},
            {bool(panel.outgoing.gradient), panel.columns, block.tiles, tile_step, filters.outputs, 1,
             filters.first_output > 0}};
  }

  void multiply(const Job& job, const TileBlock& block, const OutgoingPanel& panel, const Filters& filters,
                const Filters& next, Lookahead& lookahead) const {
    auto [to_filter, to_point] = products_of(block, panel, filters);
    const bool learns = to_filter.terms, propagates = to_point.terms;
    const int count = transforms_.terms.size();
    for (int filter = 0; filter < count; ++filter) {
      const std::vector<Transforms::Term>& terms = transforms_.terms[filter];
      const Filters& following = filter + 1 < count ? filters : next;
      const int upcoming = filter + 1 < count ? filter + 1 : 0;
      for (size_t i = 0; i < terms.size(); ++i) {
        to_filter.left[i] = job.products + terms[i].product * division_.product_step + filters.first_output;
        to_filter.right[i] = job.points + terms[i].point * division_.point_step;
      }
      if (learns) {
        to_filter.terms = terms.size();
        lookahead.fetch_weights(propagates ? filters.values(filter) : following.gradient(upcoming),
                                filters.size(), 1 + to_filter.steps());
        to_filter.run(filters.gradient(filter), lookahead);
      }
      if (!propagates) continue;
      lookahead.fetch_weights(learns ? following.gradient(upcoming) : following.values(upcoming),
                              following.size(), 1 + terms.size() * to_point.steps());
      to_point.right[0] = filters.values(filter);
      for (size_t i = 0; i < terms.size(); ++i) {
        to_point.left[0] = to_filter.left[i];
        to_point.run(job.grad_points + terms[i].point * division_.point_step, lookahead);
      }
    }
  }

  void sum_parts() const {
    const int64_t parts = division_.parts.parts;
    for (const OutgoingPanel& panel : division_.panels) {
      for (int64_t c = 0; panel.outgoing.grad_weight && c < panel.channels; ++c) {
        Totals totals{};
        for (int64_t part = 0; part < parts; ++part)
          totals += totals_[part * division_.inputs + panel.first + c];
        panel.write_norm_gradients(c, totals);
      }
    }
    if (!taps_) return;
    parallel_shares(division_.outputs, threads_for(parts * grad_weight_.elements()),
                    [&](int, int64_t begin, int64_t end) {
                      for (size_t panel = 0; panel < division_.panels.size(); ++panel)
                        transforms_.write_taps(&taps_[panel * panel_taps_], parts, part_taps_,
                                               division_.panels[panel], begin, end, grad_weight_);
                    });
  }

  const Transforms& transforms_;
  const Division& division_;
  const Sides sides_;
  const Tensor &weight_, &grad_weight_;
  const int64_t panel_taps_, part_taps_;
  std::vector<Totals> totals_;            // (part, input channel)
  const std::unique_ptr<Vector[]> taps_;  // (part, panel), if there are several parts
};

}  // namespace

void convolution_gradients(const std::vector<Operand>& operands, const Tensor& weight,
                           const Geometry& geometry, const std::vector<Incoming>& shares,
                           const std::vector<Outgoing>& requests, const Tensor& grad_weight) {
  const Transforms& transforms = Transforms::of(geometry);
  const Division division(transforms.sides, operands, weight, geometry, shares, requests, bool(grad_weight));
  for (const Outgoing& request : requests) prefer_huge_pages(request.gradient);
  prefer_huge_pages(grad_weight);
  if (!division.panels.empty()) Backward(transforms, division, weight, grad_weight).run();
}

}  // namespace yk::YK_ISA
