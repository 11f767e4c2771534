// What the tests of attention's caches with scales or stripes, FP8 outputs, `chosen`, chunks and spans share.
#pragma once

#include "core/error.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {

// Small cases of every form.
inline CaseSource source_of_forms(const Names& settings = {}, const std::string& poisoned_keys = "masked") {
  return source_of("attention", settings,
                   fmt::format(R"({{"supports": {{
      "kv_format": "any", "token_dtype": "any", "scale_dtype": "any", "swizzle_v": "any", "cache_layout": "any",
      "fp8_out": "any", "chosen": "any", "chosen_block": "any", "chosen_heads": "any", "chosen_padding": "any",
      "chunk": "any", "chunks_back": "any", "spans": "any", "bias": "any", "head_bias": "any", "head_mask": "any",
      "top_left": "any", "wide_descale": "any", "poisoned_keys": "{}", "many_tiles": false, "far_offsets": false,
      "head_dim": {{"max": 64}}, "head_dim_v": {{"max": 64}}, "group": {{"max": 3}}, "lq": {{"max": 20}},
      "batch": {{"max": 4}}}}}})",
                               poisoned_keys));
}

inline Tensors solved_form(const Case& c) { return operation_named("attention").reference(c); }

// The reference's outputs, stored in a kernel's types.
inline Tensors stored_solution(const Case& c) {
  const Operation& operation = operation_named("attention");
  const Tensors exact = solved_form(c);
  Tensors actual;
  for (const Output& output : operation.outputs(c, operation.contract(""))) {
    const Tensor numbers = exact.at(output.name).reshaped({exact.at(output.name).numel()});
    const Tensor rounded = Tensor::zeros(output.dtype, numbers.shape);
    rounded.write_row(rounded.data, reinterpret_cast<const double*>(numbers.data));
    actual[output.name] = rounded.reshaped(output.shape);
  }
  return actual;
}

}  // namespace attncheck::testing
