// mma and Hopper's wgmma, with float32 accumulators. Either multiplies 32 bytes along K: 16 halves or 8
// TF32s.
#include "block.h"
#include "formats.h"

namespace ptx {
namespace {

constexpr int kDepthBytes = 32, kWarpRows = 16, kGroupWarps = 4;

// A factor as [K][M or N], so that a row of the product is a sum of its rows.
class Factor {
 public:
  Factor(const FloatFormat& format, int width)
      : format_(format), size_(format.bits / 8), width_(width), values_(depth() * width) {}

  int depth() const { return kDepthBytes / size_; }
  const float* row(int k) const { return &values_[k * width_]; }

  // Each register holds 8 lines by 16 bytes, of which lane 4 * line + i has the i-th four. The registers go
  // through the lines first, and then along K.
  void read_registers(const Block& block, const Operand& operand, int first_thread) {
    const int tiles = width_ / 8, per_lane = 4 / size_;
    require(static_cast<int>(operand.rows.size()) == 2 * tiles, "unknown form: a fragment of another size");
    for (int index = 0; index < 2 * tiles; ++index)
      for (int lane = 0; lane < kWarp; ++lane)
        for (int part = 0; part < per_lane; ++part)
          set(index % tiles * 8 + lane / 4, (index / tiles * 4 + lane % 4) * per_lane + part,
              block.row(operand.rows[index])[first_thread + lane] >> part * format_.bits);
  }

  // See "Shared Memory Matrix Layout" in the PTX manual. Elements lie in 16-byte chunks, which run along K,
  // or along M or N if the factor is transposed. Swizzling permutes the chunks within each 128 bytes.
  void read_shared(Block& block, const Operand& operand, int warp_group, bool is_transposed) {
    const uint64_t descriptor = block.row(operand)[warp_group * kGroupWarps * kWarp];
    const auto field = [&](int bit) { return static_cast<uint32_t>(descriptor >> bit & 0x3fff) << 4; };
    const uint32_t start = field(0), leading = field(16), stride = field(32),
                   swizzle = 256 >> (descriptor >> 62);
    require(swizzle <= 128 && (descriptor >> 49 & 7) == 0, "unknown form: no swizzle, or a base offset");
    const int per_chunk = 16 / size_;
    for (int line = 0; line < width_; line += is_transposed ? per_chunk : 1)
      for (int k = 0; k < depth(); k += is_transposed ? 1 : per_chunk) {
        const uint32_t across = is_transposed ? k : line, along = (is_transposed ? line : k) * size_;
        uint32_t address = start + across / 8 * stride + across % 8 * swizzle;
        address += along / swizzle * leading + along % swizzle;
        address ^= (address >> 7 & (swizzle / 16 - 1)) << 4;
        uint64_t chunk[2];
        block.shared.read_for_product(address, sizeof chunk, warp_group, chunk);
        for (int i = 0; i < per_chunk; ++i)
          set(line + i * is_transposed, k + i * !is_transposed,
              chunk[i * size_ / 8] >> i * format_.bits % 64);
      }
  }

 private:
  void set(int line, int k, uint64_t bits) { values_[k * width_ + line] = format_.decode(bits); }

