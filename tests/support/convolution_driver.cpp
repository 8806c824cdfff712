// Checks the CPU's convolutions on random shapes against sums in double precision, with no Python: so it runs
// under an emulator or a sanitizer. Every tensor is an allocation that ends at its last element.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <utility>

#include "kernels.h"

namespace {

using namespace yk;
using Shape = std::array<int64_t, 4>;

std::mt19937 generator;
std::deque<std::vector<float>> allocations;

int between(int low, int high) { return std::uniform_int_distribution(low, high)(generator); }

float* random_floats(int64_t count) {
  std::vector<float>& values = allocations.emplace_back(count);
  for (float& value : values) value = std::uniform_real_distribution(-1.0f, 1.0f)(generator);
  return values.data();
}

Tensor random_vector(int64_t size) { return {random_floats(size), Dtype::float32, 1, {size}, {1}}; }

// `order` lists the axes from the innermost, which is followed by a gap.
Tensor random_map(Shape shape, std::array<int, 4> order, int gap = 0) {
  Tensor map{nullptr, Dtype::float32, 4};
  int64_t step = 1, last = 0;
  for (const int axis : order) {
    map.shape[axis] = shape[axis];
    map.stride[axis] = step;
    last += (shape[axis] - 1) * step;
    step = step * shape[axis] + std::exchange(gap, 0);
  }
  map.data = random_floats(last + 1);
  return map;
}

constexpr std::array kChannelsLast{1, 3, 2, 0}, kPlanar{3, 2, 1, 0}, kTransposed{0, 3, 2, 1};

double at(const Tensor& map, int64_t image, int64_t channel, int64_t y, int64_t x) {
  return map.get(image * map.stride[0] + channel * map.stride[1] + y * map.stride[2] + x * map.stride[3]);
}

double exact_sum(const std::vector<Operand>& operands, const Tensor& weight, const Geometry& geometry,
                 Shape place) {
  const auto [image, output, row, column] = place;
  double sum = 0;
  int64_t first = 0;
  for (const auto& [map, norm, scale] : operands) {
    for (int tap = 0; tap < geometry.kernel[0] * geometry.kernel[1]; ++tap) {
      const int down = tap / geometry.kernel[1], across = tap % geometry.kernel[1];
      const int64_t y = row * geometry.stride[0] - geometry.padding[0] + down,
                    x = column * geometry.stride[1] - geometry.padding[1] + across;
      if (y < 0 || x < 0 || y >= map.shape[2] * scale || x >= map.shape[3] * scale) continue;
      for (int64_t c = 0; c < map.shape[1]; ++c) {
        if (geometry.is_depthwise() && first + c != output) continue;
        sum += at(map, image, c, y / scale, x / scale) *
               at(weight, output, (first + c) % weight.shape[1], down, across);
      }
    }
    first += map.shape[1];
  }
  return sum;
}

// The largest error of a random convolution, relative to a typical sum.
double error_of(Algorithm algorithm, Geometry geometry) {
  allocations.clear();
  auto random_channels = [] { return between(0, 1) ? 16 * between(1, 2) : between(1, 37); };
  const int scale = between(1, 3), images = between(1, 2);
  int64_t size[2], out_size[2];
  for (int axis = 0; axis < 2; ++axis) {
    geometry.padding[axis] = between(0, geometry.kernel[axis] / 2 + (between(0, 3) == 0));
    size[axis] = ceil_div(geometry.kernel[axis] + between(0, 18), scale) * scale;
    out_size[axis] =
        (size[axis] + 2 * geometry.padding[axis] - geometry.kernel[axis]) / geometry.stride[axis] + 1;
  }
  std::vector<Operand> operands(between(0, 1) ? 1 : between(2, 3));
  int64_t inputs = 0, outputs = 0;
  for (Operand& operand : operands) {
    operand.scale = between(0, 1) ? scale : 1;
    const Shape shape{images, geometry.kernel[0] > 3 ? between(1, 4) : random_channels(),
                      size[0] / operand.scale, size[1] / operand.scale};
    operand.x = random_map(shape, between(0, 3) ? kChannelsLast : kPlanar, between(0, 1) * 5);
    inputs += shape[1];
  }
  const bool is_depthwise = algorithm == Algorithm::depthwise;
  if (is_depthwise) geometry.groups = std::exchange(inputs, 1);
  std::vector<Result> results(is_depthwise ? 1 : between(1, 2));
  GroupWidths widths;
  for (Result& result : results) {
    const Shape shape{images, widths.emplace_back(is_depthwise ? geometry.groups : random_channels()),
                      out_size[0], out_size[1]};
    result.out = random_map(shape, kChannelsLast, between(0, 1) * 3);
    if (between(0, 1)) result.residual = random_map(shape, kChannelsLast);
    result.norm.bias = random_vector(shape[1]);
    result.norm.activation = between(0, 1) ? ActivationKind::silu : ActivationKind::none;
    outputs += shape[1];
  }
  const Tensor weight = random_map({outputs, inputs, geometry.kernel[0], geometry.kernel[1]},
                                   std::array{kChannelsLast, kPlanar, kTransposed}[between(0, 2)]);
  const Tensor packed = random_vector(YK_ISA::packed_weight_size(weight, widths, algorithm));
  YK_ISA::pack_weight(weight, widths, algorithm, packed);
  YK_ISA::convolve(operands, packed, geometry, algorithm, results);

  double largest = 0;
  int64_t first = 0;
  for (const auto& [out, norm, residual] : results) {
    for (int64_t i = 0; i < out.elements(); ++i) {
      const int64_t x = i % out_size[1], y = i / out_size[1] % out_size[0],
                    plane = i / out_size[1] / out_size[0];
      const int64_t image = plane / out.shape[1], c = plane % out.shape[1];
      double value = exact_sum(operands, weight, geometry, {image, first + c, y, x}) + norm.bias.get(c);
      if (norm.activation == ActivationKind::silu) value /= 1 + std::exp(-value);
      if (residual) value += at(residual, image, c, y, x);
      const double error = std::abs(value - at(out, image, c, y, x));
      largest = std::max(largest, std::isnan(error) ? INFINITY : error);
    }
    first += out.shape[1];
  }
  return largest / std::sqrt(inputs * geometry.kernel[0] * geometry.kernel[1] / 9.0);
}

}  // namespace

// Prints the largest error of each kind of convolution, over as many trials as the argument says.
int main(int, char** arguments) {
  const std::pair<Algorithm, Geometry> kinds[] = {{Algorithm::direct, {{1, 1}, {1, 1}}},
                                                  {Algorithm::direct, {{3, 3}, {1, 1}}},
                                                  {Algorithm::direct, {{5, 2}, {2, 3}}},
                                                  {Algorithm::tiles_of_2, {{3, 3}, {1, 1}}},
                                                  {Algorithm::tiles_of_4, {{3, 3}, {1, 1}}},
                                                  {Algorithm::strided_tiles_of_4, {{3, 3}, {2, 2}}},
                                                  {Algorithm::folded_tiles_of_4, {{6, 6}, {2, 2}}},
                                                  {Algorithm::depthwise, {{3, 7}, {2, 1}}}};
  for (const auto& [algorithm, geometry] : kinds) {
    double largest = 0;
    for (int trial = 0; trial < std::atoi(arguments[1]); ++trial)
      largest = std::max(largest, error_of(algorithm, geometry));
    std::printf("%g\n", largest);
  }
}
