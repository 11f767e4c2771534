// Which tokens of a row top-k, top-p and min-p keep, judged as a choice. docs/internals/bounds/speculative.md
// derives the rules.
#pragma once

#include <string>
#include <vector>

#include "reference/speculative/target_probs.h"

namespace attncheck {

// The tokens of one score, to which every kernel gives equal weights.
struct Tie {
  double count = 0;
  double least = 0;  // logit, less the row's largest, as a kernel may compute it
  double most = 0;
  double weight = 0;
  double low = 0;  // e^least
  double high = 0;
  double kept = 0;     // how many of them the kernel kept
  double staying = 0;  // the right number that is nearest to that
};

// The right choice that is nearest to a kernel's, whose probabilities are `given`.
struct CutRow {
  std::vector<Tie> ties;        // in descending order
  std::vector<int64_t> tie_of;  // for each token; -1 if its score is -inf
  std::vector<bool> stays;      // for each token
  bool is_open = false;         // a cut may keep any of the scores in place of any other

  // The temperature must not be 0. `exp_error` is the relative error of the kernel's exponential.
  CutRow(const std::vector<double>& scores, const reference::Sampler& sampler, double exp_error,
         const std::vector<double>& given);

  // A weight may be flushed after a first normalization, and later ones can multiply it by V at most.
  double flushed() const;

  // The most by which an fp32 sum of the staying weights can be off, as a share of itself.
  double sum_error() const;

  // The kernel's tokens beyond those that stay, less the ones that it lacks. Weights that may be flushed do
  // not count.
  double surplus() const;

  // What the kernel did wrong, if it wrongly keeps or drops this token.
  std::string mistake_at(int64_t token) const;
};

}  // namespace attncheck
