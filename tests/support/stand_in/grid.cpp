#include "grid.h"

#include <cfenv>
#include <stdexcept>

namespace {

u64 volume(Extent extent) { return u64(extent[0]) * extent[1] * extent[2]; }

void set_index(Frame& thread, Slot first, u64 flat, Extent extent) {
  for (int axis = 0; axis < 3; flat /= extent[axis++]) thread.registers[first + axis] = flat % extent[axis];
}

// Until each lane is done or at a barrier.
void run_warp(Frame* lanes, int count) {
  Exchange exchange;
  do {
    for (int lane = 0; lane < count; ++lane) lanes[lane].run();
    exchange.lanes = 0;
    for (int lane = 0; lane < count; ++lane) {
      if (lanes[lane].state != AT_EXCHANGE) continue;
      exchange.offers[lane] = lanes[lane].offer;
      exchange.lanes |= 1u << lane;
      lanes[lane].exchange = &exchange;
      lanes[lane].state = RUNNING;
    }
  } while (exchange.lanes);
}

void run_block(std::vector<Frame>& threads) {
  const int count = threads.size();
  for (bool is_waiting = true; is_waiting;) {
    for (int first = 0; first < count; first += WARP) run_warp(&threads[first], std::min(WARP, count - first));
    is_waiting = false;
    for (Frame& thread : threads) {
      if (thread.state == AT_BARRIER) thread.state = RUNNING, is_waiting = true;
    }
  }
}

}  // namespace

Frame::Frame(const Function& function)
    : function(function), registers(new u64[function.register_count]), memory(new char[function.frame_size]) {
  registers[ZERO] = 0;
  for (const Operand& variable : function.variables) {
    registers[variable.slot] = reinterpret_cast<u64>(memory.get()) + variable.offset;
  }
}

void Frame::run() {
  while (state == RUNNING) {
    if (position == function.code.size()) throw std::runtime_error(function.name + " was called, and has no code");
    const Instruction& instruction = function.code[position++];
    Step step{*this, instruction};
    if (!step.value_of(instruction.guard)) continue;
    if (!instruction.run) throw std::runtime_error(instruction.text + " is not implemented");
    if (instruction.rounding) std::fesetround(instruction.rounding);
    instruction.run(step);
    if (instruction.rounding) std::fesetround(FE_TONEAREST);
  }
}

void run_kernel(const Function& kernel, Extent grid, Extent block, const std::vector<std::string>& parameters) {
  std::vector<Frame> threads;
  for (u64 index = 0; index < volume(block); ++index) {
    Frame& thread = threads.emplace_back(kernel);
    set_index(thread, THREAD_INDEX, index, block);
    thread.registers[LANE] = index % WARP;
    std::copy(block.begin(), block.end(), &thread.registers[BLOCK_SIZE]);
    std::copy(grid.begin(), grid.end(), &thread.registers[GRID_SIZE]);
    int slot = FIRST_PARAMETER;
    for (const std::string& parameter : parameters) thread.registers[slot++] = reinterpret_cast<u64>(parameter.data());
  }
  for (u64 index = volume(grid); index--;) {  // backwards, since a kernel may rely on no order
    for (Frame& thread : threads) {
      set_index(thread, BLOCK_INDEX, index, grid);
      thread.position = 0;
      thread.state = RUNNING;
    }
    run_block(threads);
  }
}
