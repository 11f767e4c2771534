// Runs a model of the catalogue on the ordinary generators, as `run` would run any backend.
#pragma once

#include <optional>

#include "faults/catalogue.h"
#include "harness/backend/backend.h"
#include "harness/run/find_failure.h"

namespace attncheck::faults {

// The catch rate: this share of the faults within a default run, and all within a long one.
inline constexpr int64_t kLeastPercent = 95;
inline constexpr int64_t kRunCases = 200;
inline constexpr int64_t kMostCases = 2000;

// What to give as --backend.
std::string backend_name(const Model& model, std::optional<Variant> variant = {});

CaseSource source_of(const Model& model, uint64_t seed);

// A seed for each correct kernel, so that kernels with one contract do not repeat each other's cases.
uint64_t own_seed(const Model& model, uint64_t seed);

}  // namespace attncheck::faults
