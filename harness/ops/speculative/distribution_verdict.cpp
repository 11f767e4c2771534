// docs/internals/bounds/speculative.md derives the test.
#include "harness/ops/speculative/distribution_verdict.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "core/error.h"
#include "harness/ops/speculative/accept_length.h"
#include "harness/ops/speculative/chain_verdict.h"
#include "harness/ops/speculative/counts.h"
#include "harness/ops/speculative/path_verdict.h"
#include "reference/speculative/block_law.h"

namespace attncheck {
namespace {

using reference::Step;
using reference::StepLaw;

// The chance that a right kernel fails one call: 1e-6 for a run of a million. Half is for the counts, a
// quarter for the length, and a quarter for drafts that were fixed but are taken as drawn.
constexpr double kDistributionFalseAlarms = 1e-12;

constexpr double kBluntest = 0.2;     // a case that cannot see this is weak
constexpr size_t kFewestVisits = 64;  // after one prefix, for it to be tested by itself

// The steps of the trials that reach a node: all of them, or those that emitted one prefix on the way.
struct Group {
  int64_t depth = 0;
  int64_t parent = -1;  // the prefix's group, without its last token
  int64_t last_token = -1;
  std::vector<Step> steps;
};

class Tally {
 public:
  explicit Tally(int64_t steps) : trials_by_length(steps + 1) {}

  void add(int64_t depth, const Step& step) {
    if (depth == 0) prefix_ = -1;
    const auto [found, added] =
        ids_.try_emplace({prefix_, depth == 0 ? -1 : last_token_, step.node}, std::ssize(prefixes));
    if (added) prefixes.push_back({depth, prefix_, last_token_});
    prefix_ = found->second;
    last_token_ = step.token;
    prefixes[prefix_].steps.push_back(step);
    Node& node = nodes[step.node];
    node.all.depth = depth;
    node.all.steps.push_back(step);
    if (added) node.prefixes.push_back(prefix_);
    if (step.next < 0) ++trials_by_length[depth];
  }

  std::string describe(const Group& group) const {
    Names tokens;
    for (const Group* at = &group; at->parent >= 0; at = &prefixes[at->parent])
      tokens.insert(tokens.begin(), std::to_string(at->last_token));
    return tokens.empty() ? "" : fmt::format(" after [{}]", join(tokens, ","));
  }

  struct Node {
    Group all;
    std::vector<int64_t> prefixes;
  };
  std::map<int64_t, Node> nodes;
  std::vector<Group> prefixes;
  std::vector<double> trials_by_length;

 private:
  std::map<std::array<int64_t, 3>, int64_t> ids_;
  int64_t prefix_ = -1;
  int64_t last_token_ = -1;
};

class Trials {
 public:
  // `place` is what a node is called.
  Trials(int64_t count, int64_t steps, const char* place)
      : count_(count), steps_(steps), place_(place), tally_(steps) {}

  // Fails outputs that no decisions could have given, and a token that the target rules out, unless
  // the step `needs_no_probability`.
  Verdict read(const PathReader& paths, const Tensor& target_probs,
               const std::function<bool(const Step&)>& needs_no_probability) {
    return judge_steps(count_, paths, [&](int64_t /*trial*/, int64_t depth, const Step& step) {
      tally_.add(depth, step);
      if (needs_no_probability(step) || target_probs.real(0, step.node, step.token) > 0) return Verdict{};
      return Verdict::failure(
          FailureKind::wrong,
          fmt::format("{} {}: it emits token {}, whose probability is 0", place_, step.node, step.token));
    });
  }

  // `first` is for the root, and `later` for the other nodes.
  Verdict judge(const reference::Law& law, Acceptance first, Acceptance later) const {
    return judge(law, first, later, mean_length(law, steps_));
  }

  Verdict judge(const reference::Law& law, Acceptance first, Acceptance later, MeanLength of_rule) const {
    const AcceptLengths lengths(tally_.trials_by_length, of_rule);
    Verdict verdict = judge_counts(law, first, later);
    if (!verdict.failed() && lengths.is_shorter(kDistributionFalseAlarms / 4)) {
      verdict = Verdict::failure(FailureKind::wrong,
                                 fmt::format("it accepts too few drafts in {}", count_of(count_, "trial")));
    }
    if (verdict.failed()) {
      verdict.detail += fmt::format("; {}. A right kernel fails with a chance of {:g}", lengths.describe(),
                                    kDistributionFalseAlarms);
      return verdict;
    }
    verdict.method = Method::by_distribution;
    verdict.detail = fmt::format(
        "by distribution: {} see a bias of {:.2g} in a first token's probability, {:g} times in 100; false "
        "alarms {:g} a call; {}",
        count_of(count_, "trial"), verdict.typical_bound, 100 * (1 - kMisses), kDistributionFalseAlarms,
        lengths.describe());
    if (verdict.typical_bound >= kBluntest) {
      verdict.outcome = Outcome::weak;
      verdict.detail += fmt::format("; request 0 needs more copies, enough to see a bias of {:g}", kBluntest);
    }
    return verdict;
  }

