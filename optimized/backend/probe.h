// What an emulated backend exports beside the C interface, for bench/counts. It is not public.
#pragma once

#include "emulator/device/architecture.h"
#include "emulator/device/counters.h"

namespace attncheck::optimized {

struct Probe {
  emulator::Vendor vendor;

  // After `open`. Launchers then plan for a device of this size.
  void (*start_counting)(int multiprocessors);
  emulator::Counters (*take_counters)();
};

}  // namespace attncheck::optimized

extern "C" __attribute__((visibility("default"))) const attncheck::optimized::Probe* attncheck_get_probe();
