// The tensors of a case of `verify_chain`. A request is first built with all S drafts, and then cut down.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "harness/ops/speculative/chain_spec.h"
#include "reference/speculative/block_rule.h"
#include "reference/speculative/block_slack.h"

namespace attncheck {
namespace {

class ChainRequestBuilder {
 public:
  ChainRequestBuilder(const ChainSpec& spec, const VerifyChainArgs& args, int64_t request)
      : spec_(spec), a_(args), b_(request), random_(spec.request_random(request)) {}

  void build(const Contract& contract) const {
    for (int64_t s = 0; s <= spec_.steps; ++s) fill_position(s);
    choose_drafts();
    if (a_.is_greedy(b_)) {
      for (int64_t s = 0; s <= a_.drafts(b_); ++s) make_greedy(s);
    } else if (spec_.rule == AcceptanceRule::block) {
      aim_block_coins();
    }
    const reference::WeightedSampler last = reference::chain_stop(a_, b_).last;
    if (spec_.noise) {
      fill_noise(last);
    } else {
      a_.final_coins->write(a_.final_coins->at(b_), some_final_coin(random_("final"), last));
    }
    poison_unused(contract);
  }

 private:
  void set_draft(int64_t s, int64_t token) const {
    a_.draft_tokens->write(a_.draft_tokens->at(b_, s), static_cast<double>(token));
  }

  // The draft model is the target itself, a blend of it with something else, or unrelated but for one token.
  // One impossible draft ends all of the block rule's later prefixes, so there it stays nearer.
  std::vector<double> draft_row(KeyedRandom random, const std::vector<double>& p, int64_t favourite) const {
    std::vector<double> q = spec_.probabilities(random, {favourite});
    const auto blends = spec_.rule == AcceptanceRule::block ? std::array{1.0, 0.75, 0.75, 0.5, 0.5, 0.25}
                                                            : std::array{1.0, 0.75, 0.5, 0.5, 0.0, 0.0};
    const double blend = blends[random("blend").below(6)];
    for (int64_t x = 0; x < spec_.vocab; ++x) q[x] = blend * p[x] + (1 - blend) * q[x];
    return q;
  }

  // Its rows, its draft, and a coin for the token rule.
  void fill_position(int64_t s) const {
    const KeyedRandom random = random_("row")[s];
    int64_t draft = edge_token(random("draft"), spec_.vocab);
    const std::vector<double> p = spec_.probabilities(random, {draft});
    a_.target_probs.write_row(a_.target_probs.at(b_, s), p.data());
    if (s == spec_.steps) return;
    if (spec_.draft_probs) {
      std::vector<double> q = draft_row(random("q"), p, draft);
      if (spec_.impossible_drafts && (s == 0 || random("stray").chance(0.3))) {
        q[(draft + 1) % spec_.vocab] += std::exchange(q[draft], 0);
      } else if (q[draft] == 0 || random("sampled").chance(0.5)) {
        draft = reference::WeightedSampler(q).draw(random("pick").uniform());
      }
      a_.draft_probs->write_row(a_.draft_probs->at(b_, s), q.data());
    }
    set_draft(s, draft);
    const double q = spec_.draft_probs ? a_.draft_probs->real(b_, s, draft) : 1;
    const double boundary = q > 0 ? a_.target_probs.real(b_, s, draft) / q : 1;
    a_.coins->write(a_.coins->at(b_, s), some_coin(random_("coin")[s], {boundary}));
  }

