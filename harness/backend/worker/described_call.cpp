#include "harness/backend/worker/described_call.h"

#include <utility>

namespace attncheck {
namespace {

attncheck_param param_of(const std::string& name, const Value& value) {
  attncheck_param param{
      sizeof param, name.c_str(), static_cast<attncheck_param_type>(value.index()), 0, 0, ""};
  param.integer = value == Value(true) ? 1 : as_integer(value).value_or(0);
  param.real = as_real(value).value_or(0);
  if (const auto* text = std::get_if<std::string>(&value)) param.text = text->c_str();
  return param;
}

}  // namespace

DescribedCall::DescribedCall(const Call& call, std::vector<attncheck_tensor> tensors)
    : tensors_(std::move(tensors)) {
  for (const attncheck_tensor& tensor : tensors_) {
    if (call.inputs.contains(tensor.name)) input_list_.push_back(&tensor);
    if (call.outputs.contains(tensor.name)) output_list_.push_back(&tensor);
  }
  for (const auto& [name, value] : call.params) params_.push_back(param_of(name, value));
  for (const attncheck_param& param : params_) param_list_.push_back(&param);
  input_list_.push_back(nullptr);
  output_list_.push_back(nullptr);
  param_list_.push_back(nullptr);
  call_ = {.size = sizeof call_,
           .op = call.op.c_str(),
           .inputs = input_list_.data(),
           .outputs = output_list_.data(),
           .params = param_list_.data(),
           .schedule_seed = static_cast<uint64_t>(call.placement.seed)};
}

}  // namespace attncheck
