#include "harness/python/session.h"

#include "core/error.h"
#include "harness/backend/channel.h"
#include "harness/backend/worker/serving.h"
#include "harness/check/case_check.h"
#include "harness/diagnose/pulled.h"
#include "harness/ops/registry.h"

namespace attncheck::python {
namespace {

constexpr attncheck_backend kHost{.device = ATTNCHECK_CPU};

Json call_message(const Case& call, const PlacedCall& placed, Owners& owners) {
  Json json = {{"op", call.op},
               {"params", to_message(call.params)},
               {"optional", operation_named(call.op).schema.optional_outputs},
               {"tensors", Json::object()}};
  for (const PlacedTensor& tensor : placed.tensors()) {
    const attncheck_tensor view = tensor.describe();
    Json& entry = json["tensors"][tensor.name()];
    entry =
        view_message(tensor.memory(), static_cast<std::byte*>(view.data), tensor.logical().dtype,
                     {view.shape, view.shape + view.rank}, {view.strides, view.strides + view.rank}, owners);
    entry["ranges"] = tensor.ranges();
    entry["input"] = call.inputs.contains(tensor.name());
    entry["output"] = call.actual.contains(tensor.name());
  }
  return json;
}

class SavedSession : public Session {
 public:
  SavedSession(std::string path, CaseCheck check) : path_(std::move(path)), check_(std::move(check)) {}

  Json report() const override {
    return to_message(path_, check_.summary(), check_.verdict(),
                      diagnosis_ ? diagnosis_->result() : Diagnosis{});
  }

 private:
  std::optional<Case> next_call() override {
    if (auto call = check_.next()) return call;
    if (!check_.verdict().failed() || device_lost_) return std::nullopt;
    if (!diagnosis_) diagnosis_.emplace(Failure{{check_.record(), check_.verdict()}}, kDiagnosisTime);
    return diagnosis_->next();
  }

  void take(const Ending& ending) override {
    device_lost_ = ending.device_lost;
    if (diagnosis_) {
      diagnosis_->submit(ending.call_result);
    } else {
      check_.submit(ending.call_result);
    }
  }

  std::string path_;
  CaseCheck check_;
  std::optional<PulledDiagnosis> diagnosis_;
  bool device_lost_ = false;
};

class WorkerSession : public Session {
 public:
  explicit WorkerSession(const Json& request) : op_(request.at("op")), contract_(request.at("contract")) {
    become_worker();
    Metadata notes{{"message", request.at("description")},
                   {"device", std::to_string(request.at("on_host") ? ATTNCHECK_CPU : ATTNCHECK_CUDA)}};
    if (op_.empty()) notes["any operation"] = "";
    greet("open", notes);
  }

 private:
  std::optional<Case> next_call() override {
    try {
      return receive_call(
          [this](const std::string& op) { return op_.empty() || op == op_ ? contract_.c_str() : nullptr; });
    } catch (const ChannelClosed&) {
      return std::nullopt;
    }
  }

  // Starting Python takes seconds, so an ordinary exception does not end the worker.
  void take(const Ending& ending) override {
    send_result(ending.call_result, ending.time,
                ending.call_result.verdict.kind == FailureKind::error && !ending.device_lost);
  }

  std::string op_;  // empty for a function that does not say
  std::string contract_;
};

}  // namespace

Json Session::next(Owners& owners) {
  while (const std::optional<Case> call = next_call()) {
    try {
      placed_.emplace(kHost, *call);
    } catch (const BadInput& too_large) {
      take({{Verdict::skipped(too_large.what()), {}}});
      continue;
    }
    return call_message(*call, *placed_, owners);
  }
  return {};
}

void Session::submit(const Json& ending) {
  CallResult call_result;
  if (ending.contains("error")) {
    call_result.verdict = Verdict::failure(FailureKind::error, ending["error"]);
  } else if (ending.contains("unsupported")) {
    call_result.verdict = Verdict::skipped(ending["unsupported"]);
  } else {
    call_result = placed_->read_back();
    for (const std::string& name : json_names(ending.at("omitted"), "omitted"))
      call_result.outputs.erase(name);
  }
  placed_.reset();
  take({call_result, Seconds(ending.value("seconds", 0.0)), ending.value("device_lost", false)});
}

std::unique_ptr<Session> saved_session(const Json& request) {
  const std::string path = request.at("path");
  const Case c = load_case(path);
  return in_context(path, [&] {
    if (const std::string op = request.at("op"); !op.empty() && op != c.op)
      reject("the case is of {}, but the kernel computes {}", c.op, op);
    const std::string contract = request.at("contract");
    return std::make_unique<SavedSession>(
        path, CaseCheck(c, operation_named(c.op).contract(contract.empty() ? c.contract : contract)));
  });
}

std::unique_ptr<Session> worker_session(const Json& request) {
  return std::make_unique<WorkerSession>(request);
}

}  // namespace attncheck::python
