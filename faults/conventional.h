// What a conventional test would catch. It gets our generators' sizes and features, but normal values,
// compact tensors with ordinary numbers in their unused parts, zeroed outputs and workspace, and one call a
// case.
#pragma once

#include <optional>
#include <vector>

#include "faults/model.h"

namespace attncheck::faults {

// The cases that each rule needed, if it caught the fault. A failure counts only if the model without its
// fault passes that case by that rule.
struct ConventionalCatch {
  std::optional<int64_t> allclose;     // atol = rtol = 1e-2; choices are judged as strictly as we judge them
  std::optional<int64_t> twice_naive;  // FlashAttention's rule, where it applies
};

bool has_naive_rule(const Model& model);

std::vector<ConventionalCatch> test_conventionally(const std::vector<Model>& models, uint64_t seed,
                                                   int64_t cases);

}  // namespace attncheck::faults