  // Request 0 shows each setting that is on, so that it does in a batch of one. Trials need a draft to test.
  void choose_drafts() const {
    const bool is_first = b_ == 0;
    const bool is_cut = spec_.cut_drafts && spec_.steps > 0 && (is_first || random_("cut").chance(0.4));
    const bool needs_draft = is_first && (spec_.impossible_drafts || spec_.trials);
    const int64_t fewest = std::min<int64_t>(needs_draft ? 1 : 0, spec_.steps - (is_cut ? 1 : 0));
    int64_t offered = spec_.steps;
    if (spec_.draft_lens) {
      const int64_t least = fewest + (is_cut ? 1 : 0);
      if (random_("short").chance(0.7)) offered = least + random_("len").below(spec_.steps - least + 1);
      a_.draft_lens->write(a_.draft_lens->at(b_), static_cast<double>(offered));
    }
    if (is_cut) set_draft(fewest + random_("place").below(offered - fewest), -1);
    if (spec_.greedy && !(is_first && spec_.impossible_drafts) &&
        random_("greedy").chance(spec_.trials ? 0.25 : 0.4))
      a_.greedy->write(a_.greedy->at(b_), 1);
    if (spec_.bonus_tokens)
      a_.bonus_tokens->write(a_.bonus_tokens->at(b_),
                             static_cast<double>(edge_token(random_("bonus"), spec_.vocab)));
  }

  // Another token often ties with the best, or is just below it. A draft is mostly the argmax, or that rival.
  void make_greedy(int64_t s) const {
    const KeyedRandom random = random_("argmax")[s];
    std::vector<double> p = reference::row_of(a_.target_probs, b_, s);
    const int64_t best = reference::argmax(p);
    const int64_t rival = edge_token(random("rival"), spec_.vocab);
    if (random("close").chance(0.6)) p[rival] = p[best] * (random("tied").chance(0.7) ? 1 : 1 - 0x1p-20);
    const double total = std::accumulate(p.begin(), p.end(), 0.0);
    for (double& value : p) value = static_cast<float>(value / total);
    a_.target_probs.write_row(a_.target_probs.at(b_, s), p.data());
    if (s < a_.drafts(b_))
      set_draft(s, random("right").chance(0.75) ? reference::argmax(p) : std::max(best, rival));
  }

  // Only the longest prefix that passes counts, so most coins after a chosen one fail. Many of those lie
  // between h and r, or just above h.
  void aim_block_coins() const {
    const std::vector<double> ratios = reference::block_ratios(a_, b_, reference::drafts_of(a_, b_));
    const std::vector<reference::BlockRange> ranges = reference::ratio_ranges(a_, b_);
    const int64_t chosen = 1 + random_("longest").below(std::max<int64_t>(a_.drafts(b_), 1));
    for (int64_t i = 1; i < std::ssize(ratios); ++i) {
      const KeyedRandom random = random_("coin")[i - 1];
      const double boundary = reference::block_boundary(a_, b_, i, ratios[i]);
      const auto [least, most] = reference::boundary_range(a_, b_, i, ranges[i]);
      const double slack = std::max(most - boundary, boundary - least);
      double coin = some_coin(random, {boundary}, slack);
      if (const double failing = boundary + 1.5 * slack; i > chosen && failing < 0.99) {
        const double end =
            std::array{failing, std::clamp(ratios[i], failing, 0.99), 0.99}[random("end").below(3)];
        coin = random("fails").uniform(failing, end);
      }
      a_.coins->write(a_.coins->at(b_, i - 1), coin);
    }
  }

  // Exponential, as vLLM's is. A rejected draft gets tiny noise, so it wins if it keeps any weight. A rival
  // often ties with the winner, or is just ahead or behind.
  void fill_noise(const reference::WeightedSampler& last) const {
    const KeyedRandom random = random_("noise");
    const std::vector<double>& weights = last.weights();
    std::vector<double> noise(spec_.vocab);
    for (int64_t x = 0; x < spec_.vocab; ++x)
      noise[x] = static_cast<float>(-std::log(random[x].uniform(0x1p-24, 1 - 0x1p-24)));
    for (const int64_t draft : reference::drafts_of(a_, b_)) {
      if (weights[draft] == 0 && random("tempts").chance(0.5)) noise[draft] = 0x1p-30;
    }
    const int64_t winner = last.race(noise);
    const int64_t rival = last.draw(random("rival").uniform());
    const double factor = std::array{1.0, 1.0, 1 + 0x1p-17, 1 - 0x1p-17}[random("side").below(4)];
    const double level = factor * noise[winner] * (weights[rival] / weights[winner]);
    if (random("close").chance(0.6) && level > 0x1p-60 && level < 0x1p60) noise[rival] = level;
    a_.noise->write_row(a_.noise->at(b_), noise.data());
  }

