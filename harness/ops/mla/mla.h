#pragma once

#include "core/mla/mla.h"
#include "harness/types/operation.h"

namespace attncheck {

// As select_requests, for mla_decode and mla_prefill.
Case select_mla_requests(const Case& c, const std::vector<int64_t>& indices);

}  // namespace attncheck
