// Mosaic, resizing, warp, mix-up, HSV and flips in one pass. Each output row is taken through every stage
// while it is in the L1 cache, and each stage rounds to bytes where OpenCV's would.
#include "cpu/warp/boxes.h"
#include "cpu/warp/colour.h"
#include "cpu/warp/output.h"
#include "cpu/warp/rows.h"

namespace yk::YK_ISA {
namespace warp {
namespace {

// A part of a tile, in the tile's own pixels.
RowsPointer tile_rows(const PictureTile& tile, const Rect& part) {
  const int height = tile.pixels.shape[0], width = tile.pixels.shape[1];
  if (width == tile.width && height == tile.height) return std::make_unique<Stored>(tile.pixels, part);
  Taps across = Taps::resizing(width, tile.width, part.left, part.right, tile.area);
  Taps down = Taps::resizing(height, tile.height, part.top, part.bottom, tile.area);
  const Rect read =
      Rect{across.begin(), down.begin(), across.end(), down.end()}.within({0, 0, width, height});
  return std::make_unique<Resampled>(std::make_unique<Stored>(tile.pixels, read), std::move(across),
                                     std::move(down));
}

Rect drawn_rect(const PictureCanvas& canvas, const PictureTile& tile) {
  return tile.pixels.data ? tile.rect().within({0, 0, canvas.width, canvas.height}) : Rect{};
}

// A rectangle of the canvas, which may reach past its edges.
RowsPointer canvas_rows(const PictureCanvas& canvas, const Rect& part, Pixel fill) {
  auto collage = std::make_unique<Collage>(part.width(), fill);
  for (const PictureTile& tile : canvas.tiles) {
    const Rect seen = drawn_rect(canvas, tile).within(part);
    if (seen.is_empty()) continue;
    collage->add(seen.moved(-part.left, -part.top), tile_rows(tile, seen.moved(-tile.left, -tile.top)));
  }
  return collage;
}

Homography inverse_of(const Homography& m) {
  Homography inverse;
  for (int i = 0; i < 3; ++i) {
    for (int j = 0; j < 3; ++j) {
      const int a = (j + 1) % 3, b = (j + 2) % 3, c = (i + 1) % 3, d = (i + 2) % 3;
      inverse[i][j] = m[a][c] * m[b][d] - m[a][d] * m[b][c];
    }
  }
  const double determinant = m[0][0] * inverse[0][0] + m[0][1] * inverse[1][0] + m[0][2] * inverse[2][0];
  for (auto& row : inverse) {
    for (double& value : row) value /= determinant;
  }
  return inverse;
}

// The pixels of `limits` that lie inside `rect` under `matrix`, once that has grown by `margin` on each side.
Rect mapped_rect(const Rect& rect, const Homography& matrix, double margin, const Rect& limits) {
  bool is_bounded;
  const Corners box =
      Corners{{1.0 * rect.left, 1.0 * rect.top}, {rect.right - 1.0, rect.bottom - 1.0}}.mapped(matrix,
                                                                                               &is_bounded);
  if (!is_bounded) return limits;
  const auto limited = [](double at, int low, int high) {
    return at > high ? high : at > low ? int(at) : low;
  };
  return {limited(std::ceil(box.low[0] - margin), limits.left, limits.right),
          limited(std::ceil(box.low[1] - margin), limits.top, limits.bottom),
          limited(std::floor(box.high[0] + margin) + 1, limits.left, limits.right),
          limited(std::floor(box.high[1] + margin) + 1, limits.top, limits.bottom)};
}

// A zoom and a shift, which is all that the usual settings ask for, can be filtered axis by axis.
RowsPointer zoomed_rows(const PictureCanvas& canvas, const Rect& part, Pixel fill) {
  const Homography& matrix = *canvas.matrix;
  const auto taps = [&](int axis, int begin, int count) {
    return Taps::linear(
        count, [&](int i) { return ((begin + i) * matrix[2][2] - matrix[axis][2]) / matrix[axis][axis]; });
  };
  Taps across = taps(0, part.left, part.width()), down = taps(1, part.top, part.height());
  RowsPointer source = canvas_rows(canvas, {across.begin(), down.begin(), across.end(), down.end()}, fill);
  return std::make_unique<Resampled>(std::move(source), std::move(across), std::move(down));
}

// `drawn` holds every tile, and a pixel of background on each side.
RowsPointer projected_rows(const PictureCanvas& canvas, const Rect& part, const Rect& drawn, Pixel fill) {
  Homography inverse = inverse_of(*canvas.matrix);
  const Rect read = mapped_rect(part, inverse, 2, drawn);
  if (read.width() < 2 || read.height() < 2) return std::make_unique<Collage>(part.width(), fill);
  for (auto& row : inverse) row[2] += row[0] * part.left + row[1] * part.top;
  for (int i = 0; i < 3; ++i)
    inverse[0][i] -= read.left * inverse[2][i], inverse[1][i] -= read.top * inverse[2][i];
  return std::make_unique<Projected>(*canvas_rows(canvas, read, fill), read.width(), read.height(), inverse,
                                     part.width());
}

// The canvas under its matrix. Only the part of the view that the tiles reach is interpolated.
RowsPointer view_rows(const PictureCanvas& canvas, const Rect& view, Pixel fill) {
  if (!canvas.matrix) return canvas_rows(canvas, view, fill);
  auto rows = std::make_unique<Collage>(view.width(), fill);
  Rect drawn;
  for (const PictureTile& tile : canvas.tiles) drawn = drawn.joined(drawn_rect(canvas, tile));
  if (drawn.is_empty()) return rows;
  drawn = {drawn.left - 1, drawn.top - 1, drawn.right + 1, drawn.bottom + 1};
  const Homography& m = *canvas.matrix;
  const Rect part = mapped_rect(drawn, m, 0, view);
  if (part.is_empty()) return rows;
  const bool is_zoom = m[0][1] == 0 && m[1][0] == 0 && m[2][0] == 0 && m[2][1] == 0 && m[2][2] == 1 &&
                       std::min(m[0][0], m[1][1]) > 1e-4;
  rows->add(part, is_zoom ? zoomed_rows(canvas, part, fill) : projected_rows(canvas, part, drawn, fill));
  return rows;
}

void draw(const WarpOptions& options, const Array& out) {
  const int height = out.shape[1], width = out.shape[2];
  const Pixel fill = options.fill * 0x010101;
  std::vector<RowsPointer> views;
  for (const PictureCanvas& canvas : options.canvases)
    views.push_back(view_rows(canvas, {0, 0, width, height}, fill));
  const HsvScaler scaler(options.hsv.value_or(HsvGains{}), fill);
  const Output output(out, options.flip_lr);
  const Buffer<Pixel> own(width), other(width);
  Pixel* row = own.data();
  fill_pixels(row, whole_vectors(width), fill);
  for (int y = 0; y < height; ++y) {
    if (y + 1 < height) views[0]->prefetch(y + 1);
    const int line = options.flip_ud ? height - 1 - y : y;
    output.prefetch(line);
    views[0]->read(y, row);
    if (views.size() > 1) {
      views[1]->read(y, other.data());
      mix_row(row, other.data(), width, options.weight);
    }
    if (options.hsv) scaler.scale(row, width);
    output.write(line, row);
  }
}

}  // namespace
}  // namespace warp

int64_t warp_pictures(const WarpOptions& options, const Array& out, const Array& targets) {
  float *const first = reinterpret_cast<float*>(targets.data), *next = first;
  for (const PictureCanvas& canvas : options.canvases)
    next = warp::move_boxes(canvas, options, {1.0f * out.shape[2], 1.0f * out.shape[1]}, next);
  warp::draw(options, out);
  return (next - first) / 6;
}

}  // namespace yk::YK_ISA
