// Where a block of tiles lies in the maps, and which cache lines to prefetch while the block before it is
// multiplied. The processor's own prefetcher cannot do that, since it sees no access to the maps during a
// GEMM.
#pragma once

#include "cpu/conv/epilogue.h"
#include "cpu/conv/prologue.h"
#include "cpu/conv/tasks.h"

namespace yk::YK_ISA {

// Tiles over the output, numbered row by row through the batch.
struct Tiling {
  Geometry geometry;
  int64_t tile_height, tile_width, down, across, count;

  Tiling(int64_t images, int64_t height, int64_t width, const Geometry& geometry, int64_t tile_height,
         int64_t tile_width)
      : geometry(geometry),
        tile_height(tile_height),
        tile_width(tile_width),
        down(ceil_div(height, tile_height)),
        across(ceil_div(width, tile_width)),
        count(images * down * across) {}

  Tiling(const Output& output, const Geometry& geometry, int side)
      : Tiling(output.images, output.height, output.width, geometry, side, side) {}

  // Calls body(output pixels, tiles) for each *strip*: up to `longest` tiles that lie side by side.
  template <class Body>
  YK_INLINE void for_each_strip(int64_t first, int64_t tiles, int64_t longest, Body body) const {
    int64_t image = first / across / down, y = first / across % down, x = first % across;
    while (tiles > 0) {
      const int64_t length = std::min({longest, tiles, across - x});
      body(Region{image, y * tile_height, x * tile_width, tile_height, length * tile_width}, length);
      tiles -= length;
      if ((x += length) < across) continue;
      x = 0;
      if (++y == down) y = 0, ++image;
    }
  }

  Region input_of(const Region& pixels) const {
    const auto& [kernel, stride, padding, groups] = geometry;
    return {pixels.image, pixels.top * stride[0] - padding[0], pixels.left * stride[1] - padding[1],
            (pixels.height - 1) * stride[0] + kernel[0], (pixels.width - 1) * stride[1] + kernel[1]};
  }
};

// A list of the cache lines of some regions of maps. Those beyond its capacity are left out.
class CacheLines {
 public:
  // An empty list still names a valid address, since a null one would miss the TLB on every advance.
  CacheLines() { lines_[0] = reinterpret_cast<uintptr_t>(this); }

  const uintptr_t* begin() const { return lines_; }
  const uintptr_t* end() const { return lines_ + count_; }

  Prefetcher spread_over(int64_t steps) const { return {lines_, count_, std::max<int64_t>(1, steps)}; }

  void add(const Tensor& map, const Region& region, int64_t first_channel, int64_t channels) {
    const int64_t top = std::max<int64_t>(0, region.top),
                  bottom = std::min(map.shape[2], region.top + region.height);
    const int64_t left = std::max<int64_t>(0, region.left),
                  width = std::min(map.shape[3], region.left + region.width) - left;
    if (channels <= 0 || width <= 0) return;
    const int64_t bytes = map.element_bytes();
    int64_t length = channels, step = map.stride[3], runs = width;
    if (map.stride[1] != 1) length = width, step = map.stride[1], runs = channels;
    if (length == step) length *= std::exchange(runs, 1);
    Addresses offsets;
    for (int i = 0; i < kAddresses; ++i) offsets[i] = i * kLine;
    int64_t count = count_;
    for (int64_t y = top; y < bottom; ++y) {
      const char* const row =
          map.as<char>() + bytes * (region.image * map.stride[0] + first_channel * map.stride[1] +
                                    y * map.stride[2] + left * map.stride[3]);
      for (int64_t run = 0; run < runs && count < kCapacity; ++run) {
        const int64_t end = std::min(kCapacity, count + ceil_div(length * bytes, kLine));
        Addresses addresses = reinterpret_cast<uintptr_t>(row + run * step * bytes) + offsets;
        for (int64_t i = count; i < end; i += kAddresses, addresses += kAddresses * kLine)
          memcpy(lines_ + i, &addresses, sizeof addresses);
        count = end;
      }
    }
    count_ = count;
  }

 private:
  static constexpr int64_t kCapacity = 16384, kLine = 64, kAddresses = sizeof(Vector) / sizeof(uintptr_t);
  using Addresses = uintptr_t __attribute__((vector_size(sizeof(Vector))));

  int64_t count_ = 0;
  uintptr_t lines_[kCapacity + kAddresses];
};

// The cache lines that the block after a task's will read and write, less the top `loaded_rows` of its input.
struct NextLines : CacheLines {
  NextLines(const Input& input, const Output& output, const Tiling& tiling, const Task& task,
            int loaded_rows = 0) {
    const int64_t first = output.panels.begin(task.first_panel), last = output.panels.begin(task.last_panel);
    tiling.for_each_strip(
        task.first_row + task.rows, task.next_rows, task.next_rows, [&](const Region& pixels, int64_t) {
          Region window = tiling.input_of(pixels);
          window.top += loaded_rows, window.height -= loaded_rows;
          for (const auto& [map, norm, scale] : input.operands) {
            const auto [image, top, left, height, width] = window;
            add(map,
                scale == 1 ? window : Region{image, top / scale, left / scale, height / scale, width / scale},
                0, map.shape[1]);
          }
          int64_t column = 0;
          for (const Result& result : output.results) {
            const int64_t channels = result.out.shape[1],
                          begin = std::max<int64_t>(0, (first - column) * kLanes),
                          end = std::min(channels, (last - column) * kLanes);
            add(result.out, pixels, begin, end - begin);
            if (result.residual) add(result.residual, pixels, begin, end - begin);
            column += ceil_div(channels, kLanes);
          }
        });
  }
};

}  // namespace yk::YK_ISA
