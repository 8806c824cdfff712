// The instructions in which each thread computes from its own registers.
#include <cmath>

#include "block.h"
#include "formats.h"

namespace ptx {
namespace {

using Bits = uint64_t;
using Exact = __int128;

struct IntegerType {
  char kind;  // 's', 'u', or 'b' for untyped bits
  int bits;

  std::string name() const { return kind + std::to_string(bits); }
  Exact operator()(Bits value) const {
    const int unused = 64 - bits;
    if (kind == 's') return static_cast<int64_t>(value << unused) >> unused;
    return value << unused >> unused;
  }
};

template <size_t... kSources, class Function>
Execute for_each_thread(Function function, std::index_sequence<kSources...>) {
  return [function](Block& block, const Instruction& in) {
    Bits* result = block.row(in.operands[0]);
    const Bits* sources[] = {block.row(in.operands[1 + kSources])...};
    for (int thread : block.active()) result[thread] = function(sources[kSources][thread]...);
  };
}

// Defines `opcode d, a, ...` as d = function(a, ...).
template <size_t kSources, class Function>
void define(InstructionSet& set, const std::string& opcode, Function function) {
  set.define(opcode, 1 + kSources, for_each_thread(function, std::make_index_sequence<kSources>()));
}

// A comparison is the set of outcomes for which it holds.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
const std::pair<std::string, int> kComparisons[] = {{"lt", kLess},    {"le", kLess | kEqual},
                                                    {"eq", kEqual},   {"ne", kLess | kGreater},
                                                    {"gt", kGreater}, {"ge", kGreater | kEqual}};

template <class Number>
bool holds(int comparison, Number a, Number b) {
  return comparison & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered);
}

void define_selection(InstructionSet& set, const std::string& type) {
  define<3>(set, "selp." + type, [](Bits a, Bits b, Bits condition) { return condition & 1 ? a : b; });
}

void define_logic(InstructionSet& set, const std::string& type) {
  define<2>(set, "and." + type, [](Bits a, Bits b) { return a & b; });
  define<2>(set, "or." + type, [](Bits a, Bits b) { return a | b; });
  define<2>(set, "xor." + type, [](Bits a, Bits b) { return a ^ b; });
  define<1>(set, "not." + type, [](Bits a) { return ~a; });
}

void define_integer(InstructionSet& set, IntegerType type) {
  const std::string name = type.name();
  const auto count = [type](Bits shift) { return std::min<uint32_t>(shift, type.bits); };
  define_selection(set, name);
  define<2>(set, "shr." + name, [=](Bits a, Bits shift) { return type(a) >> count(shift); });
  for (const auto& [comparison, outcomes] : kComparisons)
    define<2>(set, "setp." + comparison + "." + name,
              [type, outcomes = outcomes](Bits a, Bits b) { return holds(outcomes, type(a), type(b)); });
  if (type.kind == 'b') {
    define<2>(set, "shl." + name,
              [=](Bits a, Bits shift) { return count(shift) < 64 ? a << count(shift) : 0; });
    return define_logic(set, name);
  }
  const auto product = [type](Bits a, Bits b) { return static_cast<unsigned __int128>(type(a)) * type(b); };
  define<2>(set, "add." + name, [](Bits a, Bits b) { return a + b; });
  define<2>(set, "sub." + name, [](Bits a, Bits b) { return a - b; });
  define<1>(set, "neg." + name, [](Bits a) { return -a; });
  define<2>(set, "mul.lo." + name, [](Bits a, Bits b) { return a * b; });
  define<3>(set, "mad.lo." + name, [](Bits a, Bits b, Bits c) { return a * b + c; });
  define<2>(set, "mul.hi." + name, [=](Bits a, Bits b) { return product(a, b) >> type.bits; });
  define<2>(set, "mul.wide." + name, product);
  define<3>(set, "mad.wide." + name, [=](Bits a, Bits b, Bits c) { return product(a, b) + c; });
  define<2>(set, "min." + name, [=](Bits a, Bits b) { return std::min(type(a), type(b)); });
  define<2>(set, "max." + name, [=](Bits a, Bits b) { return std::max(type(a), type(b)); });
  // A GPU does not trap on a division by zero, and the result is unspecified.
  define<2>(set, "div." + name, [=](Bits a, Bits b) { return type(b) ? type(a) / type(b) : -1; });
  define<2>(set, "rem." + name, [=](Bits a, Bits b) { return type(b) ? type(a) % type(b) : -1; });
  define<3>(set, "bfe." + name, [=](Bits a, Bits start, Bits length) -> Bits {
    require(length > 0 && start < 64 && start + length <= Bits(type.bits),
            "unknown form: a field past the end");
    return IntegerType{type.kind, static_cast<int>(length)}(a >> start);
  });
  define<1>(set, "cvt.rn.f32." + name, [=](Bits a) { return from_float(static_cast<float>(type(a))); });
}

void define_bit_shuffles(InstructionSet& set) {
  const auto joined = [](Bits low, Bits high) { return high << 32 | (low & 0xffffffff); };
  define<3>(set, "shf.l.wrap.b32", [=](Bits a, Bits b, Bits by) { return joined(a, b) << by % 32 >> 32; });
  define<3>(set, "shf.r.wrap.b32", [=](Bits a, Bits b, Bits by) { return joined(a, b) >> by % 32; });
  define<3>(set, "prmt.b32", [=](Bits a, Bits b, Bits selectors) {
    Bits result = 0;
    for (int place = 0; place < 4; ++place, selectors >>= 4) {
      const Bits byte = joined(a, b) >> 8 * (selectors & 7) & 0xff;
      result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * place;  // bit 3 spreads the byte's sign
    }
    return result;
  });
}

float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.f, value) : value;
}

