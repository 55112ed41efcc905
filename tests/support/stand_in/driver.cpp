// The CUDA driver: modules of PTX, and launches.
#include <cstdio>

#include "grid.h"
#include "streams.h"

namespace {

constexpr int MOST_THREADS = 1024, MOST_THREADS_ATTRIBUTE = 0;

bool fits(Extent grid, Extent block) {
  const u64 threads = u64(block[0]) * block[1] * block[2];
  const auto is_within = [](u64 size, u64 most) { return size >= 1 && size <= most; };
  return is_within(threads, MOST_THREADS) && is_within(grid[0], INT32_MAX) && is_within(grid[1], UINT16_MAX) &&
         is_within(grid[2], UINT16_MAX);
}

}  // namespace

extern "C" {

int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_OF_THE_STAND_IN", SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "see standard error", SUCCESS; }
int cuCtxGetCurrent(uintptr_t* context) { return *context = 1, SUCCESS; }
int cuCtxGetDevice(int* device) { return *device = 0, SUCCESS; }

int cuModuleLoadData(Module** module, const char* ptx) {
  const std::lock_guard lock(device_mutex);
  try {
    return *module = parse_module(ptx), SUCCESS;
  } catch (const std::exception& reason) {
    std::fprintf(stderr, "the stand-in driver cannot load a module: %s\n", reason.what());
    return INVALID_PTX;
  }
}

int cuModuleUnload(Module*) { return SUCCESS; }

int cuModuleGetFunction(const Function** function, Module* module, const char* name) {
  return module->count(name) ? (*function = &module->at(name), SUCCESS) : NOT_FOUND;
}

int cuFuncSetAttribute(Function*, int, int) { return SUCCESS; }

int cuFuncGetAttribute(int* value, int attribute, Function*) {
  return *value = attribute == MOST_THREADS_ATTRIBUTE ? MOST_THREADS : 0, SUCCESS;
}

int cuLaunchKernel(const Function* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned, Stream* stream, const char** values, void**) {
  const Extent grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
  if (!fits(grid, block)) return INVALID_VALUE;
  if (stand_in_is_dry) return SUCCESS;
  std::vector<std::string> parameters;
  for (const int size : kernel->parameter_sizes) parameters.emplace_back(*values++, size);
  return submit(stream, kernel->name.c_str(), [=] { run_kernel(*kernel, grid, block, parameters); });
}
}
