// The host side of the layer. Failures are thrown.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "core/device_error.h"

namespace attncheck::gpu {

struct Device {
  std::string name;
  int multiprocessors = 0;
  bool flushes_subnormals = false;  // in the operands of its matrix instruction
};

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
};

// Captures what `launches` puts on the stream that it is given. Calling the graph runs that, and waits.
using Graph = std::function<void()>;
Graph capture(const std::function<void(void* stream)>& launches);

// The emulator has none of the rest: it works on the caller's memory, and at once.
Device open_device();
void synchronize();
void* allocate(size_t bytes);
void release(void* memory);
void upload(void* device, const void* host, size_t bytes);
void download(void* host, const void* device, size_t bytes);
void check_launch(const char* kernel);

}  // namespace attncheck::gpu
