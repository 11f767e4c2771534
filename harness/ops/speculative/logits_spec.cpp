// Rows of logits. The scores are chosen first and the bias is then taken off, so that a kernel which skips it
// ranks other tokens first. Masked tokens outscore all the rest.
#include "harness/ops/speculative/logits_spec.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace attncheck {
namespace {

using Family = LogitsSpec::Family;
const Names kFamilyNames{"normal", "tied", "sharp", "shifted", "banned"};

double quartered(double value) { return std::round(4 * value) / 4; }  // exact in all three types

}  // namespace

SettingRows<LogitsSpec, TargetLogits> LogitsSpec::settings() {
  using S = LogitsSpec;
  using A = TargetLogits;
  SettingRows<S, A> rows;
  rows.add(Setting::choice("dtype", names_of(kOutputTypes)))
      .member(&S::dtype)
      .read([](const A& a) { return a.logits.dtype; })
      .shrinks_to("f32");
  rows.add(Setting::flag("bias")).member(&S::bias).input().shown();
  rows.add(Setting::opt_in(Setting::choice("bias_dtype", names_of(kOutputTypes)), "f32"))
      .read([](const A& a) { return a.bias ? std::optional(a.bias->dtype) : std::nullopt; });
  rows.add(Setting::flag("vocab_mask")).member(&S::vocab_mask).input().chance(0.4).shown();
  rows.add(Setting::choice("family", kFamilyNames))
      .member(&S::family)
      .weights({{"normal", 3}, {"tied", 3}, {"sharp", 1}, {"shifted", 1}, {"banned", 1}})
      .shrinks_to("normal");
  return rows;
}

LogitsSpec LogitsSpec::draw(Draw& d, const DrawContext& context) {
  LogitsSpec s;
  s.dtype = dtype_named(d.choice("dtype", {{"f32", 2}, {"bf16", 2}, {"f16", 1}}));
  s.bias = d.flag("bias", 0.45);
  if (s.bias) {
    s.bias_dtype = dtype_named(d.choice("bias_dtype", {{"f32", 2}, {"bf16", 1}, {"f16", 1}}));
  } else {
    d.leave_out("bias_dtype");
  }
  settings_of<LogitsSpec>().draw(s, d, context);
  return s;
}

std::vector<LogitsSpec> LogitsSpec::shrinks() const {
  Shrinks<LogitsSpec> shrinks(*this);
  settings_of<LogitsSpec>().shrink(shrinks);
  return shrinks.take();
}

TargetLogits LogitsSpec::build(Case& c, const RowsSpec& rows, int64_t nodes, const Contract& contract) const {
  TargetLogits target{c.inputs["logits"] =
                          rows.unused("logits", dtype, {rows.batch, nodes, rows.vocab}, contract)};
  if (vocab_mask) {
    target.vocab_mask = c.inputs["vocab_mask"] =
        Tensor::full(DType::i32, {rows.batch, nodes, ceil_div(rows.vocab, 32)}, -1);
  }
  if (!bias) return target;
  const Tensor added = c.inputs["bias"] = Tensor::zeros(bias_dtype, {rows.batch, rows.vocab});
  std::vector<double> values(rows.vocab);
  for (int64_t b = 0; b < rows.batch; ++b) {
    const KeyedRandom random = rows.request_random(b)("bias");
    for (int64_t x = 0; x < rows.vocab; ++x) {
      values[x] = family == Family::tied ? quartered(2 * random[x].normal()) : 2 * random[x].normal();
      if (family == Family::banned && random[x][0].chance(0.1)) values[x] = -kInfinity;
    }
    const int64_t spared = random("spared").below(rows.vocab);  // so that every row can allow a token
    if (std::isinf(values[spared])) values[spared] = 0;
    added.write_row(added.at(b), values.data());
  }
  target.bias = added;
  return target;
}

void LogitsSpec::fill_row(const TargetLogits& target, int64_t request, int64_t node, KeyedRandom random,
                          int64_t favourite) const {
  const int64_t vocab = target.vocab();
  std::vector<double> added(vocab);
  if (target.bias) target.bias->read_row(target.bias->at(request), added.data());
  while (std::isinf(added[favourite])) favourite = (favourite + 1) % vocab;

  const double spread = family == Family::sharp ? 12 : random("flat").chance(0.2) ? 0.5 : 2;
  const double centre =
      family == Family::shifted ? std::array{-6e4, -300.0, 100.0, 3e3}[random("centre").below(4)] : 0;
  const KeyedRandom each = random("score");
  std::vector<double> row(vocab);
  for (int64_t x = 0; x < vocab; ++x) {
    row[x] = family == Family::tied ? quartered(spread * each[x].normal()) : spread * each[x].normal();
  }
  const double top = *std::max_element(row.begin(), row.end()) + (random("close").chance(0.5) ? 0.25 : 2);
  for (int64_t x = 0; family == Family::banned && x < vocab; ++x) {
    if (x < favourite / 2 || each[x][0].chance(0.3)) row[x] = -kInfinity;
  }
  row[favourite] = top;
  // Equals in the same thread, warp and block as the favourite, and anywhere.
  for (int64_t i = 0; family == Family::tied && i < 3; ++i) {
    const KeyedRandom rival = random("rival")[i];
    const int64_t x = i == 0 ? edge_token(rival, vocab) : favourite + (int64_t{1} << rival.below(12));
    if (x < vocab && rival("there").chance(0.5)) row[x] = top;
  }

  const double allowed = std::array{0.9, 0.5, 3.0 / static_cast<double>(vocab)}[random("allowed").below(3)];
  for (int64_t word = 0; target.vocab_mask && word < ceil_div(vocab, 32); ++word) {
    uint32_t bits = 0;
    for (int64_t x = 32 * word; x < 32 * word + 32; ++x) {  // bits past the vocabulary hold anything
      const bool on = x == favourite || each[x][1].chance(x < vocab ? allowed : 0.5);
      bits |= (on ? 1U : 0U) << x % 32;
      if (!on && x < vocab) row[x] = top + 4;
    }
    target.vocab_mask->write(target.vocab_mask->at(request, node, word), static_cast<int32_t>(bits));
  }
  for (int64_t x = 0; x < vocab; ++x) row[x] = centre + (std::isinf(added[x]) ? top + 4 : row[x] - added[x]);
  target.logits.write_row(target.logits.at(request, node), row.data());
}

}  // namespace attncheck
