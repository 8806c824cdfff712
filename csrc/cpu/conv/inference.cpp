// The choice of algorithm, and the forward pass on packed weights. The choice follows a model of the cost and
// never a timing, so that results are reproducible.
#include "cpu/conv/algorithms.h"
#include "cpu/conv/depthwise.h"
#include "cpu/conv/winograd.h"

namespace yk::YK_ISA {
namespace {

// Costs are in multiply-adds of a register, and are per register of values.
constexpr double kFetchCost = 1.2 * kLanes;  // of weights from memory, which partly overlaps the arithmetic
constexpr double kPackCost = 1.0 * kLanes;
constexpr double kTransformCost = 6;  // per point of a window, or per product

bool suits(Algorithm algorithm, const Geometry& geometry, int64_t inputs) {
  if (algorithm == Algorithm::strided_tiles_of_4) return geometry.is_square(3, 2);
  // Folding copies single values, which only an image's few channels repay.
  if (algorithm == Algorithm::folded_tiles_of_4) return geometry.is_square(6, 2) && inputs <= 8;
  return geometry.is_square(3, 1);
}

}  // namespace

Algorithm choose_algorithm(const Tensor& weight, const Geometry& geometry, const std::array<int64_t, 3>& size,
                           bool is_packed_once) {
  if (geometry.is_depthwise()) {
    check_depthwise(weight, geometry);
    return Algorithm::depthwise;
  }
  const double inputs = weight.shape[1], columns = ceil_div(weight.shape[0], kLanes);
  auto product_cost = [&](double multiplications, double filters) {
    return inputs * columns *
           (std::hypot(multiplications, filters * kFetchCost) + (is_packed_once ? 0 : filters * kPackCost));
  };
  const double taps = weight.shape[2] * weight.shape[3];
  Algorithm best = Algorithm::direct;
  double least = product_cost(taps * size[0] * size[1] * size[2], taps);
  for (const Algorithm algorithm : {Algorithm::tiles_of_2, Algorithm::tiles_of_4,
                                    Algorithm::strided_tiles_of_4, Algorithm::folded_tiles_of_4}) {
    if (!suits(algorithm, geometry, inputs)) continue;
    with_winograd(algorithm, [&](auto method) {
      const double tiles = size[0] * ceil_div(size[1], method.kTile) * ceil_div(size[2], method.kTile);
      const int phases = method.kFold * method.kFold;
      const double transformed =
          method.kPoints * ceil_div(inputs * phases, kLanes) + method.kProducts * columns;
      const double cost = product_cost(tiles * method.kPoints * phases, method.kFilters * phases) +
                          tiles * transformed * kTransformCost;
      if (cost < least) best = algorithm, least = cost;
    });
  }
  return best;
}

void convolve(const std::vector<Operand>& operands, const Tensor& packed, const Geometry& geometry,
              Algorithm algorithm, const std::vector<Result>& results) {
  convolve_by(algorithm, Input(operands), packed.as<float>(), geometry, Output(results));
}

}  // namespace yk::YK_ISA
