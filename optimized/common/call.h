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
  bool batch_invariant = false;  // a token's bits depend neither on its batch nor on how its request is cut
};

struct Call {
  Tensors inputs;  // in device memory
  Tensors outputs;
  Params params;
  Tensor workspace;
  const Setup* setup = nullptr;
  void* stream = nullptr;
};

struct Launcher {
  const char* op;
  std::string contract;  // a JSON object, to which the backend adds what holds for every operation
  void (*run)(const Call&);
  int64_t (*workspace_bytes)(const Call&) = nullptr;
};

}  // namespace attncheck::optimized
