// `compress_kv`, in the steps of docs/operations/compressed.md.
#pragma once

#include <Eigen/Core>

#include "core/cache/compress_kv.h"

namespace attncheck::reference {

// Step 1, for the tokens in the rows before `end`: the arguments with a new state_cache that holds them.
CompressKvArgs with_new_states(const CompressKvArgs& args, int64_t end = INT64_MAX);

// Step 2: what a closing token pools, with a column for each token. `stored` is the result of step 1.
struct PooledTokens {
  Eigen::ArrayXXd x;       // [d, tokens]
  Eigen::ArrayXXd scores;  // [d, tokens]

  PooledTokens(const CompressKvArgs& stored, const CompressKvArgs::Token& closing);
};

// Step 5's factors: number i becomes y[i] * own[i] + y[i ^ 1] * other[i], counted from the first that turns.
struct EntryRotation {
  Eigen::ArrayXd own;    // [r]
  Eigen::ArrayXd other;  // [r]

  EntryRotation(const CompressKvArgs& args, const CompressKvArgs::Token& closing);

  // The last r numbers, with the two of each pair exchanged.
  Eigen::ArrayXd partners(const Eigen::ArrayXd& y) const;
};

// The entry after each step. A step that does not apply changes nothing.
struct EntrySteps {
  Eigen::ArrayXd pooled;
  Eigen::ArrayXd normed;
  Eigen::ArrayXd rotated;
  Eigen::ArrayXd result;

  EntrySteps(const CompressKvArgs& args, const CompressKvArgs::Token& closing, const PooledTokens& tokens);
};

// Rounds an entry to fp32 and then to bf16, and stores it in a compact cache.
void store_compressed_entry(const EntryCache& cache, int64_t slot, std::span<const double> entry);

Tensors compress_kv(const CompressKvArgs& args);

}  // namespace attncheck::reference
