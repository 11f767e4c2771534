// attncheck-worker LIBRARY OPTIONS EMULATION: loads a backend and serves calls on a socket. Only attncheck
// starts it.
#include <cstdio>

#include "core/error.h"
#include "harness/backend/channel.h"
#include "harness/backend/processor_name.h"
#include "harness/backend/worker/emulated_call.h"
#include "harness/backend/worker/plugin.h"
#include "harness/backend/worker/serving.h"

namespace attncheck {
namespace {

// Our source emulators give the same bits on every host. The driver's name for a GPU comes before the
// backend's own words, which may hold the number of a build.
std::string processor_of(const Hello& hello) {
  if (hello.device == ATTNCHECK_CPU) return hello.message.starts_with("emulated ") ? hello.message : "";
  const std::string name = gpu_name(hello.device);
  return !name.empty() ? name : !hello.message.empty() ? hello.message : "a GPU with no name";
}

void serve_library(const char* library, const char* options, const std::string& emulation) {
  EmulatedGpu* gpu = nullptr;
  std::optional<attncheck_backend> backend;
  Hello hello;
  try {
    if (!emulation.empty()) gpu = &load_emulated_runtime(Emulation::parse(emulation));
    backend = load_plugin(library);
    if (const std::string reason = gpu == nullptr ? "" : gpu->why_nothing_runs(); !reason.empty()) {
      refuse(Hello::State::cannot_emulate, reason);
      return;
    }
    if (backend->open == nullptr && *options != '\0')
      reject("it takes no options, but was given '{}'", options);
    if (backend->open != nullptr) hello.message = call_backend(backend->open, options);
    hello.device = backend->device;
    if (gpu == nullptr) hello.processor = processor_of(hello);
  } catch (const BackendFailure& failure) {
    if (gpu != nullptr) {
      if (const EmulatedCall opening = gpu->end_call(); opening.end != EmulatedCall::End::finished) {
        const bool is_its_fault = opening.end != EmulatedCall::End::cannot_run;
        refuse(is_its_fault ? Hello::State::error : Hello::State::cannot_emulate, opening.message);
        return;
      }
    }
    refuse(!backend                                ? Hello::State::not_loaded
           : failure.status == ATTNCHECK_NO_DEVICE ? Hello::State::no_device
                                                   : Hello::State::error,
           failure.what());
    return;
  } catch (const BadInput& error) {
    refuse(Hello::State::error, error.what());
    return;
  }
  const ContractOf contract_of = [&](const std::string& op) {
    const char* text = backend->contract(op.c_str());
    return text == nullptr ? std::nullopt : std::optional<std::string>(text);
  };
  serve(hello, contract_of, [&](const Call& call) { return execute(*backend, call, gpu); });
}

}  // namespace
}  // namespace attncheck

int main(int argc, char** argv) {
  if (argc != 4) {
    std::fputs("attncheck-worker is started by attncheck\n", stderr);
    return 2;
  }
  try {
    attncheck::become_worker();
    attncheck::serve_library(argv[1], argv[2], argv[3]);
    return 0;
  } catch (const attncheck::ChannelClosed&) {
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "attncheck-worker: %s\n", error.what());
  }
  return 1;
}
