#include "harness/backend/worker/placed_call.h"

#include <algorithm>

#include "core/emulated_gpu.h"
#include "core/error.h"

namespace attncheck {
namespace {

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

Tensor stored_input(const Call& call, const std::string& name, const std::optional<FarPages>& far) {
  const Tensor& tensor = call.inputs.at(name);
  if (!far || !(contains(far->tables, name) || contains(far->slots, name))) return tensor;
  int64_t pages = 0;  // an operation's caches need not have the same number
  for (const std::string& cache : far->caches) pages = std::max(pages, call.inputs.at(cache).shape[0]);
  return with_pages_moved(tensor, *far, pages, contains(far->slots, name) ? far->page_size : 1);
}

bool holds_an_output(const Aliases& aliases, const std::string& input) {
  return std::ranges::any_of(aliases, [&](const auto& alias) { return alias.second.input == input; });
}

}  // namespace

PlacedCall::PlacedCall(const attncheck_backend& backend, const Call& call) : backend_(backend), call_(call) {
  for (const auto& [name, tensor] : call.outputs) {
    if (const auto alias = call.aliases.find(name); alias != call.aliases.end()) {
      aliases_.insert(*alias);
    } else {
      tensors_.emplace_back(backend, name, tensor, call.placement);
    }
  }
  for (const auto& [name, tensor] : call.inputs) {
    if (call.outputs.contains(name)) continue;
    // What the kernel leaves in a tensor that holds an output is read back into this copy.
    const Tensor stored =
        holds_an_output(aliases_, name) ? tensor.clone() : stored_input(call, name, call.placement.far_pages);
    tensors_.emplace_back(backend, name, stored, call.placement);
  }
}

std::vector<PlacedCall::View> PlacedCall::views() const {
  std::vector<View> all;
  for (const PlacedTensor& holder : tensors_) {
    all.push_back({holder.describe(), &holder});
    for (const auto& [output, alias] : aliases_) {
      if (alias.input != holder.name()) continue;
      attncheck_tensor slice = holder.describe();
      const int64_t offset = holder.logical().numel() == 0 ? 0 : alias.index * slice.strides[0];
      slice.name = output.c_str();
      slice.data = static_cast<std::byte*>(slice.data) + offset * size_of(holder.logical().dtype);
      --slice.rank;
      ++slice.shape;
      ++slice.strides;
      all.push_back({slice, &holder});
    }
  }
  return all;
}

void* PlacedCall::add_workspace(int64_t bytes) {
  const Tensor dirt = Tensor::zeros(DType::u8, {bytes});
  dirt.fill(call_.placement.poison == Poison::nan ? 0xff : 0x7b);  // NaN, or huge, in every real type
  return workspace_.emplace(backend_, kWorkspaceName, dirt, call_.placement).describe().data;
}

std::string PlacedCall::read_aliases(const PlacedTensor& input, Tensors& outputs) const {
  const Tensor& before = call_.inputs.at(input.name());
  const Tensor& after = input.logical();
  for (const auto& [output, alias] : aliases_) {
    if (alias.input != input.name()) continue;
    outputs[output] = after.select(0, alias.index).clone();
    after.select(0, alias.index).copy_from(before.select(0, alias.index));
  }
  const int64_t changed = first_difference(before, after);
  if (changed < 0) return "";
  return fmt::format("the kernel wrote to its input {}{}, which is no part of an output", input.name(),
                     to_string(unravel(changed, before.shape)));
}

CallResult PlacedCall::read_back() {
  CallResult result;
  Names damage;
  if (workspace_) damage.push_back(workspace_->read_back(/*writable=*/true));
  for (PlacedTensor& tensor : tensors_) {
    const bool is_output = call_.outputs.contains(tensor.name());
    const bool is_aliased = holds_an_output(aliases_, tensor.name());
    damage.push_back(tensor.read_back(/*writable=*/is_output || is_aliased));
    if (is_output) result.outputs[tensor.name()] = tensor.logical();
    if (is_aliased) damage.push_back(read_aliases(tensor, result.outputs));
  }
  std::erase(damage, "");
  if (!damage.empty()) result.verdict = Verdict::failure(FailureKind::memory, join(damage, "; "));
  return result;
}

}  // namespace attncheck
