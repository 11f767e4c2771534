#include "reference/indexer/hadamard.h"
#include "core/keyed_random.h"
#include "harness/generate/schedule.h"
#include "harness/ops/define.h"

namespace attncheck {
namespace {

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

  static SettingRows<HadamardSpec, HadamardArgs> settings() {
    using S = HadamardSpec;
    using A = HadamardArgs;
    SettingRows<S, A> rows;
    rows.add(Setting::choice("dtype", names_of(kOutputTypes)))
        .member(&S::dtype)
        .read([](const A& a) { return a.x.dtype; })
        .weights({{"bf16", 2}, {"f16", 1}, {"f32", 1}});
    rows.add(Setting::choice("family", kRowsNames))
        .member(&S::family)
        .weights({{"normal", 2}, {"sparse", 2}, {"walsh", 1}, {"large", 1}})
        .shrinks_to("normal");
    rows.add(Setting::integer("width", 1, kWidestRow))
        .classes({33, 257, 1025})
        .member(&S::width)
        .read(&A::width)
        .sizes([](Draw& d, const DrawContext& context) {
          return d.chance(0.3) ? 128 : int64_t{1} << d.between(3, context.size == Size::full ? 15 : 13);
        });
    rows.add(Setting::integer("tokens", 0, limits::kTokens)).classes(size_classes::kTokens).read(&A::tokens);
    return rows;
  }

  static HadamardSpec draw(Draw& d, const DrawContext& context) {
    const bool full = context.size == Size::full;
    HadamardSpec s;
    s.seed = d.bits();
    settings_of<HadamardSpec>().draw(s, d, context);
    if (!is_power_of_two(s.width)) d.rule_out("width");
    const int64_t most = std::min<int64_t>(2 + (full ? 8'000'000 : 30'000) / s.width, full ? 65536 : 300);
    s.tokens = d.integer("tokens", [&] { return is_empty_case(context) ? 0 : d.log_between(1, most); });
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<HadamardSpec> shrinks() const {
    Shrinks<HadamardSpec> shrinks(*this);
    shrinks.lower(&HadamardSpec::tokens, 1);
    for (int64_t smaller = 8; smaller < width; smaller *= 2) shrinks.set(&HadamardSpec::width, smaller);
    settings_of<HadamardSpec>().shrink(shrinks);
    shrinks.part(&HadamardSpec::placement);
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

  Case build(const Contract& /*contract*/) const {
    const Tensor x = Tensor::zeros(dtype, {tokens, width});
    std::vector<double> row(width);
    for (int64_t t = 0; t < tokens; ++t) {
      fill(row, KeyedRandom(seed)[t]);
      x.write_row(x.at(t), row.data());
    }
    return {.inputs = {{"x", x}}};
  }
};

}  // namespace

struct HadamardOp {
  static constexpr auto kName = "hadamard";
  using Args = HadamardArgs;
  using Spec = HadamardSpec;

  static Contract::Schema schema() {
    return {.inputs = {"x"}, .fields = {"partials", "merges", "truncated"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return {
        .summary = fmt::format("{} of {}; {}", count_of(a.tokens(), "token"), a.width(), name_of(a.x.dtype)),
        .row_tensors = {"x", "y"},
        .far = {{"x"}, {"y"}}};
  }

  static Tensors solve(const Args& a) { return {{"y", reference::hadamard(a).value}}; }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    const reference::Arithmetic arithmetic = contract.arithmetic_for(a.x.dtype, a.x.dtype);
    const reference::Bounded y = reference::hadamard(a, arithmetic);
    return judge_within("y", actual.at("y"), y.value, y.bound, arithmetic.out);
  }
};

template Operation define_operation<HadamardOp>();

}  // namespace attncheck
