// Hypotheses about a softmax's numbers: its scale, its sink, its biases and its range.
#include <algorithm>
#include <numbers>
#include <numeric>

#include "core/error.h"
#include "harness/ops/attention/hypotheses/softmax_rows.h"

namespace attncheck {
namespace {

struct Solved {
  std::vector<double> out;
  double lse = 0;
};

Solved solve(const RowNumbers& n, const Alteration& a) {
  const double top = std::max(n.top(a.scale, a.bias), n.sink);
  Solved solved{std::vector<double>(n.width)};
  if (top == -kInfinity) return solved;
  double total = a.sinks * std::exp(n.sink - top);
  for (int64_t j = 0; j < n.keys(); ++j) {
    const double weight = std::exp(n.logit(j, a.scale, a.bias) - top);
    total += weight;
    for (int64_t c = 0; weight > 1e-12 && c < n.width; ++c)
      solved.out[c] += weight * n.values[j * n.width + c];
  }
  for (double& value : solved.out) value *= a.value_scale / total;
  solved.lse = top + std::log(total);
  return solved;
}

// The value of `factor` that takes the rows nearest to the kernel's: the best of a coarse grid, and then a
// golden-section search around it.
double best_factor(const std::vector<RowNumbers>& rows, double Alteration::* factor) {
  const auto misfit = [&](double value) {
    Alteration alteration;
    alteration.*factor = value;
    double sum = 0;
    for (const RowNumbers& n : rows) {
      const Solved solved = solve(n, alteration);
      for (int64_t c = 0; c < n.width; ++c) sum += std::pow(solved.out[c] - n.out[c], 2);
      if (std::isfinite(n.lse)) sum += std::pow(solved.lse - n.lse, 2);
    }
    return sum;
  };
  std::pair best{misfit(1), 1.0};
  for (int power = -8; power <= 8; ++power)
    best = std::min(best, {misfit(std::exp2(power)), std::exp2(power)});
  double low = best.second / 2;
  double high = best.second * 2;
  double inner = low + (high - low) / std::numbers::phi;
  double at_inner = misfit(inner);
  for (int step = 0; step < 40; ++step) {
    const double other = low + high - inner;
    const double at_other = misfit(other);
    const bool is_better = at_other < at_inner;
    const double dropped = is_better ? inner : other;
    if (is_better) std::tie(inner, at_inner) = std::pair(other, at_other);
    (dropped < inner ? low : high) = dropped;
  }
  return inner;
}

// One factor for all rows, from the worst two.
void consider_factor(const SoftmaxRows& rows, Hypothesis hypothesis, double Alteration::* factor) {
  if (!rows.tester().wants(hypothesis.cause) || rows.tester().verdict().kind != FailureKind::wrong) return;
  std::vector<RowNumbers> worst;
  for (size_t i = 0; i < std::min<size_t>(2, rows.wrong().size()); ++i)
    worst.push_back(rows.numbers(rows.wrong()[i], /*with_values=*/true));
  Alteration alteration;
  alteration.*factor = best_factor(worst, factor);
  if (std::abs(alteration.*factor - 1) < 0x1p-8) return;  // as near to 1 as that, it is a matter of rounding
  hypothesis.particulars = fmt::format("the output matches {:.4g} times it", alteration.*factor);
  rows.consider(hypothesis, alteration);
}

// A factor for each row.
SoftmaxRows::Alter each_with_factor(const SoftmaxRows& rows, double Alteration::* factor, bool whole) {
  return [&rows, factor, whole](const Row& row) -> std::optional<Alteration> {
    if (row.verdict.kind != FailureKind::wrong) return std::nullopt;
    const double best = best_factor({rows.numbers(row, /*with_values=*/true)}, factor);
    Alteration alteration;
    alteration.*factor = whole ? std::round(best) : best;
    alteration.particulars = fmt::format("{} matches {:.4g} times it", rows.name_of(row), alteration.*factor);
    return alteration;
  };
}

void scales(const SoftmaxRows& rows) {
  const Case& c = rows.tester().c();
  if (!c.params.contains("scale")) return;
  const double scale = *as_real(c.params.at("scale"));
  const std::vector<std::pair<const char*, double>> factors{
      {"the scale is not applied", 1 / scale},
      {"the scale is applied twice", scale},
      {"the scale's sign is lost", -1},
      {"exp2 is used without a factor of log2(e)", std::numbers::ln2},
      {"exp is used on logits that have a factor of log2(e)", std::numbers::log2e}};
  for (const auto& [claim, factor] : factors) {
    if (std::isfinite(factor)) rows.consider({cause::kScale, claim}, Alteration{.scale = factor});
  }
  consider_factor(rows, {cause::kScale, "the scale is wrong", "", Evidence::fitted}, &Alteration::scale);
  if (rows.wrong()[0].head->softcap > 0) {
    rows.consider({cause::kSoftcap, "the softcap is applied before the scale"},
                  Alteration{.softcap = std::abs(scale)});
    rows.consider({cause::kSoftcap, "the softcap is applied to logits that have a factor of log2(e)"},
                  Alteration{.softcap = std::numbers::ln2});
  }
}

void sinks_and_slopes(const SoftmaxRows& rows) {
  const Tensors& inputs = rows.tester().c().inputs;
  if (inputs.contains("sinks")) {
    rows.consider({cause::kSinkMissing, "the sink is left out"}, Alteration{.sinks = 0});
    rows.consider({cause::kSinkRepeated, "the sink counts twice"}, Alteration{.sinks = 2});
    rows.consider(
        {cause::kSinkRepeated, "the sink counts several times, as if in each split", "", Evidence::fitted},
        each_with_factor(rows, &Alteration::sinks, /*whole=*/true));
  }
  if (inputs.contains("alibi_slopes")) {
    rows.consider({cause::kAlibi, "the ALiBi bias has the wrong sign"}, Alteration{.bias = -1});
    rows.consider({cause::kAlibi, "a head gets another slope than its own", "", Evidence::fitted},
                  each_with_factor(rows, &Alteration::bias, /*whole=*/false));
  }
}

// What all the wrong rows have in common. It is fair evidence if one of them shows it plainly.
void consider_trait(const SoftmaxRows& rows, cause::Name cause, const char* claim, const char* particulars,
                    const std::function<std::optional<Strength>(const Row&, const RowNumbers&)>& shown) {
  Strength strength = Strength::slight;
  for (const Row& row : rows.wrong()) {
    if (!rows.tester().wants(cause) || row.verdict.kind == FailureKind::unwritten) return;
    const std::optional<Strength> here = shown(row, rows.numbers(row, /*with_values=*/false));
    if (!here) return;
    strength = std::max(strength, *here);
  }
  const bool is_empty =
      std::string_view(cause) == cause::kEmptyRow;  // which leaves no room for another cause
  rows.tester().accept({cause, claim, particulars, is_empty ? Evidence::partial : Evidence::circumstantial},
                       strength);
}

std::optional<Strength> shown_if(bool has, bool plainly) {
  return has ? std::optional(plainly ? Strength::fair : Strength::slight) : std::nullopt;
}

bool is_lost(const Row& row, const RowNumbers& n) {
  return row.verdict.kind == FailureKind::not_finite ||
         std::ranges::all_of(n.out, [](double x) { return x == 0; });
}

void ranges(const SoftmaxRows& rows) {
  constexpr double kHalfRange = 9;     // e^-x is subnormal in fp16 beyond this, and e^x soon infinite
  constexpr double kSingleRange = 44;  // e^2x overflows fp32
  consider_trait(
      rows, cause::kEmptyRow, "a row that sees nothing is mishandled", "only such rows are wrong",
      [](const Row& /*row*/, const RowNumbers& n) { return shown_if(n.top() == -kInfinity, true); });
  consider_trait(rows, cause::kUnderflow, "low logits underflow, as when the running maximum starts finite",
                 "only rows whose logits all lie far below 0 are wrong",
                 [](const Row& row, const RowNumbers& n) {
                   return shown_if(std::isfinite(n.top()) && n.top() < -kHalfRange, is_lost(row, n));
                 });
  consider_trait(rows, cause::kOverflow, "exp overflows, as when the true maximum is not subtracted",
                 "only rows with large logits are wrong", [](const Row& row, const RowNumbers& n) {
                   return shown_if(n.top() > kHalfRange && is_lost(row, n), n.top() > 2 * kSingleRange);
                 });
  consider_trait(rows, cause::kOverflow, "exp leaves its range, as when the true maximum is not subtracted",
                 "only rows whose logits lie far from 0 are wrong", [](const Row& row, const RowNumbers& n) {
                   const bool is_far = std::isfinite(n.top()) && std::abs(n.top()) > kHalfRange;
                   return shown_if(is_far, is_lost(row, n) && n.top() > 2 * kSingleRange);
                 });
  consider_trait(
      rows, cause::kOverflow, "tanh overflows", "only rows with a score far past the softcap are wrong",
      [](const Row& row, const RowNumbers& n) {
        const auto is_far = [&](double score) { return std::abs(score) > kSingleRange * n.softcap; };
        return shown_if(n.softcap > 0 && std::ranges::any_of(n.scores, is_far), is_lost(row, n));
      });
  consider_trait(rows, cause::kMaskedTile, "a wholly masked tile or split, or an empty state, gives NaN",
                 "only rows that see some of their keys and not others are wrong",
                 [](const Row& row, const RowNumbers& n) {
                   const int64_t seen =
                       std::ranges::count_if(n.biases, [](double b) { return b > -kInfinity; });
                   const bool is_nan = std::ranges::all_of(n.out, [](double x) { return std::isnan(x); });
                   return shown_if(is_nan && seen < row.keys(), seen > 0);
                 });
}

// Each wrong row, unless it is unwritten, holds what belongs in another.
void misplaced_rows(const SoftmaxRows& rows) {
  const HypothesisTester& tester = rows.tester();
  if (!tester.wants(cause::kMisplacedOutput) || rows.wrong()[0].head->head_dim_v < 4) return;
  const Tensor expected = tester.rerunner().operation().reference(tester.c()).at("out");
  std::string particulars;
  for (const Row& row : rows.wrong()) {
    if (row.verdict.kind == FailureKind::unwritten) continue;
    const RowNumbers n = rows.numbers(row, /*with_values=*/false);
    const double size = std::inner_product(n.out.begin(), n.out.end(), n.out.begin(), 0.0);
    const auto distance = [&](int64_t i) {
      double sum = 0;
      for (int64_t c = 0; c < n.width; ++c)
        sum += std::pow(expected.real(i / expected.shape[1], i % expected.shape[1], c) - n.out[c], 2);
      return sum;
    };
    const double own = distance(row.token * expected.shape[1] + row.head_index);
    const int64_t all = expected.shape[0] * expected.shape[1];
    int64_t match = 0;
    while (match < all && !(distance(match) < 1e-4 * std::min(size, 25 * own))) ++match;
    if (match == all) return;
    if (particulars.empty()) {
      particulars = fmt::format("{} holds what belongs in {}", rows.name_of(row),
                                rows.axes().row_name(match / expected.shape[1], match % expected.shape[1]));
    }
  }
  if (particulars.empty()) return;
  rows.tester().accept(
      {cause::kMisplacedOutput, "right values land in the wrong rows", particulars, Evidence::fitted},
      Strength::fair);
}

}  // namespace

void softmax_hypotheses(const SoftmaxRows& rows, int64_t page_size) {
  if (rows.wrong().empty()) return;
  scales(rows);
  sinks_and_slopes(rows);
  key_hypotheses(rows, page_size);
  consider_factor(rows, {cause::kOutputScale, "the output is off by one factor", "", Evidence::fitted},
                  &Alteration::value_scale);
  ranges(rows);
  misplaced_rows(rows);
}

}  // namespace attncheck
