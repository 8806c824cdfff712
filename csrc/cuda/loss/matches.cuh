// The sparse part of math/head_loss.h: the box and class logits of matched cells, a tile at a time.
//
// A tile of logits lives in one block's registers and shared memory. The gradients of the features and of
// the weights sum over different axes of it, so each has a kernel that computes it anew. That way no memory
// goes by the number of targets times the classes or channels, and no sum needs an atomic.
#pragma once

#include "cuda/gemm.cuh"
#include "cuda/loss/objectness.cuh"

namespace yk::cuda {

constexpr int kOwnLogits = 3, kTileColumns = kOwnLogits * kWarp;  // 80 classes fit one tile
constexpr int kSpan = kMostOwnColumns * kWarp, kSpans = 4, kPassChannels = kSpans * kSpan;

// Reads the features of some matches, whose offsets stand in shared memory. A tile that lacks matches or
// outputs repeats its last, with a gradient of zero.
template <class Element>
struct MatchedFeatures {
  const Features& map;
  const int64_t* offsets;

  __device__ float operator()(int match, int channel) const {
    return read(map.at<Element>(0, 0) + offsets[match] + channel * map.channel_step);
  }
};

// Reads one anchor's weights, from some output on.
struct Weights {
  const float* rows;
  int last, channels;

  __device__ Weights(const HeadLoss& loss, int level, int anchor, int first_output)
      : rows(loss.weight_row(level, anchor, first_output)),
        last(loss.outputs - first_output - 1),
        channels(loss.head.features[level].channels) {}

  __device__ float operator()(int output, int channel) const {
    return rows[minimum(output, last) * channels + channel];
  }
};

// A block owns 32 consecutive matches, which mostly have one anchor, and 96 of their outputs.
template <class Element>
__global__ void score_tiles_kernel(const __grid_constant__ HeadLoss loss) {
  __shared__ Operands operands;
  __shared__ int64_t offsets[kTileRows];
  __shared__ int anchors[kTileRows];
  __shared__ Box<float> box_logits[kTileRows];
  const int level = blockIdx.y, matches = loss.matching.counts[level], lane = threadIdx.x % kWarp;
  const Features& map = loss.head.features[level];
  const int chunks = ceil_div(loss.outputs, kTileColumns);
  float box_sum = 0, class_sum = 0;
  for (int64_t tile = blockIdx.x; tile < ceil_div(matches, kTileRows) * chunks; tile += gridDim.x) {
    const int first = tile / chunks * kTileRows, first_slot = loss.matching.slot(level, first);
    const int first_output = tile % chunks * kTileColumns;
    const bool has_match = threadIdx.x < kTileRows && first + lane < matches;
    if (threadIdx.x < kTileRows) {
      const MatchIndex index = loss.matching.indices[first_slot + minimum(lane, matches - first - 1)];
      offsets[lane] = map.offset(index);
      anchors[lane] = has_match ? index.anchor : -1;
    }
    __syncthreads();
    for (int anchor = 0; anchor < loss.matching.anchors; ++anchor) {
      if (!__ballot_sync(kAllLanes, anchors[lane] == anchor)) continue;
      float sums[kOwnRows][kOwnLogits] = {};
      multiply_add<Along::depth>(sums, map.channels, MatchedFeatures<Element>{map, offsets},
                                 Weights(loss, level, anchor, first_output), operands);
      YK_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        YK_UNROLL
        for (int j = 0; j < kOwnLogits; ++j) {
          const int row = own_row(i), output = first_output + own_column(j), id = output - kFirstClass;
          if (anchors[row] != anchor || id >= loss.scored_classes()) continue;
          const float logit = sums[i][j] + loss.bias(level, anchor, output);
          if (output < kObjectness) box_logits[row].at[output] = logit;
          if (id >= 0) class_sum += loss.class_term<float>(logit, id, first_slot + row).loss;
        }
      }
    }
    __syncthreads();
    if (has_match && first_output == 0)
      box_sum += score_box(loss, level, first_slot + lane, box_logits[lane]);
  }
  keep_match_sums(loss, box_sum, class_sum);
}

// For each level and anchor, the slots at the heads of its cells' lists. Then, as if for one more anchor, a
// slot for each pixel that has any match.
struct Lists {
  int32_t *slots, *counts;

  YK_INLINE static int64_t room(const Matching& matching) { return int64_t{kNeighbours} * matching.rows; }
  YK_INLINE static int number(const Matching& matching, int level, int anchor) {
    return level * (matching.anchors + 1) + anchor;
  }

  __device__ int32_t* slots_of(const Matching& matching, int level, int anchor) const {
    return slots + number(matching, level, anchor) * room(matching);
  }
  __device__ int32_t& count_of(const Matching& matching, int level, int anchor) const {
    return counts[number(matching, level, anchor)];
  }
};

