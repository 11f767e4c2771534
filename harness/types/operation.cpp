#include "harness/types/operation.h"

namespace attncheck {

Contract Operation::contract(std::string_view json) const {
  Contract parsed = Contract::parse(json, schema);
  parsed.operation = this;
  return parsed;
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
