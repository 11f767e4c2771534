// attncheck-worker LIBRARY OPTIONS: loads a backend and serves calls on a socket. Only attncheck starts it.
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "core/error.h"
#include "harness/channel.h"
#include "harness/worker/plugin.h"

namespace attncheck {
namespace {

// A hung kernel must not outlive the harness.
void exit_when_orphaned() {
  std::thread([] {
    pollfd socket{kWorkerSocket, POLLRDHUP, 0};
    while (poll(&socket, 1, -1) <= 0) {
    }
    std::this_thread::sleep_for(std::chrono::seconds(5));
    _exit(1);
  }).detach();
}

std::optional<attncheck_backend> open_backend(const char* library, const char* options) {
  const auto answer = [](const std::string& state, const Metadata& notes) {
    send_message(kWorkerSocket, {.op = state, .notes = notes});
  };
  bool loaded = false;
  try {
    const attncheck_backend backend = load_plugin(library);
    loaded = true;
    if (backend.open == nullptr && *options != '\0')
      reject("it takes no options, but was given '{}'", options);
    const std::string description = backend.open == nullptr ? "" : call_backend(backend.open, options);
    answer("open", {{"message", description}, {"device", std::to_string(backend.device)}});
    return backend;
  } catch (const BackendFailure& failure) {
    answer(!loaded                                 ? "not loaded"
           : failure.status == ATTNCHECK_NO_DEVICE ? "no device"
                                                   : "error",
           {{"message", failure.what()}});
  } catch (const BadInput& error) {
    answer("error", {{"message", error.what()}});
  }
  return std::nullopt;
}

Case serve(const attncheck_backend& backend, const Case& request) {
  if (request.notes.contains("request")) {
    const char* contract = backend.contract(request.op.c_str());
    return {.op = "contract", .notes = contract == nullptr ? Metadata{} : Metadata{{"text", contract}}};
  }
  const Execution execution = execute(backend, request);
  return {.op = name_of(execution.verdict.outcome),
          .actual = execution.outputs,
          .notes = {{"fault", name_of(execution.verdict.fault)}, {"message", execution.verdict.detail}}};
}

}  // namespace
}  // namespace attncheck

int main(int argc, char** argv) {
  using attncheck::kWorkerSocket;
  if (argc != 3) {
    std::fputs("attncheck-worker is started by attncheck\n", stderr);
    return 2;
  }
  const rlimit no_core_files{0, 0};  // shrinking a crash would leave hundreds
  setrlimit(RLIMIT_CORE, &no_core_files);
  try {
    attncheck::exit_when_orphaned();
    const auto backend = attncheck::open_backend(argv[1], argv[2]);
    while (backend)
      send_message(kWorkerSocket, attncheck::serve(*backend, attncheck::receive_message(kWorkerSocket)));
  } catch (const attncheck::ChannelClosed&) {
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "attncheck-worker: %s\n", error.what());
  }
  return 1;
}
