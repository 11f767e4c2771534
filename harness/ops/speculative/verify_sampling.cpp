#include <algorithm>

#include "harness/ops/define.h"
#include "harness/ops/speculative/coin_verdict.h"
#include "harness/ops/speculative/distribution_verdict.h"
#include "harness/ops/speculative/hypotheses.h"
#include "harness/ops/speculative/non_finite_rows.h"
#include "harness/ops/speculative/path_verdict.h"
#include "harness/ops/speculative/sampling_spec.h"
#include "harness/ops/speculative/tree_spec.h"

namespace attncheck {
namespace {

Value some_threshold(Draw& d) {
  // Rounded to fp32, as a kernel would, so that no probability lies between the two.
  const double any = static_cast<float>(d.real(0.05, 1));
  return d.chance(0.5) ? any : 0.25 * static_cast<double>(d.between(0, 3));
}

struct VerifySamplingSpec : SamplingSpec {
  TreeSpec tree;
  double threshold_single = 1;
  double threshold_acc = 1;

  bool operator==(const VerifySamplingSpec&) const = default;

  static SettingRows<VerifySamplingSpec, VerifySamplingArgs> settings() {
    using S = VerifySamplingSpec;
    using A = VerifySamplingArgs;
    SettingRows<S, A> rows;
    rows.add_part(SamplingSpec::settings(), std::identity{}, &A::target_probs);
    rows.add_part(TreeSpec::settings(), &S::tree, [](const A& a) {
      return TreeArgs{a.tree, a.given() ? a.batch() : std::min<int64_t>(a.batch(), 1)};
    });
    rows.add(Setting::real("threshold_single", 0, 1, 1.0))
        .member(&S::threshold_single)
        .read(&A::threshold_single)
        .parameter()
        .chance(0.2, some_threshold)
        .shown();
    rows.add(Setting::real("threshold_acc", 0, 1, 1.0))
        .member(&S::threshold_acc)
        .read(&A::threshold_acc)
        .parameter()
        .chance(0.2, some_threshold)
        .shown();
    return rows;
  }

  static VerifySamplingSpec draw(Draw& d, const DrawContext& context) {
    VerifySamplingSpec s;
    const int64_t most_nodes = s.draw_sampling(d, context);
    s.tree = TreeSpec::draw(d, most_nodes, s.vocab);
    s.draw_batch(d, context, s.tree.nodes);
    settings_of<VerifySamplingSpec>().draw(s, d, context);
    return s;
  }

  std::vector<VerifySamplingSpec> shrinks() const {
    using S = VerifySamplingSpec;
    Shrinks<S> shrinks(*this);
    shrink_sizes(shrinks);
    shrinks.part(&S::tree);
    settings_of<S>().shrink(shrinks);
    shrinks.set(&S::family, Family::sparse);
    shrink_placement(shrinks);
    return shrinks.take();
  }

  // The final coin is aimed at the draw that the other coins lead to.
  void build_request(const VerifySamplingArgs& a, int64_t b) const {
    for (const int64_t node : a.tree.linked(b)) {
      const KeyedRandom random = request_random(b)("row")[node];
      a.target_probs.write_row(a.target_probs.at(b, node),
                               probabilities(random, drafted_tokens(a.tree, b, node)).data());
      std::vector<double> boundaries;
      for (const auto& child : reference::TreeRule(a, b, node, a.tree.children(b, node)).children)
        boundaries.push_back(child.boundary);
      a.coins->write(a.coins->at(b, node), some_coin(random("coin"), boundaries));
    }
    reference::walk(a.tree, b, [&](int64_t node, const std::vector<int64_t>& children) {
      const reference::TreeRule rule(a, b, node, children);
      const auto* child = rule.accepted(a.coins->real(b, node));
      if (child != nullptr) return reference::Step{node, child->token, child->node};
      a.final_coins->write(a.final_coins->at(b),
                           some_final_coin(request_random(b)("final"), rule.after_rejection()));
      return reference::Step{node};
    });
  }

  Case build(const Contract& contract) const {
    Case c;
    settings_of<VerifySamplingSpec>().add_params(*this, c.params);
    const RowsSpec rows = distinct();
    tree.build(c, rows, contract);
    c.inputs["target_probs"] = unused("target_probs", DType::f32, {rows.batch, tree.nodes, vocab}, contract);
    c.inputs["coins"] = unused("coins", DType::f32, {rows.batch, tree.nodes}, contract);
    c.inputs["final_coins"] = Tensor::zeros(DType::f32, {rows.batch});
    const VerifySamplingArgs a = VerifySamplingArgs::read(c.inputs, c.params);
    for (int64_t b = 0; b < rows.batch; ++b) build_request(a, b);
    if (trials) {
      make_trials(c);
      c.inputs["retrieve_index"] = tree.retrieve_index(*this);
    }
    return c;
  }
};

}  // namespace

struct VerifySamplingOp {
  static constexpr auto kName = "verify_sampling";
  using Args = VerifySamplingArgs;
  using Spec = VerifySamplingSpec;
  using NonFinite = NonFiniteTree;

  static Contract::Schema schema() {
    return {.inputs = {"candidates", "target_probs", "coins"}, .fields = {"coins"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return {.summary = acceptance_summary(a.target_probs, TreeSpec::describe(a.tree)) +
                       (a.given() ? "" : "; own coins"),
            .row_tensors = {"target_probs"},
            .far = {{"target_probs"}}};
  }

  static Tensors solve(const Args& a) { return reference::verify_sampling(a); }

  static Verdict judge(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    return a.given() ? judge_tree_decisions(a, actual) : judge_tree_distribution(a, actual);
  }

  static Tensors defined_outputs(const Args& /*args*/, const Contract& /*contract*/, const Tensors& actual) {
    return on_paths(actual);
  }

  static constexpr auto unsupported = other_coins;
  static constexpr auto hypotheses = coin_hypotheses;
};

template Operation define_operation<VerifySamplingOp>();

}  // namespace attncheck
