// Moves, loads, stores, asynchronous copies and the exchanges within a warp.
#include <numeric>

#include "block.h"

namespace ptx {
namespace {

constexpr int kWidest = 16;  // bytes in one access

// `mov.b32 d, {a, b}` packs two halves, and `mov.b32 {a, b}, d` takes them apart.
Execute move(int bits) {
  return [bits](Block& block, const Instruction& in) {
    const auto &to = in.operands[0].rows, &from = in.operands[1].rows;
    const int to_bits = bits / to.size(), from_bits = bits / from.size();
    for (int thread : block.active()) {
      uint64_t value = 0;
      for (size_t part = 0; part < from.size(); ++part)
        value |= (block.row(from[part])[thread] & ~uint64_t{0} >> (64 - from_bits)) << part * from_bits;
      for (size_t part = 0; part < to.size(); ++part) block.row(to[part])[thread] = value >> part * to_bits;
    }
  };
}

struct Access {
  size_t count, size;  // elements, and bytes in each
  bool is_signed;

  size_t bytes() const { return count * size; }
  const std::vector<int>& rows(const Operand& operand) const {
    require(operand.rows.size() == count, "unknown form: a vector of another length");
    return operand.rows;
  }
};

using Transfer = void (*)(Block&, uint64_t address, size_t size, int thread, uint8_t* bytes);

Execute load(Access access, Transfer read) {
  return [=](Block& block, const Instruction& in) {
    const int unused = 64 - 8 * access.size;
    for (int thread : block.active()) {
      uint8_t bytes[kWidest], *next = bytes;
      read(block, block.address(in.operands[1], thread), access.bytes(), thread, bytes);
      for (int row : access.rows(in.operands[0])) {
        uint64_t value = 0;
        std::memcpy(&value, next, access.size), next += access.size;
        block.row(row)[thread] = access.is_signed ? static_cast<int64_t>(value << unused) >> unused : value;
      }
    }
  };
}

Execute store(Access access, Transfer write) {
  return [=](Block& block, const Instruction& in) {
    for (int thread : block.active()) {
      uint8_t bytes[kWidest], *next = bytes;
      for (int row : access.rows(in.operands[1]))
        std::memcpy(next, &block.row(row)[thread], access.size), next += access.size;
      write(block, block.address(in.operands[0], thread), access.bytes(), thread, bytes);
    }
  };
}

void read_parameter(Block& block, uint64_t index, size_t size, int, uint8_t* to) {
  require(static_cast<int>(size) <= block.program.parameters.at(index).size, "read past a parameter");
  std::memcpy(to, &block.launch.arguments[index], size);
}
void read_global(Block& block, uint64_t address, size_t size, int, uint8_t* to) {
  std::memcpy(to, block.launch.global.at(address, size), size);
}
void write_global(Block& block, uint64_t address, size_t size, int, uint8_t* from) {
  std::memcpy(block.launch.global.at(address, size), from, size);
}
void read_shared(Block& block, uint64_t address, size_t size, int thread, uint8_t* to) {
  block.shared.read(address, size, thread / kWarp, to);
}
void write_shared(Block& block, uint64_t address, size_t size, int thread, uint8_t* from) {
  block.shared.write(address, size, thread / kWarp, from);
}

void define_accesses(InstructionSet& set, const std::string& suffix, Access access) {
  set.define("ld.param" + suffix, 2, load(access, read_parameter));
  set.define("ld.global" + suffix, 2, load(access, read_global));
  set.define("st.global" + suffix, 2, store(access, write_global));
  for (const std::string space : {".shared", ".shared::cta"}) {
    set.define("ld" + space + suffix, 2, load(access, read_shared));
    set.define("st" + space + suffix, 2, store(access, write_shared));
  }
}

// `cp.async [to], [from], size, source size` fills what lies past the source size with zeros.
void copy(Block& block, const Instruction& in) {
  const size_t size = *block.row(in.operands[2]);
  require(size == 4 || size == 8 || size == kWidest, "unknown size of a copy");
  for (int thread : block.active()) {
    const uint32_t source_size = block.row(in.operands.back())[thread];
    require(source_size == 0 || source_size == size, "unknown form: a partial copy");
    uint8_t bytes[kWidest] = {};
    if (source_size) read_global(block, block.address(in.operands[1], thread), size, thread, bytes);
    block.shared.start_copy(block.address(in.operands[0], thread), size, thread / kWarp, bytes);
  }
}

// ldmatrix and stmatrix move 8x8 matrices of 16-bit elements, one per register. Lane 8m + r gives the address
// of row r of matrix m. Lane 4r + c holds the elements 2c and 2c + 1 of row r, or of column r if transposed.
Execute move_matrices(Access access, bool is_load, bool is_transposed) {
  return [=](Block& block, const Instruction& in) {
    block.require_all_threads();
    const Operand &registers = in.operands[!is_load], &addresses = in.operands[is_load];
    for (unsigned first = 0; first < block.launch.threads; first += kWarp) {
      uint16_t matrices[4][8][8];
      const auto transfer = [&](Transfer how) {
        for (size_t lane = 0; lane < 8 * access.count; ++lane)
          how(block, block.address(addresses, first + lane), kWidest, first,
              reinterpret_cast<uint8_t*>(matrices[lane / 8][lane % 8]));
      };
      if (is_load) transfer(read_shared);
      auto* matrix = matrices;
      for (int row : access.rows(registers)) {
        for (int lane = 0; lane < kWarp; ++lane) {
          const int line = lane / 4, place = lane % 4 * 2;
          uint16_t& low = is_transposed ? (*matrix)[place][line] : (*matrix)[line][place];
          uint16_t& high = is_transposed ? (*matrix)[place + 1][line] : (*matrix)[line][place + 1];
          uint64_t& value = block.row(row)[first + lane];
          if (is_load) {
            value = uint64_t{high} << 16 | low;
          } else {
            low = value, high = value >> 16;
          }
        }
        ++matrix;
      }
      if (!is_load) transfer(write_shared);
    }
  };
}

// Defines an instruction over whole warps: d = function(the warp's values of a, this lane, this thread's b).
template <class Function>
Execute across_warp(Function function) {
  return [=](Block& block, const Instruction& in) {
    block.require_all_threads();
    require(static_cast<uint32_t>(*block.row(in.operands.back())) == ~0u, "unknown form: a part of a warp");
    require(in.operands.size() < 5 || *block.row(in.operands[3]) == 31, "unknown form: a clamped shuffle");
    const uint64_t* source = block.row(in.operands[1]);
    const std::vector<uint64_t> values(source, source + block.launch.threads);
    uint64_t *result = block.row(in.operands[0]), *b = block.row(in.operands[2]);
    for (int thread : block.active())
      result[thread] = function(&values[thread - thread % kWarp], thread % kWarp, b[thread] % kWarp);
  };
}

}  // namespace

void define_data_movement(InstructionSet& set) {
  set.define("mov.pred", 2, move(64));
  for (const std::string type :
       {"b8", "s8", "u8", "b16", "s16", "u16", "b32", "s32", "u32", "f32", "b64", "u64"}) {
    const size_t size = std::stoi(type.substr(1)) / 8;
    set.define("mov." + type, 2, move(8 * size));
    for (size_t count = 1; count <= 4 && count * size <= kWidest; count *= 2)
      define_accesses(set, (count > 1 ? ".v" + std::to_string(count) : "") + "." + type,
                      {count, size, type[0] == 's'});
  }

  set.define("cp.async.ca.shared.global", 3, copy, 1);
  set.define("cp.async.cg.shared.global", 3, copy, 1);
  set.define("cp.async.commit_group", 0, [](Block& block, const Instruction&) {
    block.require_all_threads();
    block.shared.commit_copies();
  });
  set.define("cp.async.wait_group", 1, [](Block& block, const Instruction& in) {
    block.require_all_threads();
    block.shared.await_copies(*block.row(in.operands[0]));
  });

  for (size_t count : {1, 2, 4})
    for (bool is_transposed : {false, true}) {
      const std::string name = "matrix.sync.aligned.m8n8.x" + std::to_string(count) +
                               (is_transposed ? ".trans" : "") + ".shared.b16";
      set.define("ld" + name, 2, move_matrices({count, 4, false}, true, is_transposed));
      set.define("st" + name, 2, move_matrices({count, 4, false}, false, is_transposed));
    }

  using Warp = const uint64_t*;
  set.define("shfl.sync.bfly.b32", 5, across_warp([](Warp a, int lane, int b) { return a[lane ^ b]; }));
  set.define("shfl.sync.idx.b32", 5, across_warp([](Warp a, int, int b) { return a[b]; }));
  set.define("redux.sync.add.s32", 3,
             across_warp([](Warp a, int, int) { return std::accumulate(a, a + kWarp, uint64_t{0}); }));
}

}  // namespace ptx
