// The acceptance rules on values that are not finite. ops/non_finite.h says what each function does. A row is
// a request, since one value can change the rest of its path.
#pragma once

#include "core/speculative/sampling.h"
#include "harness/ops/non_finite.h"

namespace attncheck {

// A node is spoiled by a score of NaN or +inf, or if all its scores are -inf.
struct NonFiniteGreedy {
  static void spoil(const VerifyGreedyArgs& a, KeyedRandom random);
  static std::vector<int64_t> rows(const VerifyGreedyArgs& a);
  static void make_finite(const VerifyGreedyArgs& a, int64_t row);
  static Verdict judge_range(const VerifyGreedyArgs& a, int64_t row, const Tensors& actual);
  static bool excuse(const VerifyGreedyArgs& a, const std::vector<int64_t>& rows, Case& finite,
                     const Tensors& actual);
};

// A node is spoiled by any probability that is not finite.
struct NonFiniteTree {
  static void spoil(const VerifySamplingArgs& a, KeyedRandom random);
  static std::vector<int64_t> rows(const VerifySamplingArgs& a);
  static void make_finite(const VerifySamplingArgs& a, int64_t row);
  static Verdict judge_range(const VerifySamplingArgs& a, int64_t row, const Tensors& actual);
  static bool excuse(const VerifySamplingArgs& a, const std::vector<int64_t>& rows, Case& finite,
                     const Tensors& actual);
};

// A position is spoiled by any probability that is not finite, the target's or the draft's.
struct NonFiniteChain {
  static void spoil(const VerifyChainArgs& a, KeyedRandom random);
  static std::vector<int64_t> rows(const VerifyChainArgs& a);
  static void make_finite(const VerifyChainArgs& a, int64_t row);
  static Verdict judge_range(const VerifyChainArgs& a, int64_t row, const Tensors& actual);
  static bool excuse(const VerifyChainArgs& a, const std::vector<int64_t>& rows, Case& finite,
                     const Tensors& actual);
};

}  // namespace attncheck
