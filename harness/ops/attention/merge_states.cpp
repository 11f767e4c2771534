#include "harness/ops/attention/merge_states.h"

#include <cmath>
#include <numbers>

#include "core/keyed_random.h"
#include "core/limits.h"
#include "harness/generate/generator.h"
#include "harness/generate/placement_spec.h"
#include "harness/ops/attention/state_verdict.h"
#include "reference/attention/merge_states.h"

namespace attncheck {
namespace {

MergeStatesArgs merge_args(const Case& c) { return MergeStatesArgs::read(c.inputs, c.params); }

std::vector<Output> merge_outputs(const Case& c, const Contract& contract) {
  return in_convention(merge_args(c).outputs(), contract);
}

CaseInfo validate_merge(const Case& c, const Contract& contract) {
  const MergeStatesArgs a = merge_args(c);
  a.check_values();
  const Tensor lses = a.lses.reshaped({a.states(), a.tokens() * a.heads()});
  bool empty_states = false;
  bool plus_infinity = false;
  bool empty_rows = false;
  for (int64_t row = 0; row < lses.shape[1]; ++row) {
    int64_t empty = 0;
    for (int64_t s = 0; s < a.states(); ++s) {
      empty += std::isinf(lses.real(s, row)) ? 1 : 0;
      plus_infinity = plus_infinity || lses.real(s, row) == kInfinity;
    }
    empty_states = empty_states || empty > 0;
    empty_rows = empty_rows || empty == a.states();
  }
  return {{},
          merge_outputs(c, contract),
          {{"dtype", name_of(a.outs.dtype)},
           {"states", a.states()},
           {"tokens", a.tokens()},
           {"heads", a.heads()},
           {"head_dim_v", a.head_dim_v()},
           {"empty_states", empty_states},
           {"plus_infinity", plus_infinity},
           {"empty_rows", empty_rows}},
          {"outs", "out"},
          fmt::format("{}; {}; {} of {}; {}{}", count_of(a.states(), "state"), count_of(a.tokens(), "token"),
                      count_of(a.heads(), "head"), a.head_dim_v(), name_of(a.outs.dtype),
                      empty_states ? "; empty states" : "")};
}

Tensors solve_merge(const Case& c) {
  return reference::attend(reference::merge_states_problem(merge_args(c))).named();
}

Tensors defined_merge(const Case& c, const Contract& contract, const Tensors& actual) {
  return leading_tokens(actual, contract, merge_args(c).tokens());
}

// A merge has no matrix product, so unless the contract says otherwise its weights stay in fp32.
Verdict merge_verdict(const Case& c, const Contract& given, const Tensors& actual) {
  const MergeStatesArgs args = merge_args(c);
  Contract contract = given;
  if (contract.arithmetic.weights == "auto") contract.arithmetic.weights = "f32";
  const reference::Arithmetic arithmetic = contract.arithmetic_for(args.outs.dtype, args.outs.dtype);
  return judge_state(reference::expect(reference::merge_states_problem(args), arithmetic),
                     defined_merge(c, contract, actual), contract, arithmetic.out);
}

// A merge reads LSEs in the convention in which it writes them. Changing their base rounds them once: that is
// the change of base which the bound allows, and which such a kernel does not make itself.
void to_kernel(Case& call, Placement& placement, const Contract& contract) {
  Tensor& lses = call.inputs.at("lses");
  if (contract.conventions.lse_base == "2") {
    lses = lses.clone();
    const Tensor flat = lses.reshaped({lses.numel()});
    for (int64_t i = 0; i < flat.numel(); ++i) flat.write(flat.at(i), flat.real(i) / std::numbers::ln2);
  }
  if (contract.conventions.lse_layout == "HT") {
    lses = lses.transposed(1, 2).compact();
    if (const auto found = placement.layouts.find("lses"); found != placement.layouts.end())
      std::swap(found->second.strides[1], found->second.strides[2]);
  }
}

// How far apart the LSEs of a row lie, and where.
enum class Spread : uint8_t { normal, sharp, shifted };
const Names kSpreadNames{"normal", "sharp", "shifted"};

struct MergeStatesSpec {
  uint64_t seed = 0;
  DType dtype = DType::f32;
  int64_t states = 1;
  int64_t tokens = 1;
  int64_t heads = 1;
  int64_t head_dim_v = 8;
  bool empty_states = false;
  bool plus_infinity = false;
  bool empty_rows = false;
  Spread family = Spread::normal;
  PlacementSpec placement;

  bool operator==(const MergeStatesSpec&) const = default;

