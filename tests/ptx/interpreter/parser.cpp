// Reads the PTX that Triton emits: one kernel, with no statement across lines.
#include <sstream>

#include "program.h"

namespace ptx {
namespace {

const InstructionSet& instruction_set() {
  static const InstructionSet set = [] {
    InstructionSet set;
    define_arithmetic(set);
    define_control_flow(set);
    define_data_movement(set);
    define_tensor_cores(set);
    return set;
  }();
  return set;
}

// Words and single punctuation marks, up to a comment.
std::vector<std::string> tokens_of(const std::string& line) {
  std::vector<std::string> tokens;
  const std::string code = line.substr(0, line.find("//"));
  for (size_t at = 0; (at = code.find_first_not_of(" \t,", at)) != code.npos; at += tokens.back().size()) {
    const size_t end = std::min(code.size(), code.find_first_of(" \t,;@!|+{}[]()", at));
    tokens.push_back(code.substr(at, std::max<size_t>(1, end - at)));
  }
  return tokens;
}

class Parser {
 public:
  explicit Parser(Program& program) : program_(program) {
    int row = 0;
    for (const char* name :
         {"%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z"})
      rows_[name] = row++;
    define_constant("global_smem", kSharedStart);
  }

  void read(const std::string& line) {
    tokens_ = tokens_of(line), next_ = 0;
    while (next_ < tokens_.size()) {
      if (peek()[0] == '.') {
        directive();
      } else if (peek().back() == ':') {
        const std::string label = take();
        define_constant(label.substr(0, label.size() - 1), program_.code.size());
      } else if (!accept("{") && !accept("}") && !accept(")")) {
        instruction();
      }
    }
  }

  void finish() {
    for (const auto& [name, row] : rows_)
      if (name[0] == '$' && !program_.constants.count(row)) throw Fault("unknown label " + name);
  }

 private:
  const std::string& peek() const {
    require(next_ < tokens_.size(), "unfinished statement");
    return tokens_[next_];
  }
  std::string take() { return peek(), tokens_[next_++]; }
  bool accept(const char* token) { return peek() == token && ++next_; }

  int declare(const std::string& name) {
    const auto [entry, is_new] = rows_.try_emplace(name, program_.rows);
    program_.rows += is_new;
    return entry->second;
  }

  int define_constant(const std::string& name, uint64_t value) {
    const int row = declare(name);
    program_.constants[row] = value;
    return row;
  }

  void directive() {
    const std::string kind = take();
    if (kind == ".reg") return take(), registers();
    if (kind == ".visible") {
      require(program_.name.empty() && accept(".entry"), "unknown function: only one kernel is allowed");
      program_.name = take();
    } else if (kind == ".param") {
      const std::string type = take();
      define_constant(tokens_.back(), program_.parameters.size());
      program_.parameters.push_back({(std::stoi(type.substr(2)) + 7) / 8, accept(".ptr")});
    } else if (kind == ".extern") {
      require(accept(".shared"), "unknown external symbol");
    } else if (std::string(".version .target .address_size .reqntid .maxnreg .loc .file .pragma .global ")
                   .find(kind + " ") == std::string::npos) {
      throw Fault("unknown directive");
    }
    next_ = tokens_.size();
  }

  // Either single names, or a family such as %r<536>.
  void registers() {
    while (!accept(";")) {
      const std::string name = take();
      const size_t bracket = name.find('<');
      if (bracket == name.npos) {
        declare(name);
      } else {
        for (int index = std::stoi(name.substr(bracket + 1)); index--;)
          declare(name.substr(0, bracket) + std::to_string(index));
      }
    }
  }

  static uint64_t number(const std::string& word) {
    const bool is_float = word.size() > 2 && word[0] == '0' && word[1] == 'f';
    size_t length;
    const uint64_t value =
        is_float ? std::stoull(word.substr(2), &length, 16) : std::stoull(word, &length, 0);
    require(length + 2 * is_float + (word.back() == 'U') == word.size(), "unknown kind of number");
    return value;
  }

  int row() {
    const std::string word = take();
    if (const auto known = rows_.find(word); known != rows_.end()) return known->second;
    if (word[0] == '$' || word == "_") return declare(word);  // a later label, or a discarded result
    require(word[0] == '-' || std::isdigit(word[0]), "unknown operand");
    return define_constant(word, number(word));
  }

  Operand operand() {
    Operand result;
    if (accept("{")) {
      while (!accept("}")) result.rows.push_back(row());
    } else if (accept("[")) {
      result.rows.push_back(row());
      while (accept("+")) result.offset += number(take());
      require(accept("]"), "unknown kind of address");
    } else {
      do result.rows.push_back(row());
      while (accept("|"));
    }
    return result;
  }

  void instruction() {
    Instruction result;
    result.line = program_.lines.size() - 1;
    if (accept("@")) result.is_negated = accept("!"), result.guard = row();
    const auto& definitions = instruction_set().definitions;
    const auto entry = definitions.find(take());
    require(entry != definitions.end(), "unknown instruction");
    while (!accept(";")) result.operands.push_back(operand());
    const auto& [fewest, most, execute] = entry->second;
    require(fewest <= result.operands.size() && result.operands.size() <= most, "unknown number of operands");
    result.execute = &execute;
    program_.code.push_back(std::move(result));
  }

  Program& program_;
  std::unordered_map<std::string, int> rows_;
  std::vector<std::string> tokens_;
  size_t next_ = 0;
};

}  // namespace

Program::Program(const std::string& text) {
  Parser parser(*this);
  std::istringstream stream(text.substr(0, text.find(".section")));  // the sections hold debugging data
  for (std::string line; std::getline(stream, line);) {
    lines.push_back(line);
    try {
      parser.read(line);
    } catch (const std::exception& error) {
      throw Fault(error.what() + (" in line " + std::to_string(lines.size()) + ": " + line));
    }
  }
  parser.finish();
}

}  // namespace ptx
