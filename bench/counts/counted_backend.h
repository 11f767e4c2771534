// An emulated backend in this process, called through its C interface with the counters on.
#pragma once

#include <string>

#include "core/case_file.h"
#include "harness/types/verdict.h"
#include "optimized/backend/probe.h"

namespace attncheck::bench {

struct Measurement {
  emulator::Vendor vendor;
  Verdict verdict;
  emulator::Counters counters;
  int64_t output_bytes = 0;
};

// Runs the case on one of `slices` equal parts of the device, and judges its outputs.
Measurement measure(const std::string& backend, const Case& c, int slices);

}  // namespace attncheck::bench