  const FloatFormat& format_;
  int size_, width_;
  std::vector<float> values_;
};

// One warp's 16 rows of the product, from `first_row` of A. For each 8 columns, lane 4r + c holds four
// values: columns 2c and 2c + 1 of row r, and the same of row r + 8.
void accumulate(Block& block, int first_thread, const Factor& a, int first_row, const Factor& b,
                const Operand& result, const Operand* addend) {
  const int columns = 2 * result.rows.size();
  for (int row = 0; row < kWarpRows; ++row) {
    float sums[256];
    std::fill_n(sums, columns, 0.f);
    for (int k = 0; k < a.depth(); ++k) {
      const float left = a.row(k)[first_row + row], *right = b.row(k);
      for (int column = 0; column < columns; ++column) sums[column] += left * right[column];
    }
    for (int column = 0; column < columns; ++column) {
      const int index = column / 8 * 4 + row / 8 * 2 + column % 2;
      const int thread = first_thread + row % 8 * 4 + column % 8 / 2;
      const float before = addend ? to_float(block.row(addend->rows[index])[thread]) : 0;
      block.row(result.rows[index])[thread] = from_float(before + sums[column]);
    }
  }
}

// mma d, a, b, c
Execute warp_product(const FloatFormat& format) {
  return [&format](Block& block, const Instruction& in) {
    block.require_all_threads();
    require(in.operands[0].rows.size() == 4 && in.operands[3].rows.size() == 4, "unknown accumulator");
    Factor a(format, kWarpRows), b(format, 8);
    for (unsigned first = 0; first < block.launch.threads; first += kWarp) {
      a.read_registers(block, in.operands[1], first);
      b.read_registers(block, in.operands[2], first);
      accumulate(block, first, a, 0, b, in.operands[0], &in.operands[3]);
    }
  };
}

// wgmma d, a, b, adds to d, sign of a, sign of b, a is transposed, b is transposed
// TF32 has neither of the last two, and an `a` in registers lacks its own.
Execute warp_group_product(const FloatFormat& format, int columns) {
  return [&format, columns](Block& block, const Instruction& in) {
    block.require_all_threads();
    const auto& operands = in.operands;
    const bool is_half = format.bits == 16, is_in_registers = operands[1].rows.size() > 1;
    const auto flag = [&](size_t index) { return *block.row(operands[index]); };
    require(operands.size() == 6u + is_half * (2 - is_in_registers) && flag(4) == 1 && flag(5) == 1 &&
                static_cast<int>(operands[0].rows.size()) == columns / 2,
            "unknown form of wgmma");
    Factor a(format, is_in_registers ? kWarpRows : kGroupWarps * kWarpRows), b(format, columns);
    for (unsigned warp = 0; warp < block.launch.threads / kWarp; ++warp) {
      if (warp % kGroupWarps == 0) {
        b.read_shared(block, operands[2], warp / kGroupWarps, is_half && flag(operands.size() - 1));
        if (!is_in_registers) a.read_shared(block, operands[1], warp / kGroupWarps, is_half && flag(6));
      }
      if (is_in_registers) a.read_registers(block, operands[1], warp * kWarp);
      const int first_row = is_in_registers ? 0 : warp % kGroupWarps * kWarpRows;
      accumulate(block, warp * kWarp, a, first_row, b, operands[0], flag(3) & 1 ? &operands[0] : nullptr);
    }
  };
}

}  // namespace

void define_tensor_cores(InstructionSet& set) {
  for (const FloatFormat* format : {&kF16, &kBf16, &kTf32}) {
    const std::string depth = "k" + std::to_string(8 * kDepthBytes / format->bits);
    const std::string types = ".f32." + format->name + "." + format->name;
    set.define("mma.sync.aligned.m16n8" + depth + ".row.col" + types + ".f32", 4, warp_product(*format));
    for (int columns = 8; columns <= 256; columns += 8)
      set.define("wgmma.mma_async.sync.aligned.m64n" + std::to_string(columns) + depth + types, 6,
                 warp_group_product(*format, columns), 2);
  }
  // Registers are read and written at once here. The scan in sass.py checks what ptxas does with them.
  set.define("wgmma.fence.sync.aligned", 0, [](Block&, const Instruction&) {});
  set.define("wgmma.commit_group.sync.aligned", 0,
             [](Block& block, const Instruction&) { block.shared.commit_products(); });
  set.define("wgmma.wait_group.sync.aligned", 1, [](Block& block, const Instruction& in) {
    block.shared.await_products(*block.row(in.operands[0]));
  });
}

}  // namespace ptx
