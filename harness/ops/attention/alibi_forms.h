// Kernels that compute ALiBi with another bias than -slope * |p - r|. Where that adds a constant to a row's
// logits, it changes only the LSE. The contract's `alibi_lse` names the form.
#pragma once

#include <string>

#include "core/attention/attention.h"
#include "harness/types/contract.h"
#include "reference/attention/state.h"

namespace attncheck {

bool offsets_lse(const AttentionArgs& args, AlibiLse form);
void add_alibi_offsets(reference::Expectation& expectation, const AttentionArgs& args, AlibiLse form);

// Why the form changes more than the LSE in this case, or empty.
std::string alibi_form_differs(const AttentionArgs& args, AlibiLse form);

}  // namespace attncheck
