#pragma once

#include "core/mla/mla.h"
#include "harness/types/operation.h"

namespace attncheck {

Operation mla_decode_operation();
Operation mla_prefill_operation();
Operation sparse_mla_operation();

// What the three have in common: those of attention's settings that are in `shared`, and the sizes of an
// entry.
Settings latent_settings(const Names& shared);
Names latent_fields();

// As select_requests, for mla_decode and mla_prefill.
Case select_mla_requests(const Case& c, const std::vector<int64_t>& indices);

}  // namespace attncheck
