// attncheck-worker LIBRARY OPTIONS: loads a backend and serves calls on a socket. Only attncheck starts it.
#include <cstdio>

#include "core/error.h"
#include "harness/backend/channel.h"
#include "harness/backend/worker/plugin.h"
#include "harness/backend/worker/serving.h"

namespace attncheck {
namespace {

void serve_library(const char* library, const char* options) {
  std::optional<attncheck_backend> backend;
  Hello hello;
  try {
    backend = load_plugin(library);
    if (backend->open == nullptr && *options != '\0')
      reject("it takes no options, but was given '{}'", options);
    if (backend->open != nullptr) hello.message = call_backend(backend->open, options);
    hello.device = backend->device;
  } catch (const BackendFailure& failure) {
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
  serve(hello, contract_of, [&](const Call& call) { return execute(*backend, call); });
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
    attncheck::serve_library(argv[1], argv[2]);
    return 0;
  } catch (const attncheck::ChannelClosed&) {
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "attncheck-worker: %s\n", error.what());
  }
  return 1;
}
