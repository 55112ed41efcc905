// Reads the PTX that NVRTC writes. An instruction that is not known is an error only once a thread reaches it.
#include <cctype>
#include <cfenv>
#include <cstring>
#include <list>
#include <stdexcept>

#include "memory.h"
#include "ptx.h"

namespace {

using std::string;

const std::map<string, Type> TYPES = {
    {"pred", {UNSIGNED, 1}}, {"b8", {UNSIGNED, 8}},   {"b16", {UNSIGNED, 16}}, {"b32", {UNSIGNED, 32}},
    {"b64", {UNSIGNED, 64}}, {"u8", {UNSIGNED, 8}},   {"u16", {UNSIGNED, 16}}, {"u32", {UNSIGNED, 32}},
    {"u64", {UNSIGNED, 64}}, {"s8", {SIGNED, 8}},     {"s16", {SIGNED, 16}},   {"s32", {SIGNED, 32}},
    {"s64", {SIGNED, 64}},   {"f16", {FLOAT, 16}},    {"f32", {FLOAT, 32}},    {"f64", {FLOAT, 64}},
    {"bf16", {BFLOAT, 16}},
};
const std::map<string, Space> SPACES = {
    {"global", GLOBAL}, {"const", GLOBAL}, {"shared", SHARED}, {"local", PRIVATE}, {"param", PRIVATE},
};
const std::map<string, int> ROUNDINGS = {
    {"rn", FE_TONEAREST}, {"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD},
};
const std::map<string, int> COMPARISONS = {
    {"eq", EQUAL}, {"ne", LESS | GREATER}, {"lt", LESS}, {"le", LESS | EQUAL}, {"gt", GREATER},
    {"ge", GREATER | EQUAL}, {"lo", LESS}, {"ls", LESS | EQUAL}, {"hi", GREATER}, {"hs", GREATER | EQUAL},
    {"num", LESS | EQUAL | GREATER}, {"nan", UNORDERED},
};

struct Variable {
  string space, name;
  Type type;
  int size = 0;  // in bytes; 0 for dynamic shared memory
};

class Parser {
 public:
  explicit Parser(const char* text) : next_(text) {
    const std::pair<string, int> indices[] = {
        {"%tid.", THREAD_INDEX}, {"%ntid.", BLOCK_SIZE}, {"%ctaid.", BLOCK_INDEX}, {"%nctaid.", GRID_SIZE}};
    for (const auto& [name, slot] : indices) {
      for (int axis = 0; axis < 3; ++axis) names()[name + "xyz"[axis]] = {slot + axis};
    }
    names().insert({{"%laneid", {LANE}}, {"_", {SINK}}, {"WARP_SZ", {ZERO, 32}}});
    take();
  }

  Module* module() {
    while (!token_.empty()) {
      if (accept(".version") || accept(".target") || accept(".address_size")) take();
      else if (accept(".visible") || accept(".weak") || accept(".extern")) continue;
      else if (accept(".entry") || accept(".func")) function();
      else declaration();
    }
    return module_;
  }

 private:
  static bool is_in_word(char c) { return std::isalnum(c) || (c && std::strchr("_$%.", c)); }

  // Returns the current token, which is a word or one other character, and moves on.
  string take() {
    while (std::isspace(*next_) || !std::strncmp(next_, "//", 2)) next_ += *next_ == '/' ? std::strcspn(next_, "\n") : 1;
    const char* start = next_;
    while (is_in_word(*next_)) ++next_;
    if (next_ == start && *next_) ++next_;
    if (next_ == start && token_.empty()) throw std::runtime_error("the PTX ends too early");
    string taken(start, next_);
    taken.swap(token_);
    return taken;
  }

  bool accept(const char* token) { return token_ == token && (take(), true); }

  void expect(const char* token) {
    if (!accept(token)) throw std::runtime_error("PTX has " + token_ + " in place of " + token);
  }

  u64 literal() {
    if (accept("-")) return -literal();
    const string text = take();
    const bool is_float = text.size() > 2 && std::strchr("fFdD", text[1]);  // as in 0f3F800000
    return is_float ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
  }

  std::map<string, Operand>& names() { return scopes_.front(); }

  Operand look_up(const string& name) const {
    for (const auto& scope : scopes_) {
      if (const auto found = scope.find(name); found != scope.end()) return found->second;
    }
    throw std::runtime_error("PTX uses the unknown name " + name);
  }

  Operand operand() {
    if (token_ == "-" || std::isdigit(token_[0])) return {ZERO, literal()};
    const bool negated = accept("!");
    const Operand named = look_up(take());
    return {named.slot, named.offset + (accept("+") ? literal() : 0), negated};
  }

  Variable variable() {
    Variable result{take().substr(1)};
    while (token_[0] == '.') {
      const string word = take().substr(1);
      if (word == "align") take();
      else if (TYPES.count(word)) result.type = TYPES.at(word);
    }
    result.name = take();
    result.size = result.type.bits / 8;
    if (accept("[")) {
      result.size *= token_ == "]" ? 0 : literal();
      expect("]");
    }
    return result;
  }

  int add_register(const string& name) { return (names()[name] = {function_->register_count++}).slot; }

  static int padded(int size) { return (size + 15) / 16 * 16; }

  void declaration() {
    const Variable declared = variable();
    if (declared.space == "reg") {
      registers(declared.name);
    } else if (declared.space == "shared") {
      names()[declared.name] = {ZERO, declared.size ? shared_size_ : STATIC_SHARED_SIZE};
      shared_size_ += padded(declared.size);
    } else if (SPACES.at(declared.space) == PRIVATE) {
      function_->variables.push_back({add_register(declared.name), u64(function_->frame_size)});
      function_->frame_size += padded(declared.size);
    } else {
      global_variable(declared);
    }
    expect(";");
  }

  void registers(const string& first) {
    if (accept("<")) {
      for (u64 index = literal(); index--;) add_register(first + std::to_string(index));
      return expect(">");
    }
    add_register(first);
    while (accept(",")) add_register(take());
  }

  void global_variable(const Variable& declared) {
    const u64 address = allocate(declared.size, Memory::PINNED);
    char* element = static_cast<char*>(std::memset(allocated(address, declared.size), 0, declared.size));
    names()[declared.name] = {ZERO, address};
    if (!accept("=")) return;
    accept("{");
    do {
      const u64 value = literal();
      std::memcpy(element, &value, declared.type.bits / 8);
      element += declared.type.bits / 8;
    } while (accept(","));
    accept("}");
  }

  void parameters(std::vector<Variable>& all) {
    if (!accept("(")) return;
    for (; !accept(")"); accept(",")) all.push_back(variable());
  }

  void function() {
    std::vector<Variable> all;  // the result, if there is one, comes first
    parameters(all);
    const string name = take();
    parameters(all);
    function_ = &((*module_)[name] = Function{name});
    for (const Variable& parameter : all) {
      add_register(parameter.name);
      function_->parameter_sizes.push_back(parameter.size);
    }
    while (token_ != "{" && token_ != ";") take();
    if (accept(";")) return;
    const u64 shared_of_module = shared_size_;
    body();
    shared_size_ = shared_of_module;  // kernels do not run together
  }

  void body() {
    std::map<string, size_t> labels;
    std::map<size_t, string> branches;
    do {
      if (accept("{")) scopes_.emplace_front();
      else if (accept("}")) scopes_.pop_front();
      else if (accept(".pragma")) while (take() != ";") continue;
      else if (token_.rfind(".reg.", 0) == 0) take(), registers(take()), expect(";");
      else if (token_[0] == '.') declaration();
      else if (*next_ == ':') labels[take()] = function_->code.size(), take();
      else function_->code.push_back(instruction(branches));
    } while (scopes_.size() > 1);
    for (const auto& [position, label] : branches) function_->code[position].target = labels.at(label);
  }

  Instruction instruction(std::map<size_t, string>& branches) {
    Instruction result;
    if (accept("@")) result.guard = operand();
    result.text = take();
    const string opcode = decode(result);
    if (opcode == "bra") branches[function_->code.size()] = take();
    while (!accept(";")) {
      const int count = result.operands.size();
      if (accept("{")) result.group_start = count;
      else if (accept("}")) result.group_size = count - result.group_start;
      else if (accept("|")) result.group_size = 2;
      else if (std::strchr("[](),", token_[0])) take();
      else if (opcode == "call" && module_->count(token_)) result.callee = &module_->at(take());
      else result.operands.push_back(operand());
    }
    return result;
  }

  // Fills in what the dotted name of an instruction says, and returns its first part.
  static string decode(Instruction& instruction) {
    std::vector<string> modifiers;
    for (size_t start = 0, end = 0; end != string::npos; start = end + 1) {
      end = instruction.text.find('.', start);
      modifiers.push_back(instruction.text.substr(start, end - start));
    }
    const string opcode = modifiers.front();
    modifiers.erase(modifiers.begin());
    int type_count = 0;
    for (const string& word : modifiers) {
      const string stem = word.substr(0, 2), suffix = word.substr(stem.size());
      if (TYPES.count(word)) {
        instruction.type = TYPES.at(word);
        if (!type_count++) instruction.result_type = instruction.type;
      } else if (SPACES.count(word)) {
        instruction.space = SPACES.at(word);
      } else if (ROUNDINGS.count(stem) && (suffix.empty() || suffix == "i")) {
        instruction.rounding = ROUNDINGS.at(stem);
        instruction.rounds_to_integer = suffix == "i";
      } else if (COMPARISONS.count(word) || (COMPARISONS.count(stem) && suffix == "u")) {
        instruction.comparison = suffix == "u" ? COMPARISONS.at(stem) | UNORDERED : COMPARISONS.at(word);
      }
      instruction.flushes |= word == "ftz";
      instruction.saturates |= word == "sat";
      instruction.sets_carry |= word == "cc";
    }
    const bool is_packed = instruction.text.find("16x2") != string::npos;
    instruction.run = is_packed ? nullptr : handler_for(opcode, modifiers, instruction.type);
    return opcode;
  }

  const char* next_;
  string token_ = " ";
  std::list<std::map<string, Operand>> scopes_{1};  // the innermost first
  Module* module_ = new Module;
  Function* function_ = nullptr;
  u64 shared_size_ = 0;
};

}  // namespace

Module* parse_module(const char* text) { return Parser(text).module(); }
