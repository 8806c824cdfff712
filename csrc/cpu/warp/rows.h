// Pictures that are computed a row at a time, so that no stage's result leaves the L1 cache.
//
// A mosaic that is zoomed and shifted is a Resampled of a Collage of four Stored pictures. Reading one of its
// rows reads the two rows of the collage that it lies between, and so a row or two of two stored pictures.
#pragma once

#include <cmath>
#include <cstdlib>

#include "cpu/warp/pixels.h"
#include "warp.h"

namespace yk::YK_ISA::warp {

// A rectangle of some picture. Rows are numbered from its top, and are cheapest to read in that order.
class Rows {
 public:
  virtual ~Rows() = default;
  // Writes the rectangle's width in pixels, and nothing past them.
  virtual void read(int row, Pixel* to) = 0;
  // A hint that `row` will be read next.
  virtual void prefetch(int /*row*/) const {}
};

using RowsPointer = std::unique_ptr<Rows>;

// A part of an array of bytes.
class Stored final : public Rows {
 public:
  Stored(const Array& array, const Rect& part)
      : first_(array.data + part.top * array.stride[0] + part.left * array.stride[1]),
        end_(array.data + 1),
        row_step_(array.stride[0]),
        step_(array.stride[1]),
        channel_step_(array.stride[2]),
        width_(part.width()),
        is_interleaved_(std::abs(step_) <= 4 && 2 * std::abs(channel_step_) < std::abs(step_)) {
    for (int axis = 0; axis < 3; ++axis)
      end_ += std::max<int64_t>((array.shape[axis] - 1) * array.stride[axis], 0);
    if (!is_interleaved_) return;
    // Four pixels are `size` words. Each 16 bytes of a register get theirs, and then sort their bytes.
    const int size = std::abs(step_), red = std::max<int>(-2 * channel_step_, 0);
    lowest_ = std::min<int>((kLanes - 1) * step_, 0) - red;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int place = step_ > 0 ? lane : kLanes - 1 - lane;
      words_[lane] = std::min(place / 4 * size + lane % 4, kLanes - 1);
      for (int c = 0; c < 3; ++c) bytes_[lane] |= (place % 4 * size + red + c * channel_step_) << 8 * c;
    }
  }

  void read(int row, Pixel* to) override {
    const uint8_t* from = first_ + row * row_step_;
    const int done = is_interleaved_ ? read_interleaved(from, to) : step_ == 1 ? read_planar(from, to) : 0;
    const int64_t step = step_, channel_step = channel_step_;
    for (int x = done, width = width_; x < width; ++x) {
      const uint8_t* red = from + x * step;
      to[x] = red[0] | red[channel_step] << 8 | red[2 * channel_step] << 16;
    }
  }

  void prefetch(int row) const override {
    if (!is_interleaved_) return;
    const uint8_t* from = first_ + row * row_step_ + std::min<int64_t>((width_ - 1) * step_, 0);
    for (int64_t at = 0; at < width_ * std::abs(step_); at += 64) __builtin_prefetch(from + at);
  }

 private:
  // These return how many pixels they have read. A whole register's load must stay inside the array.
  int read_interleaved(const uint8_t* from, Pixel* to) const {
    const Ints words = words_, bytes = bytes_;
    const int64_t step = step_, lowest = lowest_;
    const int width = step > 0 ? width_ : width_ / kLanes * kLanes;
    const int64_t last = end_ - from - lowest - kVectorBytes;  // the highest offset to load from
    if (last < 0) return 0;
    const int safe = step > 0 ? std::min<int64_t>(width, (last / (step * kLanes) + 1) * kLanes) : width;
    for_each_vector(0, safe, [&](int64_t x, int count) YK_LAMBDA {
      store_lanes(to + x, shuffle_bytes(permute_across(load_pixels(from + lowest + x * step), words), bytes),
                  count);
    });
    return safe;
  }

  int read_planar(const uint8_t* from, Pixel* to) const {
    const int64_t channel_step = channel_step_;
    for_each_vector(0, width_, [&](int64_t x, int count) YK_LAMBDA {
      Ints pixels{};
      for (int c = 0; c < 3; ++c)
        pixels |= to_ints(load_lanes<Bytes>(from + c * channel_step + x, count)) << 8 * c;
      store_lanes(to + x, pixels, count);
    });
    return width_;
  }

