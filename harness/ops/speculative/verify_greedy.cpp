#include "reference/speculative/verify_greedy.h"

#include <algorithm>

#include "harness/ops/define.h"
#include "harness/ops/speculative/logits_spec.h"
#include "harness/ops/speculative/non_finite_rows.h"
#include "harness/ops/speculative/path_verdict.h"
#include "harness/ops/speculative/tree_spec.h"

namespace attncheck {
namespace {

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
  if (depth == a.tree.steps || first == children.end() || *first == step.next) {
    if (!any_may_be_argmax(scores, a.target.bias.has_value())) return {};
    return {Outcome::weak, FailureKind::none, fmt::format("node {}: {}", step.node, kScoresTooClose)};
  }
  return Verdict::failure(
      FailureKind::wrong,
      fmt::format("node {}: it {}, but node {} is the first child with the argmax, token {}", step.node,
                  step.next < 0 ? "accepts nothing" : fmt::format("accepts node {}", step.next), *first,
                  step.token));
}

struct VerifyGreedySpec : RowsSpec {
  TreeSpec tree;
  LogitsSpec logits;

  bool operator==(const VerifyGreedySpec&) const = default;

  static SettingRows<VerifyGreedySpec, VerifyGreedyArgs> settings() {
    using S = VerifyGreedySpec;
    using A = VerifyGreedyArgs;
    SettingRows<S, A> rows;
    rows.add_part(RowsSpec::settings(), std::identity{}, [](const A& a) { return a.target.logits; });
    rows.add_part(TreeSpec::settings(), &S::tree,
                  [](const A& a) { return TreeArgs{a.tree, a.tree.batch()}; });
    rows.add_part(LogitsSpec::settings(), &S::logits, &A::target);
    return rows;
  }

  static VerifyGreedySpec draw(Draw& d, const DrawContext& context) {
    VerifyGreedySpec s;
    const int64_t most_nodes = s.draw_rows(d, context);
    s.tree = TreeSpec::draw(d, most_nodes, s.vocab);
    s.draw_batch(d, context, s.tree.nodes);
    s.logits = LogitsSpec::draw(d, context);
    return s;
  }

  std::vector<VerifyGreedySpec> shrinks() const {
    Shrinks<VerifyGreedySpec> shrinks(*this);
    shrink_sizes(shrinks);
    shrinks.part(&VerifyGreedySpec::tree);
    shrinks.part(&VerifyGreedySpec::logits);
    shrink_placement(shrinks);
    return shrinks.take();
  }

  // The argmax is mostly a child's token, so that walks go deep.
  Case build(const Contract& contract) const {
    Case c;
    const DraftTree drafts = tree.build(c, *this, contract);
    const TargetLogits target = logits.build(c, *this, tree.nodes, contract);
    for (int64_t b = 0; b < batch; ++b) {
      for (const int64_t node : drafts.linked(b)) {
        const KeyedRandom random = request_random(b)("row")[node];
        const std::vector<int64_t> tokens = drafted_tokens(drafts, b, node);
        const bool hit = !tokens.empty() && random("hit").chance(0.85);
        logits.fill_row(target, b, node, random,
                        hit ? tokens[random("child").below(std::ssize(tokens))] : edge_token(random, vocab));
      }
    }
    return c;
  }
};

}  // namespace

struct VerifyGreedyOp {
  static constexpr auto kName = "verify_greedy";
  using Args = VerifyGreedyArgs;
  using Spec = VerifyGreedySpec;
  using NonFinite = NonFiniteGreedy;

  static Contract::Schema schema() { return {.inputs = {"candidates", "logits"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return {.summary = acceptance_summary(a.target.logits, TreeSpec::describe(a.tree)),
            .row_tensors = {"logits"},
            .scores = {"logits", "bias"},
            .far = {{"logits"}}};
  }

  static Tensors solve(const Args& a) { return reference::verify_greedy(a); }

  static Verdict judge(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    return judge_steps(a.tree.batch(), tree_paths(a.tree, a.target.vocab(), actual),
                       [&](int64_t request, int64_t depth, const reference::Step& step) {
                         return judge_step(a, request, depth, step);
                       });
  }

  static Tensors defined_outputs(const Args& /*args*/, const Contract& /*contract*/, const Tensors& actual) {
    return on_paths(actual);
  }
};

template Operation define_operation<VerifyGreedyOp>();

}  // namespace attncheck
