// Steps 2 to 6 of `compress_kv`, for its result and for its bound.
#pragma once

#include <Eigen/Core>

#include "core/cache/compress_kv.h"

namespace attncheck::reference {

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

}  // namespace attncheck::reference
