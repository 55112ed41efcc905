// Runs a kernel: its blocks one after another, and each thread until it has to wait for others.
#pragma once
#include <array>
#include <memory>

#include "memory.h"
#include "ptx.h"

constexpr int WARP = 32;

enum State { RUNNING, AT_EXCHANGE, AT_BARRIER, DONE };

// What the lanes of a warp have offered each other, for a shuffle or a vote.
struct Exchange {
  u64 offers[WARP];
  unsigned lanes;
};

// One thread's call of one function.
struct Frame {
  explicit Frame(const Function& function);
  void run();

  const Function& function;
  std::unique_ptr<u64[]> registers;
  std::unique_ptr<char[]> memory;
  size_t position = 0;
  State state = RUNNING;
  bool carry = false;
  u64 offer = 0;
  const Exchange* exchange = nullptr;  // set for the instruction that waited for it
};

// What a handler works on.
struct Step {
  Frame& frame;
  const Instruction& instruction;

  u64 bits(int index) const { return value_of(instruction.operands[index]); }
  u64 value_of(const Operand& operand) const {
    return (frame.registers[operand.slot] + operand.offset) ^ operand.negated;
  }
  void set_bits(int index, u64 value) { frame.registers[instruction.operands[index].slot] = value; }
};

alignas(64) inline char shared_memory[SHARED_SIZE];

using Extent = std::array<unsigned, 3>;

void run_kernel(const Function& kernel, Extent grid, Extent block, const std::vector<std::string>& parameters);
