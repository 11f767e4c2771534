// What the harness and a worker say to each other. The worker begins with a Hello. Then it answers each
// request: a call with its result, and a question with a contract.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "attncheck/backend.h"
#include "harness/backend/channel.h"
#include "harness/types/call.h"

namespace attncheck {

struct Hello {
  enum class State : uint8_t { open, no_device, not_loaded, cannot_emulate, error };

  State state = State::open;
  std::string message;  // describes the device, or says why the backend is not open
  attncheck_device device = ATTNCHECK_CPU;
  bool names_its_operations = true;  // a bare Python function does not
  std::string processor;  // the kind of device, on which a kernel's bits depend; empty for the host
};

struct ContractQuestion {
  std::string op;
};

using WorkerRequest = std::variant<Call, ContractQuestion>;

// All of these throw ChannelClosed or ChannelTimeout.
void send_hello(int socket, const Hello& hello);
Hello receive_hello(int socket, Deadline deadline);

void send_request(int socket, const Call& call, Deadline deadline);
void send_request(int socket, const ContractQuestion& question, Deadline deadline);
WorkerRequest receive_request(int socket);

void send_result(int socket, const CallResult& result);
CallResult receive_result(int socket, Deadline deadline);

// Nothing, if the backend lacks the operation.
void send_contract(int socket, const std::optional<std::string>& contract);
std::optional<std::string> receive_contract(int socket, Deadline deadline);

}  // namespace attncheck
