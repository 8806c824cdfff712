// Sweeps over a feature map in memory order, for work like BatchNorm's: a sum per channel, then a write per
// element.
//
// In the planar layout, lanes hold pixels of one channel, and a *group*, the channels that are swept
// together, is one channel. In channels-last, lanes hold channels of one pixel, and all channels are one
// group. A group is cut into *tiles*, small enough to sum in float32. Consecutive tiles form a *part*, which
// sums in float64. Where channels-last parts are too few for the threads, tasks take *slices* of their
// channels.
#pragma once

#include <vector>

#include "cpu/layout.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace yk::YK_ISA {

// Where a tile starts, and how many images, pixels and channels it spans.
struct Tile {
  int64_t image, channel, pixel, images, pixels, channels = 1;
};

// One register's worth of a map: `count` elements from a position.
struct Place {
  int64_t image, channel, pixel;
  int count;
  bool channels_last;

  template <class Element>
  YK_INLINE Element* in(const FeatureMap<Element>& map) const {
    return channels_last ? map.data + pixel * map.pixel_step + channel : map.at(image, channel, 0) + pixel;
  }

  template <class Element>
  YK_INLINE Vector load(const FeatureMap<Element>& map) const {
    prefetch(in(map) + map.lookahead);
    return YK_ISA::load(in(map), count);
  }
};

struct Totals {
  double first, second;

  YK_INLINE void operator+=(const Totals& other) { first += other.first, second += other.second; }
};

// Two running sums per channel over one tile. `flush` moves them to the part's totals.
template <bool ChannelsLast>
struct TileSums {
  Totals* totals;
  int64_t channels;
  Vector* sums;  // channels-last: a pair per register of channels, in the L1 cache
  Vector first{}, second{};

  YK_INLINE void add(const Place& place, Vector a, Vector b) {
    const size_t pair = 2 * (static_cast<size_t>(place.channel) / kLanes);
    (ChannelsLast ? sums[pair] : first) += a;
    (ChannelsLast ? sums[pair + 1] : second) += b;
  }

  YK_INLINE void flush(int64_t first_channel = 0) {
    if constexpr (ChannelsLast) {
      for_each_vector(first_channel, channels, [&](int64_t c, int count) YK_LAMBDA {
        const Vector a = std::exchange(sums[2 * (c / kLanes)], Vector{});
        const Vector b = std::exchange(sums[2 * (c / kLanes) + 1], Vector{});
        float first[kLanes], second[kLanes];  // as arrays, the compiler vectorises the loop
        store(first, a), store(second, b);
        for (int lane = 0; lane < count; ++lane) totals[c + lane] += {first[lane], second[lane]};
      });
    } else {
      *totals += {sum_of(std::exchange(first, Vector{})), sum_of(std::exchange(second, Vector{}))};
    }
  }
};

template <bool ChannelsLast>
class ChannelSweep {
 public:
  // In channels-last, the batch counts as one long image. If all the maps are dense and their channels are
  // few, some pixels are swept as one, whose channels repeat the map's.
  ChannelSweep(int64_t images, int64_t channels, int64_t pixels, bool are_dense)
      : fold_(ChannelsLast && are_dense && channels < 4 * kLanes
                  ? std::gcd(images * pixels, least_fold(channels))
                  : 1),
        images_(ChannelsLast ? 1 : images),
        pixels_(ChannelsLast ? images * pixels / fold_ : pixels),
        groups_(ChannelsLast ? 1 : channels),
        width_(ChannelsLast ? channels * fold_ : 1),
        tile_images_(std::max<int64_t>(1, kTilePixels / pixels_)),
        tile_pixels_(tile_size(pixels_)),
        tiles_per_image_(ceil_div(pixels_, tile_pixels_)),
        tiles_(ceil_div(images_, tile_images_) * tiles_per_image_),
        parts_(std::min<int64_t>(tiles_, kMostParts)),
        threads_(threads_for(images * channels * pixels)),
        slices_{ceil_div(width_, kLanes), 1} {
    slices_.parts = std::min(slices_.total, ceil_div(threads_, parts_));
  }

  // The map's channels, times the number of pixels that are swept as one.
  int64_t channels() const { return groups_ * width_; }

  template <class Body>
  YK_INLINE void for_each(const Tile tile, Body body) const {
    if constexpr (ChannelsLast) {
      const int64_t last = tile.channel + tile.channels, fold = fold_,
                    end = (tile.pixel + tile.pixels) * fold;
      for (int64_t pixel = tile.pixel * fold; pixel < end; pixel += fold) {
        for_each_vector(tile.channel, last,
                        [&](int64_t c, int count) YK_LAMBDA { body(Place{0, c, pixel, count, true}); });
      }
    } else {
      for (int64_t image = tile.image; image < tile.image + tile.images; ++image) {
        for_each_vector(tile.pixel, tile.pixel + tile.pixels, [&](int64_t pixel, int count) YK_LAMBDA {
          body(Place{image, tile.channel, pixel, count, false});
        });
      }
    }
  }

