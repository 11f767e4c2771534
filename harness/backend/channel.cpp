#include "harness/backend/channel.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace attncheck {
namespace {

// Moves `bytes` with `step`, which does not block and returns what it moved, as send and recv do.
template <class Step>
void transfer(int socket, int16_t event, int64_t bytes, Deadline deadline, Step step) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t moved = step(done);
    if (moved > 0) {
      done += moved;
      continue;
    }
    if (moved == 0 || (errno != EAGAIN && errno != EINTR)) throw ChannelClosed();
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
    if (left.count() <= 0) throw ChannelTimeout();
    pollfd waiting{socket, event, 0};
    poll(&waiting, 1, static_cast<int>(std::min<int64_t>(left.count(), INT32_MAX)));
  }
}

}  // namespace

FileDescriptor spawn_connected(Names command, pid_t& process) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    reject("cannot make a socket: {}", std::strerror(errno));
  FileDescriptor ours(ends[0]);
  const FileDescriptor theirs(ends[1]);
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), kWorkerSocket);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO,
                                   STDOUT_FILENO);  // a kernel's printf stays out of reports
  const int error = posix_spawnp(&process, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) reject("cannot start {}: {}", command[0], std::strerror(error));
  return ours;
}

void send_message(int socket, const Case& message, Deadline deadline) {
  const ByteSink sink = [&](const void* data, int64_t bytes) {
    transfer(socket, POLLOUT, bytes, deadline, [&](int64_t done) {
      return send(socket, static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL | MSG_DONTWAIT);
    });
  };
  int64_t length = 0;
  write_case(message, [&](const void* /*data*/, int64_t bytes) { length += bytes; });
  sink(&length, sizeof length);
  write_case(message, sink);
}

Case receive_message(int socket, Deadline deadline) {
  const auto read = [&](void* data, int64_t bytes) {
    transfer(socket, POLLIN, bytes, deadline, [&](int64_t done) {
      return recv(socket, static_cast<char*>(data) + done, bytes - done, MSG_DONTWAIT);
    });
  };
  Bytes bytes;
  read(&bytes.size, sizeof bytes.size);
  bytes.data = allocate_bytes(bytes.size);
  read(bytes.data.get(), bytes.size);
  return parse_case(bytes);
}

}  // namespace attncheck
