// A backend in this process, driven as an engine drives it under a graph: the first call allocates every
// tensor, and later ones only change what they hold.
#pragma once

#include <dlfcn.h>

#include <deque>

#include "harness/backend/worker/plugin.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {

class GraphSession {
 public:
  GraphSession() {
    void* module = dlopen(library(subject()).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (module == nullptr) throw std::runtime_error(dlerror());
    api_ = *reinterpret_cast<decltype(&attncheck_get_backend)>(dlsym(module, "attncheck_get_backend"))();
    call_backend(api_.open, "graph");
  }

  // Whether the last call's launches were "captured" or "replayed".
  const std::string& how() const { return how_; }

  CallResult execute(const Case& call) {
    std::deque<attncheck_tensor> tensors;
    const auto place_all = [&](const Tensors& group) {
      std::vector<const attncheck_tensor*> list;
      for (const auto& [name, tensor] : group) {
        const Tensor& placed = place(name, tensor);
        list.push_back(&tensors.emplace_back(attncheck_tensor{
            sizeof(attncheck_tensor), name.c_str(), placed.data, static_cast<attncheck_dtype>(placed.dtype),
            api_.device, 0, placed.rank(), placed.shape.data(), placed.strides.data()}));
      }
      list.push_back(nullptr);
      return list;
    };
    const auto inputs = place_all(call.inputs);
    const auto outputs = place_all(call.actual);
    std::deque<attncheck_param> values;
    std::vector<const attncheck_param*> params;
    for (const auto& [name, value] : call.params)
      params.push_back(&values.emplace_back(param_of(name, value)));
    params.push_back(nullptr);

    attncheck_call given{sizeof given, call.op.c_str(), inputs.data(), outputs.data(), params.data()};
    call_backend(api_.workspace_size, &given, &given.workspace_bytes);
    if (!memory_.contains("workspace"))  // later calls find what the last one left there
      place("workspace", Tensor::full(DType::u8, {static_cast<int64_t>(given.workspace_bytes)}, 0xff));
    given.workspace = memory_.at("workspace").data;
    how_ = call_backend(api_.run, &given);

    CallResult call_result;
    for (const auto& [name, tensor] : call.actual) {
      const Tensor& result = call_result.outputs[name] = tensor.clone();
      copy(api_.download, result, memory_.at(name));
    }
    return call_result;
  }

 private:
  static attncheck_param param_of(const std::string& name, const Value& value) {
    if (const auto* text = std::get_if<std::string>(&value))
      return {sizeof(attncheck_param), name.c_str(), ATTNCHECK_TEXT, 0, 0, text->c_str()};
    if (const auto* real = std::get_if<double>(&value))
      return {sizeof(attncheck_param), name.c_str(), ATTNCHECK_REAL, 0, *real};
    if (const auto* flag = std::get_if<bool>(&value))
      return {sizeof(attncheck_param), name.c_str(), ATTNCHECK_FLAG, *flag ? 1 : 0};
    return {sizeof(attncheck_param), name.c_str(), ATTNCHECK_INTEGER, std::get<int64_t>(value)};
  }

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

  attncheck_backend api_{.device = ATTNCHECK_CPU};
  Tensors memory_;
  std::string how_;
};

}  // namespace attncheck::testing