  // A function from a place to its channels' entries in `values`, which is padded by a register.
  static YK_INLINE auto table(const std::vector<float>& values, const Tile& tile) {
    if constexpr (ChannelsLast) {
      return [data = values.data()](const Place& place) YK_LAMBDA { return load(data + place.channel); };
    } else {
      return [value = splat<Vector>(values[tile.channel])](const Place&) YK_LAMBDA { return value; };
    }
  }

  // Clears the lanes past a place's count, where they would join a sum.
  static YK_INLINE Vector mask(Vector values, const Place& place) {
    return ChannelsLast ? values : first_lanes(values, place.count);
  }

  // Runs reduce(tile, sums) if asked, finish(channel, totals), and write(tile) if asked. A channel's
  // repeats are finished after it, and their totals mean nothing.
  template <class Reduce, class Finish, class Write>
  void run(bool reduces, Reduce reduce, Finish finish, bool writes, Write write) const {
    const int64_t tasks = groups_ * parts_ * slices_.parts;
    const int64_t registers = ChannelsLast ? 2 * ceil_div(width_, kLanes) + kPadding : 0;
    std::vector<Totals> totals(reduces ? groups_ * parts_ * width_ : 0);
    std::vector<Vector> scratch(reduces ? threads_ * registers : 0);

    auto reduce_tasks = [&](int thread, int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        for_each_tile(task, [&](const Tile& tile) YK_LAMBDA {
          TileSums<ChannelsLast> sums{&totals[task / slices_.parts * width_], tile.channel + tile.channels,
                                      scratch.data() + thread * registers};
          reduce(tile, sums);
          sums.flush(tile.channel);
        });
      }
    };
    auto finish_group = [&](int64_t group) {
      Totals* const sums = reduces ? &totals[group * parts_ * width_] : nullptr;
      for (int64_t part = 1; sums && part < parts_; ++part) {
        for (int64_t c = 0; c < width_; ++c) sums[c] += sums[part * width_ + c];
      }
      for (int64_t own = width_ / fold_, c = width_ - 1; sums && c >= own; --c) sums[c - own] += sums[c];
      for (int64_t c = 0; c < width_; ++c) finish(group + c, sums ? sums[c] : Totals{});
    };

    // With enough channels, a thread takes whole ones. Each then stays in its cache throughout.
    if (groups_ >= 4 * threads_) {
      return parallel_for(groups_, threads_, [&](int64_t group) {
        if (reduces) reduce_tasks(0, group * parts_, (group + 1) * parts_);
        finish_group(group);
        if (writes) write(Tile{0, group, 0, images_, pixels_});
      });
    }
    if (reduces) parallel_ranges(tasks, threads_, reduce_tasks);
    for (int64_t group = 0; group < groups_; ++group) finish_group(group);
    if (!writes) return;
    // Each thread goes backwards through its share, since the parts that it read last are still in its cache.
    const EvenSplit shares{tasks, std::min<int64_t>(tasks, threads_)};
    parallel_for(tasks, threads_, [&](int64_t index) {
      const int64_t share = shares.part_of(index),
                    task = shares.begin(share + 1) - 1 - (index - shares.begin(share));
      for_each_tile(task, write);
    });
  }

 private:
  static constexpr int64_t kTilePixels = ChannelsLast ? 256 : 256 * kLanes;  // 256 additions per lane
  static constexpr int64_t kMostParts = ChannelsLast ? 64 : 16;
  static constexpr int64_t kPadding = 4096 / sizeof(Vector);  // keeps threads off each other's cache lines

  // A small channels-last map gets a power of two of tiles, which the usual numbers of threads share evenly.
  static int64_t tile_size(int64_t pixels) {
    for (int64_t tiles = 1; ChannelsLast && tiles <= kMostParts; tiles *= 2) {
      if (tiles * kTilePixels >= pixels) return ceil_div(pixels, tiles);
    }
    return kTilePixels;
  }

  // Enough to fill every lane, or if they are full, for four registers of sums that wait for no other.
  static int64_t least_fold(int64_t channels) {
    const int64_t lanes = channels % kLanes ? kLanes : 4 * kLanes;
    return lanes / std::gcd(channels, lanes);
  }

  template <class Body>
  YK_INLINE void for_each_tile(int64_t task, Body body) const {
    const int64_t part = task / slices_.parts, slice = task % slices_.parts;
    for (int64_t i = part * tiles_ / parts_; i < (part + 1) * tiles_ / parts_; ++i) {
      Tile tile = tile_at(i);
      if constexpr (ChannelsLast) {
        tile.channel = slices_.begin(slice) * kLanes;
        tile.channels = std::min(slices_.size(slice) * kLanes, width_ - tile.channel);
      }
      body(tile);
    }
  }

  Tile tile_at(int64_t index) const {
    const int64_t image = index % tiles_ / tiles_per_image_ * tile_images_, piece = index % tiles_per_image_;
    const int64_t pixel = piece * tile_pixels_;
    return {image, index / tiles_, pixel, std::min(tile_images_, images_ - image),
            std::min(tile_pixels_, pixels_ - pixel)};
  }

  int64_t fold_, images_, pixels_, groups_, width_, tile_images_, tile_pixels_, tiles_per_image_, tiles_,
      parts_;
  int threads_;
  EvenSplit slices_;  // of a group's registers
};

}  // namespace yk::YK_ISA
