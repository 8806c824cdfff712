// The entry points. Each back end defines them in a namespace of its own: one per CPU instruction set,
// and `cuda`. Python allocates every output, and the kernels fill them.
#pragma once

#include <optional>

#include "convolution.h"
#include "frozen.h"
#include "math/aligned_loss.h"
#include "math/decode_distances.h"
#include "math/head_loss.h"
#include "math/nms.h"

namespace yk {

using Stream = uintptr_t;  // a cudaStream_t of the current device; unused on the CPU

// Boxes are contiguous (pairs, 4), `iou` and `grad_iou` are (pairs,), and all have one dtype.
using BoxIouForward = void(const Tensor& first, const Tensor& second, const Tensor& iou, IouKind, BoxFormat,
                           Stream);
using BoxIouBackward = void(const Tensor& first, const Tensor& second, const Tensor& grad_iou,
                            const Tensor& grad_first, IouKind, BoxFormat, Stream);

// With `pad`, the slots past each level's count are zeroed.
using BuildTargets = void(const Matching&, bool pad, Stream);

// `loss`, `parts`, `balance` and `grad_loss` are contiguous float32. Gradients are dense, in any axis order.
using LossForward = void(const Loss&, const Tensor& balance, const Tensor& loss, const Tensor& parts, Stream);
using LossBackward = void(const Loss&, const Tensor& grad_loss, const Levels& gradients, Stream);

// Backward needs a scratch buffer, whose size the CPU reads off the filled workspace and a GPU off the
// shapes. The gradient of a level's features is optional, dense, and in their layout.
using HeadLossForward = void(const HeadLoss&, const Tensor& balance, const Tensor& loss, const Tensor& parts,
                             Stream);
using HeadLossScratchBytes = int64_t(const HeadLoss&);
using HeadLossBackward = void(const HeadLoss&, const Tensor& grad_loss, const Head& gradients,
                              const Tensor& scratch, Stream);

// `loss` and `parts` are contiguous float32, and they and `grad_loss` are (3,).
using AlignedLossForward = void(const AlignedLoss&, const Tensor& loss, const Tensor& parts, Stream);
using AlignedLossBackward = void(const AlignedLoss&, const Tensor& grad_loss, const AlignedGradients&,
                                 Stream);

// `decoded` is contiguous (images, rows, channels), in the logits' dtype or float32. `copies` is optional:
// a contiguous tensor per level, for the logits themselves.
using Decode = void(const Predictions&, const Tensor& decoded, const Levels& copies, Stream);
using DecodeDistances = void(const DistanceDecoding&, Stream);

// There must be an image, and room for a box. The rows past each image's count are zeroed.
using NmsWorkspaceBytes = int64_t(int64_t images, int rows, int classes, bool multi_label);
using Suppress = void(const Nms&, const Tensor& workspace, Stream);

// Feature maps are (images, channels, height, width), with one dtype and layout per call: see cpu/layout.h.

// With `running`, first sets the mean and variance to the batch's, and updates what `running` holds.
// Then, if there is an `out`, which may be x itself, fills it with activation(normalized x) + residual.
using BatchNormForward = void(const Tensor& x, const Tensor& residual, const Tensor& out, bool channels_last,
                              const Normalization&, const std::optional<RunningStatistics>& running);

// With `reduce`, first fills the float32 `grad_weight` and `grad_bias`. Then fills `grad_x`, if there is
// one. `count` is how many values per channel gave the mean and variance, or 0 if they are constants.
using BatchNormBackward = void(const Tensor& x, const Tensor& grad_out, const Tensor& grad_x,
                               bool channels_last, const Normalization&, bool reduce,
                               const Tensor& grad_weight, const Tensor& grad_bias, int64_t count);

// `out` holds x and one pool per kernel size, each of the one before it if `chained`, otherwise of x.
// `positions` is optional: one byte per pooled value, with the channels rounded up to a multiple of 16.
using PoolForward = void(const Tensor& x, const Tensor& out, const Tensor& positions, bool channels_last,
                         const std::vector<int>& kernel_sizes, bool chained);
using PoolBackward = void(const Tensor& grad_out, const Tensor& grad_x, const Tensor& positions,
                          bool channels_last, const std::vector<int>& kernel_sizes, bool chained);

// A weight is (outputs, inputs / groups, height, width), with any strides. `size` is the output's images,
// height and width. `precision` is the coarsest dtype that the factors may be rounded to. `packed` is an
// opaque, contiguous float32 vector of `packed_weight_size`, for one instruction set and strategy.
using ChooseAlgorithm = Strategy(const Tensor& weight, const Geometry&, const std::array<int64_t, 3>& size,
                                 bool is_packed_once, Dtype precision);
using PackedWeightSize = int64_t(const Tensor& weight, const GroupWidths&, Strategy);
using PackWeight = void(const Tensor& weight, const GroupWidths&, Strategy, const Tensor& packed);
using Convolve = void(const std::vector<Operand>&, const Tensor& packed, const Geometry&, Strategy,
                      const std::vector<Result>&);

// Whether some strategy for this precision multiplies faster than float32, on this processor.
using HasFastProducts = bool(Dtype precision);

// Fills `out` with the bare convolution, and takes its output groups' batch statistics.
using ConvolveWithStats = void(const std::vector<Operand>&, const Tensor& weight, const Geometry&,
                               const Tensor& out, const std::vector<OutputGroup>&);

// dgrad and wgrad. `grad_weight` is optional, with any strides. The convolution must be one of these:
// - a 1 x 1 with no padding, whose operands may all be upsampled by one scale;
// - a 3 x 3 with padding 1, at stride 1 or 2;
// - a 6 x 6 at stride 2, for wgrad alone;
// - any with up to four input channels, for wgrad alone;
// - any depthwise one.
using ConvolutionGradients = void(const std::vector<Operand>&, const Tensor& weight, const Geometry&,
                                  const std::vector<OutputGrad>&, const std::vector<InputGrad>&,
                                  const Tensor& grad_weight);

// The gradients of one level's 1 x 1 convolution in a head. `grad_logits` is contiguous (images, anchors,
// height, width, 5 + classes). `x` and the optional `grad_x` are dense channels-last maps of its dtype. The
// others are contiguous float32, and `grad_weight` is optional.
using SparseHeadGradients = void(const Tensor& x, const Tensor& weight, const Tensor& grad_logits,
                                 const Tensor& grad_x, const Tensor& grad_weight, const Tensor& grad_bias);

// `workspace` is contiguous (threads that take images of their own, images per pass, floats per image).
using RunNetwork = void(const Network&, const std::vector<Tensor>& tensors, const Tensor& workspace);

// `screen` lists each image's rows whose objectness passes, in the int32 `rows` (images, all rows) and
// `counts`. `predict` fills the contiguous `decoded` with those rows and then zeros, or without a list, with
// all rows.
using Screen = void(const FrozenHead&, float threshold, const Tensor& rows, const Tensor& counts);
using Predict = void(const FrozenHead&, const Tensor& rows, const Tensor& counts, const Tensor& decoded);

// A hash of the bits of some dense floating-point tensors. Its key lasts as long as the process.
using Digest = std::array<uint64_t, 2>;
using HashTensors = Digest(const std::vector<Tensor>&);

#define YK_DETECTION_KERNELS                    \
  BoxIouForward box_iou_forward;                \
  BoxIouBackward box_iou_backward;              \
  BuildTargets build_targets;                   \
  LossForward loss_forward;                     \
  LossBackward loss_backward;                   \
  HeadLossForward head_loss_forward;            \
  HeadLossScratchBytes head_loss_scratch_bytes; \
  HeadLossBackward head_loss_backward;          \
  AlignedLossForward aligned_loss_forward;      \
  AlignedLossBackward aligned_loss_backward;    \
  DecodeDistances decode_distances;             \
  Decode decode;                                \
  NmsWorkspaceBytes nms_workspace_bytes;        \
  Suppress nms;

#define YK_LAYER_KERNELS                 \
  BatchNormForward batch_norm_forward;   \
  BatchNormBackward batch_norm_backward; \
  PoolForward pool_forward;              \
  PoolBackward pool_backward;

#define YK_CONVOLUTION_KERNELS                \
  ChooseAlgorithm choose_algorithm;           \
  HasFastProducts has_fast_products;          \
  PackedWeightSize packed_weight_size;        \
  PackWeight pack_weight;                     \
  Convolve convolve;                          \
  ConvolveWithStats convolve_with_stats;      \
  ConvolutionGradients convolution_gradients; \
  HashTensors hash_tensors;                   \
  SparseHeadGradients sparse_head_gradients;  \
  RunNetwork run_network;                     \
  Screen screen;                              \
  Predict predict;

// clang-format off
namespace baseline { YK_DETECTION_KERNELS YK_LAYER_KERNELS YK_CONVOLUTION_KERNELS }
namespace avx2 { YK_DETECTION_KERNELS YK_LAYER_KERNELS YK_CONVOLUTION_KERNELS }
namespace avx512 { YK_DETECTION_KERNELS YK_LAYER_KERNELS YK_CONVOLUTION_KERNELS }
namespace cuda { YK_DETECTION_KERNELS }
// clang-format on

}  // namespace yk
