// Our four backends behind the C interface.
#include "attncheck/backend.h"

#include <fmt/core.h>

#include <cstdio>
#include <map>
#include <optional>
#include <sstream>

#include "core/c_call.h"
#include "core/text.h"
#include "optimized/backend/graph.h"
#include "optimized/backend/launchers.h"

#ifdef GPU_EMULATED
#include "optimized/gpu/emulator/instructions.h"
#include "optimized/gpu/emulator/probe.h"
#endif

namespace attncheck::optimized {
namespace {

struct Backend {
  Setup setup;
  bool prints_counters = false;
  std::optional<GraphRunner> graphs;
  std::map<std::string, std::pair<Launcher, std::string>, std::less<>> operations;  // with their contracts
};

Backend backend;

void say(char* message, const std::string& text) {
  std::snprintf(message, ATTNCHECK_MESSAGE_SIZE, "%s", text.c_str());
}

template <class Action>
attncheck_status guarded(char* message, Action action) {
  try {
    action();
    return ATTNCHECK_OK;
  } catch (const std::exception& error) {
    say(message, error.what());
    if (dynamic_cast<const gpu::NoDevice*>(&error) != nullptr) return ATTNCHECK_NO_DEVICE;
    return dynamic_cast<const gpu::Unsupported*>(&error) != nullptr ? ATTNCHECK_UNSUPPORTED : ATTNCHECK_ERROR;
  }
}

Call call_of(const attncheck_call& given) {
  return {&backend.setup,          tensors_of(given.inputs), tensors_of(given.outputs),
          params_of(given.params), workspace_of(given),      given.stream};
}

const Launcher& launcher_of(const attncheck_call& call) {
  const auto found = backend.operations.find(call.op);
  if (found == backend.operations.end()) throw gpu::Unsupported(fmt::format("no kernel for {}", call.op));
  return found->second.first;
}

Names split_options(const char* text, const Names& known) {
  Names options;
  std::istringstream stream(text);
  for (std::string option; std::getline(stream, option, ',');) {
    expect_known("backend option", option, known);
    options.push_back(option);
  }
  return options;
}

#ifdef GPU_EMULATED

Names open_target(const char* text) {
  Names known{"batch-invariant", "graph", "counters"};
#ifdef GPU_AMD
  known.emplace_back("gfx90a");
#endif
  Names options = split_options(text, known);
  const bool gfx90a = contains(options, "gfx90a");
  backend.prints_counters = contains(options, "counters");
  gpu::emulator::settings = {0, gfx90a, backend.prints_counters};
  backend.setup.device = {fmt::format("emulated {} GPU{}", gpu::kVendor.name, gfx90a ? " (gfx90a)" : ""),
                          gpu::kVendor.multiprocessors, gfx90a};
  return options;
}

#else

Names open_target(const char* text) {
  Names options = split_options(text, {"batch-invariant", "graph"});
  backend.setup.device = gpu::open_device();
  return options;
}

#endif

attncheck_status open(const char* options, char* message) {
  return guarded(message, [&] {
    const Names chosen = open_target(options);
    backend.setup.batch_invariant = contains(chosen, "batch-invariant");
    backend.graphs.reset();
    if (contains(chosen, "graph")) backend.graphs.emplace();
    for (const Launcher& launcher : launchers()) {
      backend.operations[launcher.op] = {
          launcher, fmt::format(R"({{"supports": {}, "arithmetic": {{{} "flushes_subnormals": {}}}, )"
                                R"("promises": {{"repeatable": true, "batch_invariant": {}}}}})",
                                launcher.supports, launcher.arithmetic,
                                backend.setup.device.flushes_subnormals, backend.setup.batch_invariant)};
    }
    say(message, backend.setup.device.name);
  });
}

const char* contract(const char* op) {
  const auto found = backend.operations.find(op);
  return found == backend.operations.end() ? nullptr : found->second.second.c_str();
}

attncheck_status workspace_size(const attncheck_call* call, size_t* bytes, char* message) {
  return guarded(message, [&] {
    const Launcher& launcher = launcher_of(*call);
    *bytes = launcher.workspace_bytes == nullptr ? 0 : launcher.workspace_bytes(call_of(*call));
  });
}

attncheck_status run(const attncheck_call* call, char* message) {
  return guarded(message, [&] {
#ifdef GPU_EMULATED
    gpu::emulator::settings.seed = call->schedule_seed;
#endif
    if (backend.graphs) {
      say(message, backend.graphs->run(launcher_of(*call), call_of(*call)) ? "replayed" : "captured");
    } else {
      launcher_of(*call).run(call_of(*call));
    }
#ifdef GPU_EMULATED
    if (backend.prints_counters) fmt::print(stderr, "{}", to_string(gpu::emulator::take_counters()));
#endif
  });
}

attncheck_backend describe() {
  attncheck_backend api{sizeof api, ATTNCHECK_ABI_VERSION, ATTNCHECK_CPU, open, contract, workspace_size,
                        run};
#ifndef GPU_EMULATED
#ifdef GPU_AMD
  api.device = ATTNCHECK_ROCM;
#else
  api.device = ATTNCHECK_CUDA;
#endif
  api.synchronize = [](char* message) { return guarded(message, gpu::synchronize); };
  api.allocate = [](size_t bytes, void** memory, char* message) {
    return guarded(message, [&] { *memory = gpu::allocate(bytes); });
  };
  api.release = gpu::release;
  api.upload = [](void* device, const void* host, size_t bytes, char* message) {
    return guarded(message, [&] { gpu::upload(device, host, bytes); });
  };
  api.download = [](void* host, const void* device, size_t bytes, char* message) {
    return guarded(message, [&] { gpu::download(host, device, bytes); });
  };
#endif
  return api;
}

}  // namespace
}  // namespace attncheck::optimized

const attncheck_backend* attncheck_get_backend() {
  static const attncheck_backend api = attncheck::optimized::describe();
  return &api;
}

#ifdef GPU_EMULATED
const attncheck::gpu::emulator::Probe* attncheck_get_probe() {
  namespace emulator = attncheck::gpu::emulator;
  const auto start_counting = [](int multiprocessors) {
    emulator::settings.count = true;
    attncheck::optimized::backend.setup.device.multiprocessors = multiprocessors;
  };
  static const emulator::Probe probe{attncheck::gpu::kVendor, start_counting, emulator::take_counters};
  return &probe;
}
#endif
