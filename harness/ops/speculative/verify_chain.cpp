#include <algorithm>
#include <numeric>

#include "harness/ops/define.h"
#include "harness/ops/speculative/coin_verdict.h"
#include "harness/ops/speculative/distribution_verdict.h"
#include "harness/ops/speculative/hypotheses.h"
#include "harness/ops/speculative/non_finite_rows.h"
#include "harness/ops/speculative/sampling_spec.h"

namespace attncheck {
namespace {

bool has_impossible_draft(const VerifyChainArgs& a) {
  for (int64_t b = 0; a.draft_probs && a.draft_tokens && b < a.batch(); ++b) {
    for (int64_t s = 0; s < a.steps(); ++s) {
      if (a.draft_probs->real(b, s, a.draft_tokens->integer(b, s)) == 0) return true;
    }
  }
  return false;
}

struct VerifyChainSpec : SamplingSpec {
  int64_t steps = 1;
  bool draft_probs = false;
  bool own_drafts = false;
  bool impossible_drafts = false;

  bool operator==(const VerifyChainSpec&) const = default;

  static SettingRows<VerifyChainSpec, VerifyChainArgs> settings() {
    using S = VerifyChainSpec;
    using A = VerifyChainArgs;
    SettingRows<S, A> rows;
    rows.add_part(SamplingSpec::settings(), std::identity{}, &A::target_probs);
    rows.add(Setting::integer("steps", 0, limits::kTreeNodes - 1))
        .classes(size_classes::kSteps)
        .read(&A::steps);
    rows.add(Setting::opt_in(Setting::flag("impossible_drafts"), false))
        .member(&S::impossible_drafts)
        .read(has_impossible_draft)
        .shown();
    rows.add(Setting::opt_in(Setting::flag("own_drafts"), false))
        .member(&S::own_drafts)
        .read([](const A& a) { return !a.draft_tokens; })
        .shown();
    rows.add(Setting::flag("draft_probs")).member(&S::draft_probs).input().chance(0.7).shown();
    return rows;
  }

  static VerifyChainSpec draw(Draw& d, const DrawContext& context) {
    VerifyChainSpec s;
    const int64_t rows = s.draw_sampling(d, context);
    s.steps =
        d.integer("steps", [&] { return d.log_between(1, std::clamp<int64_t>((rows + 1) / 2, 1, 16)); });
    settings_of<VerifyChainSpec>().draw(s, d, context);
    s.own_drafts = d.flag_if(s.draft_probs && s.trials, "own_drafts", 0.5);
    if (s.own_drafts) d.leave_out("index_dtype");
    s.impossible_drafts =
        d.flag_if(s.draft_probs && !s.trials && s.vocab > 1 && s.steps > 0, "impossible_drafts", 0.15);
    s.extra_trials = s.draft_probs && s.steps > 1;
    s.draw_batch(d, context, s.steps + 1 + (s.draft_probs ? s.steps : 0));
    return s;
  }

  std::vector<VerifyChainSpec> shrinks() const {
    using S = VerifyChainSpec;
    Shrinks<S> shrinks(*this);
    shrink_sizes(shrinks);
    shrinks.lower(&S::steps, 1);
    settings_of<S>().shrink(shrinks);
    shrinks.set(&S::family, Family::sparse);
    shrink_placement(shrinks);
    return shrinks.take();
  }

  // The draft model is the target itself, a blend of it with something else, or unrelated but for one token.
  std::vector<double> draft_row(KeyedRandom random, const std::vector<double>& p, int64_t favourite) const {
    std::vector<double> q = probabilities(random, {favourite});
    const double blend = std::array{1.0, 0.75, 0.5, 0.5, 0.0, 0.0}[random("blend").below(6)];
    for (int64_t x = 0; x < vocab; ++x) q[x] = blend * p[x] + (1 - blend) * q[x];
    return q;
  }

