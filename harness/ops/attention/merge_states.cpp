#include <cmath>
#include <numbers>

#include "core/keyed_random.h"
#include "core/limits.h"
#include "harness/diagnose/hypothesis_tester.h"
#include "harness/generate/schedule.h"
#include "harness/ops/attention/hypotheses/hypotheses.h"
#include "harness/ops/attention/state_verdict.h"
#include "harness/ops/define.h"
#include "reference/attention/merge_states.h"

namespace attncheck {
namespace {

// Which kinds of empty state a case has.
struct EmptyStates {
  bool any = false;
  bool plus_infinity = false;
  bool whole_row = false;

  explicit EmptyStates(const MergeStatesArgs& a) {
    const Tensor lses = a.lses.reshaped({a.states(), a.tokens() * a.heads()});
    for (int64_t row = 0; row < lses.shape[1]; ++row) {
      int64_t empty = 0;
      for (int64_t s = 0; s < a.states(); ++s) {
        empty += std::isinf(lses.real(s, row)) ? 1 : 0;
        plus_infinity = plus_infinity || lses.real(s, row) == kInfinity;
      }
      any = any || empty > 0;
      whole_row = whole_row || empty == a.states();
    }
  }
};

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
  int64_t out_state = -1;
  bool empty_states = false;
  bool plus_infinity = false;
  bool empty_rows = false;
  Spread family = Spread::normal;
  PlacementSpec placement;

  bool operator==(const MergeStatesSpec&) const = default;

  static SettingRows<MergeStatesSpec, MergeStatesArgs> settings() {
    using S = MergeStatesSpec;
    using A = MergeStatesArgs;
    SettingRows<S, A> rows;
    rows.add(Setting::choice("dtype", names_of(kOutputTypes)))
        .member(&S::dtype)
        .read([](const A& a) { return a.outs.dtype; })
        .weights({{"bf16", 2}, {"f16", 2}, {"f32", 1}});
    rows.add(Setting::integer("states", 1, limits::kRequests))
        .classes({2, 3, 9, 33})
        .member(&S::states)
        .read(&A::states)
        .sizes([](Draw& d, const DrawContext&) { return d.chance(0.4) ? 2 : d.log_between(1, 70); });
    rows.add(Setting::integer("heads", 1, limits::kHeads))
        .classes(size_classes::kHeads)
        .member(&S::heads)
        .read(&A::heads)
        .sizes([](Draw& d, const DrawContext& context) {
          return d.log_between(1, context.size == Size::full ? 128 : 9);
        });
    rows.add(Setting::integer("tokens", 0, limits::kTokens)).classes(size_classes::kTokens).read(&A::tokens);
    rows.add(Setting::integer("head_dim_v", 1, limits::kHeadDim))
        .classes(size_classes::kHeadDim)
        .read(&A::head_dim_v);
    rows.add(Setting::opt_in(Setting::integer("out_state", -1, limits::kRequests - 1, -1), int64_t{-1}))
        .member(&S::out_state)
        .read(&A::out_state)
        .shown();
    rows.add(Setting::flag("empty_rows")).member(&S::empty_rows).read([](const A& a) {
      return EmptyStates(a).whole_row;
    });
    rows.add(Setting::flag("plus_infinity")).member(&S::plus_infinity).read([](const A& a) {
      return EmptyStates(a).plus_infinity;
    });
    rows.add(Setting::flag("empty_states"))
        .member(&S::empty_states)
        .read([](const A& a) { return EmptyStates(a).any; })
        .shown();
    rows.add(Setting::choice("family", kSpreadNames)).member(&S::family).shrinks_to("normal");
    return rows;
  }

