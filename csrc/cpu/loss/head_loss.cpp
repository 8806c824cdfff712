// The passes of math/head_loss.h. Matches go in blocks of one level and anchor, and pixels in runs. Each task
// has sums of its own, which are then added in order, so the threads cannot change a result.
#include <memory>
#include <numeric>

#include "cpu/gemm/matmul.h"
#include "cpu/loss/objectness.h"
#include "cpu/loss/steps.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

constexpr int kBlock = 96;  // matches

// Room for a row and one more float, in whole cache lines. Rows that are a power of two apart would crowd
// into a few of the cache's sets.
int pitch_of(int count) { return (count / 16 + 1) * 16; }

// Some matches of one level and anchor, as a range in a list of slots.
struct Group {
  int level, anchor, begin, end;

  int size() const { return end - begin; }
};

// The matches that keep(level, slot) accepts. Each level and anchor's are cut into cuts(count) even groups.
struct Groups {
  std::vector<int> slots;
  std::vector<Group> at;
  int threads;

  template <class Keep, class Cuts>
  Groups(const HeadLoss& loss, Keep keep, Cuts cuts) {
    const Matching& matching = loss.matching;
    int64_t products = 0;
    for (int level = matching.levels - 1; level >= 0; --level) {  // the deepest have the most channels
      for (int anchor = 0; anchor < matching.anchors; ++anchor) {
        const int begin = slots.size();
        for (int slot = matching.slot(level, 0); slot < matching.slot(level, matching.counts[level]);
             ++slot) {
          if (matching.indices[slot].anchor == anchor && keep(level, slot)) slots.push_back(slot);
        }
        const int64_t count = slots.size() - begin, groups = cuts(count);
        for (int i = 0; i < groups; ++i)
          at.push_back(
              {level, anchor, begin + int(count * i / groups), begin + int(count * (i + 1) / groups)});
        products += count * loss.outputs * loss.head.features[level].channels;
      }
    }
    threads = std::min<int64_t>(at.size(), threads_for(products / kLanes));
  }
};

// A thread's copy of a block's features, and their logits.
class Block {
 public:
  Block(const HeadLoss& loss, float* memory)
      : loss_(loss), logits_(memory), features_(memory + kBlock * pitch_of(loss.outputs)) {}

  static int64_t floats(const HeadLoss& loss) {
    int channels = 0;
    for (const Features& map : loss.head.features) channels = std::max(channels, map.channels);
    return int64_t{kBlock} * (pitch_of(loss.outputs) + pitch_of(channels));
  }

  void compute(int level, int anchor, const int* slots, int count) {
    const Features& map = loss_.head.features[level];
    feature_pitch_ = pitch_of(map.channels);
    with_element_type(loss_.head.dtype, [&](auto element) { gather<decltype(element)>(map, slots, count); });
    const float* biases = loss_.head.biases[level] + loss_.row(anchor, 0);
    for (int i = 0; i < count; ++i) std::copy_n(biases, loss_.outputs, logits(i));
    const Matrix<float> weights = {loss_.weight_row(level, anchor, 0), map.channels, 1};
    matmul<Float32Traits>(logits_, logits().row_step, true, features(), weights.transposed(), count,
                          map.channels, loss_.outputs);
  }

  float* logits(int match) const { return logits_ + match * logits().row_step; }
  Matrix<float> logits() const { return {logits_, pitch_of(loss_.outputs), 1}; }
  Matrix<float> features() const { return {features_, feature_pitch_, 1}; }

 private:
  template <class Element>
  void gather(const Features& map, const int* slots, int count) {
    constexpr int kMatchesAhead = 4;
    auto pixel = [&](int i) {
      return map.at<Element>(loss_.matching.indices[slots[std::min(i, count - 1)]]);
    };
    for (int i = 0; i < count; ++i) {
      const Element *from = pixel(i), *later = pixel(i + kMatchesAhead);
      for_each_vector(0, map.channels, [&](int64_t channel, int lanes) YK_LAMBDA {
        prefetch(later + channel * map.channel_step);
        store(features_ + i * feature_pitch_ + channel,
              load_strided(from + channel * map.channel_step, map.channel_step, lanes));
      });
    }
  }

  const HeadLoss& loss_;
  float *logits_, *features_;
  int64_t feature_pitch_ = 0;
};

void score_all_matches(const HeadLoss& loss, Parts<double>* totals) {
  const Groups groups(
      loss, [](int, int) { return true; }, [](int64_t count) { return ceil_div(count, kBlock); });
  const int64_t vectors = Block::floats(loss) / kLanes;
  const std::unique_ptr<Vector[]> memory(new Vector[groups.threads * vectors]);
  std::vector<Parts<double>> sums(groups.at.size());
  parallel_claims(sums.size(), groups.threads, [&](const Claim& claim) {
    const int64_t task = claim.task;
    const Group& group = groups.at[task];
    const int* slots = &groups.slots[group.begin];
    Block block(loss, reinterpret_cast<float*>(&memory[claim.thread * vectors]));
    block.compute(group.level, group.anchor, slots, group.size());
    for (int first = 0; first < group.size(); first += kLanes) {
      sums[task] += score_matches(
          loss, group.level, std::min(kLanes, group.size() - first), 1,
          [&](int lane) YK_LAMBDA { return std::pair(slots[first + lane], block.logits(first + lane)); });
    }
  });
  for (size_t task = 0; task < sums.size(); ++task) totals[groups.at[task].level] += sums[task];
}

