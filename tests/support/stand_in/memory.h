// Device memory is host memory whose addresses have a tag, so the host crashes if it follows one, as it really would.
#pragma once
#include <cstddef>
#include <cstdint>

constexpr uint64_t DEVICE_TAG = 1ull << 47;
constexpr size_t SHARED_SIZE = 227 << 10, STATIC_SHARED_SIZE = 48 << 10;

enum class Memory { PAGEABLE, PINNED, DEVICE };  // numbered as cudaMemoryType

extern size_t device_bytes_in_use;

uint64_t allocate(size_t size, Memory kind);
void release(uint64_t address);
Memory kind_of(uint64_t address);

// Where the GPU finds these bytes. It throws unless they all lie in one allocation.
char* allocated(uint64_t address, size_t size);

// Likewise, but the bytes may also be the host's own.
inline char* anywhere(uint64_t address, size_t size) {
  return address & DEVICE_TAG || !address ? allocated(address, size) : reinterpret_cast<char*>(address);
}
