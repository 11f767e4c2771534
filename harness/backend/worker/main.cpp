// attncheck-worker LIBRARY OPTIONS: loads a backend and serves calls on a socket. Only attncheck starts it.
#include <cstdio>

#include "core/error.h"
#include "harness/backend/channel.h"
#include "harness/backend/worker/plugin.h"
#include "harness/backend/worker/serving.h"

namespace attncheck {
namespace {

std::optional<attncheck_backend> open_backend(const char* library, const char* options) {
  bool loaded = false;
  try {
    const attncheck_backend backend = load_plugin(library);
    loaded = true;
    if (backend.open == nullptr && *options != '\0')
      reject("it takes no options, but was given '{}'", options);
    const std::string description = backend.open == nullptr ? "" : call_backend(backend.open, options);
    greet("open", {{"message", description}, {"device", std::to_string(backend.device)}});
    return backend;
  } catch (const BackendFailure& failure) {
    greet(!loaded                                 ? "not loaded"
          : failure.status == ATTNCHECK_NO_DEVICE ? "no device"
                                                  : "error",
          {{"message", failure.what()}});
  } catch (const BadInput& error) {
    greet("error", {{"message", error.what()}});
  }
  return std::nullopt;
}

void serve(const attncheck_backend& backend) {
  while (true) {
    const Case call = receive_call([&](const std::string& op) { return backend.contract(op.c_str()); });
    Seconds time{};
    const CallResult call_result = execute(backend, call, time);
    send_result(call_result, time, /*unharmed=*/false);
  }
}

}  // namespace
}  // namespace attncheck

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("attncheck-worker is started by attncheck\n", stderr);
    return 2;
  }
  try {
    attncheck::become_worker();
    if (const auto backend = attncheck::open_backend(argv[1], argv[2])) attncheck::serve(*backend);
  } catch (const attncheck::ChannelClosed&) {
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "attncheck-worker: %s\n", error.what());
  }
  return 1;
}
