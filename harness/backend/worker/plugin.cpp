#include "harness/backend/worker/plugin.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "core/error.h"
#include "harness/backend/worker/described_call.h"
#include "harness/backend/worker/emulated_call.h"
#include "harness/backend/worker/placed_call.h"

namespace attncheck {
namespace {

static_assert(static_cast<int>(DType::e5m2) == ATTNCHECK_E5M2 && static_cast<int>(DType::i8) == ATTNCHECK_I8);

// An error that a backend returns for a call's arguments, and not for a fault of its device.
struct RefusedCall : BackendFailure {
  using BackendFailure::BackendFailure;
};

// For the functions that are given the call. A device that has faulted fails to synchronize.
template <class Function, class... Args>
void offer_call(const attncheck_backend& backend, Function function, Args... args) {
  try {
    call_backend(function, args...);
  } catch (const BackendFailure& failure) {
    std::array<char, ATTNCHECK_MESSAGE_SIZE> message{};
    if (failure.status == ATTNCHECK_ERROR &&
        (backend.synchronize == nullptr || backend.synchronize(message.data()) == ATTNCHECK_OK))
      throw RefusedCall(failure.status, failure.what());
    throw;
  }
}

CallResult place_and_run(const attncheck_backend& backend, const Call& call, EmulatedGpu* gpu) {
  PlacedCall placed(backend, call);
  std::vector<attncheck_tensor> tensors;
  for (const PlacedCall::View& view : placed.views()) tensors.push_back(view.tensor);
  DescribedCall described(call, std::move(tensors));
  attncheck_call& given = described.get();
  if (backend.workspace_size != nullptr)
    offer_call(backend, backend.workspace_size, &given, &given.workspace_bytes);
  given.workspace = placed.add_workspace(static_cast<int64_t>(given.workspace_bytes));

  if (backend.synchronize != nullptr) call_backend(backend.synchronize);  // the uploads, whatever the stream
  if (gpu != nullptr) {  // a card cannot touch tensors that are in the host's memory
    gpu->begin_call(backend.device == ATTNCHECK_CPU ? std::vector<Region>() : regions_of(placed),
                    given.schedule_seed, call.trial, call.is_traced);
  }
  const auto start = std::chrono::steady_clock::now();
  offer_call(backend, backend.run, &given);
  if (backend.synchronize != nullptr) call_backend(backend.synchronize);
  const Seconds time = std::chrono::steady_clock::now() - start;
  if (gpu != nullptr) gpu->release_tensors();  // the guard bands are read next
  CallResult result = placed.read_back();
  result.time = time;
  result.damaged = result.verdict.failed();
  return result;
}

CallResult try_call(const attncheck_backend& backend, const Call& call, EmulatedGpu* gpu) {
  try {
    return place_and_run(backend, call, gpu);
  } catch (const BackendFailure& failure) {
    if (failure.status == ATTNCHECK_UNSUPPORTED) return {Verdict::skipped(failure.what()), {}};
    Verdict verdict = Verdict::failure(FailureKind::error, failure.what());
    verdict.invalid_access = failure.status == ATTNCHECK_INVALID_ACCESS;
    verdict.refusal = dynamic_cast<const RefusedCall*>(&failure) != nullptr;
    return {.verdict = verdict, .damaged = true};
  } catch (const BadInput& too_large) {
    return {Verdict::skipped(too_large.what()), {}};
  }
}

}  // namespace

attncheck_backend load_plugin(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw BackendFailure(ATTNCHECK_UNSUPPORTED, dlerror());
  const auto get =
      reinterpret_cast<decltype(&attncheck_get_backend)>(dlsym(library, "attncheck_get_backend"));
  const attncheck_backend* theirs = get == nullptr ? nullptr : get();
  if (theirs == nullptr) reject("{} offers no attncheck_get_backend", path);
  attncheck_backend backend{.device = ATTNCHECK_CPU};
  std::memcpy(&backend, theirs, std::min(theirs->size, sizeof backend));
  if (backend.abi_version != ATTNCHECK_ABI_VERSION) {
    reject("its abi_version is {} and its size {}, but this release loads version {}", backend.abi_version,
           backend.size, ATTNCHECK_ABI_VERSION);
  }
  if (backend.contract == nullptr || backend.run == nullptr) reject("it lacks `contract` or `run`");
  const bool has_memory = backend.allocate != nullptr && backend.release != nullptr &&
                          backend.upload != nullptr && backend.download != nullptr &&
                          backend.synchronize != nullptr;
  if (backend.device != ATTNCHECK_CPU && !has_memory) {
    reject(
        "its `device` is not ATTNCHECK_CPU, so it needs `synchronize`, `allocate`, `release`, `upload` and "
        "`download`");
  }
  return backend;
}

CallResult execute(const attncheck_backend& backend, const Call& call, EmulatedGpu* gpu) {
  CallResult result = try_call(backend, call, gpu);
  if (gpu == nullptr) return result;
  end_emulated_call(*gpu, result);
  const bool has_ended_badly =
      result.verdict.cannot_emulate || (result.verdict.failed() && result.verdict.kind != FailureKind::race);
  result.damaged = has_ended_badly && !call.trial;  // a trial's faults are hidden from the library
  return result;
}

}  // namespace attncheck
