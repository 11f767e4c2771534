// One call of an operation, as a launcher receives it.
#pragma once

#include <string>

#include "core/tensor.h"
#include "core/value.h"
#include "optimized/gpu/runtime.h"

namespace attncheck::optimized {

// Fixed when the backend is opened.
struct Setup {
  gpu::Device device;
  bool batch_invariant = false;
};

struct Call {
  const Setup* setup = nullptr;
  Tensors inputs;  // in device memory
  Tensors outputs;
  Params params;
  Tensor workspace;
  void* stream = nullptr;
};

struct Launcher {
  const char* op;
  const char* supports;  // that section of its contract, as JSON
  void (*run)(const Call&);
  int64_t (*workspace_bytes)(const Call&) = nullptr;
  const char* arithmetic = "";  // fields of that section, each followed by a comma
};

}  // namespace attncheck::optimized
