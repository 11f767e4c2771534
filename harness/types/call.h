// One call of a kernel, and what came of it. Every kind of kernel looks like this to the harness.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/case_file.h"
#include "core/emulation.h"
#include "harness/types/placement.h"
#include "harness/types/verdict.h"

namespace attncheck {

using Seconds = std::chrono::duration<double>;

// A case in the kernel's own conventions.
struct Call {
  std::string op;
  Params params;  // with defaults filled in
  Tensors inputs;
  Tensors outputs;  // as they are before the call. One with an input's name is that input, updated in place
  Placement placement;
  const Case* origin = nullptr;  // the case that is being checked; a worker is not sent it
  Aliases aliases;               // such an output has its input's strides, and starts with its contents

  // Only for an emulated kernel.
  std::optional<Trial> trial;
  bool is_traced = false;  // fills EmulatedWork::events, at a cost in speed
};

struct CallResult {
  Verdict verdict;  // a pass if the call itself went well
  Tensors outputs;
  Seconds time{};        // of the kernel, without placing and copying
  bool damaged = false;  // the process that ran the kernel, or its device, must run nothing more
  EmulatedWork work;     // empty unless the call was emulated. A race fails the call, but leaves its outputs
};

// It ends with the two chains, as an entry in a list of known failures needs them.
inline Verdict race_verdict(const Race& race) {
  return Verdict::failure(FailureKind::race, race.message + "; \"race\": [\"" + race.first_chain + "\", \"" +
                                                 race.second_chain + "\"]");
}

using KernelFn = std::function<CallResult(const Call&)>;

// A backend's own contract for an operation, as JSON, if it has the operation.
using ContractOf = std::function<std::optional<std::string>(const std::string& op)>;

// A KernelFn throws this to end all work at once, as on Ctrl-C. No stage may swallow it.
struct Interrupted : std::runtime_error {
  Interrupted() : std::runtime_error("the run was interrupted") {}
};

}  // namespace attncheck
