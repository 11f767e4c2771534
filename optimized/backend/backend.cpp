// Our four backends behind the C interface.
#include "attncheck/backend.h"

#include <fmt/core.h>

#include <cstdio>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "core/c_call.h"
#include "core/text.h"
#include "optimized/backend/graph.h"
#include "optimized/backend/launchers.h"
#include "optimized/common/contract.h"

#ifdef GPU_EMULATED
#include "emulator/device/recorder.h"
#include "emulator/source/machine.h"
#include "optimized/backend/probe.h"
#include "optimized/gpu/instructions_emulated.h"
#endif

namespace attncheck::optimized {
namespace {

struct Backend {
  Setup setup;
  std::optional<GraphRunner> graphs;
  std::map<std::string, Launcher, std::less<>> launchers;  // by operation, with whole contracts
#ifdef GPU_EMULATED
  emulator::Recorder recorder;
  bool prints_counters = false;
  attncheck_status last_run = ATTNCHECK_OK;
#endif
};

Backend backend;

Call launcher_call(const attncheck_call& given) { return call_of<Call>(given, &backend.setup, given.stream); }

const Launcher& launcher_of(const attncheck_call& call) {
  const auto found = backend.launchers.find(call.op);
  if (found == backend.launchers.end()) throw gpu::Unsupported(fmt::format("no kernel for {}", call.op));
  return found->second;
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
  const emulator::Vendor& vendor = gpu::kArchitecture.vendor;
  const emulator::Architecture& other = is_amd(vendor) ? emulator::kGfx90a : emulator::kSm90;
  Names options = split_options(text, {"batch-invariant", "graph", "counters", other.name});
  const emulator::Architecture& chosen = contains(options, other.name) ? other : gpu::kArchitecture;
  backend.prints_counters = contains(options, "counters");
  emulator::source::settings = {0, &chosen, backend.prints_counters ? &backend.recorder : nullptr};
  backend.setup.device = {fmt::format("emulated {} GPU ({})", vendor.name, chosen.name),
                          vendor.multiprocessors, chosen.matrix_unit == emulator::MatrixUnit::cdna2};
  return options;
}

#else

Names open_target(const char* text) {
  Names options = split_options(text, {"batch-invariant", "graph"});
  backend.setup.device = gpu::open_device();
  return options;
}

#endif

// What every operation's contract says.
std::string common_contract(const Setup& setup) {
  return fmt::format(R"({{"supports": {{"poisoned_keys": "masked"}}, )"
                     R"("arithmetic": {{"flushes_subnormals": {}}}, )"
                     R"("promises": {{"repeatable": true, "indices_in_range": true, )"
                     R"("batch_invariant": {}, "chunk_invariant": {}}}}})",
                     setup.device.flushes_subnormals, setup.batch_invariant, setup.batch_invariant);
}

attncheck_status open(const char* options, char* message) {
  return guarded(message, [&] {
    const Names chosen = open_target(options);
    backend.setup.batch_invariant = contains(chosen, "batch-invariant");
    backend.graphs.reset();
    if (contains(chosen, "graph")) backend.graphs.emplace();
    const std::string common = common_contract(backend.setup);
    for (Launcher& launcher : launchers()) {
      launcher.contract = merge_contracts({common, launcher.contract});
      backend.launchers[launcher.op] = launcher;
    }
    set_message(message, backend.setup.device.name);
  });
}

const char* contract(const char* op) {
  const auto found = backend.launchers.find(op);
  return found == backend.launchers.end() ? nullptr : found->second.contract.c_str();
}

attncheck_status workspace_size(const attncheck_call* call, size_t* bytes, char* message) {
  return guarded(message, [&] {
    const Launcher& launcher = launcher_of(*call);
    *bytes = launcher.workspace_bytes == nullptr ? 0 : launcher.workspace_bytes(launcher_call(*call));
  });
}

attncheck_status run(const attncheck_call* call, char* message) {
  const attncheck_status status = guarded(message, [&] {
#ifdef GPU_EMULATED
    emulator::source::settings.seed = call->schedule_seed;
#endif
    if (backend.graphs) {
      set_message(message,
                  backend.graphs->run(launcher_of(*call), launcher_call(*call)) ? "replayed" : "captured");
    } else {
      launcher_of(*call).run(launcher_call(*call));
    }
#ifdef GPU_EMULATED
    if (backend.prints_counters) fmt::print(stderr, "{}", to_string(backend.recorder.take_counters()));
#endif
  });
#ifdef GPU_EMULATED
  backend.last_run = status;
#endif
  return status;
}

attncheck_backend describe() {
  attncheck_backend api{sizeof api, ATTNCHECK_ABI_VERSION, ATTNCHECK_CPU, open, contract, workspace_size,
                        run};
#ifdef GPU_EMULATED
  // It reports a fault as a card does. The harness would otherwise take a race for a refusal of the case.
  api.synchronize = [](char* /*message*/) {
    return std::exchange(backend.last_run, ATTNCHECK_OK) == ATTNCHECK_ERROR ? ATTNCHECK_ERROR : ATTNCHECK_OK;
  };
#else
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
const attncheck::optimized::Probe* attncheck_get_probe() {
  using attncheck::optimized::backend;
  const auto start_counting = [](int multiprocessors) {
    attncheck::emulator::source::settings.recorder = &backend.recorder;
    backend.setup.device.multiprocessors = multiprocessors;
  };
  static const attncheck::optimized::Probe probe{attncheck::gpu::kArchitecture.vendor, start_counting,
                                                 [] { return backend.recorder.take_counters(); }};
  return &probe;
}
#endif
