// A convolution's forward pass in training, where the weight is new on every call.
#include "cpu/conv/algorithms.h"
#include "cpu/conv/statistics.h"

namespace yk::YK_ISA {
namespace {

constexpr int64_t kFewPixels = 1024, kPieceRegisters = (512 << 10) / sizeof(Vector);

void pack_and_convolve(const Input& input, const Tensor& weight, const Geometry& geometry, Strategy strategy,
                       const Tensor& out, Vector* packed, BatchStats* stats = nullptr) {
  const GroupWidths widths{weight.shape[0]};
  pack_weight(weight, widths, strategy,
              {packed, Dtype::float32, 1, {packed_weight_size(weight, widths, strategy)}, {1}});
  const std::vector<Result> results{{out}};
  Output output(results);
  output.stats = stats;
  convolve_by(strategy, input, reinterpret_cast<const float*>(packed), geometry, output);
}

}  // namespace

void convolve_with_stats(const std::vector<Operand>& operands, const Tensor& weight, const Geometry& geometry,
                         const Tensor& out, const std::vector<OutputGroup>& groups) {
  const Input input(operands);
  const int64_t outputs = weight.shape[0], columns = ceil_div(outputs, kLanes);
  const bool has_few_pixels = out.elements() / outputs <= kFewPixels;
  // Many pixels repay the slower packing of int16 as if it were done once. Few must not get int16, whose
  // scales would depend on the pieces below, and so on the number of threads.
  const bool ignores_packing = out.dtype == Dtype::bfloat16 && !has_few_pixels;
  const Strategy strategy = choose_algorithm(weight, geometry, {out.shape[0], out.shape[2], out.shape[3]},
                                             ignores_packing, out.dtype);
  const int64_t column_size = packed_weight_size(weight, {1}, strategy) / kLanes;
  const int64_t piece_columns =
      kPanelColumns * std::max<int64_t>(1, kPieceRegisters / column_size / kPanelColumns);
  const int threads = threads_for(weight.elements());
  BatchStats stats(out);
  prefer_huge_pages(out);

  if (has_few_pixels && !geometry.is_depthwise() && columns >= piece_columns * threads) {
    // Packing is then much of the work. So each thread packs a few output channels, and uses them from its
    // cache.
    const EvenSplit pieces{columns, std::min(columns, ceil_div(columns, piece_columns * threads) * threads)};
    std::vector<std::unique_ptr<Vector[]>> packed(threads);
    parallel_claims(pieces.parts, threads, [&](const Claim& claim) {
      if (claim.is_first()) packed[claim.thread].reset(new Vector[piece_columns * column_size]);
      const int64_t first = pieces.begin(claim.task) * kLanes,
                    count = std::min(outputs - first, pieces.size(claim.task) * kLanes);
      pack_and_convolve(input, narrowed(weight, 0, first, count), geometry, strategy,
                        narrowed(out, 1, first, count), packed[claim.thread].get());
    });
  } else {
    const bool with_stats =
        !has_few_pixels && std::any_of(groups.begin(), groups.end(),
                                       [](const OutputGroup& group) { return bool(group.running); });
    const std::unique_ptr<Vector[]> packed(new Vector[columns * column_size]);
    pack_and_convolve(input, weight, geometry, strategy, out, packed.get(), with_stats ? &stats : nullptr);
  }

  int64_t first = 0;
  for (const OutputGroup& group : groups) {
    if (group.running && stats.is_taken()) {
      stats.record(first, group);
    } else if (group.running) {
      batch_norm_forward(narrowed(out, 1, first, group.channels), {}, {}, true, group.norm, group.running);
    }
    first += group.channels;
  }
}

}  // namespace yk::YK_ISA
