// Each message is encoded as a case file, with the fields that a case lacks in its metadata.
#include "harness/backend/messages.h"

#include <utility>

#include "core/json.h"
#include "harness/backend/emulation_messages.h"

namespace attncheck {
namespace {

template <class Number>
std::string encoded(Number number) {
  return std::to_string(static_cast<int64_t>(number));
}

template <class Number>
Number decoded(const Case& message, const std::string& name) {
  return static_cast<Number>(std::stoll(message.notes.at(name)));
}

std::string aliases_text(const Aliases& aliases) {
  Json json = Json::object();
  for (const auto& [output, alias] : aliases) json[output] = Json::array({alias.input, alias.index});
  return to_text(json);
}

Aliases aliases_from(const std::string& text) {
  const Json json = Json::parse(text);
  Aliases aliases;
  for (const auto& [output, alias] : json.items()) aliases[output] = {alias.at(0), alias.at(1)};
  return aliases;
}

}  // namespace

void send_hello(int socket, const Hello& hello) {
  send_message(socket, {.op = "hello",
                        .notes = {{"state", encoded(hello.state)},
                                  {"message", hello.message},
                                  {"processor", hello.processor},
                                  {"device", encoded(hello.device)},
                                  {"names_its_operations", encoded(hello.names_its_operations)}}});
}

Hello receive_hello(int socket, Deadline deadline) {
  const Case message = receive_message(socket, deadline);
  return {decoded<Hello::State>(message, "state"), message.notes.at("message"),
          decoded<attncheck_device>(message, "device"), decoded<bool>(message, "names_its_operations"),
          message.notes.at("processor")};
}

void send_request(int socket, const Call& call, Deadline deadline) {
  Case message{.op = call.op,
               .params = call.params,
               .inputs = call.inputs,
               .actual = call.outputs,
               .placement = call.placement.to_json()};
  if (!call.aliases.empty()) message.notes["aliases"] = aliases_text(call.aliases);
  if (call.trial) message.notes["trial"] = trial_text(*call.trial);
  if (call.is_traced) message.notes["traced"] = "";
  send_message(socket, message, deadline);
}

void send_request(int socket, const ContractQuestion& question, Deadline deadline) {
  send_message(socket, {.op = question.op, .notes = {{"question", "contract"}}}, deadline);
}

WorkerRequest receive_request(int socket) {
  Case message = receive_message(socket);
  if (message.notes.contains("question")) return ContractQuestion{message.op};
  Call call{message.op, std::move(message.params), std::move(message.inputs), std::move(message.actual),
            Placement::parse(message.placement)};
  if (message.notes.contains("aliases")) call.aliases = aliases_from(message.notes.at("aliases"));
  if (message.notes.contains("trial")) call.trial = trial_from(message.notes.at("trial"));
  call.is_traced = message.notes.contains("traced");
  return call;
}

void send_result(int socket, const CallResult& result) {
  const Verdict& verdict = result.verdict;
  const auto time = std::chrono::round<std::chrono::nanoseconds>(result.time);
  Case message{.op = "result",
               .actual = result.outputs,
               .notes = {{"outcome", encoded(verdict.outcome)},
                         {"kind", encoded(verdict.kind)},
                         {"detail", verdict.detail},
                         {"invalid_access", encoded(verdict.invalid_access)},
                         {"cannot_emulate", encoded(verdict.cannot_emulate)},
                         {"refusal", encoded(verdict.refusal)},
                         {"nanoseconds", encoded(time.count())},
                         {"damaged", encoded(result.damaged)}}};
  add_work(result.work, message);
  send_message(socket, message);
}

CallResult receive_result(int socket, Deadline deadline) {
  Case message = receive_message(socket, deadline);
  return {{.outcome = decoded<Outcome>(message, "outcome"),
           .kind = decoded<FailureKind>(message, "kind"),
           .detail = message.notes.at("detail"),
           .invalid_access = decoded<bool>(message, "invalid_access"),
           .cannot_emulate = decoded<bool>(message, "cannot_emulate"),
           .refusal = decoded<bool>(message, "refusal")},
          std::move(message.actual),
          decoded<std::chrono::nanoseconds>(message, "nanoseconds"),
          decoded<bool>(message, "damaged"),
          work_in(message)};
}

void send_contract(int socket, const std::optional<std::string>& contract) {
  Case message{.op = "contract"};
  if (contract) message.notes["text"] = *contract;
  send_message(socket, message);
}

std::optional<std::string> receive_contract(int socket, Deadline deadline) {
  const Case message = receive_message(socket, deadline);
  return message.notes.contains("text") ? std::optional(message.notes.at("text")) : std::nullopt;
}

}  // namespace attncheck
