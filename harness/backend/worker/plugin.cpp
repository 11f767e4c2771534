#include "harness/backend/worker/plugin.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "core/error.h"
#include "harness/backend/worker/placed_call.h"

namespace attncheck {
namespace {

static_assert(static_cast<int>(DType::e5m2) == ATTNCHECK_E5M2 &&
              static_cast<int>(DType::boolean) == ATTNCHECK_BOOL);

// A list for the C interface: pointers to stable entries, then null.
template <class Entry>
class List {
 public:
  void add(const Entry& entry) { pointers_.insert(pointers_.end() - 1, &entries_.emplace_back(entry)); }
  const Entry* const* get() const { return pointers_.data(); }

 private:
  std::deque<Entry> entries_;
  std::vector<const Entry*> pointers_{nullptr};
};

attncheck_param param_of(const std::string& name, const Value& value) {
  attncheck_param param{
      sizeof param, name.c_str(), static_cast<attncheck_param_type>(value.index()), 0, 0, ""};
  param.integer = value == Value(true) ? 1 : as_integer(value).value_or(0);
  param.real = as_real(value).value_or(0);
  if (const auto* text = std::get_if<std::string>(&value)) param.text = text->c_str();
  return param;
}

CallResult place_and_run(const attncheck_backend& backend, const Case& call, Seconds& time) {
  PlacedCall placed(backend, call);
  List<attncheck_tensor> inputs;
  List<attncheck_tensor> outputs;
  List<attncheck_param> params;
  for (const PlacedTensor& tensor : placed.tensors()) {
    if (call.inputs.contains(tensor.name())) inputs.add(tensor.describe());
    if (call.actual.contains(tensor.name())) outputs.add(tensor.describe());
  }
  for (const auto& [name, value] : call.params) params.add(param_of(name, value));

  attncheck_call given{.size = sizeof given,
                       .op = call.op.c_str(),
                       .inputs = inputs.get(),
                       .outputs = outputs.get(),
                       .params = params.get(),
                       .schedule_seed = static_cast<uint64_t>(placed.placement().seed)};
  if (backend.workspace_size != nullptr) call_backend(backend.workspace_size, &given, &given.workspace_bytes);
  given.workspace = placed.add_workspace(static_cast<int64_t>(given.workspace_bytes));

  if (backend.synchronize != nullptr) call_backend(backend.synchronize);  // the uploads, whatever the stream
  const auto start = std::chrono::steady_clock::now();
  call_backend(backend.run, &given);
  if (backend.synchronize != nullptr) call_backend(backend.synchronize);
  time = std::chrono::steady_clock::now() - start;
  return placed.read_back();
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

CallResult execute(const attncheck_backend& backend, const Case& call, Seconds& time) {
  try {
    return place_and_run(backend, call, time);
  } catch (const BackendFailure& failure) {
    if (failure.status == ATTNCHECK_UNSUPPORTED) return {Verdict::skipped(failure.what()), {}};
    return {Verdict::failure(FailureKind::error, failure.what()), {}};
  } catch (const BadInput& too_large) {
    return {Verdict::skipped(too_large.what()), {}};
  }
}

}  // namespace attncheck
