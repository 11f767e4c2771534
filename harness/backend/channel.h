// The socket between the harness and a worker. It carries case files, each preceded by its length.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <stdexcept>

#include "core/case_file.h"
#include "core/text.h"

namespace attncheck {

inline constexpr int kWorkerSocket = 3;  // the descriptor on which a worker finds it

struct ChannelClosed : std::runtime_error {
  ChannelClosed() : std::runtime_error("the other process has gone") {}
};

struct ChannelTimeout : std::runtime_error {
  ChannelTimeout() : std::runtime_error("the other process did not answer in time") {}
};

using Deadline = std::chrono::steady_clock::time_point;

// Starts `command` as `process`, with the other end of the returned socket at kWorkerSocket.
FileDescriptor spawn_connected(Names command, pid_t& process);

void send_message(int socket, const Case& message, Deadline deadline = Deadline::max());
Case receive_message(int socket, Deadline deadline = Deadline::max());

}  // namespace attncheck
