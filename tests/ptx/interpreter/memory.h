// Global and shared memory, with a check on every access.
#pragma once

#include <deque>

#include "program.h"

namespace ptx {

struct Allocation {
  uint64_t start, stop;
};

// A kernel may touch only the allocations that its pointer arguments point into.
class GlobalMemory {
 public:
  explicit GlobalMemory(std::vector<Allocation> allocations) : allocations_(std::move(allocations)) {}

  uint8_t* at(uint64_t address, size_t size) const {
    require(address % size == 0, "misaligned global access");
    for (const auto [start, stop] : allocations_)
      if (start <= address && address < stop && size <= stop - address)
        return reinterpret_cast<uint8_t*>(address);
    throw Fault("global access out of bounds");
  }

 private:
  std::vector<Allocation> allocations_;
};

// One block's shared memory. The interpreter runs all warps in lockstep, but a GPU does not. So each byte
// remembers which warps touched it since the last barrier, and an access that another order of warps would
// change is a fault. Unwritten bytes are 0xff, which is NaN in every floating-point format.
class SharedMemory {
 public:
  explicit SharedMemory(size_t size) : bytes_(size, 0xff), states_(size) {}

  void read(uint32_t address, size_t size, int warp, void* to) {
    for (State& state : touch(address, size)) {
      require(!(state.writers & ~bit(warp)), "shared read after another warp's write, with no barrier");
      state.readers |= bit(warp);
    }
    std::memcpy(to, byte(address), size);
  }

  void write(uint32_t address, size_t size, int warp, const void* from) {
    const States states = touch(address, size);
    const bool repeats = std::memcmp(byte(address), from, size) == 0;  // Triton lets warps store duplicates
    for (State& state : states) {
      check_write(state, repeats ? state.writers : 0, warp);
      state.writers |= bit(warp), state.stored_at = clock_;
    }
    std::memcpy(byte(address), from, size);
  }

  void barrier() { last_barrier_ = ++clock_; }
  void proxy_fence() { last_fence_ = ++clock_; }

  // cp.async. From its start until the wait for its group, the target must be left alone.
  void start_copy(uint32_t address, size_t size, int warp, const void* from) {
    const States states = touch(address, size, true);
    const bool repeats = std::memcmp(byte(address), from, size) == 0;
    for (State& state : states) {
      require(!state.copies || repeats, "two cp.async in flight write different values to one place");
      check_write(state, 0, warp);
      ++state.copies, state.stored_at = 0;
    }
    std::memcpy(byte(address), from, size);
    copies_.back().push_back({address, static_cast<uint32_t>(size), warp});
  }

  void commit_copies() { copies_.emplace_back(); }

  void await_copies(size_t groups_left) {
    for (; copies_.size() > groups_left + 1; copies_.pop_front())
      for (const auto [address, size, warp] : copies_.front())
        for (State& state : touch(address, size, true)) --state.copies, state.writers |= bit(warp);
  }

  // wgmma reads until the wait for its group, and through a *proxy* that needs a fence to see plain stores.
  void read_for_product(uint32_t address, size_t size, int warp_group, void* to) {
    for (State& state : touch(address, size)) {
      require(!state.writers, "wgmma reads after a write, with no barrier");
      require(state.stored_at < last_fence_, "wgmma reads after a store, with no proxy fence");
      ++state.products;
    }
    std::memcpy(to, byte(address), size);
    products_.back().push_back({address, static_cast<uint32_t>(size), warp_group});
  }

  void commit_products() { products_.emplace_back(); }

  void await_products(size_t groups_left) {
    for (; products_.size() > groups_left + 1; products_.pop_front())
      for (const auto [address, size, warp_group] : products_.front())
        for (State& state : touch(address, size)) --state.products, state.group_readers |= bit(warp_group);
  }

 private:
  struct State {
    uint32_t touched_at = 0, stored_at = 0;  // by `clock_`
    uint32_t readers = 0, writers = 0;       // a bit per warp
    uint8_t group_readers = 0;               // a bit per warp group, whose wgmma has finished reading
    uint8_t copies = 0;                      // in flight
    uint16_t products = 0;                   // in flight
  };

  struct States {
    State *first, *last;
    State* begin() const { return first; }
    State* end() const { return last; }
  };

  struct InFlight {
    uint32_t address, size;
    int owner;
  };

  static uint32_t bit(int index) { return 1u << index; }
  uint8_t* byte(uint32_t address) { return &bytes_[address - kSharedStart]; }

  States touch(uint32_t address, size_t size, bool is_copy = false) {
    require(address >= kSharedStart && address - kSharedStart + size <= bytes_.size(),
            "shared access out of bounds");
    require(address % size == 0, "misaligned shared access");
    State* first = &states_[address - kSharedStart];
    const States states{first, first + size};
    for (State& state : states) {
      require(is_copy || !state.copies, "access to the target of a cp.async that was not awaited");
      if (state.touched_at < last_barrier_) state.readers = state.writers = state.group_readers = 0;
      state.touched_at = clock_;
    }
    return states;
  }

  static void check_write(const State& state, uint32_t harmless_writers, int warp) {
    require(!state.products, "write to the operand of a wgmma in flight");
    require(!(state.readers & ~bit(warp)) && !(state.group_readers & ~bit(warp / 4)),
            "shared write after another warp's read, with no barrier");
    require(!(state.writers & ~harmless_writers & ~bit(warp)),
            "shared write after another warp's write, with no barrier");
  }

  std::vector<uint8_t> bytes_;
  std::vector<State> states_;
  uint32_t clock_ = 1, last_barrier_ = 1, last_fence_ = 1;
  std::deque<std::vector<InFlight>> copies_{1}, products_{1};  // by group; the last one is still open
};

}  // namespace ptx
