#include "harness/ops/attention/hypotheses/scheme_search.h"

#include <numbers>
#include <numeric>

namespace attncheck {
namespace {

constexpr size_t kModelledRows = 32;
constexpr int64_t kModelledNumbers = int64_t{1} << 23;  // of keys and values, in all rows but the first

// A search looks at the first few rows. The others then test what it found.
constexpr size_t kSearchedRows = 8;
constexpr int64_t kSearchedNumbers = int64_t{1} << 17;

constexpr int64_t kLeastSplit = 8;
constexpr int64_t kMostSplitSums = int64_t{1} << 25;  // 256 MiB, and enough for 131,072 keys of 128
constexpr size_t kSplitsKept = 3;

constexpr double kLeastBits = 0.125;  // for explaining the error, if no better than a fitted factor does

constexpr double kFp32Noise = 0x1p-22;  // relative: a few roundings

}  // namespace

SchemeSearch::SchemeSearch(const SoftmaxRows& rows)
    : SchemeSearch(rows, rows.wrong()[0].verdict.output == "lse") {
  int64_t numbers = 0;
  for (const Row& row : rows.like_the_worst(kModelledRows)) {
    const KeyRange range = row.head->range(row.index);
    numbers += std::max<int64_t>(range.end - range.begin, 0) * (row.head->head_dim + row.head->head_dim_v);
    if (numbers > kModelledNumbers && !is_empty()) break;
    observe(row, RoundedRow(*row.head, row.index), rows.actual());
    if (is_empty()) break;  // no model gives the worst row
  }
}

std::optional<SchemeSearch> SchemeSearch::with_zero_query() const {
  const HypothesisTester& tester = softmax_.tester();
  Case c = tester.c();
  bool has_query = false;
  for (auto& [name, tensor] : c.inputs) {
    if (name != "q" && name != "q_nope" && name != "q_rope") continue;
    tensor = Tensor::zeros(tensor.dtype, tensor.shape);
    has_query = true;
  }
  const std::optional<JudgedCase> ran = has_query ? tester.rerunner().run(c) : std::nullopt;
  if (!ran || !ran->c.actual.contains("out")) return std::nullopt;
  const Tensors actual =
      tester.rerunner().operation().defined_outputs(ran->c, tester.contract(), ran->c.actual);
  SchemeSearch other(softmax_, /*of_lse=*/false);
  for (size_t i = 0; i < rows_.size(); ++i) other.observe(places_[i], rows_[i].with_zero_query(), actual);
  if (other.is_empty()) return std::nullopt;
  return other;
}

// Leaves out a row that can show nothing, or nothing new.
void SchemeSearch::observe(const Row& place, RoundedRow row, const Tensors& actual) {
  if (row.keys() == 0) return;
  const RoundedState exact = row.attend({});
  ObservedRow seen;
  if (of_lse_) {
    const bool in_base_2 = softmax_.tester().contract().conventions.lse_base == LseBase::two;
    seen.actual = {actual.at("lse").real(place.token, place.head_index) *
                   (in_base_2 ? std::numbers::ln2 : 1)};
    seen.noise = kFp32Noise * (1 + std::abs(exact.lse));
  } else {
    const Tensor& out = actual.at("out");
    seen.actual.resize(row.width());
    out.read_row(out.at(place.token, place.head_index), seen.actual.data());
    seen.stored = Rounder::to(format_of(out.dtype));
    const double squares = std::inner_product(exact.out.begin(), exact.out.end(), exact.out.begin(), 0.0);
    seen.size = std::sqrt(squares / static_cast<double>(row.width()));
    seen.noise = kFp32Noise * seen.size;
  }
  if (!(seen.size > 0) || std::ranges::count(observed_, seen.actual, &ObservedRow::actual) > 0) return;
  places_.push_back(place);
  rows_.push_back(std::move(row));
  observed_.push_back(std::move(seen));
}

Numbers SchemeSearch::modelled(size_t i, const Scheme& scheme) const {
  RoundedState state = rows_[i].attend(scheme);
  if (of_lse_) return {state.lse};
  if (scheme.truncates_out) {
    for (double& x : state.out) x = observed_[i].stored.as_if_truncated(x);
  }
  return std::move(state.out);
}

ModelledRows SchemeSearch::modelled(const Scheme& scheme) const {
  ModelledRows all;
  for (size_t i = 0; i < rows_.size(); ++i) all.push_back(modelled(i, scheme));
  return all;
}

size_t SchemeSearch::searched_rows() const {
  const auto affordable = static_cast<size_t>(kSearchedNumbers / (rows_[0].keys() * rows_[0].width()));
  return std::clamp<size_t>(affordable, 1, std::min(kSearchedRows, rows_.size()));
}

Scheme SchemeSearch::best_of(const Schemes& schemes) {
  const Scheme* best = &schemes.at(0);
  double least = kInfinity;
  Schemes tried;
  for (const Scheme& scheme : schemes) {
    if (least == 0 || softmax_.tester().rerunner().is_out_of_time()) break;
    if (std::ranges::count(tried, scheme) > 0) continue;
    tried.push_back(scheme);
    double misfit = 0;
    for (size_t i = 0; i < searched_rows() && misfit < least; ++i)
      misfit += observed_[i].relative_misfit(modelled(i, scheme));
    if (misfit < least) std::tie(least, best) = std::pair(misfit, &scheme);
  }
  trials_ += std::ssize(tried);
  return *best;
}

Schemes SchemeSearch::likeliest_splits(const Scheme& scheme) {
  const int64_t end = rows_[0].end();
  if (of_lse_ || end * rows_[0].width() > kMostSplitSums) return {};
  std::vector<std::pair<double, int64_t>> misfits;
  for (int64_t size = kLeastSplit; size < end; ++size) misfits.emplace_back(0, size);
  for (size_t i = 0; i < searched_rows(); ++i) {
    rows_[i].for_each_split(scheme, kLeastSplit, [&](int64_t size, const Numbers& out) {
      if (size < end) misfits[size - kLeastSplit].first += observed_[i].relative_misfit(out);
    });
  }
  trials_ += std::ssize(misfits);
  std::ranges::sort(misfits);
  misfits.resize(std::min(misfits.size(), kSplitsKept));
  Schemes kept;
  for (const auto& entry : misfits) kept.emplace_back(scheme).split = entry.second;
  return kept;
}

double SchemeSearch::evidence(const Scheme& with, const Schemes& rivals, bool by_key) {
  const ModelledRows model = modelled(with);
  Numbers gains;
  for (const Scheme& rival : rivals) {
    const ModelledRows without = modelled(rival);
    if (&rival == &rivals.front() && !explains(observed_, model, without)) return 0;
    double bits = -std::log2(static_cast<double>(std::max<int64_t>(trials_, 1)));
    for (size_t i = 0; i < rows_.size(); ++i) {
      const double freedom = by_key ? std::max(1.0, rows_[i].heavy_keys() / 2) : kInfinity;
      bits += bits_gained(observed_[i], model[i], without[i], freedom);
    }
    gains.push_back(bits);
  }
  const double least = std::ranges::min(gains);  // once each part is confirmed, the whole outweighs any one
  return least >= kConfirmingBits ? gains.front() : std::max(least, kLeastBits);
}

}  // namespace attncheck