  static MergeStatesSpec draw(Draw& d, const DrawContext& context) {
    const bool full = context.size == Size::full;
    MergeStatesSpec s;
    s.seed = d.bits();
    settings_of<MergeStatesSpec>().draw(s, d, context);
    s.tokens = d.integer("tokens", [&] {
      return is_empty_case(context) ? 0 : d.log_between(1, full ? 1 + 200000 / (s.states * s.heads) : 40);
    });
    s.head_dim_v = d.integer(
        "head_dim_v", [&] { return d.chance(0.3) ? 8 * d.between(1, 32) : d.one_of({8, 64, 128, 512}); });
    s.empty_states = d.flag("empty_states", 0.6);
    s.plus_infinity = d.flag("plus_infinity", s.empty_states ? 0.4 : 0);
    s.empty_rows = d.flag("empty_rows", s.empty_states ? 0.6 : 0);
    if (!s.empty_states && (s.plus_infinity || s.empty_rows)) d.rule_out("empty_states");
    s.family = enum_named<Spread>("family", d.choice("family", {{"normal", 2}, {"sharp", 1}, {"shifted", 1}}),
                                  kSpreadNames);
    s.out_state = std::get<int64_t>(
        d.optional("out_state", 0.4, [&] { return d.chance(0.5) ? 0 : d.between(0, s.states - 1); }));
    if (s.out_state >= s.states) d.rule_out("out_state");
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<MergeStatesSpec> shrinks() const {
    using S = MergeStatesSpec;
    Shrinks<S> shrinks(*this);
    for (const auto size : {&S::tokens, &S::heads}) shrinks.lower(size, 1);
    shrinks.lower(states, 1, [](S& s, int64_t fewer) {
      s.states = fewer;
      s.out_state = std::min(s.out_state, fewer - 1);
    });
    shrinks.lower(&S::out_state, 0);
    shrinks.lower_to(&S::head_dim_v, {8, 64, 128});
    settings_of<S>().shrink(shrinks);
    shrinks.part(&S::placement);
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
    const Tensor outs = placement.poisoned("outs", dtype, {states, tokens, heads, head_dim_v}, contract);
    const Tensor lses = Tensor::zeros(DType::f32, {states, tokens, heads});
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
    return {.params = out_state < 0 ? Params{} : Params{{"out_state", out_state}},
            .inputs = {{"outs", outs}, {"lses", lses}}};
  }
};

}  // namespace

struct MergeStatesOp {
  static constexpr auto kName = "merge_states";
  using Args = MergeStatesArgs;
  using Spec = MergeStatesSpec;

  static Contract::Schema schema() {
    return {.inputs = {"outs", "lses"},
            .optional_outputs = {"lse"},
            .fields = {"weights", "weight_scale", "partials", "merges", "truncated", "exp_error", "lse_base",
                       "lse_layout", "empty_lse"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info{.summary = fmt::format("{}; {}; {} of {}; {}", count_of(a.states(), "state"),
                                         count_of(a.tokens(), "token"), count_of(a.heads(), "head"),
                                         a.head_dim_v(), name_of(a.outs.dtype)),
                  .row_tensors = {"outs", "out"},
                  .permutable = {"lses", "lse"},
                  .far = {{"outs"}, {"out"}}};
    if (a.out_state < 0) return info;
    info.aliases = {{"out", {"outs", a.out_state}}, {"lse", {"lses", a.out_state}}};
    info.row_tensors = {"outs"};
    info.far = {{"outs"}};
    return info;
  }

  static Tensors solve(const Args& a) {
    return reference::attend(reference::merge_states_problem(a)).named();
  }

  static Tensors defined_outputs(const Args& a, const Contract& contract, const Tensors& actual) {
    return leading_tokens(actual, contract, a.tokens());
  }

  // A merge has no matrix product, so unless the contract says otherwise its weights stay in fp32.
  static Verdict judge(const Args& a, const Contract& given, const Tensors& actual) {
    Contract contract = given;
    if (contract.arithmetic.weights == Precision::automatic) contract.arithmetic.weights = Precision::f32;
    const reference::Arithmetic arithmetic = contract.arithmetic_for(a.outs.dtype, a.outs.dtype);
    return judge_state(reference::expect(reference::merge_states_problem(a), arithmetic),
                       defined_outputs(a, contract, actual), contract, arithmetic.out);
  }

  // A merge reads LSEs in the convention in which it writes them. Changing their base rounds them once: that
  // is the change of base which the bound allows, and which such a kernel does not make itself.
  static void to_kernel(Case& call, Placement& placement, const Contract& contract) {
    Tensor& lses = call.inputs.at("lses");
    if (contract.conventions.lse_base == LseBase::two) {
      lses = lses.clone();
      const Tensor flat = lses.reshaped({lses.numel()});
      for (int64_t i = 0; i < flat.numel(); ++i) flat.write(flat.at(i), flat.real(i) / std::numbers::ln2);
    }
    if (contract.conventions.lse_layout == LseLayout::heads_first) {
      lses = lses.transposed(1, 2).compact();
      if (const auto found = placement.layouts.find("lses"); found != placement.layouts.end())
        std::swap(found->second.strides[1], found->second.strides[2]);
    }
  }

  static void hypotheses(HypothesisTester& tester) {
    merge_states_hypotheses(tester);
    Case apart = tester.c();
    if (!tester.wants(cause::kAliasing) || apart.params.erase("out_state") == 0 ||
        !tester.rerunner().passes(apart))
      return;
    tester.accept({cause::kAliasing, "the outputs overwrite a part of their state before it is read",
                   "it passes when the outputs have memory of their own", Evidence::fitted},
                  Strength::strong);
  }
  static constexpr auto probes = merge_states_probes;
};

template Operation define_operation<MergeStatesOp>();

}  // namespace attncheck
