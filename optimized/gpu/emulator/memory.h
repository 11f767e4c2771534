// What the scheduler tells the memory model.
#pragma once

#include "optimized/gpu/emulator/machine.h"

namespace attncheck::gpu::emulator {

void reset_shared_memory(int bytes, int threads);  // at the start of a block
void pass_barrier();
bool has_copies_in_flight();  // of the running thread

}  // namespace attncheck::gpu::emulator
