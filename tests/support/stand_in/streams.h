// Work runs as soon as it is submitted, unless its stream is capturing.
#pragma once
#include <functional>
#include <mutex>
#include <string>

// These have the same numbers in the driver and in the runtime.
enum Error {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_DEVICE = 101,
  INVALID_PTX = 218,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  LAUNCH_FAILED = 719,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
};

struct Stream;

inline std::recursive_mutex device_mutex;  // CuPy releases the GIL around its calls

// Set to measure the host's side alone: calls are then checked, and do nothing.
extern "C" bool stand_in_is_dry;

// If `work` throws, the reason is printed along with `name`.
Error submit(Stream* stream, const char* name, std::function<void()> work);
