#include "harness/ops/indexer/index_project.h"

#include "core/keyed_random.h"
#include "harness/generate/generator.h"
#include "harness/generate/placement_spec.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/indexer/projection_spec.h"
#include "reference/indexer/index_project.h"

namespace attncheck {
namespace {

IndexProjectArgs projection_args(const Case& c) { return IndexProjectArgs::read(c.inputs, c.params); }

CaseInfo validate_projection(const Case& c, const Contract& /*contract*/) {
  const IndexProjectArgs a = projection_args(c);
  a.check_values();
  int64_t farthest = 0;
  for (int64_t t = 0; t < a.tokens(); ++t) farthest = std::max(farthest, a.positions.integer(t));
  SettingValues setting_values = ProjectionSpec::setting_values_of(a);
  setting_values.insert(setting_values.end(), {{"tokens", a.tokens()},
                                               {"index_dtype", name_of(a.positions.dtype)},
                                               {"long_positions", farthest > kLongPosition}});
  return {a.params,
          a.outputs(),
          setting_values,
          {"hidden", "q_latent", "wq", "wk", "w_gate", "q", "k"},
          fmt::format("{} up to position {}; {}", count_of(a.tokens(), "token"), farthest,
                      ProjectionSpec::summary_of(a))};
}

Tensors solve(const Case& c) {
  const reference::Projections p = reference::index_project(projection_args(c));
  return {{"q", p.q.value}, {"k", p.k.value}, {"gate", p.gate.value}};
}

Verdict projection_verdict(const Case& c, const Contract& contract, const Tensors& actual) {
  const IndexProjectArgs a = projection_args(c);
  const reference::Arithmetic narrow = contract.arithmetic_for(a.wq.dtype, DType::bf16);
  const reference::Projections p = reference::index_project(
      a, contract.arithmetic.weights == "auto" ? reference::Rounding{} : narrow.weights);
  const auto within = [&](const char* name, const reference::Bounded& expected,
                          const reference::Rounding& rounding) {
    return judge_within(name, actual.at(name), expected.value, expected.bound, rounding);
  };
  return both(both(within("k", p.k, narrow.out), within("q", p.q, narrow.out)),
              within("gate", p.gate, {reference::kEps, reference::kTiniest}));
}

// A table of angles that is cached under too small a key shows in the call after this one.
Case with_other_theta(Case c) {
  c.params["rope_theta"] = std::sqrt(projection_args(c).rope.theta) + 1;
  return c;
}

std::optional<SingleRequest> one_token(const Case& c, int64_t pick) {
  const int64_t tokens = projection_args(c).tokens();
  if (tokens < 2) return std::nullopt;
  SingleRequest single{c, pick % tokens};
  for (auto& [name, tensor] : single.alone.inputs) {
    if (contains({"hidden", "hidden_scale", "q_latent", "positions"}, name))
      tensor = tensor.slice(0, single.first_row, single.first_row + 1);
  }
  return single;
}

struct IndexProjectSpec {
  ProjectionSpec layer;
  int64_t tokens = 1;
  int64_t farthest = 0;  // the first token's position; the others lie below it
  DType index_dtype = DType::i32;
  PlacementSpec placement;

  bool operator==(const IndexProjectSpec&) const = default;

  static IndexProjectSpec draw(Draw& d, const DrawContext& context) {
    const bool full = context.size == Size::full;
    IndexProjectSpec s{ProjectionSpec::draw(d, context)};
    const int64_t outputs = (s.layer.heads + 1) * s.layer.head_dim;
    const int64_t most = std::min<int64_t>(full                        ? 2048
                                           : s.layer.hidden_dim > 1024 ? 5
                                                                       : 140,
                                           3 + (full ? 2'000'000 : 12'000) / outputs);
    s.tokens = d.integer("tokens", [&] { return context.index % 100 == 50 ? 0 : d.log_between(1, most); });
    if (d.flag("long_positions", s.tokens > 0 ? 0.35 : 0)) {
      s.farthest = d.chance(0.8) ? d.between(kLongPosition + 1, 163'839) : d.log_between(163'840, 1 << 20);
    } else {
      s.farthest = d.log_between(1, kLongPosition);
    }
    if (s.tokens == 0) d.require("long_positions", false);
    s.index_dtype = dtype_named(d.choice("index_dtype", {{"i64", 1}, {"i32", 1}}));
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<IndexProjectSpec> shrinks() const {
    using S = IndexProjectSpec;
    Shrinks<S> shrinks(*this);
    shrinks.lower(&S::tokens, 1);
    for (const ProjectionSpec& simpler : layer.shrinks()) shrinks.set(&S::layer, simpler);
    shrinks.lower_to(&S::farthest, {0, 1, 257, 2049, 32769, 65537});  // past what each narrow type holds
    shrinks.set(&S::index_dtype, DType::i32);
    for (const PlacementSpec& simpler : placement.shrinks()) shrinks.set(&S::placement, simpler);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    std::vector<int64_t> positions(tokens, farthest);
    for (int64_t t = 1; t < tokens; ++t) {
      const KeyedRandom random = KeyedRandom(layer.seed)("position")[t];
      positions[t] =
          random.below(1 + (random("near").chance(0.3) ? std::min<int64_t>(farthest, 3) : farthest));
    }
    Case c{"index_project"};
    layer.add_to(c, Tensor::of(index_dtype, positions));
    placement.apply(c, validate_projection(c, contract), {{}, {{"hidden", "q_latent"}, {"q", "k", "gate"}}},
                    contract);
    return c;
  }

  SettingValues setting_values() const {
    return {placement.setting_values()[0], {"family", kActivationsNames[static_cast<size_t>(layer.family)]}};
  }
};

}  // namespace

Operation index_project_operation() {
  Settings settings = ProjectionSpec::settings();
  settings.insert(settings.end(),
                  {Setting::integer("tokens", 0, limits::kTokens),
                   Setting::choice("index_dtype", names_of(kIndexTypes)), Setting::flag("long_positions")});
  return {.name = "index_project",
          .schema = {.settings = with_placement_settings(settings, kCallsNames),
                     .inputs = IndexProjectArgs::kInputs,
                     .fields = {"weights", "truncated"}},
          .outputs = [](const Case& c, const Contract&) { return projection_args(c).outputs(); },
          .validate = validate_projection,
          .reference = solve,
          .judge = projection_verdict,
          .generator = generator_of<IndexProjectSpec>,
          .warm_up_case = with_other_theta,
          .single_request = one_token};
}

}  // namespace attncheck
