#include "harness/worker/plugin.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "core/error.h"
#include "harness/worker/placed_tensor.h"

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

// A page takes up `unit` of the table's values.
Tensor with_pages_moved(const Tensor& table, const FarPages& far, int64_t pages, int64_t unit) {
  const Tensor moved = table.clone();
  const Tensor flat = moved.reshaped({moved.numel()});
  for (int64_t i = 0; i < flat.numel(); ++i) {
    const int64_t entry = flat.integer(i);
    if (entry >= far.first * unit && entry < pages * unit)
      flat.write(flat.at(i), static_cast<double>(entry + far.shift * unit));
  }
  return moved;
}

Tensor stored_input(const Case& call, const std::string& name, const std::optional<FarPages>& far) {
  const Tensor& tensor = call.inputs.at(name);
  if (!far || !(contains(far->tables, name) || contains(far->slots, name))) return tensor;
  return with_pages_moved(tensor, *far, call.inputs.at(far->caches[0]).shape[0],
                          contains(far->slots, name) ? far->page_size : 1);
}

Execution place_and_run(const attncheck_backend& backend, const Case& call) {
  const Placement placement = Placement::parse(call.placement);
  std::deque<PlacedTensor> inputs;
  std::deque<PlacedTensor> outputs;
  List<attncheck_tensor> input_list;
  List<attncheck_tensor> output_list;
  List<attncheck_param> params;
  for (const auto& [name, tensor] : call.actual) {
    const attncheck_tensor placed = outputs.emplace_back(backend, name, tensor, placement).describe();
    output_list.add(placed);
    if (call.inputs.contains(name)) input_list.add(placed);
  }
  for (const auto& [name, tensor] : call.inputs) {
    if (call.actual.contains(name)) continue;
    const Tensor stored = stored_input(call, name, placement.far_pages);
    input_list.add(inputs.emplace_back(backend, name, stored, placement).describe());
  }
  for (const auto& [name, value] : call.params) params.add(param_of(name, value));

  attncheck_call given{sizeof given,
                       call.op.c_str(),
                       input_list.get(),
                       output_list.get(),
                       params.get(),
                       nullptr,
                       0,
                       nullptr,
                       static_cast<uint64_t>(placement.seed)};
  size_t workspace_bytes = 0;
  if (backend.workspace_size != nullptr) call_backend(backend.workspace_size, &given, &workspace_bytes);
  const Tensor dirt = Tensor::zeros(DType::u8, {static_cast<int64_t>(workspace_bytes)});
  dirt.fill(placement.poison == Poison::nan ? 0xff : 0x7b);  // NaN, or huge, in every real type
  PlacedTensor workspace(backend, "the workspace", dirt, placement);
  given.workspace = workspace.describe().data;
  given.workspace_bytes = workspace_bytes;

  if (backend.synchronize != nullptr) call_backend(backend.synchronize);  // the uploads, whatever the stream
  call_backend(backend.run, &given);
  if (backend.synchronize != nullptr) call_backend(backend.synchronize);

  Execution execution;
  Names damage{workspace.read_back(/*writable=*/true)};
  for (PlacedTensor& output : outputs) {
    damage.push_back(output.read_back(/*writable=*/true));
    execution.outputs[output.name()] = output.logical();
  }
  for (PlacedTensor& input : inputs) damage.push_back(input.read_back(/*writable=*/false));
  std::erase(damage, "");
  if (!damage.empty()) execution.verdict = Verdict::failure(Fault::memory, join(damage, "; "));
  return execution;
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

Execution execute(const attncheck_backend& backend, const Case& call) {
  try {
    return place_and_run(backend, call);
  } catch (const BackendFailure& failure) {
    if (failure.status == ATTNCHECK_UNSUPPORTED) return {Verdict::skipped(failure.what()), {}};
    return {Verdict::failure(Fault::error, failure.what()), {}};
  } catch (const BadInput& too_large) {
    return {Verdict::skipped(too_large.what()), {}};
  }
}

}  // namespace attncheck
