#include "reference/speculative/target_probs.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "harness/ops/define.h"
#include "harness/ops/speculative/hypotheses.h"
#include "harness/ops/speculative/logits_spec.h"
#include "harness/ops/speculative/probs_verdict.h"

namespace attncheck {
namespace {

bool has_greedy_request(const TargetProbsArgs& a) {
  for (int64_t b = 0; b < a.batch(); ++b) {
    if (a.temperature.real(b) == 0) return true;
  }
  return false;
}

int64_t some_top_k(KeyedRandom random, int64_t vocab) {
  if (random("off").chance(0.15)) return std::array<int64_t, 4>{0, -1, vocab, 1 << 30}[random.below(4)];
  return std::array<int64_t, 6>{
      1, 2, 50, vocab - 1, 1 + random[0].below(vocab), 1 + random[0].below(8)}[random.below(6)];
}

// Half the time, at or next to a value at which the first row's nucleus gains a token.
double some_top_p(KeyedRandom random, const TargetProbsArgs& args, int64_t request) {
  if (random("usual").chance(0.5))
    return std::array{
        0.9, 0.95, 0.5, 1.0, 1.5, 1e-6, 1 - 0x1p-24, random[0].uniform(0.01, 1)}[random.below(8)];
  std::vector<double> p = reference::Sampler::of(args, request).probabilities(args.scores(request, 0));
  const auto edge =
      p.begin() + 1 + random("edge").below(std::min<int64_t>(args.vocab(), 1 << random.below(8)));
  std::partial_sort(p.begin(), edge, p.end(), std::greater{});
  const double step = std::array{0.0, 0.02, -0.02, 0.5, -0.5}[random("side").below(5)];
  return std::accumulate(p.begin(), edge, 0.0) + step * *(edge - 1);
}

// Half the time, at or next to the share of a token that the other cuts leave in the first row.
double some_min_p(KeyedRandom random, const TargetProbsArgs& args, int64_t request) {
  if (random("usual").chance(0.5))
    return std::array{0.05, 0.1, 0.02, 0.5, 1.0, 0.0, 1e-6, random[0].uniform()}[random.below(8)];
  std::vector<double> p = reference::Sampler::of(args, request).probabilities(args.scores(request, 0));
  std::erase(p, 0.0);
  const auto edge =
      p.begin() + 1 + random("edge").below(std::min<int64_t>(std::ssize(p), 2 << random.below(8)));
  std::partial_sort(p.begin(), edge, p.end(), std::greater{});
  const double factor = std::array{1.0, 1.001, 0.999, 1.05, 0.95}[random("side").below(5)];
  return std::min(factor * *(edge - 1) / p[0], 1.0);
}

struct TargetProbsSpec : RowsSpec {
  int64_t nodes = 1;
  LogitsSpec logits;
  bool greedy = false;
  bool top_k = false;
  bool top_p = false;
  bool min_p = false;

  bool operator==(const TargetProbsSpec&) const = default;

  static SettingRows<TargetProbsSpec, TargetProbsArgs> settings() {
    using S = TargetProbsSpec;
    using A = TargetProbsArgs;
    SettingRows<S, A> rows;
    rows.add_part(RowsSpec::settings(), std::identity{}, &A::logits);
    rows.add_part(LogitsSpec::settings(), &S::logits, std::identity{});
    rows.add(Setting::integer("nodes", 1, limits::kTreeNodes)).read(&A::nodes);
    rows.add(Setting::flag("greedy")).member(&S::greedy).read(has_greedy_request).chance(0.2).shown();
    rows.add(Setting::flag("top_k")).member(&S::top_k).input().chance(0.55).shown();
    rows.add(Setting::flag("top_p")).member(&S::top_p).input().chance(0.55).shown();
    rows.add(Setting::opt_in(Setting::flag("min_p"), false)).member(&S::min_p).input().chance(0.4).shown();
    return rows;
  }

  static TargetProbsSpec draw(Draw& d, const DrawContext& context) {
    TargetProbsSpec s;
    const bool full = context.size == Size::full;
    const int64_t affordable = s.draw_rows(d, context);
    s.nodes = d.integer("nodes", [&] {
      return d.log_between(1, full ? affordable : affordable > 3 ? 5 : 1);
    });
    s.draw_batch(d, context, s.nodes, full ? 256 : 5);
    s.logits = LogitsSpec::draw(d, context);
    settings_of<TargetProbsSpec>().draw(s, d, context);
    if (!s.top_k) d.leave_out("index_dtype");
    return s;
  }

  std::vector<TargetProbsSpec> shrinks() const {
    using S = TargetProbsSpec;
    Shrinks<S> shrinks(*this);
    shrinks.lower(&S::nodes, 1);
    shrink_sizes(shrinks);
    settings_of<S>().shrink(shrinks);
    shrinks.part(&S::logits);
    shrink_placement(shrinks);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    Case c;
    logits.build(c, *this, nodes, contract);
    c.inputs["temperature"] = Tensor::zeros(DType::f32, {batch});
    if (top_k) c.inputs["top_k"] = Tensor::zeros(index_dtype, {batch});
    if (top_p) c.inputs["top_p"] = Tensor::full(DType::f32, {batch}, 1);
    if (min_p) c.inputs["min_p"] = Tensor::zeros(DType::f32, {batch});
    const TargetProbsArgs a = TargetProbsArgs::read(c.inputs, c.params);
    for (int64_t b = 0; b < batch; ++b) {
      const KeyedRandom random = request_random(b);
      for (int64_t node = 0; node < nodes; ++node)
        logits.fill_row(a, b, node, random("row")[node], edge_token(random("best")[node], vocab));
      const double warmth =
          std::array{1.0, 0.05, 0.6, random("warmth").uniform(0.2, 2.5)}[random("kind").below(4)];
      const bool cold = greedy && (b == 0 || random("greedy").chance(0.3));
      a.temperature.write(a.temperature.at(b), cold ? 0 : warmth);
      if (top_k) a.top_k->write(a.top_k->at(b), static_cast<double>(some_top_k(random("top_k"), vocab)));
      if (top_p) a.top_p->write(a.top_p->at(b), some_top_p(random("top_p"), a, b));
      if (min_p) a.min_p->write(a.min_p->at(b), some_min_p(random("min_p"), a, b));
    }
    return c;
  }
};

}  // namespace

struct TargetProbsOp {
  static constexpr auto kName = "target_probs";
  using Args = TargetProbsArgs;
  using Spec = TargetProbsSpec;

  static Contract::Schema schema() { return {.inputs = {"logits", "bias"}, .fields = {"exp_error"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return {.summary = acceptance_summary(a.logits, count_of(a.nodes(), "node")),
            .row_tensors = {"logits", "probs"},
            .scores = {"logits", "bias"},
            .far = {{"logits"}, {"probs"}}};
  }

  static Tensors solve(const Args& a) { return reference::target_probs(a); }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    return judge_probs(a, actual.at("probs"), contract.arithmetic_for(DType::f32, DType::f32).exp_error);
  }

  static std::optional<SingleRequest> single_request(const Case& c, const Args& a, int64_t pick) {
    if (a.batch() < 2) return std::nullopt;
    return one_row(c, KeyedRandom(pick).below(a.batch()),
                   {"logits", "bias", "vocab_mask", "temperature", "top_k", "top_p", "min_p"});
  }

  static constexpr auto hypotheses = target_probs_hypotheses;
};

template Operation define_operation<TargetProbsOp>();

}  // namespace attncheck
