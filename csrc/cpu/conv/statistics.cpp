#include "cpu/conv/statistics.h"

namespace yk::YK_ISA {

BatchStats::BatchStats(const Tensor& out)
    : out_(out), map_(out, true), columns_(ceil_div(map_.channels, kLanes)) {}

void BatchStats::run(const Tiling& tiling, const Work& work, const std::function<void(const Task&)>& body) {
  const Blocks blocks(work.rows, work.block_rows);
  if (blocks.count() < kParts) return for_each_task(work, std::cref(body));
  counts_.resize(kParts);
  pivots_.resize(kParts * columns_);
  totals_.resize(kParts * map_.channels);
  const EvenSplit parts{blocks.count(), kParts};
  const int threads = std::min<int64_t>(threads_for(out_.elements() * ceil_div(work.depth, 16)), kParts);
  const Scratch& scratch = Scratch::of(threads, whole_vectors(work.scratch) + 2 * columns_ * kLanes);
  parallel_claims(kParts, threads, [&](const Claim& claim) {
    float* const memory = scratch[claim.thread];
    Vector* const sums = reinterpret_cast<Vector*>(memory + whole_vectors(work.scratch));
    std::fill_n(sums, 2 * columns_, Vector{});
    for (int64_t i = parts.begin(claim.task); i < parts.begin(claim.task + 1); ++i) {
      const bool is_first = i == parts.begin(claim.task) && !claim.follows_on();
      const Task task{blocks.begin(i), blocks.size(i), blocks.size(i + 1), 0, work.panels, memory, is_first};
      body(task);
      add(claim.task, tiling, task, sums);
    }
  });
}

// `sums` is two registers of zeros per column.
void BatchStats::add(int64_t part, const Tiling& tiling, const Task& task, Vector* sums) {
  Vector* const pivots = &pivots_[part * columns_];
  if (counts_[part] == 0) {
    const float weight = 1.0f / sum(tiling, task, pivots, sums);
    for (int64_t column = 0; column < columns_; ++column) pivots[column] = sums[2 * column] * weight;
    std::fill_n(sums, 2 * columns_, Vector{});
  }
  counts_[part] += sum(tiling, task, pivots, sums);
  TileSums<true>{&totals_[part * map_.channels], map_.channels, sums}.flush();
}

void BatchStats::record(int64_t first, const OutputGroup& group) const {
  const double count = out_.shape[0] * map_.pixels;
  for (int64_t c = first; c < first + group.channels; ++c) {
    auto pivot = [&](int64_t part) -> double { return pivots_[part * columns_ + c / kLanes][c % kLanes]; };
    double mean = 0, squares = 0;
    for (int64_t part = 0; part < kParts; ++part)
      mean += counts_[part] * pivot(part) + totals_[part * map_.channels + c].first;
    mean /= count;
    for (int64_t part = 0; part < kParts; ++part) {
      const Totals totals = totals_[part * map_.channels + c];
      const double offset = pivot(part) - mean;
      squares += totals.second + offset * (2 * totals.first + counts_[part] * offset);
    }
    record_statistics(group.norm, *group.running, c - first, mean, squares / count, count);
  }
  count_batch(*group.running);
}

// Returns the number of pixels.
int64_t BatchStats::sum(const Tiling& tiling, const Task& task, const Vector* pivots, Vector* sums) const {
  const int64_t height = out_.shape[2], width = out_.shape[3], step = map_.pixel_step;
  int64_t total = 0;
  tiling.for_each_strip(
      task.first_row, task.rows, ceil_div(32, tiling.tile_width), [&](const Region& region, int64_t) {
        const int64_t rows = std::min(region.height, height - region.top),
                      pixels = std::min(region.width, width - region.left);
        total += rows * pixels;
        for (int64_t y = region.top; y < region.top + rows; ++y) {
          with_map_type(out_.dtype, [&](auto element) {
            const auto* const row =
                out_.as<decltype(element)>() + ((region.image * height + y) * width + region.left) * step;
            for_each_vector(0, map_.channels, [&](int64_t c, int count) YK_LAMBDA {
              const Vector pivot = pivots[c / kLanes];
              Vector first{}, second{};
              for (int64_t x = 0; x < pixels; ++x) {
                const Vector difference = load(row + x * step + c, count) - pivot;
                first += difference, second += difference * difference;
              }
              sums[2 * (c / kLanes)] += first, sums[2 * (c / kLanes) + 1] += second;
            });
          });
        }
      });
  return total;
}

}  // namespace yk::YK_ISA
