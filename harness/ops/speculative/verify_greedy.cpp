#include "reference/speculative/verify_greedy.h"

#include <algorithm>

#include "harness/ops/speculative/acceptance.h"
#include "harness/ops/speculative/logits_spec.h"
#include "harness/ops/speculative/path_verdict.h"
#include "harness/ops/speculative/tree_spec.h"

namespace attncheck {
namespace {

VerifyGreedyArgs greedy_args(const Case& c) { return VerifyGreedyArgs::read(c.inputs, c.params); }

CaseInfo validate_greedy(const Case& c, const Contract& /*contract*/) {
  const VerifyGreedyArgs a = greedy_args(c);
  a.check_values();
  const SettingValues setting_values = acceptance_traits(
      a.target.logits,
      {TreeSpec::setting_values_of(a.tree, a.tree.batch()), LogitsSpec::setting_values_of(a.target)});
  return {.params = a.params,
          .outputs = a.outputs(),
          .setting_values = setting_values,
          .row_tensors = {"logits"},
          .summary = acceptance_summary(a.target.logits, TreeSpec::describe(a.tree), setting_values),
          .scores = {"logits", "bias"}};
}

Verdict judge_step(const VerifyGreedyArgs& a, int64_t request, int64_t depth, const reference::Step& step) {
  const std::vector<double> scores = a.target.scores(request, step.node);
  if (!may_be_argmax(scores, step.token, a.target.bias.has_value())) {
    const int64_t best = reference::argmax(scores);
    return Verdict::failure(
        FailureKind::wrong,
        fmt::format("node {}: it emits token {}, whose score is {:.9g}; expected token {}, {} {:.9g}",
                    step.node, step.token, scores[step.token], best,
                    scores[best] == scores[step.token] ? "the lowest of those with" : "with", scores[best]));
  }
  const std::vector<int64_t> children = a.tree.children(request, step.node);
  const auto first = std::find_if(children.begin(), children.end(), [&](int64_t child) {
    return a.tree.candidates.integer(request, child) == step.token;
  });
  if (depth == a.tree.steps || first == children.end() || *first == step.next) return {};
  return Verdict::failure(
      FailureKind::wrong,
      fmt::format("node {}: it {}, but node {} is the first child with the argmax, token {}", step.node,
                  step.next < 0 ? "accepts nothing" : fmt::format("accepts node {}", step.next), *first,
                  step.token));
}

Verdict greedy_verdict(const Case& c, const Contract& /*contract*/, const Tensors& actual) {
  const VerifyGreedyArgs a = greedy_args(c);
  return judge_steps(a.tree.batch(), tree_paths(a.tree, a.target.vocab(), actual),
                     [&](int64_t request, int64_t depth, const reference::Step& step) {
                       return judge_step(a, request, depth, step);
                     });
}

struct VerifyGreedySpec : RowsSpec {
  TreeSpec tree;
  LogitsSpec logits;

  bool operator==(const VerifyGreedySpec&) const = default;

  static VerifyGreedySpec draw(Draw& d, const DrawContext& context) {
    VerifyGreedySpec s;
    const int64_t most_nodes = s.draw_rows(d, context);
    s.tree = TreeSpec::draw(d, most_nodes, s.vocab);
    s.draw_batch(d, context, s.tree.nodes);
    s.logits = LogitsSpec::draw(d);
    return s;
  }

  std::vector<VerifyGreedySpec> shrinks() const {
    Shrinks<VerifyGreedySpec> shrinks(*this);
    shrink_sizes(shrinks);
    for (const TreeSpec& simpler : tree.shrinks()) shrinks.set(&VerifyGreedySpec::tree, simpler);
    for (const LogitsSpec& simpler : logits.shrinks()) shrinks.set(&VerifyGreedySpec::logits, simpler);
    shrink_placement(shrinks);
    return shrinks.take();
  }

  // The argmax is mostly a child's token, so that walks go deep.
  Case build(const Contract& contract) const {
    Case c{"verify_greedy"};
    const DraftTree drafts = tree.build(c, *this, contract);
    const TargetLogits target = logits.build(c, *this, tree.nodes, contract);
    for (int64_t b = 0; b < batch; ++b) {
      for (const int64_t node : drafts.linked(b)) {
        const KeyedRandom random = request_noise(b)("row")[node];
        const std::vector<int64_t> tokens = drafted_tokens(drafts, b, node);
        const bool hit = !tokens.empty() && random("hit").chance(0.85);
        logits.fill_row(target, b, node, random,
                        hit ? tokens[random("child").below(std::ssize(tokens))] : edge_token(random, vocab));
      }
    }
    placement.apply(c, validate_greedy(c, contract), {{}, {{"logits"}}}, contract);
    return c;
  }

  SettingValues setting_values() const { return logits.setting_values(*this); }
};

}  // namespace

Operation verify_greedy_operation() {
  return {.name = "verify_greedy",
          .schema = {.settings = acceptance_settings({TreeSpec::settings(), LogitsSpec::settings()}),
                     .inputs = {"candidates", "logits"}},
          .outputs = [](const Case& c, const Contract&) { return greedy_args(c).outputs(); },
          .validate = validate_greedy,
          .reference = [](const Case& c) { return reference::verify_greedy(greedy_args(c)); },
          .judge = greedy_verdict,
          .generator = generator_of<VerifyGreedySpec>,
          .defined_outputs = [](const Case&, const Contract&,
                                const Tensors& actual) { return on_paths(actual); }};
}

}  // namespace attncheck
