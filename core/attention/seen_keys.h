#pragma once

#include <vector>

#include "core/attention/request.h"

namespace attncheck {

// Rejects NaN or infinity in a key or value that some query sees, or in its scale.
void expect_finite_keys(const AttentionArgs& args, const std::vector<Request>& requests);

}  // namespace attncheck
