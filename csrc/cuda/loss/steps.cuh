// The steps of math/loss.h in a CUDA thread, wherever the logits come from. A row of blocks owns a level.
#pragma once

#include "cuda/launch.cuh"

namespace yk::cuda {

// Empties the cells' lists, and finds the matches.
void start_loss(const Loss&, Stream);

// Turns the sums that so many blocks per level have kept into the loss.
void finish_loss(const Loss&, int blocks, const Tensor& balance, const Tensor& total, const Tensor& parts,
                 Stream);

// Adds the match to its cell's list, and returns its box loss.
__device__ inline float score_box(const Loss& loss, int level, int slot, const Box<float>& logits) {
  const MatchIndex index = loss.matching.indices[slot];
  const float anchor[2] = {loss.matching.anchor_size(level, index.anchor, 0),
                           loss.matching.anchor_size(level, index.anchor, 1)};
  const Iou<float> iou = loss.box_term(logits, anchor, loss.matching.boxes[slot]);
  loss.scores[slot] = {iou.gradient, iou.value,
                       atomicExch(&loss.heads[loss.cell_of(level, index)], slot + 1)};
  return 1 - iou.value;
}

// Keeps the cell's objectness gradient, and returns its loss. The thread must own the cell's list.
__device__ inline float score_cell(const Loss& loss, int64_t cell, float logit) {
  const Bce<float> term = loss.objectness_term(logit, loss.settle_cell(cell));
  loss.objectness_gradients[cell] = term.gradient;
  return term.loss;
}

__device__ inline Parts<float>& partial_sum(const Loss& loss, int level, int block) {
  return loss.partial_sums[level * Loss::kPartialSums + block];
}

// Both take each thread's sum, and keep the block's.
__device__ inline void keep_match_sums(const Loss& loss, float box, float classes) {
  box = block_sum(box);
  classes = block_sum(classes);
  if (threadIdx.x == 0) partial_sum(loss, blockIdx.y, blockIdx.x) = {box, 0, classes};
}

__device__ inline void keep_objectness_sum(const Loss& loss, float objectness) {
  objectness = block_sum(objectness);
  if (threadIdx.x == 0) partial_sum(loss, blockIdx.y, blockIdx.x).objectness = objectness;
}

}  // namespace yk::cuda
