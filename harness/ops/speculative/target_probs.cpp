#include "reference/speculative/target_probs.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "harness/ops/speculative/acceptance.h"
#include "harness/ops/speculative/logits_spec.h"
#include "harness/ops/speculative/probs_verdict.h"

namespace attncheck {
namespace {

TargetProbsArgs probs_args(const Case& c) { return TargetProbsArgs::read(c.inputs, c.params); }

CaseInfo validate_probs(const Case& c, const Contract& /*contract*/) {
  const TargetProbsArgs a = probs_args(c);
  a.check_values();
  bool greedy = false;
  for (int64_t b = 0; b < a.batch(); ++b) greedy = greedy || a.temperature.real(b) == 0;
  const SettingValues own{{"nodes", a.nodes()},
                          {"greedy", greedy},
                          {"top_k", a.top_k.has_value()},
                          {"top_p", a.top_p.has_value()}};
  const SettingValues setting_values =
      acceptance_traits(a.logits, {LogitsSpec::setting_values_of(a), index_traits({a.top_k}), own});
  return {.outputs = a.outputs(),
          .setting_values = setting_values,
          .row_tensors = {"logits", "probs"},
          .summary = acceptance_summary(a.logits, count_of(a.nodes(), "node"), setting_values),
          .scores = {"logits", "bias"}};
}

Verdict probs_verdict(const Case& c, const Contract& contract, const Tensors& actual) {
  return judge_probs(probs_args(c), actual.at("probs"),
                     contract.arithmetic_for(DType::f32, DType::f32).exp_error);
}

std::optional<SingleRequest> single_request(const Case& c, int64_t pick) {
  const int64_t batch = probs_args(c).batch();
  if (batch < 2) return std::nullopt;
  SingleRequest one{{c.op}, KeyedRandom(pick).below(batch)};
  for (const auto& [name, tensor] : c.inputs)
    one.alone.inputs[name] = tensor.slice(0, one.first_row, one.first_row + 1).clone();
  return one;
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

struct TargetProbsSpec : RowsSpec {
  int64_t nodes = 1;
  LogitsSpec logits;
  bool greedy = false;
  bool top_k = false;
  bool top_p = false;

  bool operator==(const TargetProbsSpec&) const = default;

  static TargetProbsSpec draw(Draw& d, const DrawContext& context) {
    TargetProbsSpec s;
    const bool full = context.size == Size::full;
    const int64_t affordable = s.draw_rows(d, context);
    s.nodes = d.integer("nodes", [&] {
      return d.log_between(1, full ? affordable : affordable > 3 ? 5 : 1);
    });
    s.draw_batch(d, context, s.nodes, full ? 256 : 5);
    s.logits = LogitsSpec::draw(d);
    s.greedy = d.flag("greedy", 0.2);
    s.top_k = d.flag("top_k", 0.55);
    s.top_p = d.flag("top_p", 0.55);
    if (!s.top_k) d.leave_out("index_dtype");
    return s;
  }

  std::vector<TargetProbsSpec> shrinks() const {
    using S = TargetProbsSpec;
    Shrinks<S> shrinks(*this);
    shrinks.lower(&S::nodes, 1);
    shrink_sizes(shrinks);
    for (const auto flag : {&S::greedy, &S::top_p, &S::top_k}) shrinks.set(flag, false);
    for (const LogitsSpec& simpler : logits.shrinks()) shrinks.set(&S::logits, simpler);
    shrink_placement(shrinks);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    Case c{"target_probs"};
    logits.build(c, *this, nodes, contract);
    c.inputs["temperature"] = Tensor::zeros(DType::f32, {batch});
    if (top_k) c.inputs["top_k"] = Tensor::zeros(index_dtype, {batch});
    if (top_p) c.inputs["top_p"] = Tensor::full(DType::f32, {batch}, 1);
    const TargetProbsArgs a = probs_args(c);
    for (int64_t b = 0; b < batch; ++b) {
      const KeyedRandom random = request_noise(b);
      for (int64_t node = 0; node < nodes; ++node)
        logits.fill_row(a, b, node, random("row")[node], edge_token(random("best")[node], vocab));
      const double warmth =
          std::array{1.0, 0.05, 0.6, random("warmth").uniform(0.2, 2.5)}[random("kind").below(4)];
      const bool cold = greedy && (b == 0 || random("greedy").chance(0.3));
      a.temperature.write(a.temperature.at(b), cold ? 0 : warmth);
      if (top_k) a.top_k->write(a.top_k->at(b), static_cast<double>(some_top_k(random("top_k"), vocab)));
      if (top_p) a.top_p->write(a.top_p->at(b), some_top_p(random("top_p"), a, b));
    }
    placement.apply(c, validate_probs(c, contract), {{}, {{"logits"}, {"probs"}}}, contract);
    return c;
  }

  SettingValues setting_values() const { return logits.setting_values(*this); }
};

}  // namespace

Operation target_probs_operation() {
  const Settings own{Setting::integer("nodes", 1, limits::kTreeNodes), Setting::flag("greedy"),
                     Setting::flag("top_k"), Setting::flag("top_p")};
  return {
      .name = "target_probs",
      .schema = {.settings = acceptance_settings({LogitsSpec::settings(), own}, {"once", "twice", "alone"}),
                 .inputs = {"logits", "bias"},
                 .fields = {"exp_error"}},
      .outputs = [](const Case& c, const Contract&) { return probs_args(c).outputs(); },
      .validate = validate_probs,
      .reference = [](const Case& c) { return reference::target_probs(probs_args(c)); },
      .judge = probs_verdict,
      .generator = generator_of<TargetProbsSpec>,
      .single_request = single_request};
}

}  // namespace attncheck
