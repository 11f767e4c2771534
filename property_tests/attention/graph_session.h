// A backend in this process, driven as an engine drives it under a graph: the first call allocates every
// tensor, and later ones only change what they hold.
#pragma once

#include <vector>

#include "harness/backend/worker/described_call.h"
#include "harness/backend/worker/plugin.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {

class GraphSession {
 public:
  GraphSession() : api_(load_plugin(library(subject()))) { call_backend(api_.open, "graph"); }

  // Whether the last call's launches were "captured" or "replayed".
  const std::string& how() const { return how_; }

  CallResult execute(const Call& call) {
    Tensors all = call.outputs;
    all.insert(call.inputs.begin(), call.inputs.end());
    std::vector<attncheck_tensor> tensors;
    for (const auto& [name, tensor] : all) {
      const Tensor& placed = place(name, tensor);
      tensors.push_back({sizeof(attncheck_tensor), name.c_str(), placed.data,
                         static_cast<attncheck_dtype>(placed.dtype), api_.device, 0, placed.rank(),
                         placed.shape.data(), placed.strides.data()});
    }
    DescribedCall described(call, tensors);
    attncheck_call& given = described.get();
    call_backend(api_.workspace_size, &given, &given.workspace_bytes);
    if (!memory_.contains("workspace"))  // later calls find what the last one left there
      place("workspace", Tensor::full(DType::u8, {static_cast<int64_t>(given.workspace_bytes)}, 0xff));
    given.workspace = memory_.at("workspace").data;
    how_ = call_backend(api_.run, &given);

    CallResult call_result;
    for (const auto& [name, tensor] : call.outputs) {
      const Tensor& result = call_result.outputs[name] = tensor.clone();
      copy(api_.download, result, memory_.at(name));
    }
    return call_result;
  }

 private:
  static void copy(decltype(attncheck_backend::upload) transfer, const Tensor& to, const Tensor& from) {
    if (transfer == nullptr) {
      to.copy_from(from);
    } else {
      call_backend(transfer, to.data, from.data, from.bytes());
    }
  }

  const Tensor& place(const std::string& name, const Tensor& tensor) {
    const auto [entry, is_new] = memory_.try_emplace(name, Tensor::zeros(tensor.dtype, tensor.shape));
    Tensor& placed = entry->second;
    if (placed.shape != tensor.shape) throw std::runtime_error("the shape of " + name + " has changed");
    if (is_new && api_.allocate != nullptr) {
      void* device = nullptr;
      call_backend(api_.allocate, tensor.bytes() + 1, &device);
      placed.data = static_cast<std::byte*>(device);
      placed.owner = std::shared_ptr<void>(device, api_.release);
    }
    copy(api_.upload, placed, tensor.compact());
    return placed;
  }

  attncheck_backend api_;
  Tensors memory_;
  std::string how_;
};

}  // namespace attncheck::testing
