#include <algorithm>

#include "harness/ops/speculative/acceptance.h"
#include "harness/ops/speculative/coin_verdict.h"
#include "harness/ops/speculative/distribution_verdict.h"
#include "harness/ops/speculative/sampling_spec.h"
#include "harness/ops/speculative/tree_spec.h"

namespace attncheck {
namespace {

VerifySamplingArgs sampling_args(const Case& c) { return VerifySamplingArgs::read(c.inputs, c.params); }

CaseInfo validate_sampling(const Case& c, const Contract& /*contract*/) {
  const VerifySamplingArgs a = sampling_args(c);
  a.check_values();
  const int64_t distinct = a.given() ? a.batch() : std::min<int64_t>(a.batch(), 1);
  const SettingValues own{{"threshold_single", a.threshold_single}, {"threshold_acc", a.threshold_acc}};
  const SettingValues setting_values =
      acceptance_traits(a.target_probs, {TreeSpec::setting_values_of(a.tree, distinct), own});
  return {a.params,
          a.outputs(),
          setting_values,
          {"target_probs"},
          acceptance_summary(a.target_probs, TreeSpec::describe(a.tree), setting_values) +
              (a.given() ? "" : "; own coins")};
}

Verdict sampling_verdict(const Case& c, const Contract& /*contract*/, const Tensors& actual) {
  const VerifySamplingArgs a = sampling_args(c);
  if (a.given()) return judge_tree_decisions(a, actual);
  return judge_distribution(a.batch(), a.tree.steps, tree_paths(a.tree, a.vocab(), actual),
                            reference::tree_law(a, 0), "node", a.threshold_single == 0);
}

struct VerifySamplingSpec : SamplingSpec {
  TreeSpec tree;
  double threshold_single = 1;
  double threshold_acc = 1;

  bool operator==(const VerifySamplingSpec&) const = default;

  static VerifySamplingSpec draw(Draw& d, const DrawContext& context) {
    VerifySamplingSpec s;
    const int64_t most_nodes = s.draw_sampling(d, context);
    s.tree = TreeSpec::draw(d, most_nodes, s.vocab);
    s.draw_batch(d, context, s.tree.nodes);
    const auto threshold = [&](const char* name) {
      return *as_real(d.optional(name, 0.2, [&] {
        // Rounded to fp32, as a kernel would, so that no probability lies between the two.
        const double any = static_cast<float>(d.real(0.05, 1));
        return Value(d.chance(0.5) ? any : 0.25 * static_cast<double>(d.between(0, 3)));
      }));
    };
    s.threshold_single = threshold("threshold_single");
    s.threshold_acc = threshold("threshold_acc");
    return s;
  }

  std::vector<VerifySamplingSpec> shrinks() const {
    using S = VerifySamplingSpec;
    Shrinks<S> shrinks(*this);
    shrink_sizes(shrinks);
    for (const TreeSpec& simpler : tree.shrinks()) shrinks.set(&S::tree, simpler);
    for (const auto threshold : {&S::threshold_single, &S::threshold_acc}) shrinks.set(threshold, 1);
    shrinks.set<Family>(&S::family, Family::sparse);
    shrink_placement(shrinks);
    return shrinks.take();
  }

  // The final coin is aimed at the draw that the other coins lead to.
  void build_request(const VerifySamplingArgs& a, int64_t b) const {
    for (const int64_t node : a.tree.linked(b)) {
      const KeyedRandom random = request_noise(b)("row")[node];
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
                           some_final_coin(request_noise(b)("final"), rule.after_rejection()));
      return reference::Step{node};
    });
  }

  Case build(const Contract& contract) const {
    Case c{"verify_sampling", {{"threshold_single", threshold_single}, {"threshold_acc", threshold_acc}}};
    const RowsSpec rows = distinct();
    tree.build(c, rows, contract);
    c.inputs["target_probs"] = unused("target_probs", DType::f32, {rows.batch, tree.nodes, vocab}, contract);
    c.inputs["coins"] = unused("coins", DType::f32, {rows.batch, tree.nodes}, contract);
    c.inputs["final_coins"] = Tensor::zeros(DType::f32, {rows.batch});
    const VerifySamplingArgs a = sampling_args(c);
    for (int64_t b = 0; b < rows.batch; ++b) build_request(a, b);
    if (trials) {
      make_trials(c);
      c.inputs["retrieve_index"] = tree.retrieve_index(*this);
    }
    placement.apply(c, validate_sampling(c, contract), {{}, {{"target_probs"}}}, contract);
    return c;
  }
};

}  // namespace

Operation verify_sampling_operation() {
  const Settings own{SamplingSpec::family_knob(), Setting::real("threshold_single", 0, 1, 1.0),
                     Setting::real("threshold_acc", 0, 1, 1.0)};
  return {
      .name = "verify_sampling",
      .schema = {.settings = acceptance_settings({TreeSpec::settings(), own}),
                 .inputs = {"candidates", "target_probs", "coins"},
                 .fields = {"coins"}},
      .outputs = [](const Case& c, const Contract&) { return sampling_args(c).outputs(); },
      .validate = validate_sampling,
      .reference = [](const Case& c) { return reference::verify_sampling(sampling_args(c)); },
      .judge = sampling_verdict,
      .generator = generator_of<VerifySamplingSpec>,
      .defined_outputs = [](const Case&, const Contract&, const Tensors& actual) { return on_paths(actual); },
      .unsupported = other_coins};
}

}  // namespace attncheck
