#include "harness/types/operation.h"

namespace attncheck {

Contract Operation::contract(std::string_view json) const {
  Contract parsed = Contract::parse(json, schema);
  parsed.operation = this;
  return parsed;
}

std::vector<Output> in_convention(std::vector<Output> outputs, const Contract& contract) {
  for (Output& output : outputs) {
    if (output.name == "lse" && contract.conventions.lse_layout == LseLayout::heads_first)
      std::swap(output.shape[0], output.shape[1]);
  }
  return outputs;
}

SingleRequest one_row(const Case& c, int64_t row, const Names& inputs) {
  SingleRequest single{{c.op, c.params, c.inputs}, row};
  for (auto& [name, tensor] : single.alone.inputs) {
    if (contains(inputs, name)) tensor = tensor.slice(0, row, row + 1).clone();
  }
  return single;
}

Tensors shapes_of(const Case& c, const CaseInfo& info) {
  Tensors tensors = c.inputs;
  for (const Output& output : info.outputs) {
    tensors[output.name] = {output.dtype, output.shape, compact_strides(output.shape),
                            nullptr,      {},           output.name};
  }
  return tensors;
}

}  // namespace attncheck
