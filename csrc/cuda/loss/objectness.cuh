// The dense part of math/head_loss.h: one sweep of the features in each direction, bound by memory.
//
// A block sees 128 pixels by 64 channels at a time, and a thread a packet of eight channels in four of those
// pixels. Neighbouring threads take neighbouring packets if the map is channels-last, and pixels if planar.
#pragma once

#include <cmath>

#include "cuda/loss/steps.cuh"

namespace yk::cuda {

constexpr int kPacket = 8, kPackets = 8, kSweptChannels = kPacket * kPackets;
constexpr int kSeats = kThreads / kPackets, kOwnPixels = 4, kSweptPixels = kSeats * kOwnPixels;
constexpr int kAnchorsAtOnce = 3;  // more take further sweeps

struct Seat {
  int pixel, packet;

  __device__ explicit Seat(const Features& map)
      : pixel(map.is_channels_last() ? threadIdx.x / kPackets : threadIdx.x % kSeats),
        packet(map.is_channels_last() ? threadIdx.x % kPackets : threadIdx.x / kSeats) {}
};

// Whether packets can move as 16-byte words.
inline bool is_packed(const Features& map) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(map.data);
  return map.channel_step == 1 && (map.channels | map.pixel_step | map.image_step) % kPacket == 0 &&
         address % 16 == 0;
}

// Channels past the map's last are read as zeros, and are not written.
template <class Element, bool kPacked>
struct Packet {
  static constexpr int kWords = kPacket * sizeof(Element) / sizeof(uint4);

  Element at[kPacket];

  __device__ __forceinline__ void load(const Features& map, const Element* pixel, int channel) {
    if constexpr (kPacked) {
      uint4 words[kWords];
      for (int i = 0; i < kWords; ++i) words[i] = reinterpret_cast<const uint4*>(pixel + channel)[i];
      memcpy(at, words, sizeof at);
    } else {
      YK_UNROLL
      for (int i = 0; i < kPacket; ++i)
        at[i] = channel + i < map.channels ? pixel[(channel + i) * map.channel_step] : Element{};
    }
  }

  __device__ __forceinline__ void store(const Features& map, Element* pixel, int channel) const {
    if constexpr (kPacked) {
      uint4 words[kWords];
      memcpy(words, at, sizeof at);
      for (int i = 0; i < kWords; ++i) reinterpret_cast<uint4*>(pixel + channel)[i] = words[i];
    } else {
      YK_UNROLL
      for (int i = 0; i < kPacket; ++i) {
        if (channel + i < map.channels) pixel[(channel + i) * map.channel_step] = at[i];
      }
    }
  }
};

// A pixel by its number among all the images'. Numbers past the last stand for the last.
struct Pixel {
  int image, index;
  bool exists;

  Pixel() = default;
  __device__ Pixel(const HeadLoss& loss, int level, unsigned number) {
    const unsigned pixels = loss.head.features[level].pixels, count = pixels * loss.matching.rule.images;
    exists = number < count;
    number = minimum(number, count - 1);
    image = number / pixels;
    index = number % pixels;
  }
};

YK_INLINE int all_pixels(const HeadLoss& loss, int level) {
  return loss.head.features[level].pixels * loss.matching.rule.images;
}

// Zero for an anchor or a channel past the last.
__device__ inline float objectness_weight(const HeadLoss& loss, int level, int anchor, int channel) {
  const bool exists = anchor < loss.matching.anchors && channel < loss.head.features[level].channels;
  return exists ? loss.weight_row(level, anchor, kObjectness)[channel] : 0;
}

