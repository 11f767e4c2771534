#include "harness/backend/worker/emulated_call.h"

#include <dlfcn.h>

#include <utility>

#include "core/error.h"
#include "harness/backend/backend.h"

namespace attncheck {
namespace {

EmulatedGpu& load_emulator(const char* file, const Emulation& emulation) {
  void* library = dlopen((emulation_folder() / file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) reject("cannot load the emulator: {}", dlerror());
  EmulatedGpu& gpu = *reinterpret_cast<decltype(&attncheck_get_emulated_gpu)>(
      dlsym(library, "attncheck_get_emulated_gpu"))();
  gpu.configure(emulation);
  return gpu;
}

}  // namespace

// The dynamic linker looks among the loaded libraries for a name, before it looks on any path.
EmulatedGpu& load_emulated_runtime(const Emulation& emulation) {
  return load_emulator("libcudart.so.13", emulation);
}

EmulatedGpu& load_emulated_gpu(const Emulation& emulation) {
  return load_emulator("libattncheck-emulated-gpu.so", emulation);
}

std::vector<Region> regions_of(const PlacedCall& placed) {
  std::vector<Region> regions;
  const auto add = [&](const PlacedTensor& tensor) {
    regions.push_back({tensor.name(), static_cast<std::byte*>(tensor.describe().data), tensor.span_bytes()});
  };
  for (const PlacedTensor& tensor : placed.tensors()) add(tensor);
  if (placed.workspace()) add(*placed.workspace());
  return regions;
}

void end_emulated_call(EmulatedGpu& gpu, CallResult& result) {
  using End = EmulatedCall::End;
  EmulatedCall call = gpu.end_call();
  result.work = std::move(call.work);
  Verdict& verdict = result.verdict;
  if (call.end == End::cannot_run) {
    verdict = Verdict::skipped(call.message);
    verdict.cannot_emulate = true;
  } else if (call.end != End::finished) {
    verdict = Verdict::failure(FailureKind::error, call.message);
    verdict.invalid_access = call.end == End::invalid_access;
  } else if (verdict.kind == FailureKind::error && !call.refusal.empty()) {
    if (verdict.detail.find(call.refusal) == std::string::npos) verdict.detail += "; " + call.refusal;
  } else if (verdict.outcome == Outcome::pass && !result.work.races.empty()) {
    verdict = race_verdict(result.work.races.front());
  }
  verdict.refusal = verdict.refusal && result.work.races.empty();
  if (call.end != End::finished) result.outputs.clear();
}

}  // namespace attncheck