// Each opcode is defined both as it is and with `.ftz`, which flushes subnormal values to zero.
template <size_t kSources, class Function>
void define_float(InstructionSet& set, std::initializer_list<std::string> opcodes, Function function) {
  for (const std::string& opcode : opcodes) {
    define<kSources>(set, opcode + ".f32",
                     [=](auto... bits) { return from_float(function(to_float(bits)...)); });
    define<kSources>(set, opcode + ".ftz.f32",
                     [=](auto... bits) { return from_float(flushed(function(flushed(to_float(bits))...))); });
  }
}

// Approximate instructions give the exact result, rounded, which is within their documented error.
void define_float32(InstructionSet& set) {
  define_selection(set, "f32");
  define_float<2>(set, {"add", "add.rn"}, [](float a, float b) { return a + b; });
  define_float<2>(set, {"sub", "sub.rn"}, [](float a, float b) { return a - b; });
  define_float<2>(set, {"mul", "mul.rn"}, [](float a, float b) { return a * b; });
  define_float<2>(set, {"div.full", "div.rn"}, [](float a, float b) { return a / b; });
  define_float<3>(set, {"fma.rn"}, [](float a, float b, float c) { return std::fma(a, b, c); });
  define_float<2>(set, {"min"}, [](float a, float b) { return std::fmin(a, b); });
  define_float<2>(set, {"max"}, [](float a, float b) { return std::fmax(a, b); });
  define_float<2>(set, {"copysign"}, [](float a, float b) { return std::copysign(b, a); });
  define_float<1>(set, {"neg"}, [](float a) { return -a; });
  define_float<1>(set, {"abs"}, [](float a) { return std::fabs(a); });
  define_float<1>(set, {"ex2.approx"}, [](float a) { return std::exp2(a); });
  define_float<1>(set, {"sqrt.approx"}, [](float a) { return std::sqrt(a); });
  define_float<1>(set, {"rsqrt.approx"}, [](float a) { return 1 / std::sqrt(double{a}); });
  define<1>(set, "cvt.rna.tf32.f32",
            [](Bits a) { return std::isnan(to_float(a)) ? 0x7fffe000 : (a + 0x1000) & 0xffffe000; });
}

// The forms for a pair of halves, such as `setp.lt.f16x2 p|q, a, b`, have two results.
void define_comparison(InstructionSet& set, const std::string& comparison, int outcomes, FloatFormat format) {
  const Execute execute = [=](Block& block, const Instruction& in) {
    const Bits *a = block.row(in.operands[1]), *b = block.row(in.operands[2]);
    int shift = 0;
    for (int result : in.operands[0].rows) {
      require(shift == 0 || format.bits == 16, "unknown form: a second result");
      for (int thread : block.active())
        block.row(result)[thread] =
            holds(outcomes, format.decode(a[thread] >> shift), format.decode(b[thread] >> shift));
      shift += 16;
    }
  };
  set.define("setp." + comparison + "." + format.name, 3, execute);
  if (format.bits == 16) set.define("setp." + comparison + "." + format.name + "x2", 3, execute);
}

}  // namespace

void define_arithmetic(InstructionSet& set) {
  std::vector<IntegerType> numbers;
  for (int bits : {8, 16, 32, 64})
    for (char kind : {'b', 's', 'u'}) {
      if (bits > 8) define_integer(set, {kind, bits});
      if (kind != 'b') numbers.push_back({kind, bits});
    }
  for (IntegerType to : numbers)
    for (IntegerType from : numbers)
      define<1>(set, "cvt." + to.name() + "." + from.name(), [=](Bits a) { return to(from(a)); });
  define_logic(set, "pred");
  define_bit_shuffles(set);
  define_float32(set);

  for (const FloatFormat& format : {kF32, kF16, kBf16}) {
    define_comparison(set, "nan", kUnordered, format);
    define_comparison(set, "num", kLess | kEqual | kGreater, format);
    for (const auto& [comparison, outcomes] : kComparisons) {
      define_comparison(set, comparison, outcomes, format);
      define_comparison(set, comparison + "u", outcomes | kUnordered, format);
    }
  }
  for (const FloatFormat& half : {kF16, kBf16}) {
    const auto narrow = [encode = half.encode](Bits a) { return encode(to_float(a)); };
    define<1>(set, "cvt.f32." + half.name, [decode = half.decode](Bits a) { return from_float(decode(a)); });
    define<1>(set, "cvt.rn." + half.name + ".f32", narrow);
    define<2>(set, "cvt.rn." + half.name + "x2.f32",
              [=](Bits a, Bits b) { return narrow(a) << 16 | narrow(b); });
  }
}

}  // namespace ptx
