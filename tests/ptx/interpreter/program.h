// A kernel's PTX, parsed.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

namespace ptx {

// The kernel broke a rule, or used something that the interpreter does not know.
using Fault = std::runtime_error;

inline void require(bool condition, const char* problem) {
  if (!condition) throw Fault(problem);
}

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Registers, special registers and constants are all *rows* of the register file, with a value per thread.
struct Operand {
  std::vector<int> rows;  // one, or those of a vector {a, b} or a pair a|b
  int64_t offset = 0;     // of an address [a + offset]
};

class Block;
struct Instruction;
using Execute = std::function<void(Block&, const Instruction&)>;

struct Instruction {
  const Execute* execute;
  std::vector<Operand> operands;
  int guard = -1;  // the row of its predicate
  bool is_negated = false;
  int line;
};

// Keyed by the whole opcode, such as "cvt.rn.f16.f32", so that no modifier can be overlooked.
struct InstructionSet {
  struct Definition {
    size_t fewest_operands, most_operands;
    Execute execute;
  };
  std::unordered_map<std::string, Definition> definitions;

  void define(const std::string& opcode, size_t operands, Execute execute, size_t optional_operands = 0) {
    definitions[opcode] = {operands, operands + optional_operands, std::move(execute)};
  }
};

void define_arithmetic(InstructionSet& set);
void define_control_flow(InstructionSet& set);
void define_data_movement(InstructionSet& set);
void define_tensor_cores(InstructionSet& set);

// The first rows.
enum Special { kThread, kLane, kBlockX, kBlockY, kBlockZ, kGridX, kGridY, kGridZ, kSpecials };

constexpr uint32_t kSharedStart = 1024;  // as on a GPU, which reserves the first kilobyte

struct Parameter {
  int size;
  bool is_pointer;
};

struct Program {
  explicit Program(const std::string& text);

  std::string name;
  std::vector<std::string> lines;
  std::vector<Parameter> parameters;
  std::vector<Instruction> code;
  int rows = kSpecials;
  // By row. A label is its index in `code`, and a parameter's name is its index in `parameters`.
  std::unordered_map<int, uint64_t> constants;
};

}  // namespace ptx
