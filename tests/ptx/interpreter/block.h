// One thread block. Each instruction runs for all of its active threads before the next one starts.
#pragma once

#include <map>

#include "memory.h"

namespace ptx {

constexpr int kWarp = 32;

// What the driver passes to a kernel.
struct Launch {
  unsigned grid[3], threads, shared_bytes;
  std::vector<uint64_t> arguments;
  GlobalMemory global;
};

void run(const Program& program, const Launch& launch);

class Block {
 public:
  using Threads = std::vector<int>;

  // `registers` holds the special registers and constants already.
  Block(const Program& program, const Launch& launch, uint64_t* registers);
  void run();

  // Each value takes 64 bits. An instruction ignores those above the width of its type.
  uint64_t* row(int index) const { return registers_ + size_t{launch.threads} * index; }
  uint64_t* row(const Operand& operand) const {
    require(operand.rows.size() == 1, "unknown form: a vector for a scalar operand");
    return row(operand.rows[0]);
  }
  uint64_t address(const Operand& operand, int thread) const { return row(operand)[thread] + operand.offset; }

  // The threads that execute the current instruction, in order.
  const Threads& active() const { return *active_; }
  void require_all_threads() const {
    require(active().size() == launch.threads, "a barrier or collective instruction that some threads skip");
  }
  void jump(size_t target);

  const Program& program;
  const Launch& launch;
  SharedMemory shared;

 private:
  void park(size_t target, const Threads& threads);

  uint64_t* registers_;
  size_t next_ = 0;
  Threads running_, guarded_;
  const Threads* active_ = &running_;
  // After a branch, threads wait here by their next instruction. The earliest run first, so paths rejoin.
  std::map<size_t, Threads> parked_;
};

}  // namespace ptx
