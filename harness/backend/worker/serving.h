// A worker's side of its talk with the harness, whether its kernels are in a library or in Python.
#pragma once

#include <functional>
#include <string>

#include "harness/types/call.h"

namespace attncheck {

// Leaves no core files, and ends the process soon after the harness has gone.
void become_worker();

// The first message. `state` is "open", "no device", "not loaded" or "error".
void greet(const std::string& state, const Metadata& notes);

// Waits for a call, and meanwhile answers requests for contracts: null for an operation that is not there.
// Throws ChannelClosed when the harness is done.
Case receive_call(const std::function<const char*(const std::string& op)>& contract_of);

// After a failure the harness starts a new worker, unless this one is known to be `unharmed`.
void send_result(const CallResult& call_result, Seconds time, bool unharmed);

}  // namespace attncheck
