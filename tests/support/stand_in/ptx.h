// PTX, parsed so that it can be interpreted. Interpreting a small kernel takes far less time than compiling it.
#pragma once
#include <cstdint>
#include <map>
#include <string>
#include <vector>

using u64 = uint64_t;

enum Kind { UNSIGNED, SIGNED, FLOAT, BFLOAT };
enum Space { GENERIC, GLOBAL, SHARED, PRIVATE };

struct Type {
  Kind kind = UNSIGNED;
  int bits = 64;

  bool is_float() const { return kind >= FLOAT; }
};

// Every frame begins with these registers. Each of the four indices has an x, a y and a z.
enum Slot { ZERO, THREAD_INDEX, BLOCK_SIZE = 4, BLOCK_INDEX = 7, GRID_SIZE = 10, LANE = 13, SINK, FIRST_PARAMETER };

// A register plus an offset. A literal is an offset from ZERO, and a variable of a frame is a register with its address.
struct Operand {
  int slot = ZERO;
  u64 offset = 0;
  bool negated = false;
};

// How two numbers can be related. A comparison is the set of relations for which it holds.
enum Relation { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

struct Function;
struct Step;
using Handler = void (*)(Step&);

struct Instruction {
  Handler run = nullptr;
  Operand guard{ZERO, 1};
  std::vector<Operand> operands;  // with those in braces laid out one after another
  int group_start = 0, group_size = 1;
  Type type, result_type;  // they differ in a conversion
  Space space = GENERIC;
  int rounding = 0;  // as in <cfenv>, where 0 is to the nearest
  int comparison = 0;
  bool flushes = false, saturates = false, sets_carry = false, rounds_to_integer = false;
  size_t target = 0;
  const Function* callee = nullptr;
  std::string text;
};

struct Function {
  std::string name;
  std::vector<int> parameter_sizes;
  std::vector<Operand> variables;  // the slot of each, and where it lies in the frame's memory
  int register_count = FIRST_PARAMETER, frame_size = 0;
  std::vector<Instruction> code;
};

using Module = std::map<std::string, Function>;

Module* parse_module(const char* text);
Handler handler_for(const std::string& opcode, const std::vector<std::string>& modifiers, Type type);