  const uint8_t *first_, *end_;
  int64_t row_step_, step_, channel_step_;
  int width_;
  bool is_interleaved_;
  int lowest_ = 0;  // the offset of a register's first byte from its first pixel's red
  Ints words_{}, bytes_{};
};

// Pictures on a plain background. A later one covers an earlier one.
class Collage final : public Rows {
 public:
  Collage(int width, Pixel fill) : width_(width), fill_(fill) {}

  void add(const Rect& place, RowsPointer rows) { pieces_.push_back({place, std::move(rows)}); }

  void read(int row, Pixel* to) override {
    int written = 0;  // every pixel before this has a value
    for (const Piece& piece : pieces_) {
      if (!piece.has(row)) continue;
      if (piece.place.left > written) fill_pixels(to + written, piece.place.left - written, fill_);
      piece.rows->read(row - piece.place.top, to + piece.place.left);
      written = std::max(written, piece.place.right);
    }
    fill_pixels(to + written, width_ - written, fill_);
  }

  void prefetch(int row) const override {
    for (const Piece& piece : pieces_) {
      if (piece.has(row)) piece.rows->prefetch(row - piece.place.top);
    }
  }

 private:
  struct Piece {
    Rect place;
    RowsPointer rows;

    bool has(int row) const { return place.top <= row && row < place.bottom; }
  };

  int width_;
  Pixel fill_;
  std::vector<Piece> pieces_;
};

// A filter along one axis: output i is the sum over t of weight(t)[i] * input[first[i] + t].
struct Taps {
  int outputs, count;
  std::vector<int> first;  // never decreases
  std::vector<float> weights;

  Taps(int outputs, int count)
      : outputs(outputs), count(count), first(outputs), weights(count * whole_vectors(outputs)) {}

  float* weight(int tap) { return weights.data() + tap * whole_vectors(outputs); }
  int begin() const { return first.front(); }
  int end() const { return first.back() + count; }

  // Output i is the input at `position(i)`, between two pixels.
  template <class Position>
  static Taps linear(int outputs, Position position) {
    Taps taps(outputs, 2);
    float *near = taps.weight(0), *far = taps.weight(1);
    bool is_on_pixels = true;
    for (int i = 0; i < outputs; ++i) {
      const double at = position(i), before = std::floor(at);
      taps.first[i] = before, far[i] = at - before, near[i] = 1 - far[i];
      is_on_pixels &= at == before;
    }
    if (is_on_pixels) taps.count = 1;
    return taps;
  }

  // Outputs `begin` to `end` of an axis that is resized from `from` pixels to `to`. With `area`, a shrinking
  // axis takes the mean of the pixels that each output covers.
  static Taps resizing(int from, int to, int begin, int end, bool area) {
    const double step = static_cast<double>(from) / to;
    if (!area || from <= to) {
      return linear(end - begin,
                    [&](int i) { return std::clamp((begin + i + 0.5) * step - 0.5, 0.0, from - 1.0); });
    }
    // In units of 1 / to of an input pixel, every edge is a whole number.
    Taps taps(end - begin, ceil_div(from, to) + (from % to != 0));
    for (int i = 0; i < taps.outputs; ++i) {
      const int64_t low = int64_t{begin + i} * from, high = low + from;
      taps.first[i] = low / to;
      for (int tap = 0; tap < taps.count; ++tap) {
        const int64_t edge = int64_t{taps.first[i] + tap} * to;
        const int64_t covered = std::min(high, edge + to) - std::max(low, edge);
        taps.weight(tap)[i] = std::max<int64_t>(covered, 0) / static_cast<double>(from);
      }
    }
    return taps;
  }
};

