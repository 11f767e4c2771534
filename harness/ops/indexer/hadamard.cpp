#include "harness/ops/indexer/hadamard.h"

#include "core/keyed_random.h"
#include "harness/generate/generator.h"
#include "harness/generate/placement_spec.h"
#include "harness/judge/element_verdict.h"
#include "reference/indexer/hadamard.h"

namespace attncheck {
namespace {

HadamardArgs hadamard_args(const Case& c) { return HadamardArgs::read(c.inputs, c.params); }

CaseInfo validate_hadamard(const Case& c, const Contract& /*contract*/) {
  const HadamardArgs a = hadamard_args(c);
  a.check_values();
  return {{},
          a.outputs(),
          {{"dtype", name_of(a.x.dtype)}, {"tokens", a.tokens()}, {"width", a.width()}},
          {"x", "y"},
          fmt::format("{} of {}; {}", count_of(a.tokens(), "token"), a.width(), name_of(a.x.dtype))};
}

Verdict hadamard_verdict(const Case& c, const Contract& contract, const Tensors& actual) {
  const HadamardArgs a = hadamard_args(c);
  const reference::Arithmetic arithmetic = contract.arithmetic_for(a.x.dtype, a.x.dtype);
  const reference::Bounded y = reference::hadamard(a, arithmetic);
  return judge_within("y", actual.at("y"), y.value, y.bound, arithmetic.out);
}

enum class Rows : uint8_t { normal, sparse, walsh, large };
const Names kRowsNames{"normal", "sparse", "walsh", "large"};

struct HadamardSpec {
  uint64_t seed = 0;
  DType dtype = DType::bf16;
  Rows family = Rows::normal;
  int64_t width = 128;
  int64_t tokens = 1;
  PlacementSpec placement;

  bool operator==(const HadamardSpec&) const = default;

  static HadamardSpec draw(Draw& d, const DrawContext& context) {
    const bool full = context.size == Size::full;
    HadamardSpec s;
    s.seed = d.bits();
    s.dtype = dtype_named(d.choice("dtype", {{"bf16", 2}, {"f16", 1}, {"f32", 1}}));
    s.family = enum_named<Rows>(
        "family", d.choice("family", {{"normal", 2}, {"sparse", 2}, {"walsh", 1}, {"large", 1}}), kRowsNames);
    s.width =
        d.integer("width", [&] { return d.chance(0.3) ? 128 : int64_t{1} << d.between(3, full ? 15 : 13); });
    if (!is_power_of_two(s.width)) d.rule_out("width");
    const int64_t most = std::min<int64_t>(2 + (full ? 8'000'000 : 30'000) / s.width, full ? 65536 : 300);
    s.tokens = d.integer("tokens", [&] { return context.index % 100 == 50 ? 0 : d.log_between(1, most); });
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<HadamardSpec> shrinks() const {
    Shrinks<HadamardSpec> shrinks(*this);
    shrinks.lower(&HadamardSpec::tokens, 1);
    for (int64_t smaller = 8; smaller < width; smaller *= 2) shrinks.set(&HadamardSpec::width, smaller);
    shrinks.set(&HadamardSpec::family, Rows::normal);
    for (const PlacementSpec& simpler : placement.shrinks()) shrinks.set(&HadamardSpec::placement, simpler);
    return shrinks.take();
  }

  void fill(std::vector<double>& row, KeyedRandom random) const {
    const int64_t tone = random("tone").below(width);
    for (int64_t j = 0; j < width; ++j) {
      const double normal = random[j].normal();
      const double sign = std::popcount(static_cast<uint64_t>(j & tone)) % 2 == 0 ? 1 : -1;
      switch (family) {
        case Rows::normal: row[j] = normal; break;
        case Rows::sparse: row[j] = 0; break;
        case Rows::walsh:
          row[j] = sign + normal / 16;
          break;  // all but one output is a difference of large sums
        case Rows::large:
          row[j] = 6000 * normal;
          break;  // y fits in fp16, but its sums before the factor do not
      }
    }
    for (int64_t i = 0; family == Rows::sparse && i <= random("count").below(3); ++i)
      row[random("at")[i].below(width)] = random("height")[i].uniform(1, 4);
  }

  Case build(const Contract& contract) const {
    const Tensor x = Tensor::zeros(dtype, {tokens, width});
    std::vector<double> row(width);
    for (int64_t t = 0; t < tokens; ++t) {
      fill(row, KeyedRandom(seed)[t]);
      x.write_row(x.at(t), row.data());
    }
    Case c{"hadamard", {}, {{"x", x}}};
    placement.apply(c, validate_hadamard(c, contract), {{}, {{"x"}, {"y"}}}, contract);
    return c;
  }

  SettingValues setting_values() const {
    return {placement.setting_values()[0], {"family", kRowsNames[static_cast<size_t>(family)]}};
  }
};

}  // namespace

Operation hadamard_operation() {
  return {
      .name = "hadamard",
      .schema = {.settings = with_placement_settings(
                     {Setting::choice("dtype", names_of(kOutputTypes)), Setting::choice("family", kRowsNames),
                      Setting::integer("tokens", 0, limits::kTokens),
                      Setting::integer("width", 1, kWidestRow)},
                     {"once", "twice"}),
                 .inputs = {"x"},
                 .fields = {"partials", "merges", "truncated"}},
      .outputs = [](const Case& c, const Contract&) { return hadamard_args(c).outputs(); },
      .validate = validate_hadamard,
      .reference = [](const Case& c) { return Tensors{{"y", reference::hadamard(hadamard_args(c)).value}}; },
      .judge = hadamard_verdict,
      .generator = generator_of<HadamardSpec>};
}

}  // namespace attncheck
