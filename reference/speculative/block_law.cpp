#include "reference/speculative/block_law.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/speculative/block_rule.h"
#include "reference/speculative/slack.h"

namespace attncheck::reference {
namespace {

double sum_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

// A state costs a sweep of the vocabulary.
size_t most_states(int64_t vocab) { return std::clamp<int64_t>((int64_t{1} << 18) / vocab, 64, 1024); }

struct PossibleDraft {
  int64_t token;
  double chance;
  double p;
  double q;
};

struct BlockState {
  double ratio = 1;
  double passes = 0;   // given a prefix with this ratio, the chance that it or a longer one is accepted
  double stops = 0;    // and that it is the longest
  double drafted = 0;  // the chance of drafting such a prefix
};
using BlockStates = std::vector<BlockState>;  // of one position, by ascending ratio

// By ascending p / q. There are none at the last position.
std::vector<PossibleDraft> possible_drafts(const VerifyChainArgs& args, int64_t request, int64_t position,
                                           const ChainRule& rule, bool drafting) {
  if (position == args.drafts(request)) return {};
  if (!drafting) {
    const int64_t x = args.draft_tokens->integer(request, position);
    return {{x, 1, rule.p[x], rule.q[x]}};
  }
  std::vector<PossibleDraft> drafts;
  const double total = sum_of(rule.q);
  for (int64_t x = 0; x < args.vocab(); ++x) {
    if (rule.q[x] > 0) drafts.push_back({x, rule.q[x] / total, rule.p[x], rule.q[x]});
  }
  std::ranges::stable_sort(drafts, {}, [](const PossibleDraft& draft) { return draft.p / draft.q; });
  return drafts;
}

BlockStates states_after(const BlockStates& states, const std::vector<PossibleDraft>& drafts, size_t most) {
  std::vector<double> ratios;
  if (states.size() * drafts.size() > most) {  // a grid that is finer near 0
    for (size_t i = 0; i < most; ++i)
      ratios.push_back(std::pow(static_cast<double>(i) / static_cast<double>(most - 1), 2));
  } else {
    for (const BlockState& state : states) {
      for (const PossibleDraft& draft : drafts) ratios.push_back(next_ratio(state.ratio, draft.p, draft.q));
    }
    std::ranges::sort(ratios);
    ratios.erase(std::unique(ratios.begin(), ratios.end()), ratios.end());
  }
  BlockStates next;
  for (const double ratio : ratios) next.push_back({ratio});
  return next;
}

// Calls move(draft, state, chance) for the one or two states to which each draft leads.
template <class Move>
void for_each_move(double ratio, const std::vector<PossibleDraft>& drafts, BlockStates& next, Move move) {
  size_t above = 0;
  for (const PossibleDraft& draft : drafts) {
    const double reached = next_ratio(ratio, draft.p, draft.q);
    while (above + 1 < next.size() && next[above].ratio < reached) ++above;
    const double gap = above > 0 ? next[above].ratio - next[above - 1].ratio : 1;
    const double down = above > 0 ? (next[above].ratio - reached) / gap : 0;
    move(draft, next[above], draft.chance * (1 - down));
    if (down > 0) move(draft, next[above - 1], draft.chance * down);
  }
}

}  // namespace

void for_each_block_state(const VerifyChainArgs& args, int64_t request, bool drafting,
                          const StepVisitor& visit) {
  const int64_t count = args.drafts(request);
  std::vector<std::vector<PossibleDraft>> drafts;
  std::vector<BlockStates> states{{{.ratio = 1, .drafted = 1}}};
  for (int64_t s = 0; s <= count; ++s) {
    drafts.push_back(possible_drafts(args, request, s, ChainRule(args, request, s), drafting));
    states.push_back(states_after(states[s], drafts[s], most_states(args.vocab())));
  }

  // A prefix is the longest accepted if its coin passes and no later one does.
  for (int64_t s = count; s >= 0; --s) {
    const ChainRule rule(args, request, s);
    for (BlockState& state : states[s]) {
      double longer = 0;
      for_each_move(state.ratio, drafts[s], states[s + 1],
                    [&](const PossibleDraft& /*draft*/, const BlockState& next, double chance) {
                      longer += chance * next.passes;
                    });
      const double boundary =
          s == count ? state.ratio : inner_boundary(state.ratio, sum_of(rule.residual(state.ratio)));
      state.stops = boundary * std::max(1 - longer, 0.0);
      state.passes = state.stops + longer;
    }
  }

  for (int64_t s = 0; s <= count; ++s) {
    const ChainRule rule(args, request, s);
    StepLaw law = law_of_target(rule.p);
    for (const BlockState& state : states[s]) {
      if (state.drafted * state.passes == 0) continue;
      law.accepted.clear();
      for_each_move(state.ratio, drafts[s], states[s + 1],
                    [&](const PossibleDraft& draft, BlockState& next, double chance) {
                      next.drafted += state.drafted * chance;
                      if (next.passes > 0)
                        law.accepted.push_back({draft.token, s + 1, chance * next.passes / state.passes});
                    });
      const WeightedSampler last = rule.after_rejection(state.ratio);
      const double scale = state.stops / state.passes / last.total();
      std::ranges::transform(last.weights(), law.drawn.begin(),
                             [&](double weight) { return scale * weight; });
      visit(s, s, state.drafted * state.passes, law);
    }
  }
}

Law block_law(const VerifyChainArgs& args, int64_t request) {
  std::vector<StepLaw> reached;
  for_each_block_state(args, request, false,
                       [&](int64_t /*node*/, int64_t /*depth*/, double /*reach*/, const StepLaw& law) {
                         reached.push_back(law);
                       });
  return [&args, request, reached](int64_t position, int64_t /*depth*/) {
    if (position < std::ssize(reached)) return reached[position];
    StepLaw never = law_of_target(ChainRule(args, request, position).p);
    never.drawn = never.target;
    return never;
  };
}

// Any row can move any outcome, since a later coin overrules an earlier one.
double block_rounding(const VerifyChainArgs& args, int64_t request) {
  double rounding = 0;
  for (int64_t s = 0; s < args.drafts(request); ++s) {
    const ChainRule rule(args, request, s);
    const double defect = std::abs(sum_of(rule.p) - 1) + std::abs(sum_of(rule.q) - 1);
    const double terms = static_cast<double>(args.vocab() - std::ranges::count(rule.p, 0.0));
    rounding += 4 * defect + (growth_of_errors(terms) * terms + 32) * kEps + kCoinGrid;
  }
  return rounding;
}

}  // namespace attncheck::reference
