// How a backend's work on a device, or on an emulated one, can fail. core/c_call.h gives each its status.
#pragma once

#include <stdexcept>

namespace attncheck::gpu {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct NoDevice : Error {
  using Error::Error;
};

// A valid case that this backend, or this device's memory, cannot take.
struct Unsupported : Error {
  using Error::Error;
};

// A kernel touched memory outside its tensors, or outside its block's shared memory.
struct InvalidAccess : Error {
  using Error::Error;
};

}  // namespace attncheck::gpu
