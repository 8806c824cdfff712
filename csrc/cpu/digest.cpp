// A keyed hash of some tensors' bits, at the speed of reading them. It tells whether a weight has changed.
//
// Each block is hashed with NH, the function inside UMAC (RFC 4418): the sum of (x + k) * (y + l) over pairs
// of 32-bit words x and y, with random keys k and l. Two different blocks get one sum with a probability of
// at most 2^-32, whatever their contents, and we take two sums with independent keys.
#include <cstring>
#include <random>

#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace yk::YK_ISA {
namespace {

constexpr int kPairs = 256;
constexpr int64_t kBlockBytes = 2 * kPairs * sizeof(uint32_t), kTaskBytes = 64 * kBlockBytes;
constexpr int kSums = std::tuple_size_v<Digest>;

struct Keys {
  alignas(64) uint32_t at[kSums][2][kPairs];

  Keys() {
    std::random_device entropy;
    std::seed_seq seed{entropy(), entropy(), entropy(), entropy()};
    std::mt19937 generator(seed);
    for (auto& pair : at) {
      for (auto& keys : pair) std::generate_n(keys, kPairs, std::ref(generator));
    }
  }
};

// A bijection that spreads each bit over all the others. The constants are SplitMix64's.
uint64_t scrambled(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

void append(Digest& digest, const Digest& next) {
  for (int sum = 0; sum < kSums; ++sum) digest[sum] = scrambled(digest[sum] + next[sum]);
}

Digest hash_block(const char* block, const Keys& keys) {
  uint64_t first = 0, second = 0;
  for (int i = 0; i < kPairs; ++i) {
    uint32_t x, y;
    memcpy(&x, block + sizeof x * i, sizeof x);
    memcpy(&y, block + sizeof y * (kPairs + i), sizeof y);
    first += uint64_t{x + keys.at[0][0][i]} * uint64_t{y + keys.at[0][1][i]};
    second += uint64_t{x + keys.at[1][0][i]} * uint64_t{y + keys.at[1][1][i]};
  }
  return {first, second};
}

struct Task {
  const char* data;
  int64_t bytes;
  Digest digest;
};

void run(Task& task, const Keys& keys) {
  Digest digest{};
  int64_t done = 0;
  for (; done + kBlockBytes <= task.bytes; done += kBlockBytes) {
    // The processor's own prefetcher does not follow a block's two halves, which would halve the speed.
    for (int line = 0; line < kBlockBytes; line += 64) prefetch(task.data + done + 2 * kBlockBytes + line);
    append(digest, hash_block(task.data + done, keys));
  }
  if (done < task.bytes) {
    char padded[kBlockBytes] = {};
    memcpy(padded, task.data + done, task.bytes - done);
    append(digest, hash_block(padded, keys));
  }
  task.digest = digest;
}

}  // namespace

Digest hash_tensors(const std::vector<Tensor>& tensors) {
  static const Keys keys;
  std::vector<Task> tasks;
  int64_t total = 0;
  for (const Tensor& tensor : tensors) {
    for (int64_t start = 0; start < tensor.bytes(); start += kTaskBytes)
      tasks.push_back({tensor.as<char>() + start, std::min(kTaskBytes, tensor.bytes() - start), {}});
    total += tensor.bytes();
  }
  parallel_for(tasks.size(), threads_for(total / 32), [&](int64_t task) { run(tasks[task], keys); });
  Digest digest{};
  for (const Task& task : tasks) append(digest, task.digest);
  return digest;
}

}  // namespace yk::YK_ISA
