// The library behind the Python package, which calls it through ctypes. The two are released together, and
// nothing else may rely on this interface. A request names an action; its reply holds a result or an error.
#include "core/error.h"
#include "harness/backend/backend.h"
#include "harness/backend/worker/serving.h"
#include "harness/check/case_check.h"
#include "harness/diagnose/diagnose.h"
#include "harness/ops/registry.h"
#include "harness/ops/speculative/bias.h"
#include "harness/python/emulation_actions.h"
#include "harness/python/engine_actions.h"
#include "harness/python/kernel_actions.h"
#include "harness/python/message.h"
#include "harness/python/python_kernel.h"
#include "harness/run/kept_files.h"
#include "harness/types/contract_layers.h"

namespace attncheck::python {
namespace {

struct Reply {
  std::string text;
  Owners owners;
  std::unique_ptr<Backend> backend;  // if the request opened one
};

struct Exchange {
  const Json& request;
  void* about;  // by the action: the Reply that opened a backend or pool, a PendingCall, or a Callback
  Reply& reply;
};

CaseCheck check_of(const Json& request) {
  const Case c = case_from(request);
  return {c, operation_named(c.op).contract(c.contract)};
}

Json solve(const Exchange& x) {
  const Case c = check_of(x.request).record();
  return to_message(operation_named(c.op).reference(c), x.reply.owners);
}

Json list_outputs(const Exchange& x) {
  const Case c = case_from(x.request);
  const Operation& operation = operation_named(c.op);
  Json json = Json::object();
  for (const Output& output : operation.outputs(c, operation.contract(c.contract)))
    json[output.name] = {
        {"dtype", name_of(output.dtype)}, {"shape", output.shape}, {"optional", output.optional}};
  return json;
}

Json judge(const Exchange& x) {
  const CaseCheck check = check_of(x.request);
  const Case& c = check.record();
  const Verdict verdict = check.judge(c.actual);
  return to_message(c.op, check.summary(), verdict, diagnose(check, verdict));
}

Json list_biases(const Exchange& x) {
  Json json = Json::array();
  for (const SamplingBias& one : sampling_bias(case_from(x.request)))
    json.push_back(
        {{"bias", one.bias}, {"first_token", one.first_token}, {"accept_length", one.accept_length}});
  return json;
}

// Elements are not read, so that a case can be saved whatever is wrong with them.
Json save(const Exchange& x) {
  list_outputs(x);
  const std::string path = x.request.at("path");
  expect_nothing_lost(path, Writer::save, "save");
  Case c = case_from(x.request);
  mark_as_result_of(Writer::save, c);
  save_case(c, path);
  return {};
}

Json open_backend(const Exchange& x) {
  const std::string name = x.request.at("name");
  expect_known("backend", name.substr(0, name.find(':')), kOwnBackends);
  const std::string& op = operation_named(x.request.at("op").get<std::string>()).name;
  x.reply.backend = std::make_unique<Backend>(name);
  const std::optional<std::string> contract = x.reply.backend->contract(op);
  if (!contract) reject("backend {} does not have {}", name, op);
  return *contract;
}

Json call_backend(const Exchange& x) {
  const CaseCheck check = check_of(x.request);
  const std::optional<Call> call = check.first_call();
  const CallResult result =
      call ? static_cast<Reply*>(x.about)->backend->execute(*call) : CallResult{check.verdict(), {}};
  return {{"outcome", name_of(result.verdict.outcome)},
          {"detail", result.verdict.detail},
          {"outputs", to_message(result.outputs, x.reply.owners)}};
}

template <Json (*Action)(const Json&, const KernelFn&)>
Json with_kernel(const Exchange& x) {
  EmulatedGpu* gpu = emulation_from(x.request) ? &opened_gpu() : nullptr;
  return Action(x.request, python_kernel(reinterpret_cast<Callback>(x.about), gpu));
}

const std::map<std::string, Json (*)(const Exchange&), std::less<>> kActions{
    {"reference", solve},
    {"outputs", list_outputs},
    {"judge", judge},
    {"sampling_bias", list_biases},
    {"save", save},
    {"load",
     [](const Exchange& x) {
       return to_message(load_case(x.request.at("path").get<std::string>()), x.reply.owners);
     }},
    {"read_contract",
     [](const Exchange& x) {
       return Json(parse_json_object(read_contract(x.request.at("name")), "the contract"));
     }},
    {"type_key", [](const Exchange& x) { return Json(type_key(x.request.at("typed"))); }},
    {"open_backend", open_backend},
    {"call_backend", call_backend},
    {"engine_rule", [](const Exchange& x) { return apply_engine_rule(x.request, x.reply.owners); }},
    {"open_slot_pool", [](const Exchange& x) { return open_slot_pool(x.request, x.reply.owners); }},
    {"ask_slot_pool",
     [](const Exchange& x) { return ask_slot_pool(x.request, static_cast<Reply*>(x.about)->owners); }},
    {"open_emulated_gpu", [](const Exchange& x) { return open_emulated_gpu(x.request); }},
    {"add_ptx", [](const Exchange& x) { return Json(opened_gpu().add_module(x.request.at("text"))); }},
    {"lend_memory", [](const Exchange& x) { return lend_memory(x.request); }},
    {"launch_ptx", [](const Exchange& x) { return launch_ptx(x.request); }},
    {"check", with_kernel<check_generated>},
    {"replay", with_kernel<replay_saved>},
    {"serve", with_kernel<serve_harness>},
    {"refuse",
     [](const Exchange& x) {
       refuse(x.request.at("no_device") ? Hello::State::no_device : Hello::State::error,
              x.request.at("message"));
       return Json();
     }},
    {"take_call",
     [](const Exchange& x) { return static_cast<PendingCall*>(x.about)->describe(x.reply.owners); }},
    {"end_call", [](const Exchange& x) {
       static_cast<PendingCall*>(x.about)->end(x.request);
       return Json();
     }}};

Json answer(const char* action, const char* request, void* about, Reply& reply) {
  const auto error = [](const char* kind, const char* message) {
    return Json{{"error", kind}, {"message", message}};
  };
  try {
    return {{"result", kActions.at(action)({Json::parse(request), about, reply})}};
  } catch (const BadInput& bad) {
    return error("bad input", bad.what());
  } catch (const MissingDevice& missing) {
    return error(device_is_required() ? "other" : "no device", missing.what());
  } catch (const std::bad_alloc&) {
    return error("memory", "out of memory");
  } catch (const std::exception& other) {
    return error("other", other.what());
  }
}

}  // namespace
}  // namespace attncheck::python

#pragma GCC visibility push(default)
extern "C" {

void* attncheck_ask(const char* action, const char* request, void* about) {
  using attncheck::python::Reply;
  auto reply = std::make_unique<Reply>();
  reply->text = attncheck::to_text(answer(action, request, about, *reply));
  return reply.release();
}

const char* attncheck_reply_text(void* reply) {
  return static_cast<attncheck::python::Reply*>(reply)->text.c_str();
}

void attncheck_reply_free(void* reply) { delete static_cast<attncheck::python::Reply*>(reply); }
}
#pragma GCC visibility pop
