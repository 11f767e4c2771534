#include "harness/backend/worker/serving.h"

#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <thread>

#include "harness/backend/channel.h"

namespace attncheck {

void become_worker() {
  const rlimit no_core_files{0, 0};  // shrinking a crash would leave hundreds
  setrlimit(RLIMIT_CORE, &no_core_files);
  std::thread([] {  // a hung kernel must not outlive the harness
    pollfd socket{kWorkerSocket, POLLRDHUP, 0};
    while (poll(&socket, 1, -1) <= 0) {
    }
    std::this_thread::sleep_for(std::chrono::seconds(5));
    _exit(1);
  })
      .detach();
}

void greet(const std::string& state, const Metadata& notes) {
  send_message(kWorkerSocket, {.op = state, .notes = notes});
}

Case receive_call(const std::function<const char*(const std::string& op)>& contract_of) {
  while (true) {
    Case request = receive_message(kWorkerSocket);
    if (!request.notes.contains("request")) return request;
    Case reply{.op = "contract"};
    if (const char* contract = contract_of(request.op)) reply.notes["text"] = contract;
    send_message(kWorkerSocket, reply);
  }
}

void send_result(const CallResult& call_result, Seconds time, bool unharmed) {
  Case reply{
      .op = name_of(call_result.verdict.outcome),
      .actual = call_result.outputs,
      .notes = {{"fault", name_of(call_result.verdict.kind)},
                {"message", call_result.verdict.detail},
                {"nanoseconds", std::to_string(std::chrono::round<std::chrono::nanoseconds>(time).count())}}};
  if (unharmed) reply.notes["unharmed"] = "";
  send_message(kWorkerSocket, reply);
}

}  // namespace attncheck
