// Streams and graphs, on the emulator.
#pragma once

#include "emulator/source/machine.h"

namespace attncheck::gpu {

// Runs the kernel at once, unless a capture is under way.
void enqueue(const emulator::source::Kernel& kernel, void* stream);

// A copy of a buffer's name, for a graph that outlives the call that it captured.
const char* intern_name(const char* name);

}  // namespace attncheck::gpu