// A picture filtered along its rows and then down its columns. The source is the rectangle that the taps
// span, though it may lack the last columns and rows if their weights are zero.
class Resampled final : public Rows {
 public:
  Resampled(RowsPointer source, Taps across, Taps down)
      : source_(std::move(source)),
        across_(std::move(across)),
        down_(std::move(down)),
        padded_(whole_vectors(across_.outputs)),
        offsets_(padded_),
        line_(2 * (across_.end() - across_.begin())),
        filtered_(int64_t{3} * padded_ * down_.count),
        held_(down_.count, -1) {
    // `pick` reads as far past the last register as past any other.
    std::fill_n(line_.data(), across_.end() - across_.begin(), 0);
    for (int x = 0; x < padded_; ++x) {
      const int first = across_.first[x / kLanes * kLanes];
      offsets_.data()[x] = across_.first[std::min(x, across_.outputs - 1)] - first;
      reach_ = std::max(reach_, offsets_.data()[x]);
    }
  }

  void read(int row, Pixel* to) override {
    const int first = down_.first[row] - down_.begin();
    terms_.clear();
    for (int tap = 0; tap < down_.count; ++tap) {
      if (const float weight = down_.weight(tap)[row]) {
        const Vector* source_row = filtered(first + tap);
        Term& term = terms_.emplace_back();
        term.row = source_row, term.weight = weight;
      }
    }
    if (row + 1 < down_.outputs) {
      const int next = down_.first[row + 1] - down_.begin();
      for (int ahead = std::max(next, first + down_.count); ahead < next + down_.count; ++ahead) {
        if (down_.weight(ahead - next)[row + 1] != 0) source_->prefetch(ahead);
      }
    }
    terms_.size() == 2 ? add_rows(std::array{terms_[0], terms_[1]}, to) : add_rows(terms_, to);
  }

 private:
  struct Term {
    const Vector* row;  // for each register of pixels, its three scaled channels
    float weight;
  };

  template <class Terms>
  void add_rows(const Terms& terms, Pixel* to) const {
    size_t at = 0;
    for_each_vector(0, across_.outputs, [&](int64_t x, int count) YK_LAMBDA {
      Vector sums[3] = {half_level(0), half_level(1), half_level(2)};
      for (const Term& term : terms) {
        for (int c = 0; c < 3; ++c) sums[c] = multiply_add(term.row[at + c], term.weight, sums[c]);
      }
      store_lanes(to + x, from_scaled(sums), count);
      at += 3;
    });
  }

  // A source row after the filter along it. Neighbouring outputs share rows, so the latest ones are kept.
  const Vector* filtered(int row) {
    const int slot = row % down_.count;
    Vector* to = reinterpret_cast<Vector*>(filtered_.data() + int64_t{3} * padded_ * slot);
    if (std::exchange(held_[slot], row) != row) {
      source_->read(row, line_.data());
      if (across_.count != 2) {
        filter(across_.count, reach_, to);
      } else if (reach_ < 2 * kLanes) {  // the usual zooms, with no inner loops
        filter(std::integral_constant<int, 2>{}, std::integral_constant<int, 2 * kLanes - 1>{}, to);
      } else {
        filter(std::integral_constant<int, 2>{}, reach_, to);
      }
    }
    return to;
  }

  template <class Count, class Reach>
  void filter(Count taps, Reach reach, Vector* to) {
    const Pixel* line = line_.data();
    const int32_t *offsets = offsets_.data(), *first = across_.first.data();
    const float* weights = across_.weight(0);
    const int begin = across_.begin(), count = taps;
    for (int64_t x = 0, padded = padded_; x < padded; x += kLanes, to += 3) {
      const Pixel* from = line + (first[x] - begin);
      Vector sums[3] = {};
#pragma GCC unroll 2
      for (int tap = 0; tap < count; ++tap) {
        const Ints pixels = pick(from + tap, offsets + x, reach);
        const Vector weight = load(weights + tap * padded + x);
        for (int c = 0; c < 3; ++c) sums[c] = multiply_add(scaled_channel(pixels, c), weight, sums[c]);
      }
      for (int c = 0; c < 3; ++c) to[c] = sums[c];
    }
  }

  RowsPointer source_;
  Taps across_, down_;
  int padded_, reach_ = 0;   // the largest of the offsets
  Buffer<int32_t> offsets_;  // of each output's first tap, from that of its register's first output
  Buffer<Pixel> line_;
  Buffer<float> filtered_;
  std::vector<int> held_;  // the source row in each slot of `filtered_`
  std::vector<Term> terms_;
};

