// The choice of algorithm, and the forward pass on packed weights. The choice follows a model of the cost and
// never a timing, so that results are reproducible.
#include "cpu/conv/algorithms.h"
#include "cpu/conv/depthwise.h"
#include "cpu/conv/fixed_point.h"
#include "cpu/conv/winograd.h"

namespace yk::YK_ISA {
namespace {

// Costs are in multiply-adds of a register, and are per register of values.
constexpr double kFetchCost = 1.2 * kLanes;  // of weights from memory, which partly overlaps the arithmetic
constexpr double kPackCost = 1.0 * kLanes;
constexpr double kTransformCost = 6;  // per point of a window, or per product
constexpr double kScalingCost = 3;    // per point, to make it a fixed-point number

bool suits(Algorithm algorithm, const Geometry& geometry, int64_t inputs) {
  if (algorithm == Algorithm::strided_tiles_of_4) return geometry.is_square(3, 2);
  // Folding copies single values, which only an image's few channels repay.
  if (algorithm == Algorithm::folded_tiles_of_4) return geometry.is_square(6, 2) && inputs <= 8;
  return geometry.is_square(3, 1);
}

}  // namespace

Strategy choose_algorithm(const Tensor& weight, const Geometry& geometry, const std::array<int64_t, 3>& size,
                          bool is_packed_once, Dtype precision) {
  if (geometry.is_depthwise()) {
    check_depthwise(weight, geometry);
    return Algorithm::depthwise;
  }
  const double inputs = weight.shape[1], columns = ceil_div(weight.shape[0], kLanes);
  Strategy best;
  double least = INFINITY;
  for_each_traits([&](auto traits) {
    using Traits = decltype(traits);
    if (Traits::kPrecision != Dtype::float32 && Traits::kPrecision != precision) return;
    // Finding the scales takes several passes over the weight.
    if (Traits::kIsFixedPoint && (!is_packed_once || inputs > kMostFixedPointChannels)) return;
    auto offer = [&](Algorithm algorithm, double multiplications, double filters, double transforms) {
      const double packing = is_packed_once ? 0 : filters * kPackCost;
      const double cost = ceil_div(inputs, Traits::kDepth) * columns *
                              (std::hypot(multiplications, filters * kFetchCost) + packing) +
                          transforms;
      if (cost < least) best = {algorithm, Traits::kFactors}, least = cost;
    };
    const double taps = weight.shape[2] * weight.shape[3];
    if (Traits::kSuitsDirect) offer(Algorithm::direct, taps * size[0] * size[1] * size[2], taps, 0);
    for (const Algorithm algorithm : {Algorithm::tiles_of_2, Algorithm::tiles_of_4,
                                      Algorithm::strided_tiles_of_4, Algorithm::folded_tiles_of_4}) {
      if (!suits(algorithm, geometry, inputs)) continue;
      with_winograd<Traits>(algorithm, [&](auto method) {
        const double tiles = size[0] * ceil_div(size[1], method.kTile) * ceil_div(size[2], method.kTile);
        const int phases = method.kFold * method.kFold;
        const double points = method.kPoints * ceil_div(inputs * phases, kLanes);
        offer(algorithm, tiles * method.kPoints * phases, method.kFilters * phases,
              tiles * ((points + method.kProducts * columns) * kTransformCost +
                       Traits::kIsFixedPoint * points * kScalingCost));
      });
    }
  });
  return best;
}

bool has_fast_products(Dtype precision) {
  bool is_found = false;
  for_each_traits([&](auto traits) { is_found |= traits.kPrecision == precision && traits.kDepth > 1; });
  return is_found;
}

void convolve(const std::vector<Operand>& operands, const Tensor& packed, const Geometry& geometry,
              Strategy strategy, const std::vector<Result>& results) {
  convolve_by(strategy, Input(operands), packed.as<float>(), geometry, Output(results));
}

}  // namespace yk::YK_ISA
