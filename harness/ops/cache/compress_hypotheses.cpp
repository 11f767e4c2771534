#include "harness/ops/cache/compress_hypotheses.h"

#include "core/error.h"
#include "harness/diagnose/contracts.h"
#include "harness/diagnose/output_sample.h"
#include "reference/cache/compress_kv.h"

namespace attncheck {
namespace {

void wrong_rotations(HypothesisTester& tester, const CompressKvArgs& a) {
  const auto by_row = [&](const char* claim, const std::function<int64_t(int64_t)>& row_for) {
    tester.as_if({cause::kWrongIndex, claim}, [&](Case& other, Contract& /*terms*/) {
      other.inputs["cos_sin"] = gathered(*a.cos_sin, 0, row_for);
    });
  };
  by_row("cos_sin is read at the closing token's position, not at that of the group's first token",
         [&](int64_t row) { return row + a.ratio - 1; });
  by_row("cos_sin is read at the group's number, not at the position of its first token",
         [&](int64_t row) { return row / a.ratio; });
  const int64_t r = a.rope_dim();
  tester.as_if_input({cause::kSign, "entries are turned the other way"}, "cos_sin",
                     [r](double value, int64_t i) { return i % r < r / 2 ? value : -value; });
}

// The kernel's state is right, so this holds its entries to other inputs, and leaves its state out.
void as_if_pooled(HypothesisTester& tester, const Hypothesis& hypothesis,
                  const std::function<void(Case&)>& change) {
  tester.as_if(hypothesis, [&](Case& other, Contract& /*terms*/) {
    change(other);
    const auto changed = CompressKvArgs::read(other.inputs, other.params);
    other.actual["state_cache"] = reference::with_new_states(changed).state_cache;
  });
}

void exchange_channel_halves(Case& c, int64_t head_dim) {
  for (auto& [name, tensor] : c.inputs) {
    if (!contains({"x", "scores", "score_bias", "state_cache"}, name)) continue;
    tensor = gathered(tensor, tensor.rank() - 1,
                      [&](int64_t i) { return i / head_dim % 2 == 0 ? i + head_dim : i - head_dim; });
  }
}

double evidence_of_rounded_weights(const HypothesisTester& tester, const CompressKvArgs& a, Rounder weight) {
  const CompressKvArgs stored = reference::with_new_states(a);
  const std::vector<CompressKvArgs::Token> closing = a.closing_tokens();
  const OutputSample sample(tester);
  double bits = 0;
  for (const Rounder product : {weight, Rounder{}}) {
    std::map<int64_t, std::vector<double>> entries;
    bits = std::max(bits, sample.evidence([&](int64_t row, int64_t column) {
      const auto token = std::ranges::find(closing, row, &CompressKvArgs::Token::row);
      if (token == closing.end()) return sample.exact(row, column);
      if (!entries.contains(row))
        entries[row] = reference::entry_with_rounded_weights(stored, *token, weight, product);
      return entries[row][column];
    }));
  }
  return bits - 1;  // for the choice of the better model
}

}  // namespace

void compress_kv_hypotheses(HypothesisTester& tester) {
  const auto a = CompressKvArgs::read(tester.c().inputs, tester.c().params);
  if (a.score_bias && a.ratio > 1) {
    for (const int64_t step : {int64_t{1}, a.ratio - 1}) {
      tester.as_if({cause::kWrongIndex, "score_bias is read at a neighbouring position's row"},
                   [&](Case& other, Contract& /*terms*/) {
                     other.inputs["score_bias"] =
                         gathered(*a.score_bias, 0, [&](int64_t row) { return (row + step) % a.ratio; });
                   });
    }
  }
  if (tester.verdict().output == "state_cache") return;
  for (const NamedFormat& named : narrow_formats(a.x.dtype)) {
    consider_rounding(
        tester,
        {"the softmax's weights are rounded to " + named.words,
         fmt::format(R"("weights": "{}")", named.value)},
        [&] { return evidence_of_rounded_weights(tester, a, Rounder::to(named.format)); }, a.x.dtype);
  }
  if (a.cos_sin) wrong_rotations(tester, a);
  if (a.norm_weight)
    tester.as_if_param({cause::kIgnoredArgument, "eps is left out of the norm"}, "eps", double{FLT_MIN});
  if (a.overlap) {
    as_if_pooled(tester,
                 {cause::kWrongIndex, "under overlap, each group gives the other half of its channels"},
                 [&](Case& other) { exchange_channel_halves(other, a.head_dim()); });
  }
}

}  // namespace attncheck