// A picture under any affine or perspective map. An output row crosses many source rows, so the source is
// computed beforehand. Whatever lies outside it takes the value of its edge, which must be background.
class Projected final : public Rows {
 public:
  // `inverse` takes the output's pixels to the source's.
  Projected(Rows& source, int source_width, int source_height, const Homography& inverse, int width)
      : inverse_(inverse),
        source_width_(source_width),
        source_height_(source_height),
        width_(width),
        padded_(whole_vectors(width)),
        source_(int64_t{source_width} * source_height),
        places_(2 * padded_),
        fractions_(2 * padded_),
        pairs_(4 * padded_) {
    for (int row = 0; row < source_height; ++row) {
      if (row + 1 < source_height) source.prefetch(row + 1);
      source.read(row, source_.data() + int64_t{row} * source_width);
    }
  }

  void read(int row, Pixel* to) override {
    locate(row);
    // Loading pairs one by one is faster than the gather instructions, and is the same on every processor.
    const int32_t *columns = places_.data(), *rows = columns + padded_;
    const Pixel* source = source_.data();
    Pixel *upper = pairs_.data(), *lower = upper + 2 * padded_;
    const int64_t row_step = source_width_;
#pragma GCC unroll 4
    for (int64_t x = 0, padded = padded_; x < padded; ++x) {
      const Pixel* from = source + rows[x] * row_step + columns[x];
      memcpy(upper + 2 * x, from, 2 * sizeof(Pixel));
      memcpy(lower + 2 * x, from + row_step, 2 * sizeof(Pixel));
    }
    const float *across = fractions_.data(), *down = across + padded_;
    for_each_vector(0, width_, [&](int64_t x, int count) YK_LAMBDA {
      Vector above[3], below[3];
      blend_pairs(upper + 2 * x, load(across + x), above);
      blend_pairs(lower + 2 * x, load(across + x), below);
      for (int c = 0; c < 3; ++c)
        above[c] = multiply_add(below[c] - above[c], load(down + x), above[c] + half_level(c));
      store_lanes(to + x, from_scaled(above), count);
    });
  }

 private:
  // Finds the upper left source pixel of each output, and how far past it the output lies.
  void locate(int row) {
    float steps[3], starts[3];
    for (int axis = 0; axis < 3; ++axis)
      steps[axis] = inverse_[axis][0], starts[axis] = inverse_[axis][1] * row + inverse_[axis][2];
    const int last[2] = {source_width_ - 2, source_height_ - 2};
    int32_t* places = places_.data();
    float* fractions = fractions_.data();
    Vector column = lane_numbers();
    for (int64_t x = 0, padded = padded_; x < padded; x += kLanes, column += static_cast<float>(kLanes)) {
      const Vector depth = column * steps[2] + starts[2];
      for (int axis = 0; axis < 2; ++axis) {
        const Vector at = at_most(larger((column * steps[axis] + starts[axis]) / depth, Vector{}),
                                  last[axis] + 1);  // NaN is 0
        const Ints whole = minimum(truncated(at), Ints{} + last[axis]);
        store_lanes(places + axis * padded + x, whole, kLanes);
        store(fractions + axis * padded + x, at_most(at - to_floats(whole), 1));
      }
    }
  }

  static YK_INLINE void blend_pairs(const Pixel* pairs, Vector fraction, Vector (&channels)[3]) {
    const Ints evens = 2 * truncated(lane_numbers());
    const Ints first = load_pixels(pairs), second = load_pixels(pairs + kLanes);
    const auto lanes = [&](Ints order) YK_LAMBDA {
      return order < kLanes ? permute(first, order) : permute(second, order);
    };
    const Ints left = lanes(evens), right = lanes(evens + 1);
    for (int c = 0; c < 3; ++c) {
      const Vector near = scaled_channel(left, c);
      channels[c] = multiply_add(scaled_channel(right, c) - near, fraction, near);
    }
  }

  Homography inverse_;
  int source_width_, source_height_, width_, padded_;
  Buffer<Pixel> source_;
  Buffer<int32_t> places_;
  Buffer<float> fractions_;
  Buffer<Pixel> pairs_;
};

}  // namespace yk::YK_ISA::warp