  static MergeStatesSpec draw(Draw& d, const DrawContext& context) {
    const bool full = context.size == Size::full;
    MergeStatesSpec s;
    s.seed = d.bits();
    s.dtype = dtype_named(d.choice("dtype", {{"bf16", 2}, {"f16", 2}, {"f32", 1}}));
    s.states = d.integer("states", [&] { return d.chance(0.4) ? 2 : d.log_between(1, 70); });
    s.heads = d.integer("heads", [&] { return d.log_between(1, full ? 128 : 9); });
    s.tokens = d.integer("tokens", [&] {
      return context.index % 100 == 50 ? 0 : d.log_between(1, full ? 1 + 200000 / (s.states * s.heads) : 40);
    });
    s.head_dim_v = d.integer(
        "head_dim_v", [&] { return d.chance(0.3) ? 8 * d.between(1, 32) : d.one_of({8, 64, 128, 512}); });
    s.empty_states = d.flag("empty_states", 0.6);
    s.plus_infinity = d.flag("plus_infinity", s.empty_states ? 0.4 : 0);
    s.empty_rows = d.flag("empty_rows", s.empty_states ? 0.6 : 0);
    if (!s.empty_states && (s.plus_infinity || s.empty_rows)) d.rule_out("empty_states");
    s.family = enum_named<Spread>("family", d.choice("family", {{"normal", 2}, {"sharp", 1}, {"shifted", 1}}),
                                  kSpreadNames);
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<MergeStatesSpec> shrinks() const {
    using S = MergeStatesSpec;
    Shrinks<S> shrinks(*this);
    for (const auto size : {&S::tokens, &S::heads, &S::states}) shrinks.lower(size, 1);
    shrinks.lower_to(&S::head_dim_v, {8, 64, 128});
    for (const auto flag : {&S::empty_rows, &S::plus_infinity, &S::empty_states}) shrinks.set(flag, false);
    shrinks.set(&S::family, Spread::normal);
    for (const PlacementSpec& simpler : placement.shrinks()) shrinks.set(&S::placement, simpler);
    return shrinks.take();
  }

  double lse(KeyedRandom row, int64_t state) const {
    const bool kept = !empty_rows && state == row("kept").below(states);
    const bool empty = (empty_rows && row("empty").chance(0.2)) || (!kept && row("empty")[state].chance(0.3));
    if (empty_states && empty)
      return plus_infinity && row("sign")[state].chance(0.5) ? kInfinity : -kInfinity;
    const double centre =
        family == Spread::shifted ? std::array{-6e4, -200.0, 200.0, 3e3}[row("centre").below(4)] : 3;
    return centre + (family == Spread::sharp ? 30 : 1.5) * row("lse")[state].normal();
  }

  Case build(const Contract& contract) const {
    const Tensor outs = Tensor::zeros(dtype, {states, tokens, heads, head_dim_v});
    const Tensor lses = Tensor::zeros(DType::f32, {states, tokens, heads});
    outs.fill(poison_value(dtype, placement.poison_for("outs", contract)));
    std::vector<double> values(head_dim_v);
    for (int64_t n = 0; n < lses.numel(); ++n) {
      const Shape at = unravel(n, lses.shape);
      const KeyedRandom row = KeyedRandom(seed)[at[1]][at[2]];
      const double state_lse = lse(row, at[0]);
      lses.write(lses.at(at[0], at[1], at[2]), state_lse);
      if (std::isinf(state_lse)) continue;
      const KeyedRandom state = row("out")[at[0]];
      for (int64_t c = 0; c < head_dim_v; ++c) values[c] = state[c].normal();
      outs.write_row(outs.at(at[0], at[1], at[2]), values.data());
    }
    Case c{"merge_states", {}, {{"outs", outs}, {"lses", lses}}, {}, {}, {}, {}, {}};
    placement.apply(c, validate_merge(c, contract), {{"lses", "lse"}, {{"outs"}, {"out"}}}, contract);
    return c;
  }

  SettingValues setting_values() const {
    SettingValues all = placement.setting_values();
    all.emplace_back("family", kSpreadNames[static_cast<size_t>(family)]);
    return all;
  }
};

}  // namespace

Operation merge_states_operation() {
  return {.name = "merge_states",
          .schema = {.settings = with_placement_settings(
                         {Setting::choice("dtype", names_of(kOutputTypes)),
                          Setting::choice("family", kSpreadNames),
                          Setting::integer("states", 1, limits::kRequests),
                          Setting::integer("tokens", 0, limits::kTokens),
                          Setting::integer("heads", 1, limits::kHeads),
                          Setting::integer("head_dim_v", 1, limits::kHeadDim), Setting::flag("empty_states"),
                          Setting::flag("plus_infinity"), Setting::flag("empty_rows")},
                         {"once", "twice"}),
                     .inputs = {"outs", "lses"},
                     .optional_outputs = {"lse"},
                     .fields = {"weights", "weight_scale", "partials", "merges", "truncated", "exp_error",
                                "lse_base", "lse_layout", "empty_lse"}},
          .outputs = merge_outputs,
          .validate = validate_merge,
          .reference = solve_merge,
          .judge = merge_verdict,
          .generator = generator_of<MergeStatesSpec>,
          .defined_outputs = defined_merge,
          .to_kernel = to_kernel};
}

}  // namespace attncheck
