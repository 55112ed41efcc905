// Runs the threads of a kernel on the host: blocks one after another, and a block's threads as fibers.
#include "scheduler.h"

#include <ucontext.h>

#include "accesses.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int MOST_THREADS = 1024, WARP = 32, STACK_SIZE = 1 << 17;
alignas(64) char stacks[MOST_THREADS][STACK_SIZE + 64];  // the odd size keeps their tops in different cache sets

#ifdef __x86_64__
// swapcontext makes two system calls, and is about twenty times slower than this.
using Context = void*;

__attribute__((naked, noinline)) void switch_context(Context*, Context*) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi);"
      "mov (%rsi), %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax");
}

void prepare_context(Context* context, char* stack, void (*start)()) {
  void** top = reinterpret_cast<void**>(stack + STACK_SIZE);
  top[-2] = reinterpret_cast<void*>(start);
  *context = top - 8;
}
#else
using Context = ucontext_t;

void switch_context(Context* from, Context* to) { swapcontext(from, to); }

void prepare_context(Context* context, char* stack, void (*start)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = STACK_SIZE;
  makecontext(context, start, 0);
}
#endif

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Thread {
  Context context;
  State state;
  dim3 index;
  int source_lane;
  unsigned long long offered, received;
};

Thread threads[MOST_THREADS], *running;
Context scheduler;
void (*entry)(void**);
void** arguments;
const char* error;
long blocks_run, barriers_passed, shuffles_passed;
bool backwards;  // A missing barrier may show in only one order, so launches take turns.

void pause(State state) {
  running->state = state;
  switch_context(&running->context, &scheduler);
}

void run_thread() {
  entry(arguments);
  pause(DONE);
}

// Runs a warp until each of its lanes is done or at a barrier.
void run_warp(Thread* lanes, int count) {
  for (; !error; ++shuffles_passed) {
    int shuffling = 0;
    for (int step = 0; step < count; ++step) {
      running = &lanes[backwards ? count - 1 - step : step];
      if (running->state == READY) {
        threadIdx = running->index;
        switch_context(&scheduler, &running->context);
      }
      shuffling += running->state == AT_SHUFFLE;
    }
    if (!shuffling) return;
    if (!error && shuffling != count) error = "a shuffle was not reached by every lane of its warp";
    for (int lane = 0; lane < count; ++lane) {
      lanes[lane].received = lanes[lanes[lane].source_lane].offered;
      lanes[lane].state = READY;
    }
  }
}

void run_block() {
  forget_shared_accesses();
  ++blocks_run;
  int count = 0;
  for (unsigned z = 0; z < blockDim.z; ++z) {
    for (unsigned y = 0; y < blockDim.y; ++y) {
      for (unsigned x = 0; x < blockDim.x; ++x, ++count) {
        threads[count].state = READY;
        threads[count].index = {x, y, z};
        prepare_context(&threads[count].context, stacks[count], run_thread);
      }
    }
  }
  const int warps = (count + WARP - 1) / WARP;
  for (int waiting = 1; waiting && !error; ++barriers_passed) {
    for (int step = 0; step < warps; ++step) {
      const int first = WARP * (backwards ? warps - 1 - step : step);
      run_warp(threads + first, count - first < WARP ? count - first : WARP);
    }
    waiting = 0;
    for (int thread = 0; thread < count; ++thread) {
      if (threads[thread].state == AT_BARRIER) {
        threads[thread].state = READY;
        ++waiting;
      }
    }
    if (!error && waiting && waiting != count) error = "a barrier was not reached by every thread of its block";
  }
}

}  // namespace

Visitor visitor() {
  const long thread = running - threads;
  return {blocks_run, barriers_passed, thread / WARP, shuffles_passed, thread};
}

void fail(const char* why) { error = why; }
bool is_private(const void* address) { return address >= stacks && address < stacks + MOST_THREADS; }

void simulated_barrier() { pause(AT_BARRIER); }

unsigned long long simulated_shuffle(unsigned mask, unsigned long long value, int source_lane) {
  if (mask != 0xffffffff) error = "only shuffles of a whole warp are simulated";
  running->offered = value;
  running->source_lane = source_lane < 0 || source_lane >= WARP ? (running - threads) % WARP : source_lane;
  pause(AT_SHUFFLE);
  return running->received;
}

// Returns what went wrong, or null.
extern "C" const char* simulated_launch(void (*kernel)(void**), void** values, const dim3 grid_and_block[2]) {
  entry = kernel;
  arguments = values;
  gridDim = grid_and_block[0];
  blockDim = grid_and_block[1];
  error = nullptr;
  forget_global_accesses();
  backwards = !backwards;
  const unsigned long long count = 1ull * gridDim.x * gridDim.y * gridDim.z;
  for (unsigned long long step = 0; step < count && !error; ++step) {
    const unsigned long long block = backwards ? count - 1 - step : step, row = block / gridDim.x;
    blockIdx = {unsigned(block % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
    run_block();
  }
  return error;
}