  // Returns the draft.
  int64_t build_position(const VerifyChainArgs& a, int64_t b, int64_t s) const {
    const KeyedRandom random = request_random(b)("row")[s];
    int64_t draft = edge_token(random("draft"), vocab);
    const std::vector<double> p = probabilities(random, {draft});
    a.target_probs.write_row(a.target_probs.at(b, s), p.data());
    if (!draft_probs || s == steps) return draft;
    std::vector<double> q = draft_row(random("q"), p, draft);
    if (impossible_drafts && (s == 0 || random("stray").chance(0.3))) {
      q[(draft + 1) % vocab] += std::exchange(q[draft], 0);
    } else if (q[draft] == 0 || random("sampled").chance(0.5)) {
      draft = reference::WeightedSampler(q).draw(random("pick").uniform());
    }
    a.draft_probs->write_row(a.draft_probs->at(b, s), q.data());
    return draft;
  }

  // The final coin is aimed at the draw that the other coins lead to.
  void build_request(const VerifyChainArgs& a, int64_t b) const {
    bool reached = true;
    for (int64_t s = 0; s <= steps; ++s) {
      const int64_t draft = build_position(a, b, s);
      if (s < steps) a.draft_tokens->write(a.draft_tokens->at(b, s), static_cast<double>(draft));
      const reference::ChainRule rule(a, b, s);
      if (s < steps) {
        const double boundary = rule.q[draft] > 0 ? rule.p[draft] / rule.q[draft] : 1;
        a.coins->write(a.coins->at(b, s), some_coin(request_random(b)("coin")[s], {boundary}));
      }
      if (!reached || (s < steps && rule.accepts(draft, a.coins->real(b, s)))) continue;
      a.final_coins->write(a.final_coins->at(b),
                           some_final_coin(request_random(b)("final"), rule.after_rejection()));
      reached = false;
    }
  }

  void sample_drafts(const Tensor& drafts, const Tensor& q) const {
    for (int64_t s = 0; s < steps; ++s) {
      const reference::WeightedSampler sampler(reference::row_of(q, 0, s));
      const KeyedRandom random = KeyedRandom(seed)("drafts")[s];
      for (int64_t b = 0; b < batch; ++b)
        drafts.write(drafts.at(b, s), static_cast<double>(sampler.draw(random[b].uniform())));
    }
  }

  Case build(const Contract& /*contract*/) const {
    const int64_t requests = distinct().batch;
    Case c{.inputs = {{"draft_tokens", Tensor::zeros(index_dtype, {requests, steps})},
                      {"target_probs", Tensor::zeros(DType::f32, {requests, steps + 1, vocab})},
                      {"coins", Tensor::zeros(DType::f32, {requests, steps})},
                      {"final_coins", Tensor::zeros(DType::f32, {requests})}}};
    if (draft_probs) c.inputs["draft_probs"] = Tensor::zeros(DType::f32, {requests, steps, vocab});
    const VerifyChainArgs a = VerifyChainArgs::read(c.inputs, c.params);
    for (int64_t b = 0; b < requests; ++b) build_request(a, b);
    if (trials) make_trials(c);
    if (trials && draft_probs) sample_drafts(c.inputs["draft_tokens"], *a.draft_probs);
    if (own_drafts && draft_probs) c.inputs.erase("draft_tokens");
    return c;
  }
};

}  // namespace

struct VerifyChainOp {
  static constexpr auto kName = "verify_chain";
  using Args = VerifyChainArgs;
  using Spec = VerifyChainSpec;
  using NonFinite = NonFiniteChain;

  static Contract::Schema schema() { return {.fields = {"coins"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info{.summary = acceptance_summary(a.target_probs, count_of(a.steps(), "draft")) +
                             (a.given() ? "" : "; own coins"),
                  .row_tensors = {"target_probs"}};
    if (a.draft_probs) info.row_tensors.emplace_back("draft_probs");
    for (const std::string& name : info.row_tensors) info.far.push_back({name});
    return info;
  }

  static Tensors solve(const Args& a) { return reference::verify_chain(a); }

  static Verdict judge(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    return a.given() ? judge_chain_decisions(a, actual) : judge_chain_distribution(a, actual);
  }

  static constexpr auto unsupported = other_coins;
  static constexpr auto hypotheses = verify_chain_hypotheses;
};

template Operation define_operation<VerifyChainOp>();

}  // namespace attncheck
