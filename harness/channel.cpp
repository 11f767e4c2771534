#include "harness/channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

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