// A block owns a list.
__global__ void list_kernel(const __grid_constant__ HeadLoss loss, Lists lists) {
  const Matching& matching = loss.matching;
  const int level = blockIdx.y, list = blockIdx.x, matches = matching.counts[level];
  auto belongs = [&](int slot) {
    if (!loss.is_head(level, slot)) return false;
    MatchIndex index = matching.indices[slot];
    if (list < matching.anchors) return index.anchor == list;
    while (index.anchor-- > 0) {
      if (loss.heads[loss.cell_of(level, index)]) return false;
    }
    return true;
  };
  int count = 0;
  for (int first = 0; first < matches; first += kThreads) {
    const int match = first + threadIdx.x, slot = matching.slot(level, match);
    const bool is_listed = match < matches && belongs(slot);
    const Rank rank = block_rank(is_listed);
    if (is_listed) lists.slots_of(matching, level, list)[count + rank.before] = slot;
    count += rank.total;
  }
  if (threadIdx.x == 0) lists.count_of(matching, level, list) = count;
}

// The gradient of one logit of the cell whose list starts at `slot`. Objectness belongs to the dense part.
__device__ inline float logit_gradient(const HeadLoss& loss, int level, int slot, int output, float product,
                                       Parts<float> weight) {
  const int id = output - kFirstClass;
  if (slot < 0 || output == kObjectness || id >= loss.scored_classes()) return 0;
  if (output < kObjectness) return weight.box * loss.box_gradient(slot, output);
  const float logit = product + loss.bias(level, loss.matching.indices[slot].anchor, output);
  return weight.classes * loss.class_gradient<float>(logit, id, slot);
}

// Both gradients are the same two products, with the features and the weights in each other's place.
struct Backpropagation {
  using Sums = float[kSpans][kOwnRows][kMostOwnColumns];  // of up to 512 channels

  Operands operands;
  float tile[kTileRows][kTileColumns];

  // Fills `tile` with gradient(row, column, left[row] . right[column]), and adds tile * right to the sums.
  template <class Left, class Right, class Gradient>
  __device__ __forceinline__ void add(Sums& sums, int channels, int first_channel, int columns, Left left,
                                      Right right, Gradient gradient) {
    float products[kOwnRows][kOwnLogits] = {};
    multiply_add<Along::depth>(products, channels, left, right, operands);
    YK_UNROLL
    for (int n = 0; n < kOwnRows * kOwnLogits; ++n)
      tile[own_row(n / kOwnLogits)][own_column(n % kOwnLogits)] = products[n / kOwnLogits][n % kOwnLogits];
    for (int row = own_row(0); row < own_row(kOwnRows); ++row) {
      for (int column = own_column(0); column < kTileColumns; column += kWarp)
        tile[row][column] = gradient(row, column, tile[row][column]);
    }
    __syncthreads();
    YK_UNROLL
    for (int span = 0; span < kSpans; ++span) {
      const int first = first_channel + span * kSpan;
      if (first >= channels) break;
      multiply_add<Along::columns>(
          sums[span], columns, [&](int row, int column) { return tile[row][column]; },
          [&](int channel, int column) { return right(column, minimum(first + channel, channels - 1)); },
          operands);
    }
  }

  // Calls body(channel, sum) for each of the thread's sums in its i-th row.
  template <class Body>
  __device__ __forceinline__ static void for_each(Sums& sums, int i, int channels, int first_channel,
                                                  Body body) {
    YK_UNROLL
    for (int n = 0; n < kSpans * kMostOwnColumns; ++n) {
      const int channel = first_channel + own_column(n);
      if (channel < channels) body(channel, sums[n / kMostOwnColumns][i][n % kMostOwnColumns]);
    }
  }
};

