#include "harness/python/python_kernel.h"

#include "core/error.h"
#include "harness/backend/worker/emulated_call.h"
#include "harness/ops/registry.h"

namespace attncheck::python {
namespace {

constexpr attncheck_backend kHost{.device = ATTNCHECK_CPU};

}  // namespace

PendingCall::PendingCall(const Call& call, EmulatedGpu* gpu) : call_(call), placed_(kHost, call), gpu_(gpu) {
  if (gpu_ != nullptr) gpu_->begin_call(regions_of(placed_), call.placement.seed, call.trial, call.is_traced);
}

PendingCall::~PendingCall() {
  if (gpu_ != nullptr && !result_) gpu_->end_call();  // it was interrupted
}

Json PendingCall::describe(Owners& owners) const {
  Json json = {{"params", to_message(call_.params)},
               {"case_seed", call_.placement.seed >> kCallSeedBits},
               {"optional", operation_named(call_.op).schema.optional_outputs},
               {"tensors", Json::object()}};
  for (const auto& [view, holder] : placed_.views()) {
    Json& entry = json["tensors"][view.name];
    entry =
        view_message(holder->memory(), static_cast<std::byte*>(view.data), holder->logical().dtype,
                     {view.shape, view.shape + view.rank}, {view.strides, view.strides + view.rank}, owners);
    entry["holder"] = holder->name();
    entry["ranges"] = holder->ranges();
    entry["input"] = call_.inputs.contains(view.name);
    entry["output"] = call_.outputs.contains(view.name);
  }
  return json;
}

void PendingCall::end(const Json& ending) {
  CallResult result;
  if (ending.contains("error")) {
    result.verdict = Verdict::failure(FailureKind::error, ending["error"]);
    result.verdict.invalid_access = ending.value("invalid_access", false);
    result.damaged = ending.value("device_lost", false);
    result.verdict.refusal = !result.verdict.invalid_access && !result.damaged;
  } else if (ending.contains("unsupported")) {
    result.verdict = Verdict::skipped(ending["unsupported"]);
  } else {
    result = placed_.read_back();
    result.time = Seconds(ending.at("seconds").get<double>());
    for (const std::string& name : json_names(ending.at("omitted"), "omitted")) result.outputs.erase(name);
  }
  if (gpu_ != nullptr) end_emulated_call(*gpu_, result);
  result_ = std::move(result);
}

KernelFn python_kernel(Callback callback, EmulatedGpu* gpu) {
  return [callback, gpu](const Call& call) -> CallResult {
    std::optional<PendingCall> pending;
    try {
      pending.emplace(call, gpu);
    } catch (const BadInput& too_large) {
      return {Verdict::skipped(too_large.what()), {}};
    }
    callback(&*pending);
    if (!pending->result()) throw Interrupted();
    return *pending->result();
  };
}

}  // namespace attncheck::python