// A block owns 128 pixels, through all their channels. Then a thread owns a cell, and with it the cell's
// list.
template <class Element, bool kPacked>
__global__ void score_pixels_kernel(const __grid_constant__ HeadLoss loss) {
  __shared__ float parts[kAnchorsAtOnce][kSweptPixels][kPackets + 1];
  const int level = blockIdx.y;
  const Features& map = loss.head.features[level];
  const Seat seat(map);
  float total = 0;
  for (int first = blockIdx.x * kSweptPixels; first < all_pixels(loss, level);
       first += gridDim.x * kSweptPixels) {
    const Element* pixels[kOwnPixels];
    YK_UNROLL
    for (int p = 0; p < kOwnPixels; ++p) {
      const Pixel pixel(loss, level, first + p * kSeats + seat.pixel);
      pixels[p] = map.at<Element>(pixel.image, pixel.index);
    }
    for (int first_anchor = 0; first_anchor < loss.matching.anchors; first_anchor += kAnchorsAtOnce) {
      float sums[kAnchorsAtOnce][kOwnPixels] = {};
      for (int channel = seat.packet * kPacket; channel < map.channels; channel += kSweptChannels) {
        Packet<Element, kPacked> packets[kOwnPixels];
        YK_UNROLL
        for (int p = 0; p < kOwnPixels; ++p) packets[p].load(map, pixels[p], channel);
        YK_UNROLL
        for (int a = 0; a < kAnchorsAtOnce; ++a) {
          YK_UNROLL
          for (int i = 0; i < kPacket; ++i) {
            const float weight = objectness_weight(loss, level, first_anchor + a, channel + i);
            YK_UNROLL
            for (int p = 0; p < kOwnPixels; ++p)
              sums[a][p] = fmaf(weight, read(packets[p].at + i), sums[a][p]);
          }
        }
      }
      YK_UNROLL
      for (int a = 0; a < kAnchorsAtOnce; ++a) {
        YK_UNROLL
        for (int p = 0; p < kOwnPixels; ++p) parts[a][p * kSeats + seat.pixel][seat.packet] = sums[a][p];
      }
      __syncthreads();
      for (int i = threadIdx.x; i < kAnchorsAtOnce * kSweptPixels; i += kThreads) {
        const int a = i / kSweptPixels, anchor = first_anchor + a;
        const Pixel pixel(loss, level, first + i % kSweptPixels);
        if (!pixel.exists || anchor >= loss.matching.anchors) continue;
        float logit = loss.bias(level, anchor, kObjectness);
        for (int packet = 0; packet < kPackets; ++packet) logit += parts[a][i % kSweptPixels][packet];
        total += score_cell(loss, loss.cell_at(level, pixel.image, anchor, pixel.index), logit);
      }
      __syncthreads();
    }
  }
  keep_objectness_sum(loss, total);
}

// Partial sums, of a reduction that is split between blocks: (splits, rows, channels + 1) for each level,
// with the bias's last.
struct SharedSums {
  float* at[kMaxLevels];
  int splits[kMaxLevels];
};

