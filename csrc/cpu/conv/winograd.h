// Winograd's minimal filtering for three taps, derived at compile time from its interpolation points.
//
// Along one axis, F(4, 3) makes a tile of 4 outputs from a window of 6 inputs with 6 multiplications, not 12.
// The matrix `input` turns the window into *points*, and `filter` turns the taps into *filters*. Each point
// is multiplied by one filter and added to one *product*, and `output` turns the products into the tile. In
// two dimensions, each matrix is applied along both axes.
#pragma once

#include "convolution.h"
#include "cpu/vector.h"

namespace yk::YK_ISA {

template <int Rows, int Columns>
struct Coefficients {
  static constexpr int kRows = Rows, kColumns = Columns;
  double at[Rows][Columns] = {};

  // Opposite points give neighbouring rows, or columns, that differ in signs alone.
  constexpr bool mirrors_next_row(int i) const {
    for (int k = 0; k < Columns; ++k) {
      if (i < 0 || i + 1 >= Rows || !is_mirrored(at[i][k], at[i + 1][k])) return false;
    }
    return true;
  }
  constexpr bool mirrors_next_column(int k) const {
    for (int i = 0; i < Rows; ++i) {
      if (k < 0 || k + 1 >= Columns || !is_mirrored(at[i][k], at[i][k + 1])) return false;
    }
    return true;
  }
  static constexpr bool is_mirrored(double a, double b) {
    return float(a) == float(b) || float(a) == -float(b);
  }
};

// The finite points. These minimise the expected rounding error, to half that of the usual small integers.
constexpr std::array<double, 5> points_for(int tile, int stride) {
  if (stride == 2) return {0, 1.25, -1.25, 0.5};
  if (tile == 2) return {0, 1, -1};
  return {0, 0.6875, -0.6875, 1.5, -1.5};
}

// Toom-Cook interpolation on the first `Size` - 1 points, and infinity.
template <int Size>
struct Interpolation {
  Coefficients<Size, Size> basis;  // row i: the monic polynomial whose roots are the other finite points
  double norm[Size] = {};          // its value at point i
  std::array<double, 5> points;

  constexpr explicit Interpolation(std::array<double, 5> points) : points(points) {
    for (int i = 0; i < Size; ++i) {
      basis.at[i][0] = norm[i] = 1;
      for (int root = 0; root < Size - 1; ++root) {
        if (root == i) continue;
        for (int k = Size - 1; k >= 0; --k)
          basis.at[i][k] = (k ? basis.at[i][k - 1] : 0) - points[root] * basis.at[i][k];
        if (i < Size - 1) norm[i] *= points[i] - points[root];
      }
    }
  }

  // What coefficient k of a polynomial with `terms` coefficients adds to its value at point i.
  constexpr double power(int i, int k, int terms) const {
    if (i == Size - 1) return k == terms - 1;
    return k ? points[i] * power(i, k - 1, terms) : 1;
  }
};

// At stride 2, the outer taps are a two-tap filter on the window's even values. The middle tap needs no
// transform, but its odd values get the inverse of `output`, so that they can join the same products.
//
// A *balanced* scheme has filters of like size, so that they can share one fixed-point scale.
template <int Tile, int Stride, bool IsBalanced>
struct Scheme {
  static constexpr int kTile = Tile, kStride = Stride, kWindow = (Tile - 1) * Stride + 3;
  static constexpr int kTaps = Stride == 1 ? 3 : 2, kProducts = Tile + kTaps - 1, kFilters = Tile + 2;

  Coefficients<kWindow, kWindow> input;
  Coefficients<kFilters, 3> filter;
  Coefficients<Tile, kProducts> output;
  int product_of[kWindow] = {}, filter_of[kWindow] = {};

  constexpr Scheme() {
    const Interpolation<kProducts> outer(points_for(Tile, Stride));
    for (int i = 0; i < kProducts; ++i) {
      for (int k = 0; k < kProducts; ++k) input.at[i][k * Stride] = outer.basis.at[i][k];
      for (int k = 0; k < kTaps; ++k) filter.at[i][k * Stride] = outer.power(i, k, kTaps) / outer.norm[i];
      for (int k = 0; k < Tile; ++k) output.at[k][i] = outer.power(i, k, Tile);
      product_of[i] = filter_of[i] = i;
    }
    if constexpr (Stride == 2) {
      const Interpolation<Tile> middle(outer.points);
      filter.at[kProducts][1] = 1;
      for (int i = 0; i < Tile; ++i) {
        for (int k = 0; k < Tile; ++k)
          input.at[kProducts + i][2 * k + 1] = middle.basis.at[i][k] / middle.norm[i];
        product_of[kProducts + i] = i < Tile - 1 ? i : Tile;
        filter_of[kProducts + i] = kProducts;
      }
    }
    for (int i = 0; IsBalanced && i < kProducts; ++i) {
      double largest = 0;
      for (const double factor : filter.at[i]) largest = std::max({largest, factor, -factor});
      divide_product(i, largest);
    }
  }

  // Divides every term of a product, and lets `output` undo that.
  constexpr void divide_product(int i, double divisor) {
    for (double& factor : filter.at[i]) factor /= divisor;
    for (int point = kProducts; point < kWindow; ++point) {
      for (double& factor : input.at[point]) factor /= product_of[point] == i ? divisor : 1;
    }
    for (int k = 0; k < Tile; ++k) output.at[k][i] *= divisor;
  }
};

// A scheme on both axes. Points, filters and products are numbered row by row.
template <int Tile, int Stride, int Fold = 1, bool IsBalanced = false>
struct Winograd {
  using Axis = Scheme<Tile, Stride, IsBalanced>;
  static constexpr Axis kAxis{};
  static constexpr auto kInput = kAxis.input;
  static constexpr auto kFilter = kAxis.filter;
  static constexpr auto kOutput = kAxis.output;
  static constexpr int kTile = Tile, kStride = Stride, kFold = Fold, kWindow = Axis::kWindow;
  static constexpr int kPoints = kWindow * kWindow, kFilters = Axis::kFilters * Axis::kFilters,
                       kProducts = Axis::kProducts * Axis::kProducts;

