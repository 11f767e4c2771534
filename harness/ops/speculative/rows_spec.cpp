#include "harness/ops/speculative/rows_spec.h"

#include <algorithm>

#include "core/error.h"
#include "core/limits.h"
#include "harness/generate/schedule.h"

namespace attncheck {
namespace {

constexpr int64_t kLargeVocabulary = 30000;  // real models start here
constexpr int64_t kFewestTrials = 1024;

// Probabilities or logits in a case, unless pins or the fewest trials need more.
int64_t budget(const DrawContext& context, bool trials, bool large) {
  if (context.size == Size::full) return int64_t{1} << (trials ? 26 : 24);
  return int64_t{1} << (trials ? 21 : large ? 19 : 16);
}

// Every fourth batch of trials is long and narrow, so that any few cases in a row see a small bias.
bool is_long(const DrawContext& context) { return is_due(context, 4, 0); }

int64_t propose_vocab(Draw& d, const DrawContext& context, bool trials, bool large) {
  if (large) return trials ? 32000 : d.one_of({32000, 50257, 128256, 151936, 201088, 262143, 262144});
  if (trials && is_long(context)) return d.between(3, 4);
  if (d.chance(trials ? 0.6 : 0.25)) return d.between(trials ? 2 : 1, 16);
  const int64_t octaves = trials && context.size == Size::quick ? 10 : 13;
  if (d.chance(0.5)) return d.log_between(17, int64_t{1} << octaves);
  return (int64_t{1} << d.between(4, octaves)) + d.between(-1, 1);
}

}  // namespace

int64_t edge_token(KeyedRandom random, int64_t vocab) {
  const int64_t anywhere = random("anywhere").below(vocab);
  const int64_t unit = int64_t{32} << random("unit").below(8);
  switch (random("kind").below(8)) {
    case 0: return 0;
    case 1: return vocab - 1;
    case 2: return anywhere / unit * unit;
    case 3: return std::min(anywhere | (unit - 1), vocab - 1);
    default: return anywhere;
  }
}

std::string acceptance_summary(const Tensor& rows, const std::string& size) {
  return fmt::format("{} of {}; vocabulary {}; {}", count_of(rows.shape[0], "request"), size, rows.shape[2],
                     name_of(rows.dtype));
}

SettingRows<RowsSpec, Tensor> RowsSpec::settings() {
  SettingRows<RowsSpec, Tensor> rows;
  rows.add(Setting::integer("batch", 0, limits::kRequests))
      .classes(size_classes::kBatch)
      .read([](const Tensor& all) { return all.shape[0]; });
  rows.add(Setting::integer("vocab", 1, limits::kVocabulary))
      .classes({33, 1025, 4097})
      .tile(size_classes::kVector)
      .read([](const Tensor& all) { return all.shape[2]; });
  rows.add(Setting::flag("large_vocab")).read([](const Tensor& all) {
    return all.shape[2] >= kLargeVocabulary;
  });
  rows.add_index_dtype();
  return rows;
}

int64_t RowsSpec::draw_rows(Draw& d, const DrawContext& context) {
  seed = d.bits();
  trials = context.contract.conventions.coins == CoinSource::own;
  const bool full = context.size == Size::full;
  const int64_t period = trials ? 20 : full ? 2 : 25;
  const bool wanted = d.flag("large_vocab", is_due(context, period, 1) && (full || !trials) ? 1 : 0);
  vocab = d.integer("vocab", [&] { return propose_vocab(d, context, trials, wanted); });
  const bool large = vocab >= kLargeVocabulary;
  d.require("large_vocab", large);
  index_dtype = dtype_named(d.choice("index_dtype", {{"i32", 2}, {"i64", 1}}));
  placement = PlacementSpec::draw(d, context);
  const int64_t affordable = budget(context, trials, large) / vocab / (trials ? kFewestTrials : 1);
  const int64_t most = trials ? (is_long(context) ? 3 : 8) : full ? 256 : 70;
  return std::clamp<int64_t>(affordable, trials ? 2 : 3, most);
}

void RowsSpec::draw_batch(Draw& d, const DrawContext& context, int64_t rows, int64_t most) {
  const bool full = context.size == Size::full;
  const int64_t affordable = budget(context, trials, vocab >= kLargeVocabulary) / vocab / rows;
  batch = d.integer("batch", [&]() -> int64_t {
    if (trials) {
      const int64_t usual = (vocab <= 16 ? 8192 : kFewestTrials) * (extra_trials ? 4 : 1);
      const int64_t enough = (is_long(context) ? 65536 : usual) * (full ? 8 : 1);
      const int64_t fewest = vocab > 2 * kLargeVocabulary ? 1 : kFewestTrials;
      return std::min(std::clamp(affordable, fewest, enough), context.most_trials);
    }
    if (is_empty_case(context)) return 0;
    const int64_t usual = full ? 256 : vocab <= 16 ? 140 : 9;
    return d.log_between(1, std::clamp<int64_t>(affordable, 1, std::min(most, usual)));
  });
  if (batch * rows * vocab > 1'000'000'000) d.rule_out("at most 1e9 numbers in a case");
  if (batch * rows > limits::kTokens / 2) d.rule_out("batch");
}

Tensor RowsSpec::unused(const std::string& name, DType dtype, const Shape& shape,
                        const Contract& contract) const {
  const Poison poison = placement.poison_for(name, contract);
  return Tensor::full(dtype, shape,
                      poison == Poison::stale && is_real(dtype) ? 0.5 : poison_value(dtype, poison));
}

}  // namespace attncheck
