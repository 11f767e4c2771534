// Each message is encoded as a case file, with the fields that a case lacks in its metadata.
#include "harness/backend/messages.h"

#include <utility>

#include "core/json.h"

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

std::string work_text(const EmulatedWork& work) {
  Json json = {{"counts", Json::object()}, {"races", Json::array()}};
  for (const auto& [kernel, c] : work.counts)
    json["counts"][kernel] = {c.launches, c.steps, c.mmas, c.bytes_read, c.bytes_written, c.bank_conflicts};
  for (const Race& race : work.races)
    json["races"].push_back(Json::array({race.first_chain, race.second_chain, race.message}));
  return to_text(json);
}

EmulatedWork work_from(const std::string& text) {
  const Json json = Json::parse(text);
  EmulatedWork work;
  for (const auto& [kernel, c] : json.at("counts").items())
    work.counts[kernel] = {c.at(0), c.at(1), c.at(2), c.at(3), c.at(4), c.at(5)};
  for (const Json& race : json.at("races")) work.races.push_back({race.at(0), race.at(1), race.at(2)});
  return work;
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
  send_message(socket,
               {.op = call.op,
                .params = call.params,
                .inputs = call.inputs,
                .actual = call.outputs,
                .placement = call.placement.to_json()},
               deadline);
}

void send_request(int socket, const ContractQuestion& question, Deadline deadline) {
  send_message(socket, {.op = question.op, .notes = {{"question", "contract"}}}, deadline);
}

WorkerRequest receive_request(int socket) {
  Case message = receive_message(socket);
  if (message.notes.contains("question")) return ContractQuestion{message.op};
  return Call{message.op, std::move(message.params), std::move(message.inputs), std::move(message.actual),
              Placement::parse(message.placement)};
}

void send_result(int socket, const CallResult& result) {
  const Verdict& verdict = result.verdict;
  const auto time = std::chrono::round<std::chrono::nanoseconds>(result.time);
  send_message(socket, {.op = "result",
                        .actual = result.outputs,
                        .notes = {{"outcome", encoded(verdict.outcome)},
                                  {"kind", encoded(verdict.kind)},
                                  {"detail", verdict.detail},
                                  {"invalid_access", encoded(verdict.invalid_access)},
                                  {"cannot_emulate", encoded(verdict.cannot_emulate)},
                                  {"refusal", encoded(verdict.refusal)},
                                  {"work", work_text(result.work)},
                                  {"nanoseconds", encoded(time.count())},
                                  {"damaged", encoded(result.damaged)}}});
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
          work_from(message.notes.at("work"))};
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
