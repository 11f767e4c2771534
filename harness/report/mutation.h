// What `attncheck mutate` found, as text and as JSON.
#pragma once

#include <string>
#include <vector>

#include "harness/run/mutation.h"

namespace attncheck {

std::string mutation_text(const MutationReport& report);
std::string mutation_json(const MutationOptions& options, const std::vector<MutationReport>& reports);

}  // namespace attncheck
