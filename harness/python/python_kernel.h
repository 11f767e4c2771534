// A Python function as a KernelFn.
//
// For each call, the library places the tensors on the host and calls Python back. Python asks for the
// tensors ("take_call"), runs the function, and says how that ended ("end_call"). For a device, it copies
// their ranges there and back.
#pragma once

#include <optional>

#include "harness/backend/worker/placed_call.h"
#include "harness/python/message.h"
#include "harness/types/call.h"

namespace attncheck::python {

// A call that waits for Python.
class PendingCall {
 public:
  explicit PendingCall(const Call& call);  // rejects a call that is too large to map

  Json describe(Owners& owners) const;
  void end(const Json& ending);
  const std::optional<CallResult>& result() const { return result_; }

 private:
  const Call& call_;
  PlacedCall placed_;
  std::optional<CallResult> result_;
};

// Is passed a PendingCall. An exception cannot cross it: Python keeps that, and returns without ending the
// call.
using Callback = void (*)(void* pending);

// Throws Interrupted if Python does not end a call. A result is `damaged` if the device is lost.
KernelFn python_kernel(Callback callback);

}  // namespace attncheck::python
