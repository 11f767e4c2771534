// The actions that run a Python function as the kernel, on the thread that asks for them.
#pragma once

#include "core/json.h"
#include "harness/types/call.h"

namespace attncheck::python {

Json check_generated(const Json& request, const KernelFn& kernel);  // attncheck.check
Json replay_saved(const Json& request, const KernelFn& kernel);     // attncheck.replay
Json serve_harness(const Json& request, const KernelFn& kernel);    // --backend FILE.py:FUNCTION

}  // namespace attncheck::python