  // The terms of each product. Filters are stored in the order of their first use, so they are read as a
  // stream.
  struct Schedule {
    struct Term {
      int point = 0, slot = 0;
    } terms[kPoints];
    int first_term[kProducts + 1] = {}, first_new_slot[kProducts + 1] = {};
    int slot_of_filter[kFilters] = {};

    constexpr Schedule() {
      bool is_placed[kFilters] = {};
      int count = 0, slots = 0;
      for (int product = 0; product < kProducts; ++product) {
        for (int point = 0; point < kPoints; ++point) {
          const int y = point / kWindow, x = point % kWindow;
          if (kAxis.product_of[y] * Axis::kProducts + kAxis.product_of[x] != product) continue;
          const int filter = kAxis.filter_of[y] * Axis::kFilters + kAxis.filter_of[x];
          if (!is_placed[filter]) slot_of_filter[filter] = slots++;
          is_placed[filter] = true;
          terms[count++] = {point, slot_of_filter[filter]};
        }
        first_term[product + 1] = count;
        first_new_slot[product + 1] = slots;
      }
    }
  };
  static constexpr Schedule kSchedule{};
};

// Calls body(Winograd<...>{}) if the algorithm is one of Winograd's, and these traits suit it.
template <class Traits, class Body>
void with_winograd(Algorithm algorithm, Body body) {
  if constexpr (Traits::kSuitsWinograd) {
    if (algorithm == Algorithm::tiles_of_2) body(Winograd<2, 1, 1, Traits::kIsFixedPoint>{});
    if (algorithm == Algorithm::tiles_of_4) body(Winograd<4, 1, 1, Traits::kIsFixedPoint>{});
    if (algorithm == Algorithm::strided_tiles_of_4) body(Winograd<4, 2, 1, Traits::kIsFixedPoint>{});
    if constexpr (Traits::kDepth == 1) {  // an image has too few channels to repay narrower factors
      if (algorithm == Algorithm::folded_tiles_of_4) body(Winograd<4, 1, 2>{});
    }
  }
}

// The dot product of one row of the matrix and the values, with no work for zeros. A `Sign` of 1 keeps only
// the terms that the next row has too, and -1 only those that it has negated.
template <const auto& kMatrix, int Row, int Sign, int Size>
YK_INLINE Vector row_times(const Vector (&values)[Size]) {
  Vector sum = -Vector{};  // the compiler drops an addition to minus zero
  unrolled<Size>([&](auto step) YK_LAMBDA {
    constexpr int k = Size - 1 - step;
    constexpr float kFactor = kMatrix.at[Row][k];
    if constexpr (kFactor != 0 && (Sign == 0 || Sign * kFactor * kMatrix.at[Row + Sign * Sign][k] > 0)) {
      if constexpr (Sign == 0 && kMatrix.mirrors_next_column(k) && !kMatrix.mirrors_next_column(k - 1)) {
        sum += kFactor *
               (kFactor * kMatrix.at[Row][k + 1] > 0 ? values[k] + values[k + 1] : values[k] - values[k + 1]);
      } else if constexpr (Sign != 0 || !kMatrix.mirrors_next_column(k - 1) ||
                           kMatrix.mirrors_next_column(k - 2)) {
        sum += kFactor * values[k];
      }
    }
  });
  return sum;
}

// Calls write(i, row i of the matrix x values).
template <const auto& kMatrix, int Size, class Write>
YK_INLINE void transform(const Vector (&values)[Size], Write write) {
  unrolled<kMatrix.kRows>([&](auto row) YK_LAMBDA {
    constexpr int i = row;
    if constexpr (kMatrix.mirrors_next_row(i) && !kMatrix.mirrors_next_row(i - 1)) {
      const Vector same = row_times<kMatrix, i, 1>(values), opposite = row_times<kMatrix, i, -1>(values);
      write(row, same + opposite);
      write(std::integral_constant<int, i + 1>{}, same - opposite);
    } else if constexpr (!kMatrix.mirrors_next_row(i - 1) || kMatrix.mirrors_next_row(i - 2)) {
      write(row, row_times<kMatrix, i, 0>(values));
    }
  });
}

// matrix x square x the matrix's transpose, from read(y, x) to write(y, x, value).
template <const auto& kMatrix, class Read, class Write>
YK_INLINE void transform_square(Read read, Write write) {
  constexpr int kFrom = kMatrix.kColumns, kTo = kMatrix.kRows;
  Vector halfway[kTo][kFrom];
#pragma GCC unroll 1
  for (int x = 0; x < kFrom; ++x) {
    Vector values[kFrom];
    unrolled<kFrom>([&](int y) YK_LAMBDA { values[y] = read(y, x); });
    transform<kMatrix>(values, [&](int y, Vector value) YK_LAMBDA { halfway[y][x] = value; });
  }
#pragma GCC unroll 1
  for (int y = 0; y < kTo; ++y)
    transform<kMatrix>(halfway[y], [&](int x, Vector value) YK_LAMBDA { write(y, x, value); });
}

}  // namespace yk::YK_ISA
