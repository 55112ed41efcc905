// The CUDA runtime: one device, its memory, streams, graphs and events.
#include <cfenv>
#include <climits>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "memory.h"
#include "streams.h"

using Graph = std::vector<std::pair<const char*, std::function<void()>>>;

struct Stream {
  unsigned flags = 0;
  enum { IDLE, CAPTURING, INVALIDATED } state = IDLE;  // numbered as cudaStreamCaptureStatus
  Graph captured;
};

namespace {

constexpr size_t DEVICE_BYTES = 80ull << 30;
constexpr uintptr_t LAST_DEFAULT_STREAM = 2;  // null, legacy and per-thread

std::set<Stream*> capturing;

Stream& resolved(Stream* handle) {
  static Stream default_stream;
  return reinterpret_cast<uintptr_t>(handle) <= LAST_DEFAULT_STREAM ? default_stream : *handle;
}

Error refuse_while_capturing(Stream* handle) {
  const std::lock_guard lock(device_mutex);
  if (resolved(handle).state == Stream::IDLE) return SUCCESS;
  resolved(handle).state = Stream::INVALIDATED;
  return CAPTURE_UNSUPPORTED;
}

Error run(const char* name, const std::function<void()>& work) {
  std::fenv_t hosts;
  std::fegetenv(&hosts);
  std::fesetenv(FE_DFL_ENV);  // a GPU knows nothing of the host's rounding and flushing
  Error error = SUCCESS;
  try {
    work();
  } catch (const std::exception& reason) {
    std::fprintf(stderr, "%s failed on the stand-in driver: %s\n", name, reason.what());
    error = LAUNCH_FAILED;
  }
  std::fesetenv(&hosts);
  return error;
}

// An H100's, by the numbers of cudaDeviceAttr.
const std::map<int, int> ATTRIBUTES = {
    {1, 1024},                                // threads in a block
    {2, 1024},    {3, 1024},  {4, 64},        // a block's extent
    {5, INT_MAX}, {6, 65535}, {7, 65535},     // a grid's
    {8, STATIC_SHARED_SIZE},  {10, 32},       // shared memory, and lanes in a warp
    {16, 132},    {39, 2048},                 // multiprocessors, and threads on each
    {41, 1},                                  // unified addressing
    {75, 9},      {76, 0},                    // compute capability
};

// How cudaDeviceProp begins. CuPy's kernels need only the last of these.
struct Properties {
  char name[256] = "stand-in", identifiers[28] = {};
  size_t memory = DEVICE_BYTES, shared_memory = STATIC_SHARED_SIZE;
  int registers = 1 << 16, warp_size = 32;
};

struct PointerAttributes {
  Memory kind;
  int device;
  uint64_t on_device, on_host;
};

}  // namespace

bool stand_in_is_dry;

Error submit(Stream* handle, const char* name, std::function<void()> work) {
  const std::lock_guard lock(device_mutex);
  Stream& stream = resolved(handle);
  if (stream.state == Stream::INVALIDATED) return CAPTURE_INVALIDATED;
  if (stream.state == Stream::IDLE) return stand_in_is_dry ? SUCCESS : run(name, work);
  stream.captured.emplace_back(name, std::move(work));
  return SUCCESS;
}

