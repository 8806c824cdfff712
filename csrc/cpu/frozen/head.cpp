// A head's convolutions and its decode in one, for all rows or for those whose objectness passes. A task owns
// some rows of one anchor: it writes their logits where the decoded values go, and decodes them in the cache.
#include <memory>

#include "cpu/activation.h"
#include "cpu/layout.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

constexpr int kTaskRows = 800;

// Some pixels, as a map that is one row high.
Tensor pixels_at(void* data, int64_t count, int64_t channels, Dtype dtype = Dtype::float32) {
  return {data, dtype, 4, {1, channels, 1, count}, {count * channels, 1, count * channels, channels}};
}

void apply(const Linear& linear, const Tensor& features, const Tensor& out) {
  convolve({{features, {}, 1}}, linear.packed, {{1, 1}, {1, 1}, {0, 0}}, linear.algorithm,
           {{out, {{}, linear.bias}}});
}

// The decode op's own formula, so that decoding the logits gives the same bits.
void take_sigmoids(float* values, int64_t count) {
  for_each_vector(0, count, [&](int64_t i, int lanes) YK_LAMBDA {
    store(values + i, sigmoid(load(values + i, lanes)), lanes);
  });
}

// The numbering of the head's rows. Its levels have shapes but no data.
Predictions layout_of(const FrozenHead& head) {
  std::vector<Tensor> logits;
  for (const auto& [features, anchors, objectness, copy] : head.levels) {
    const int64_t count = anchors.size(), channels = anchors[0].bias.shape[0];
    logits.push_back({nullptr,
                      Dtype::float32,
                      5,
                      {features.shape[0], count, features.shape[2], features.shape[3], channels}});
  }
  return {logits, head.anchors, head.strides, head.classic};
}

struct Task {
  int64_t image;
  int anchor;
  int first, count;  // in the output
  const int* rows;   // or null, where every row is in its own place
};

void predict_rows(const Predictions& layout, int index, const FrozenLevel& head, const Task& task, float* to,
                  const Writer& logits) {
  const Level& level = layout.at[index];
  const int64_t inputs = head.features.shape[1], channels = layout.channels;
  const int64_t bytes = inputs * head.features.element_bytes();  // of a cell
  char* const image = narrowed(head.features, 0, task.image, 1).as<char>();
  auto cell = [&](int i) { return (task.rows ? task.rows[i] : task.first + i) - level.row(task.anchor, 0); };

  std::unique_ptr<char[]> gathered(task.rows ? new char[task.count * bytes] : nullptr);
  for (int i = 0; task.rows && i < task.count; ++i)
    std::copy_n(image + cell(i) * bytes, bytes, &gathered[i * bytes]);
  apply(head.anchors[task.anchor],
        pixels_at(task.rows ? gathered.get() : image + cell(0) * bytes, task.count, inputs,
                  head.features.dtype),
        pixels_at(to, task.count, channels));
  if (head.logits) {
    logits.copy(head.logits.as<float>() + level.packed_row(task.image, task.anchor, cell(0)) * channels, to,
                task.count * channels * sizeof(float));
    logits.finish();
  }

  for_each_vector(0, task.count, [&](int64_t first, int count) {
    float* const rows = to + first * channels;
    Vector x{}, y{};
    for (int lane = 0; lane < count; ++lane)
      x[lane] = cell(first + lane) % level.width, y[lane] = cell(first + lane) / level.width;
    Box<Vector> box;
    for (int i = 0; i < 4; ++i) box.at[i] = load_strided(rows + i, channels, count);
    take_sigmoids(rows, count * channels);
    box = layout.in_pixels(box, index, task.anchor, x, y);
    for (int i = 0; i < 4; ++i) store_strided(rows + i, channels, box.at[i], count);
  });
}

}  // namespace

void screen(const FrozenHead& head, float threshold, const Tensor& rows, const Tensor& counts) {
  const Predictions layout = layout_of(head);
  std::vector<float> objectness;
  for (int64_t image = 0; image < layout.images; ++image) {
    int* const passed = rows.as<int>() + image * rows.stride[0];
    int count = 0;
    for (int index = 0; index < layout.levels; ++index) {
      const Tensor& features = head.levels[index].features;
      const int64_t cells = layout.at[index].cells, anchors = layout.at[index].anchors,
                    inputs = features.shape[1];
      objectness.resize(cells * anchors);
      apply(head.levels[index].objectness,
            pixels_at(narrowed(features, 0, image, 1).data, cells, inputs, features.dtype),
            pixels_at(objectness.data(), cells, anchors));
      take_sigmoids(objectness.data(), cells * anchors);
      for (int anchor = 0, row = layout.at[index].first_row; anchor < anchors; ++anchor) {
        for (int cell = 0; cell < cells; ++cell, ++row) {
          passed[count] = row;
          count += objectness[cell * anchors + anchor] > threshold;
        }
      }
    }
    counts.as<int>()[image] = count;
  }
}

void predict(const FrozenHead& head, const Tensor& rows, const Tensor& counts, const Tensor& decoded) {
  const Predictions layout = layout_of(head);
  auto row_at = [&](int64_t image, int64_t row) {
    return decoded.as<float>() + image * decoded.stride[0] + row * layout.channels;
  };
  prefer_huge_pages(decoded);
  for (int index = 0; index < layout.levels; ++index) {
    const Level& level = layout.at[index];
    std::vector<Task> tasks;
    const int threads = threads_for(level.values.elements());
    const int64_t threads_per_image = ceil_div(threads, layout.images),
                  parts = ceil_div(level.cells, kTaskRows * threads_per_image) * threads_per_image;
    int64_t total = 0;
    for (int64_t image = 0; image < layout.images; ++image) {
      const int* const listed = rows ? rows.as<int>() + image * rows.stride[0] : nullptr;
      auto position = [&](int row) -> int {
        return listed ? std::lower_bound(listed, listed + counts.as<int>()[image], row) - listed : row;
      };
      // The anchors of a part of the map are neighbours, as they read the same features.
      for (int64_t part = 0; part < parts; ++part) {
        for (int anchor = 0; anchor < level.anchors; ++anchor) {
          const int first = position(level.row(anchor, level.cells * part / parts)),
                    count = position(level.row(anchor, level.cells * (part + 1) / parts)) - first;
          if (count > 0) tasks.push_back({image, anchor, first, count, listed ? listed + first : nullptr});
          total += count;
        }
      }
    }
    const Writer logits(head.levels[index].logits, kLanes);
    parallel_for(tasks.size(), threads_for(total * layout.channels), [&](int64_t task) {
      predict_rows(layout, index, head.levels[index], tasks[task],
                   row_at(tasks[task].image, tasks[task].first), logits);
    });
  }
  for (int64_t image = 0; rows && image < layout.images; ++image)
    std::fill(row_at(image, counts.as<int>()[image]), row_at(image, decoded.shape[1]), 0.0f);
}

}  // namespace yk::YK_ISA
