// Finds races and stray accesses. Given -fsanitize=thread, g++ calls the __tsan functions here before each load and store.
//
// Two threads race if they touch one byte and one of them writes it, with neither a barrier of their block nor a shuffle
// of their warp in between. Atomics are not watched.
#include "accesses.h"

#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <unordered_map>
#include <unordered_set>

namespace {

constexpr long SEVERAL = -1, NOBODY = -2;
constexpr uintptr_t PAGE = 4096;

// Those who have touched a byte, and are not yet behind a barrier or a shuffle.
struct Visitors {
  Visitor seen{NOBODY};

  bool race_with(const Visitor& now) const {
    if (seen.block != now.block) return seen.block != NOBODY;
    if (seen.barriers != now.barriers) return false;
    return seen.warp != now.warp || (seen.shuffles == now.shuffles && seen.thread != now.thread);
  }

  void add(Visitor now) {
    if (race_with(now)) {
      if (seen.block != now.block) now.block = SEVERAL;
      if (seen.warp != now.warp) now.warp = SEVERAL;
      now.thread = SEVERAL;
    }
    seen = now;
  }
};

struct History { Visitors readers, writers; };
using Histories = std::unordered_map<uintptr_t, History>;  // by address

std::map<uintptr_t, uintptr_t> allocations;  // from the end of each to its start
Histories of_global, of_shared;

// Shared memory and the thread indices are static variables of some library.
bool is_static(uintptr_t address) {
  static std::unordered_set<uintptr_t> pages;
  Dl_info library;
  if (pages.count(address / PAGE)) return true;
  return dladdr(reinterpret_cast<void*>(address), &library) && pages.insert(address / PAGE).second;
}

void note(const void* where, size_t size, bool writes) {
  if (is_private(where)) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(where);
  const auto allocation = allocations.lower_bound(address + size);
  const bool is_global = allocation != allocations.end() && allocation->second <= address;
  if (!is_global && !is_static(address)) return fail("an access lies outside every allocation");
  const Visitor now = visitor();
  // A wide access stands for the first byte of each of its words, which is enough for arrays of one dtype.
  for (uintptr_t byte = address; byte < address + size; byte += size % 4 ? 1 : 4) {
    History& history = (is_global ? of_global : of_shared)[byte];
    if (history.writers.race_with(now) || (writes && history.readers.race_with(now))) {
      fail(is_global ? "two threads race for global memory" : "two threads race for shared memory");
    }
    (writes ? history.writers : history.readers).add(now);
  }
}

}  // namespace

void forget_shared_accesses() { if (!of_shared.empty()) of_shared = Histories(); }
void forget_global_accesses() { if (!of_global.empty()) of_global = Histories(); }

#define ACCESSES_OF(size)                                       \
  void __tsan_read##size(void* at) { note(at, size, false); }   \
  void __tsan_write##size(void* at) { note(at, size, true); }

extern "C" {
ACCESSES_OF(1) ACCESSES_OF(2) ACCESSES_OF(4) ACCESSES_OF(8) ACCESSES_OF(16)
void __tsan_read_range(void* at, size_t size) { note(at, size, false); }
void __tsan_write_range(void* at, size_t size) { note(at, size, true); }
void __tsan_init() {}

void simulated_allocate(uintptr_t start, uintptr_t size) { allocations[start + size] = start; }
void simulated_free(uintptr_t start, uintptr_t size) { allocations.erase(start + size); }
}