  // Under stale poison, what was built for all S drafts stays. So a kernel that uses it gives a likely
  // answer.
  void poison_unused(const Contract& contract) const {
    const auto poison_from = [&](const std::optional<Tensor>& input, int64_t first) {
      if (!input) return;
      const Poison poison = spec_.placement.poison_for(input->name, contract);
      Tensor own = input->slice(0, b_, b_ + 1);
      if (own.rank() > 1) own = own.slice(1, first, own.shape[1]);
      if (poison != Poison::stale && own.numel() > 0) own.fill(poison_value(own.dtype, poison));
    };
    poison_from(a_.target_probs, a_.target_rows(b_));
    poison_from(a_.draft_probs, a_.sampled_drafts(b_));
    poison_from(a_.coins, a_.sampled_drafts(b_));
    if (!a_.draws(b_)) poison_from(spec_.noise ? a_.noise : a_.final_coins, 0);
    if (!random_("poisons tokens").chance(0.5)) return;
    poison_from(a_.draft_tokens, a_.drafts(b_) + (a_.is_cut_short(b_) ? 1 : 0));
    if (a_.is_cut_short(b_)) poison_from(a_.bonus_tokens, 0);
  }

  const ChainSpec& spec_;
  const VerifyChainArgs& a_;
  int64_t b_;
  KeyedRandom random_;
};

// Gives each trial drafts that are drawn from q, and a bonus token of its own. `one` has the one request.
void vary_trials(const ChainSpec& spec, const VerifyChainArgs& one, const Tensors& trials) {
  const Tensor& drafts = trials.at("draft_tokens");
  for (int64_t s = 0; spec.draft_probs && s < one.sampled_drafts(0); ++s) {
    const reference::WeightedSampler sampler(reference::row_of(*one.draft_probs, 0, s));
    const KeyedRandom random = KeyedRandom(spec.seed)("drafts")[s];
    for (int64_t b = 0; b < spec.batch; ++b)
      drafts.write(drafts.at(b, s), static_cast<double>(sampler.draw(random[b].uniform())));
  }
  if (!one.has_bonus(0)) return;
  const Tensor& bonuses = trials.at("bonus_tokens");
  const KeyedRandom random = KeyedRandom(spec.seed)("bonuses");
  for (int64_t b = 0; b < spec.batch; ++b)
    bonuses.write(bonuses.at(b), static_cast<double>(random[b].below(spec.vocab)));
}

}  // namespace

Case ChainSpec::build(const Contract& contract) const {
  const int64_t requests = distinct().batch;
  Case c{.inputs = {{"draft_tokens", Tensor::zeros(index_dtype, {requests, steps})},
                    {"target_probs", Tensor::zeros(DType::f32, {requests, steps + 1, vocab})},
                    {"coins", Tensor::zeros(DType::f32, {requests, steps})}}};
  if (noise) {
    c.inputs["noise"] = Tensor::zeros(DType::f32, {requests, vocab});
  } else {
    c.inputs["final_coins"] = Tensor::zeros(DType::f32, {requests});
  }
  if (draft_probs) c.inputs["draft_probs"] = Tensor::zeros(DType::f32, {requests, steps, vocab});
  if (draft_lens) c.inputs["draft_lens"] = Tensor::zeros(index_dtype, {requests});
  if (greedy)
    c.inputs["greedy"] =
        Tensor::zeros(KeyedRandom(seed)("flags").chance(0.5) ? DType::boolean : DType::u8, {requests});
  if (bonus_tokens) c.inputs["bonus_tokens"] = Tensor::zeros(index_dtype, {requests});
  if (contract.supports.allows_on("rule")) settings_of<ChainSpec>().add_params(*this, c.params);
  const VerifyChainArgs a = VerifyChainArgs::read(c.inputs, c.params);
  for (int64_t b = 0; b < requests; ++b) ChainRequestBuilder(*this, a, b).build(contract);
  if (trials) {
    make_trials(c);
    vary_trials(*this, a, c.inputs);
  }
  if (own_drafts && draft_probs) c.inputs.erase("draft_tokens");
  return c;
}

}  // namespace attncheck
