#include "harness/ops/speculative/chain_spec.h"

#include <algorithm>

namespace attncheck {
namespace {

bool has_impossible_draft(const VerifyChainArgs& a) {
  for (int64_t b = 0; a.draft_probs && a.draft_tokens && b < a.batch(); ++b) {
    for (int64_t s = 0, drafts = a.sampled_drafts(b); s < drafts; ++s) {
      if (a.draft_probs->real(b, s, a.draft_tokens->integer(b, s)) == 0) return true;
    }
  }
  return false;
}

bool has_cut_request(const VerifyChainArgs& a) {
  for (int64_t b = 0; b < a.batch(); ++b) {
    if (a.is_cut_short(b)) return true;
  }
  return false;
}

// Six cases in eleven have none of these, unless the contract demands one. No other schedule has that period.
void draw_opt_in_forms(ChainSpec& s, Draw& d, const DrawContext& context) {
  const double chance = context.index % 11 % 2 == 1 ? 0.6 : 0;
  s.draft_lens = d.flag("draft_lens", chance);
  s.cut_drafts = d.flag_if(!s.own_drafts && s.steps > (s.impossible_drafts ? 1 : 0), "cut_drafts", chance);
  s.greedy = d.flag_if(!s.own_drafts, "greedy", chance);
  s.noise = d.flag_if(!s.trials, "noise", chance);
  s.bonus_tokens = d.flag("bonus_tokens", chance);
  const Draw::Weighted rules = chance > 0 || !d.allowed().allows("rule", "token")
                                   ? Draw::Weighted{{"token", 2}, {"block", 3}}
                                   : Draw::Weighted{{"token", 1}};
  if (d.choice("rule", rules) == "block") s.rule = AcceptanceRule::block;
}

}  // namespace

SettingRows<ChainSpec, VerifyChainArgs> ChainSpec::settings() {
  using S = ChainSpec;
  using A = VerifyChainArgs;
  SettingRows<S, A> rows;
  const auto opt_in = [&](const char* name, bool S::* member) {
    return rows.add(Setting::opt_in(Setting::flag(name), false)).member(member).shown();
  };
  rows.add_part(SamplingSpec::settings(), std::identity{}, &A::target_probs);
  rows.add(Setting::integer("steps", 0, limits::kTreeNodes - 1))
      .classes(size_classes::kSteps)
      .read(&A::steps);
  opt_in("impossible_drafts", &S::impossible_drafts).read(has_impossible_draft);
  opt_in("own_drafts", &S::own_drafts).read([](const A& a) { return !a.draft_tokens; });
  rows.add(Setting::flag("draft_probs")).member(&S::draft_probs).input().chance(0.7).shown();
  opt_in("draft_lens", &S::draft_lens).input();
  opt_in("cut_drafts", &S::cut_drafts).read(has_cut_request);
  opt_in("greedy", &S::greedy).input();
  opt_in("noise", &S::noise).input();
  opt_in("bonus_tokens", &S::bonus_tokens).input();
  rows.add(Setting::opt_in(Setting::choice("rule", kAcceptanceRules, "token"), "token"))
      .member(&S::rule)
      .read(&A::rule)
      .parameter()
      .shown();
  return rows;
}

ChainSpec ChainSpec::draw(Draw& d, const DrawContext& context) {
  ChainSpec s;
  const int64_t rows = s.draw_sampling(d, context);
  s.steps = d.integer("steps", [&] { return d.log_between(1, std::clamp<int64_t>((rows + 1) / 2, 1, 16)); });
  settings_of<ChainSpec>().draw(s, d, context);
  s.own_drafts = d.flag_if(s.draft_probs && s.trials, "own_drafts", 0.5);
  s.impossible_drafts =
      d.flag_if(s.draft_probs && !s.trials && s.vocab > 1 && s.steps > 0, "impossible_drafts", 0.15);
  draw_opt_in_forms(s, d, context);
  if (s.own_drafts && !s.draft_lens && !s.bonus_tokens) d.leave_out("index_dtype");
  s.extra_trials = s.draft_probs && s.steps > 1;
  s.draw_batch(d, context, s.steps + 1 + (s.draft_probs ? s.steps : 0));
  return s;
}

std::vector<ChainSpec> ChainSpec::shrinks() const {
  Shrinks<ChainSpec> shrinks(*this);
  shrink_sizes(shrinks);
  shrinks.lower(&ChainSpec::steps, 1);
  settings_of<ChainSpec>().shrink(shrinks);
  shrinks.set(&ChainSpec::family, Family::sparse);
  shrink_placement(shrinks);
  return shrinks.take();
}

}  // namespace attncheck