// A block owns 64 channels of a split of the pixels. It writes their gradient as if nothing had matched, and
// its split of the objectness weights' gradient.
template <class Element, bool kPacked>
__global__ void __launch_bounds__(kThreads, 2)
    pixel_gradients_kernel(const __grid_constant__ HeadLoss loss, const __grid_constant__ Head gradients,
                           const __grid_constant__ SharedSums out, const float* grad_loss) {
  constexpr int kPixels = kOwnPixels / 2, kStride = kPixels * kSeats;  // the sums leave no registers for more
  __shared__ float parts[kSeats][kAnchorsAtOnce][kSweptChannels + 1];
  const int level = blockIdx.y, anchors = loss.matching.anchors, splits = out.splits[level];
  const Features &map = loss.head.features[level], &gradient = gradients.features[level];
  const int spans = ceil_div(map.channels, kSweptChannels), split = blockIdx.x / spans;
  if (split >= splits) return;
  const Seat seat(map);
  const int first_channel = blockIdx.x % spans * kSweptChannels,
            channel = first_channel + seat.packet * kPacket;
  const float scale = loss.scaled_weights(level, *grad_loss).objectness;
  auto slope_of = [&](const Pixel& pixel, int anchor) {
    const bool exists = pixel.exists && anchor < anchors;
    return exists ? scale * loss.objectness_gradients[loss.cell_at(level, pixel.image, anchor, pixel.index)]
                  : 0;
  };

  for (int first_anchor = 0; first_anchor < anchors; first_anchor += kAnchorsAtOnce) {
    float weights[kAnchorsAtOnce][kPacket], sums[kAnchorsAtOnce][kPacket + 1] = {};
    YK_UNROLL
    for (int a = 0; a < kAnchorsAtOnce; ++a) {
      YK_UNROLL
      for (int i = 0; i < kPacket; ++i)
        weights[a][i] = objectness_weight(loss, level, first_anchor + a, channel + i);
    }
    const int end = channel < map.channels ? all_pixels(loss, level) : 0;
    for (int first = split * kStride; first < end; first += splits * kStride) {
      Pixel pixels[kPixels];
      Packet<Element, kPacked> packets[kPixels];
      float slopes[kPixels][kAnchorsAtOnce];
      YK_UNROLL
      for (int p = 0; p < kPixels; ++p) {  // every load comes before the first store
        pixels[p] = Pixel(loss, level, first + p * kSeats + seat.pixel);
        packets[p].load(map, map.at<Element>(pixels[p].image, pixels[p].index), channel);
        YK_UNROLL
        for (int a = 0; a < kAnchorsAtOnce; ++a) slopes[p][a] = slope_of(pixels[p], first_anchor + a);
      }
      YK_UNROLL
      for (int p = 0; p < kPixels; ++p) {
        float totals[kPacket] = {};
        YK_UNROLL
        for (int a = 0; a < kAnchorsAtOnce; ++a) {
          sums[a][kPacket] += slopes[p][a];
          YK_UNROLL
          for (int i = 0; i < kPacket; ++i) {
            sums[a][i] = fmaf(slopes[p][a], read(packets[p].at + i), sums[a][i]);
            totals[i] = fmaf(slopes[p][a], weights[a][i], totals[i]);
          }
        }
        if (first_anchor > 0 || !gradient.data || !pixels[p].exists) continue;
        for (int anchor = kAnchorsAtOnce; anchor < anchors; ++anchor) {
          const float slope = slope_of(pixels[p], anchor);
          YK_UNROLL
          for (int i = 0; i < kPacket; ++i)
            totals[i] = fmaf(slope, objectness_weight(loss, level, anchor, channel + i), totals[i]);
        }
        YK_UNROLL
        for (int i = 0; i < kPacket; ++i) write(packets[p].at + i, totals[i]);
        packets[p].store(gradient, gradient.at<Element>(pixels[p].image, pixels[p].index), channel);
      }
    }

    YK_UNROLL
    for (int a = 0; a < kAnchorsAtOnce; ++a) {
      YK_UNROLL
      for (int i = 0; i < kPacket; ++i) parts[seat.pixel][a][seat.packet * kPacket + i] = sums[a][i];
      if (seat.packet == 0) parts[seat.pixel][a][kSweptChannels] = sums[a][kPacket];
    }
    __syncthreads();
    const int a = threadIdx.x / (kSweptChannels + 1), i = threadIdx.x % (kSweptChannels + 1);
    const bool is_bias = i == kSweptChannels,
               is_wanted = is_bias ? first_channel == 0 : first_channel + i < map.channels;
    if (a < kAnchorsAtOnce && first_anchor + a < anchors && is_wanted) {
      float sum = 0;
      for (int other = 0; other < kSeats; ++other) sum += parts[other][a][i];
      const int64_t row = int64_t{split} * anchors + first_anchor + a;
      out.at[level][row * (map.channels + 1) + (is_bias ? map.channels : first_channel + i)] = sum;
    }
    __syncthreads();
  }
}

}  // namespace yk::cuda