// A block owns 32 matched pixels and 512 channels. It writes their whole gradient, over the dense part's.
template <class Element>
__global__ void __launch_bounds__(kThreads, 2)
    feature_gradients_kernel(const __grid_constant__ HeadLoss loss, const __grid_constant__ Head gradients,
                             Lists lists, const float* grad_loss) {
  __shared__ Backpropagation shared;
  __shared__ int64_t offsets[kTileRows];
  __shared__ int64_t cells[kTileRows];  // of the first anchor
  const int level = blockIdx.y, anchors = loss.matching.anchors, lane = threadIdx.x % kWarp;
  const Features &map = loss.head.features[level], &gradient = gradients.features[level];
  const int count = gradient.data ? lists.count_of(loss.matching, level, anchors) : 0;
  const int passes = ceil_div(map.channels, kPassChannels);
  for (int64_t task = blockIdx.x; task < ceil_div(count, kTileRows) * passes; task += gridDim.x) {
    const int first = task / passes * kTileRows, first_channel = task % passes * kPassChannels;
    const int32_t* slots = lists.slots_of(loss.matching, level, anchors) + first;
    if (threadIdx.x < kTileRows) {
      const MatchIndex index = loss.matching.indices[slots[minimum(lane, count - first - 1)]];
      offsets[lane] = map.offset(index);
      cells[lane] = loss.cell_at(level, index.image, 0, map.pixel_of(index));
    }
    __syncthreads();
    const Parts<float> weight = loss.scaled_weights(level, *grad_loss);
    Backpropagation::Sums sums = {};
    for (int anchor = 0; anchor < anchors; ++anchor) {
      const float* objectness = loss.weight_row(level, anchor, kObjectness);
      YK_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        const float slope =
            weight.objectness * loss.objectness_gradients[cells[own_row(i)] + anchor * map.pixels];
        Backpropagation::for_each(sums, i, map.channels, first_channel, [&](int channel, float& sum) {
          sum = fmaf(slope, objectness[channel], sum);
        });
      }
      auto slot_of = [&](int row) { return loss.heads[cells[row] + anchor * map.pixels] - 1; };
      if (!__ballot_sync(kAllLanes, slot_of(lane) >= 0)) continue;
      for (int first_output = 0; first_output < loss.outputs; first_output += kTileColumns) {
        shared.add(sums, map.channels, first_channel, minimum(kTileColumns, loss.outputs - first_output),
                   MatchedFeatures<Element>{map, offsets}, Weights(loss, level, anchor, first_output),
                   [&](int row, int column, float product) {
                     return logit_gradient(loss, level, slot_of(row), first_output + column, product, weight);
                   });
      }
    }
    YK_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      if (first + own_row(i) >= count) break;
      Element* const to = gradient.at<Element>(loss.matching.indices[slots[own_row(i)]]);
      Backpropagation::for_each(sums, i, map.channels, first_channel, [&](int channel, float sum) {
        write(to + channel * gradient.channel_step, sum);
      });
    }
    __syncthreads();
  }
}

// How many blocks the weights of a level take, for each split of its cells.
YK_INLINE int weight_tiles(const HeadLoss& loss, int level) {
  return loss.matching.anchors * ceil_div(loss.outputs, kTileRows) *
         ceil_div(loss.head.features[level].channels, kPassChannels);
}

// A block owns 32 outputs of an anchor and 512 channels, and sums over a split of the anchor's matched cells.
template <class Element>
__global__ void __launch_bounds__(kThreads, 2)
    weight_gradients_kernel(const __grid_constant__ HeadLoss loss, const __grid_constant__ SharedSums out,
                            Lists lists, const float* grad_loss) {
  __shared__ Backpropagation shared;
  __shared__ int64_t offsets[kTileColumns];
  const int level = blockIdx.y, anchors = loss.matching.anchors, splits = out.splits[level];
  const Features& map = loss.head.features[level];
  const int split = blockIdx.x / weight_tiles(loss, level), tile = blockIdx.x % weight_tiles(loss, level);
  if (split >= splits) return;
  const int chunks = ceil_div(loss.outputs, kTileRows), anchor = tile % anchors;
  const int first_output = tile / anchors % chunks * kTileRows,
            first_channel = tile / anchors / chunks * kPassChannels;
  const int count = lists.count_of(loss.matching, level, anchor);
  const Parts<float> weight = loss.scaled_weights(level, *grad_loss);

  Backpropagation::Sums sums = {};
  float bias_sums[kOwnRows] = {};
  for (int first = split * kTileColumns; first < count; first += splits * kTileColumns) {
    const int32_t* slots = lists.slots_of(loss.matching, level, anchor) + first;
    const int cells = minimum(kTileColumns, count - first);
    if (const int cell = threadIdx.x; cell < kTileColumns)
      offsets[cell] = map.offset(loss.matching.indices[slots[minimum(cell, cells - 1)]]);
    __syncthreads();
    shared.add(sums, map.channels, first_channel, cells, Weights(loss, level, anchor, first_output),
               MatchedFeatures<Element>{map, offsets}, [&](int row, int cell, float product) {
                 return logit_gradient(loss, level, cell < cells ? slots[cell] : -1, first_output + row,
                                       product, weight);
               });
    YK_UNROLL
    for (int n = 0; n < kOwnRows * kOwnLogits; ++n)
      bias_sums[n / kOwnLogits] += shared.tile[own_row(n / kOwnLogits)][own_column(n % kOwnLogits)];
  }

  YK_UNROLL
  for (int i = 0; i < kOwnRows; ++i) {
    const int output = first_output + own_row(i);
    if (output >= loss.outputs) break;
    const int64_t row = int64_t{split} * anchors * loss.outputs + loss.row(anchor, output);
    float* const to = out.at[level] + row * (map.channels + 1);
    Backpropagation::for_each(sums, i, map.channels, first_channel,
                              [&](int channel, float sum) { to[channel] = sum; });
    const float bias_sum = warp_sum(bias_sums[i]);
    if (first_channel == 0 && own_column(0) == 0) to[map.channels] = bias_sum;
  }
}

}  // namespace yk::cuda
