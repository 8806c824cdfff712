// Runs a grid one block after another, and defines branches and barriers.
#include "block.h"

#include <algorithm>
#include <iterator>
#include <numeric>

namespace ptx {

Block::Block(const Program& program, const Launch& launch, uint64_t* registers)
    : program(program), launch(launch), shared(launch.shared_bytes), registers_(registers) {
  Threads all(launch.threads);
  std::iota(all.begin(), all.end(), 0);
  park(0, all);
}

void Block::park(size_t target, const Threads& threads) {
  if (threads.empty()) return;
  Threads& waiting = parked_[target];
  const auto middle = waiting.insert(waiting.end(), threads.begin(), threads.end());
  std::inplace_merge(waiting.begin(), middle, waiting.end());
}

void Block::jump(size_t target) {
  Threads others;
  std::set_difference(running_.begin(), running_.end(), active().begin(), active().end(),
                      std::back_inserter(others));
  park(target, active());
  park(next_, others);
  running_.clear();
}

void Block::run() {
  for (;;) {
    if (running_.empty() || (!parked_.empty() && parked_.begin()->first == next_)) {
      park(next_, running_);
      std::tie(next_, running_) = *parked_.begin();
      parked_.erase(next_);
    }
    if (next_ == program.code.size()) return;
    const Instruction& instruction = program.code[next_++];
    active_ = &running_;
    if (instruction.guard >= 0) {
      guarded_.clear(), active_ = &guarded_;
      const uint64_t* guard = row(instruction.guard);
      for (int thread : running_)
        if ((guard[thread] & 1) != instruction.is_negated) guarded_.push_back(thread);
      if (guarded_.empty()) continue;
    }
    try {
      (*instruction.execute)(*this, instruction);
    } catch (const std::exception& error) {
      throw Fault(error.what() + (" in " + program.name + ", line " + std::to_string(instruction.line + 1) +
                                  ": " + program.lines[instruction.line]));
    }
  }
}

void run(const Program& program, const Launch& launch) {
  const size_t threads = launch.threads;
  std::vector<uint64_t> registers(program.rows * threads, ~uint64_t{0});  // NaN until they are written
  const auto fill = [&](int row, uint64_t value) { std::fill_n(&registers[row * threads], threads, value); };
  for (const auto [row, value] : program.constants) fill(row, value);
  for (int axis = 0; axis < 3; ++axis) fill(kGridX + axis, launch.grid[axis]);
  for (size_t thread = 0; thread < threads; ++thread)
    registers[kThread * threads + thread] = thread, registers[kLane * threads + thread] = thread % kWarp;

  for (unsigned z = 0; z < launch.grid[2]; ++z)
    for (unsigned y = 0; y < launch.grid[1]; ++y)
      for (unsigned x = 0; x < launch.grid[0]; ++x) {
        fill(kBlockX, x), fill(kBlockY, y), fill(kBlockZ, z);
        Block(program, launch, registers.data()).run();
      }
}

void define_control_flow(InstructionSet& set) {
  for (const char* opcode : {"bra", "bra.uni"})
    set.define(opcode, 1,
               [](Block& block, const Instruction& in) { block.jump(*block.row(in.operands[0])); });
  set.define("ret", 0, [](Block& block, const Instruction&) { block.jump(block.program.code.size()); });
  set.define("bar.sync", 1, [](Block& block, const Instruction&) {
    block.require_all_threads();
    block.shared.barrier();
  });
  set.define("bar.warp.sync", 1, [](Block&, const Instruction&) {});  // a warp is in lockstep anyway
  set.define("fence.proxy.async.shared::cta", 0,
             [](Block& block, const Instruction&) { block.shared.proxy_fence(); });
}

}  // namespace ptx
