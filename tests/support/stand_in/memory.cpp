#include "memory.h"

#include <cstdlib>
#include <cstring>
#include <map>
#include <stdexcept>

namespace {

constexpr size_t ALIGNMENT = 512, LARGEST_POISONED = 1 << 24;
constexpr int UNWRITTEN = 0xCD;

auto& sizes = *new std::map<uint64_t, size_t, std::greater<>>;  // never destroyed: CuPy frees memory during exit

bool is_allocated(uint64_t address, size_t size) {
  const auto found = sizes.lower_bound(address);
  return found != sizes.end() && address - found->first + size <= found->second;
}

}  // namespace

size_t device_bytes_in_use;

uint64_t allocate(size_t size, Memory kind) {
  void* start = std::aligned_alloc(ALIGNMENT, (size / ALIGNMENT + 1) * ALIGNMENT);
  if (!start) return 0;
  if (size <= LARGEST_POISONED) std::memset(start, UNWRITTEN, size);
  const uint64_t address = reinterpret_cast<uint64_t>(start) | (kind == Memory::DEVICE ? DEVICE_TAG : 0);
  if (kind == Memory::DEVICE) device_bytes_in_use += size;
  sizes[address] = size;
  return address;
}

void release(uint64_t address) {
  if (address & DEVICE_TAG) device_bytes_in_use -= sizes.at(address);
  sizes.erase(address);
  std::free(reinterpret_cast<void*>(address & ~DEVICE_TAG));
}

Memory kind_of(uint64_t address) {
  return address & DEVICE_TAG ? Memory::DEVICE : is_allocated(address, 1) ? Memory::PINNED : Memory::PAGEABLE;
}

char* allocated(uint64_t address, size_t size) {
  if (size && !is_allocated(address, size)) throw std::runtime_error("an access lies outside every allocation");
  return reinterpret_cast<char*>(address & ~DEVICE_TAG);
}