// Cuts a level's pixels into runs. A run is long enough to repay its own partial sums, and short enough that
// one image has work for several threads.
class Runs {
 public:
  Runs(const HeadLoss& loss, int level) : level_(level), pixels_(loss.head.features[level].pixels) {
    constexpr int64_t kElements = 1 << 17;
    const Features& map = loss.head.features[level];
    const int64_t longest = std::clamp<int64_t>(kElements / map.channels, 64, kLongestRun);
    length_ = ceil_div(ceil_div(pixels_, ceil_div(pixels_, longest)), 32) * 32;
    per_image_ = ceil_div(pixels_, length_);
    count = int64_t{per_image_} * loss.matching.rule.images;
    threads = threads_for(int64_t{pixels_} * loss.matching.rule.images * map.channels / 4);
  }

  Run operator[](int64_t run) const {
    const int first = run % per_image_ * length_;
    return {level_, static_cast<int>(run / per_image_), first, std::min(length_, pixels_ - first)};
  }

  int64_t count;
  int threads;

 private:
  int level_, pixels_, length_, per_image_;
};

double score_all_cells(const HeadLoss& loss, int level) {
  const Runs runs(loss, level);
  std::vector<double> sums(runs.count);
  parallel_for(runs.count, runs.threads, [&](int64_t task) {
    const Run run = runs[task];
    with_element_type(loss.head.dtype,
                      [&](auto element) { compute_objectness<decltype(element)>(loss, run); });
    for (int anchor = 0; anchor < loss.matching.anchors; ++anchor) {
      const int64_t first = loss.cell_at(level, run.image, anchor, run.first);
      sums[task] += score_cells(loss, first, first + run.pixels);
    }
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// The backward pass. A task takes a group of matched cells, a block at a time. The first group of each level
// and anchor sums into the parameters' gradients, and any other into a copy of its own.
class Backward {
 public:
  Backward(const HeadLoss& loss, const Tensor& scratch)
      : loss_(loss),
        groups_(
            loss, [&](int level, int slot) { return loss.is_head(level, slot); },
            [](int64_t cells) { return std::clamp<int64_t>(cells / (4 * kBlock), 1, 8); }),
        buffers_(groups_.at.size()),
        arena_(scratch) {
    for (size_t task = 0; task < buffers_.size(); ++task) {
      const Group& group = groups_.at[task];
      const int64_t channels = loss.head.features[group.level].channels;
      arena_.carve(buffers_[task].cells, group.size() * channels);
      if (is_first(task)) continue;
      arena_.carve(buffers_[task].weight, loss.outputs * channels);
      arena_.carve(buffers_[task].bias, loss.outputs);
    }
    int64_t sums = 0;
    for (int level = 0; level < loss.matching.levels; ++level)
      sums = std::max(sums, Runs(loss, level).count * pitch_of(loss.head.features[level].channels));
    arena_.carve(run_sums_, sums * loss.matching.anchors);
    arena_.carve(cell_gradients_, loss.matching.levels * loss.matching.capacity);
    arena_.carve(blocks_, groups_.threads * Block::floats(loss));
  }

  int64_t scratch_bytes() const { return arena_.bytes(); }

  void run(float grad_loss, const Head& gradients) {
    parallel_claims(buffers_.size(), groups_.threads, [&](const Claim& claim) {
      const int64_t task = claim.task;
      const Buffers out = is_first(task) ? in_place(task, gradients) : buffers_[task];
      differentiate(groups_.at[task], Block(loss_, blocks_ + claim.thread * Block::floats(loss_)), grad_loss,
                    gradients.features[groups_.at[task].level].data, out);
    });
    merge(gradients);
    for (int level = 0; level < loss_.matching.levels; ++level) sweep(level, grad_loss, gradients);
  }

 private:
  struct Buffers {
    float *cells, *weight, *bias;
  };

  bool is_first(size_t task) const {
    const std::vector<Group>& at = groups_.at;
    return task == 0 || at[task].level != at[task - 1].level || at[task].anchor != at[task - 1].anchor;
  }

  Buffers in_place(size_t task, const Head& gradients) const {
    const int level = groups_.at[task].level, row = loss_.row(groups_.at[task].anchor, 0);
    return {buffers_[task].cells, gradients.weights[level] + row * loss_.head.features[level].channels,
            gradients.biases[level] + row};
  }

  void differentiate(const Group& group, Block block, float grad_loss, bool reaches_features,
                     Buffers out) const {
    const int channels = loss_.head.features[group.level].channels, outputs = loss_.outputs;
    const Parts<float> weight = loss_.scaled_weights(group.level, grad_loss);
    const Matrix<float> weights = {loss_.weight_row(group.level, group.anchor, 0), channels, 1};
    std::fill_n(out.bias, outputs, 0.0f);
    if (group.size() == 0) std::fill_n(out.weight, outputs * channels, 0.0f);
    for (int first = 0; first < group.size(); first += kBlock) {
      const int *slots = &groups_.slots[group.begin + first], count = std::min(kBlock, group.size() - first);
      float* const cells = out.cells + int64_t{first} * channels;
      block.compute(group.level, group.anchor, slots, count);
      for (int i = 0; i < count; ++i) {
        float* const values = block.logits(i);
        write_cell_gradient(loss_, slots[i], weight, values, 1, values, 1);
        values[kObjectness] = 0;
        if (loss_.scored_classes() == 0) values[kFirstClass] = 0;
        add(out.bias, values, outputs);
        cell_gradients_[slots[i]] = cells + int64_t{i} * channels;
      }
      matmul<Float32Traits>(out.weight, channels, first > 0, block.logits().transposed(), block.features(),
                            outputs, count, channels);
      if (reaches_features)
        matmul<Float32Traits>(cells, channels, false, block.logits(), weights, count, outputs, channels);
    }
  }

  void merge(const Head& gradients) const {
    if (buffers_.size() == size_t(loss_.matching.levels) * loss_.matching.anchors) return;
    parallel_ranges(loss_.outputs, groups_.threads, [&](int, int64_t first, int64_t end) {
      for (size_t task = 0; task < buffers_.size(); ++task) {
        if (is_first(task)) continue;
        const int64_t channels = loss_.head.features[groups_.at[task].level].channels;
        const Buffers total = in_place(task, gradients), &own = buffers_[task];
        add(total.weight + first * channels, own.weight + first * channels, (end - first) * channels);
        add(total.bias + first, own.bias + first, end - first);
      }
    });
  }

  void sweep(int level, float grad_loss, const Head& gradients) const {
    const Features &map = loss_.head.features[level], &gradient = gradients.features[level];
    const int anchors = loss_.matching.anchors, pitch = pitch_of(map.channels);
    const Runs runs(loss_, level);
    const Tensor whole = {
        gradient.data, loss_.head.dtype, 3, {loss_.matching.rule.images, map.channels, map.pixels}};
    const Writer writer(whole, map.is_channels_last() ? map.channels : map.pixels);
    const float weight = loss_.scaled_weights(level, grad_loss).objectness;
    parallel_ranges(runs.count, runs.threads, [&](int, int64_t first, int64_t end) {
      for (int64_t run = first; run < end; ++run) {
        const RunGradients out = {
            weight, cell_gradients_, gradient, writer, run_sums_ + run * anchors * pitch, pitch};
        with_element_type(loss_.head.dtype,
                          [&](auto element) { write_gradients<decltype(element)>(loss_, runs[run], out); });
      }
      writer.finish();
    });
    for (int64_t run = 1; run < runs.count; ++run)
      add(run_sums_, run_sums_ + run * anchors * pitch, anchors * pitch);
    for (int anchor = 0; anchor < anchors; ++anchor) {
      const int row = loss_.row(anchor, kObjectness);
      std::copy_n(run_sums_ + anchor * pitch, map.channels, gradients.weights[level] + row * map.channels);
      gradients.biases[level][row] = run_sums_[anchor * pitch + map.channels];
    }
  }

  static void add(float* total, const float* part, int64_t count) {
    for_each_vector(0, count, [&](int64_t i, int lanes) YK_LAMBDA {
      store(total + i, load(total + i, lanes) + load(part + i, lanes), lanes);
    });
  }

  const HeadLoss& loss_;
  const Groups groups_;
  std::vector<Buffers> buffers_;
  Arena arena_;
  float *run_sums_, *blocks_;
  const float** cell_gradients_;
};

}  // namespace

void head_loss_forward(const HeadLoss& loss, const Tensor& balance, const Tensor& total, const Tensor& parts,
                       Stream stream) {
  build_targets(loss.matching, false, stream);
  Parts<double> sums[kMaxLevels] = {};
  score_all_matches(loss, sums);
  for (int level = 0; level < loss.matching.levels; ++level) {
    link_matches(loss, level);
    sums[level].objectness = score_all_cells(loss, level);
  }
  finish_loss(loss, sums, balance, total, parts);
}

int64_t head_loss_scratch_bytes(const HeadLoss& loss) { return Backward(loss, {}).scratch_bytes(); }

void head_loss_backward(const HeadLoss& loss, const Tensor& grad_loss, const Head& gradients,
                        const Tensor& scratch, Stream) {
  Backward(loss, scratch).run(*grad_loss.as<float>(), gradients);
}

}  // namespace yk::YK_ISA