extern "C" {

int cudaDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cudaGetLastError() { return SUCCESS; }
int cudaGetDeviceCount(int* count) { return *count = 1, SUCCESS; }
int cudaGetDevice(int* device) { return *device = 0, SUCCESS; }
int cudaSetDevice(int device) { return device ? INVALID_DEVICE : SUCCESS; }
int cudaGetDeviceProperties(Properties* properties, int) { return *properties = {}, SUCCESS; }
int cudaDeviceGetPCIBusId(char* text, int size, int) { return std::snprintf(text, size, "0000:00:00.0"), SUCCESS; }

int cudaDeviceGetAttribute(int* value, int attribute, int) {
  return *value = ATTRIBUTES.count(attribute) ? ATTRIBUTES.at(attribute) : 0, SUCCESS;
}

int cudaDeviceSynchronize() {
  const std::lock_guard lock(device_mutex);
  for (Stream* stream : capturing) refuse_while_capturing(stream);
  return capturing.empty() ? SUCCESS : CAPTURE_UNSUPPORTED;
}

// Memory

int cudaMemGetInfo(size_t* free, size_t* total) {
  return *total = DEVICE_BYTES, *free = DEVICE_BYTES - device_bytes_in_use, SUCCESS;
}

int cudaMalloc(uint64_t* address, size_t size) {
  const std::lock_guard lock(device_mutex);
  const bool fits = size <= DEVICE_BYTES - device_bytes_in_use;
  return fits && (*address = allocate(size, Memory::DEVICE)) ? SUCCESS : OUT_OF_MEMORY;
}

int cudaHostAlloc(uint64_t* address, size_t size, unsigned) {
  const std::lock_guard lock(device_mutex);
  return (*address = allocate(size, Memory::PINNED)) ? SUCCESS : OUT_OF_MEMORY;
}

int cudaFree(uint64_t address) {
  const std::lock_guard lock(device_mutex);
  return release(address), SUCCESS;
}

int cudaFreeHost(uint64_t address) { return cudaFree(address); }

int cudaPointerGetAttributes(PointerAttributes* attributes, uint64_t address) {
  const std::lock_guard lock(device_mutex);
  const Memory kind = kind_of(address);
  const bool is_known = kind != Memory::PAGEABLE;
  return *attributes = {kind, is_known ? 0 : -2, is_known ? address : 0, kind == Memory::DEVICE ? 0 : address}, SUCCESS;
}

int cudaMemcpyAsync(uint64_t target, uint64_t source, size_t size, int, Stream* stream) {
  return submit(stream, "a copy", [=] { std::memmove(anywhere(target, size), anywhere(source, size), size); });
}

int cudaMemsetAsync(uint64_t target, int byte, size_t size, Stream* stream) {
  return submit(stream, "a fill", [=] { std::memset(allocated(target, size), byte, size); });
}

int cudaMemcpy(uint64_t target, uint64_t source, size_t size, int kind) {
  return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

int cudaMemset(uint64_t target, int byte, size_t size) { return cudaMemsetAsync(target, byte, size, nullptr); }

// Streams and graphs

int cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int) { return *stream = new Stream{flags}, SUCCESS; }
int cudaStreamCreateWithFlags(Stream** stream, unsigned flags) { return *stream = new Stream{flags}, SUCCESS; }
int cudaStreamCreate(Stream** stream) { return *stream = new Stream, SUCCESS; }
int cudaStreamDestroy(Stream*) { return SUCCESS; }
int cudaStreamGetFlags(Stream* stream, unsigned* flags) { return *flags = resolved(stream).flags, SUCCESS; }
int cudaStreamSynchronize(Stream* stream) { return refuse_while_capturing(stream); }
int cudaStreamQuery(Stream* stream) { return refuse_while_capturing(stream); }
int cudaStreamWaitEvent(Stream* stream, void*, unsigned) { return refuse_while_capturing(stream); }
int cudaStreamIsCapturing(Stream* stream, int* state) { return *state = resolved(stream).state, SUCCESS; }

int cudaStreamBeginCapture(Stream* handle, int) {
  const std::lock_guard lock(device_mutex);
  if (!capturing.insert(handle).second) return ILLEGAL_STATE;
  return resolved(handle).state = Stream::CAPTURING, SUCCESS;
}

int cudaStreamEndCapture(Stream* handle, Graph** graph) {
  const std::lock_guard lock(device_mutex);
  if (!capturing.erase(handle)) return ILLEGAL_STATE;
  Stream& stream = resolved(handle);
  *graph = stream.state == Stream::CAPTURING ? new Graph(stream.captured) : nullptr;
  stream = {stream.flags};
  return *graph ? SUCCESS : CAPTURE_INVALIDATED;
}

int cudaGraphInstantiate(Graph** executable, Graph* graph) { return *executable = new Graph(*graph), SUCCESS; }
int cudaGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cudaGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

int cudaGraphLaunch(Graph* graph, Stream* stream) {
  if (stand_in_is_dry) return SUCCESS;
  for (const auto& [name, work] : *graph) {
    if (const Error error = submit(stream, name, work)) return error;
  }
  return SUCCESS;
}

// Events have always happened.

int cudaEventCreateWithFlags(uintptr_t* event, unsigned) { return *event = 1, SUCCESS; }
int cudaEventDestroy(void*) { return SUCCESS; }
int cudaEventRecord(void*, Stream*) { return SUCCESS; }
int cudaEventQuery(void*) { return SUCCESS; }
int cudaEventSynchronize(void*) { return SUCCESS; }
int cudaEventElapsedTime(float* milliseconds, void*, void*) { return *milliseconds = 0.01, SUCCESS; }
}