 private:
  Verdict judge_counts(const reference::Law& law, Acceptance first, Acceptance later) const {
    // A trial is in two groups at each depth at most, so the groups' parts add up to half the rate.
    const double each = kDistributionFalseAlarms / static_cast<double>(4 * count_ * (steps_ + 1));
    Verdict verdict;
    for (const auto& [index, node] : tally_.nodes) {
      const StepLaw here = law(index, node.all.depth);
      std::vector<const Group*> groups{&node.all};
      for (const int64_t prefix : node.prefixes) {
        if (node.prefixes.size() > 1 && tally_.prefixes[prefix].steps.size() >= kFewestVisits)
          groups.push_back(&tally_.prefixes[prefix]);
      }
      for (const Group* group : groups) {
        const double level = each * static_cast<double>(group->steps.size());
        const auto [share, what] = test_counts(group->steps, here, level, index == 0 ? first : later);
        verdict.share = std::max(verdict.share, share);
        if (share > 1) {
          return {Outcome::fail, FailureKind::wrong,
                  fmt::format("{} {}{}: {}", place_, index, tally_.describe(*group), what), share};
        }
        if (index == 0) verdict.typical_bound = smallest_bias(group->steps, here, level);
      }
    }
    return verdict;
  }

  int64_t count_;
  int64_t steps_;
  const char* place_;
  Tally tally_;
};

bool has_duplicate_siblings(const DraftTree& tree) {
  for (const int64_t node : tree.linked(0)) {
    std::set<int64_t> tokens;
    for (const int64_t child : tree.children(0, node)) {
      if (!tokens.insert(tree.candidates.integer(0, child)).second) return true;
    }
  }
  return false;
}

// Drafts that differ between trials must have been drawn from q. So may drafts that are all alike, if q
// leaves little else.
bool are_drawn(const VerifyChainArgs& args) {
  if (!args.draft_probs) return false;
  if (!args.draft_tokens || first_other_request(*args.draft_tokens) >= 0) return true;
  double chance = 1;  // of one trial's drafts
  for (int64_t s = 0; s < args.drafts(0); ++s) {
    const reference::WeightedSampler q(reference::row_of(*args.draft_probs, 0, s));
    chance *= q.weights()[args.draft_tokens->integer(0, s)] / q.total();
  }
  return std::pow(chance, args.batch()) >= 0.75;
}

// Each trial may have its own bonus token, which the reader of paths checks. It is counted as the first's.
PathReader paths_with_one_bonus(const VerifyChainArgs& args, const Tensors& actual) {
  return [&args, read = chain_paths(args, actual)](int64_t trial, reference::Path& path) {
    Verdict verdict = read(trial, path);
    if (!verdict.failed() && path.back().node == args.target_rows(0))
      path.back().token = args.bonus_tokens->integer(0);
    return verdict;
  };
}

// On drafts that are drawn from q, the block rule emits each token as often as the token rule does.
reference::Law law_of_trials(const VerifyChainArgs& args, bool drafting) {
  reference::Law by_tokens = reference::chain_law(args, 0, drafting);
  if (args.rule == AcceptanceRule::token) return by_tokens;
  return [by_tokens, own = drafting ? by_tokens : reference::block_law(args, 0),
          rounding = reference::block_rounding(args, 0)](int64_t position, int64_t depth) {
    StepLaw law = own(position, depth);
    law.rounding = by_tokens(position, depth).rounding + rounding;
    return law;
  };
}

}  // namespace

// On fixed drafts, a lossless rule can accept no more than ours. So every rule that is as long as ours makes
// each decision as often, and the decisions can be counted.
Verdict judge_tree_distribution(const VerifySamplingArgs& args, const Tensors& actual) {
  if (args.batch() == 0) return {};
  Trials trials(args.batch(), args.tree.steps, "node");
  Verdict verdict =
      trials.read(tree_paths(args.tree, args.vocab(), actual), args.target_probs,
                  [&](const Step& step) { return args.threshold_single == 0 && step.next >= 0; });
  if (verdict.failed()) return verdict;
  verdict = trials.judge(reference::tree_law(args, 0), Acceptance::equal, Acceptance::equal);
  const bool is_relaxed = args.threshold_single < 1 || args.threshold_acc != 1;
  if (is_relaxed || !has_duplicate_siblings(args.tree)) return verdict;
  // Duplicates bias our rule. A kernel may do better, and one that does not was given a tree that it rules
  // out.
  Verdict lossless = trials.judge(reference::tree_law(args, 0, true), Acceptance::any, Acceptance::any);
  if (!lossless.failed()) return lossless;
  if (verdict.failed()) return verdict;
  return {
      Outcome::weak, FailureKind::none,
      fmt::format("request 0 has siblings with one token, which bias our rule, and the kernel has that bias; "
                  "a tree without them would decide it. Against the target: {}",
                  lossless.detail)};
}

Verdict judge_chain_distribution(const VerifyChainArgs& args, const Tensors& actual) {
  if (args.batch() == 0) return {};
  if (!args.draws(0)) return judge_chain_decisions(args, actual);  // nothing is random
  Trials trials(args.batch(), args.drafts(0), "position");
  Verdict verdict =
      trials.read(paths_with_one_bonus(args, actual), args.target_probs,
                  [bonus = args.target_rows(0)](const Step& step) { return step.node == bonus; });
  if (verdict.failed()) return verdict;
  if (are_drawn(args)) {
    // No lossless rule accepts a first draft more often than ours, and only later drafts can make up for
    // less.
    const reference::Law law = law_of_trials(args, true);
    return trials.judge(
        law, args.drafts(0) == 1 ? Acceptance::equal : Acceptance::at_most, Acceptance::any,
        args.rule == AcceptanceRule::block ? mean_block_length(args) : mean_length(law, args.drafts(0)));
  }
  verdict = trials.judge(law_of_trials(args, false), Acceptance::equal, Acceptance::equal);
  if (!verdict.failed() || !args.draft_probs) return verdict;
  return {
      Outcome::weak, FailureKind::none,
      fmt::format("request 0 has the same drafts in every trial, which cannot show whether a rule other "
                  "than ours is lossless; drafts that are drawn from draft_probs in each trial would decide "
                  "it. Against our rule: {}",
                  verdict.detail)};
}

}  // namespace attncheck
