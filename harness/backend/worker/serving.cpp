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

void serve(const Hello& hello, const ContractOf& contract_of, const KernelFn& kernel) {
  try {
    send_hello(kWorkerSocket, hello);
    while (true) {
      const WorkerRequest request = receive_request(kWorkerSocket);
      if (const auto* call = std::get_if<Call>(&request)) {
        send_result(kWorkerSocket, kernel(*call));
      } else {
        send_contract(kWorkerSocket, contract_of(std::get<ContractQuestion>(request).op));
      }
    }
  } catch (const ChannelClosed&) {  // NOLINT(bugprone-empty-catch): the harness is done
  }
}

void refuse(Hello::State state, const std::string& reason) { send_hello(kWorkerSocket, {state, reason}); }

}  // namespace attncheck
