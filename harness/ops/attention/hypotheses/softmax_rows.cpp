#include "harness/ops/attention/hypotheses/softmax_rows.h"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "harness/ops/attention/state_verdict.h"
#include "harness/types/error_map.h"

namespace attncheck {
namespace {

using reference::Head;

constexpr int64_t kSample = 12;     // of the wrong rows, and of the right ones
constexpr int64_t kFittedRows = 5;  // each costs a search

// One row of a head, as an alteration makes it.
class AlteredRow : public Head {
 public:
  AlteredRow(const Row& row, const Alteration& alteration)
      : own_(alteration.unmasked ? *row.unmasked : *row.head),
        source_(alteration.source != nullptr ? *alteration.source : own_),
        row_(row.index),
        a_(alteration) {
    rows = 1;
    head_dim = own_.head_dim;
    head_dim_v = own_.head_dim_v;
    scale = own_.scale * a_.scale;
    key_scale = own_.key_scale;
    value_scale = own_.value_scale * a_.value_scale;
    LogitParams::operator=(own_);
    softcap *= a_.softcap;
    has_bias = row.head->has_bias;
    has_codes = own_.has_codes;
    scales_weights = own_.scales_weights;
    inexact = own_.inexact;
    channels_per_error = own_.channels_per_error;
    interleaves_passes = own_.interleaves_passes;
  }

  void query(int64_t /*row*/, double* values) const override { own_.query(row_, values); }
  void key(int64_t j, double* values) const override { source_.key(key_of(j), values); }
  void value(int64_t j, double* values) const override { source_.value(value_of(j), values); }
  void key_error(int64_t j, double* errors) const override { source_.key_error(key_of(j), errors); }
  void value_error(int64_t j, double* errors) const override { source_.value_error(value_of(j), errors); }
  void value_drift(int64_t j, double* drifts) const override { source_.value_drift(value_of(j), drifts); }
  double key_unit(int64_t j) const override { return source_.key_unit(key_of(j)); }
  double value_unit(int64_t j) const override { return source_.value_unit(value_of(j)); }
  int64_t pass_of(int64_t j) const override { return own_.pass_of(j); }
  KeyRange range(int64_t /*row*/) const override { return own_.range(row_); }

  void bias(int64_t /*row*/, int64_t first, std::span<double> biases) const override {
    own_.bias(row_, first, biases);
    for (int64_t i = 0; i < std::ssize(biases); ++i) {
      if (biases[i] > -kInfinity) biases[i] = a_.bias * biases[i] + (a_.shift ? a_.shift(first + i) : 0);
    }
  }

  double bias_magnitude(int64_t /*row*/, int64_t j) const override {
    return std::max(1.0, std::abs(a_.bias)) * own_.bias_magnitude(row_, j);
  }

  // Keys of zeros weigh as a sink does.
  double sink(int64_t /*row*/) const override {
    const double sinks = own_.sink(row_) + std::log(a_.sinks);
    if (a_.zero_keys == 0) return sinks;
    const double zeros = std::log(a_.zero_keys);
    return std::max(sinks, zeros) + std::log1p(std::exp(-std::abs(sinks - zeros)));
  }

  int64_t output_row(int64_t /*row*/) const override { return 0; }

 private:
  int64_t key_of(int64_t j) const { return a_.key_from ? a_.key_from(j) : j; }
  int64_t value_of(int64_t j) const { return a_.value_from ? a_.value_from(j) : j; }

  const Head& own_;
  const Head& source_;
  int64_t row_;
  const Alteration& a_;
};

// The first two, and others spread evenly.
std::vector<int64_t> sample_of(const std::vector<int64_t>& all) {
  const int64_t count = std::ssize(all);
  if (count <= kSample) return all;
  std::vector<int64_t> some{all[0], all[1]};
  for (int64_t i = 1; i < kSample - 1; ++i) {
    const int64_t place = i * 7 % (kSample - 1);  // so that the first few are spread too
    some.push_back(all[1 + place * (count - 2) / (kSample - 2)]);
  }
  return some;
}

}  // namespace

double RowNumbers::top(double scale, double bias) const {
  double largest = -kInfinity;
  for (int64_t j = 0; j < keys(); ++j) largest = std::max(largest, logit(j, scale, bias));
  return largest;
}

SoftmaxRows::SoftmaxRows(HypothesisTester& tester, reference::Problem problem, reference::Problem unmasked,
                         const reference::Arithmetic& arithmetic)
    : tester_(tester),
      problem_(std::move(problem)),
      unmasked_(std::move(unmasked)),
      arithmetic_(arithmetic),
      actual_(
          tester.rerunner().operation().defined_outputs(tester.c(), tester.contract(), tester.c().actual)),
      origins_(problem_.tokens * problem_.heads) {
  // Under these conventions the LSE is not that of the row's softmax.
  const Contract::Conventions& conventions = tester.contract().conventions;
  if ((!conventions.sink_in_lse && tester.c().inputs.contains("sinks")) ||
      (conventions.alibi_lse != AlibiLse::distance && tester.c().inputs.contains("alibi_slopes")))
    actual_.erase("lse");
  for (size_t part = 0; part < problem_.parts.size(); ++part) {
    const Head& head = *problem_.parts[part];
    for (int64_t row = 0; row < head.rows; ++row) origins_[head.output_row(row)] = {part, row};
  }
  sample();
}

void SoftmaxRows::sample() {
  const ErrorMap* map = tester_.verdict().map.get();
  if (map == nullptr || map->output != "out") return;
  std::vector<int64_t> wrong;
  std::vector<int64_t> right;
  for (int64_t i = 0; i < std::ssize(map->cells); ++i) (map->cells[i] > 1 ? wrong : right).push_back(i);
  std::ranges::stable_sort(wrong, [&](int64_t a, int64_t b) { return map->cells[a] > map->cells[b]; });
  for (const std::vector<int64_t>& some : {sample_of(wrong), sample_of(right)}) {
    for (const int64_t i : some) {
      Row row = row_at(i / problem_.heads, i % problem_.heads);
      row.verdict = judge(row, {});
      (row.verdict.failed() ? wrong_ : right_).push_back(row);
    }
  }
}

Row SoftmaxRows::row_at(int64_t token, int64_t head) const {
  const auto [part, index] = origins_[token * problem_.heads + head];
  return {token, head, problem_.parts[part].get(), unmasked_.parts[part].get(), index, {}};
}

std::vector<Row> SoftmaxRows::like_the_worst(size_t count) const {
  const std::vector<float>& shares = tester_.verdict().map->cells;
  std::vector<int64_t> order(shares.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return shares[i]; });
  std::vector<Row> found{wrong_.at(0)};
  for (const int64_t i : order) {
    if (found.size() == count) break;
    const Row row = row_at(i / problem_.heads, i % problem_.heads);
    const bool is_worst = row.token == found[0].token && row.head_index == found[0].head_index;
    if (!is_worst && row.keys() == found[0].keys()) found.push_back(row);
  }
  return found;
}

Verdict SoftmaxRows::judge(const Row& row, const Alteration& alteration) const {
  reference::Problem altered{1, 1, problem_.head_dim_v, {std::make_shared<AlteredRow>(row, alteration)}};
  altered.scaled_output = problem_.scaled_output;
  const reference::Expectation expectation = reference::expect(altered, arithmetic_);
  const double* out = expectation.exact.out_row(0);
  if (!std::isfinite(std::accumulate(out, out + problem_.head_dim_v, 0.0)) ||
      std::isnan(expectation.exact.lse_row(0)))
    return Verdict::failure(FailureKind::wrong, "the altered row reads unused memory");
  Tensors given;
  for (const auto& [name, tensor] : actual_)
    given[name] = tensor.slice(0, row.token, row.token + 1).slice(1, row.head_index, row.head_index + 1);
  if (alteration.ignores_lse) given.erase("lse");
  return judge_state(expectation, given, tester_.contract(), arithmetic_.out);
}

void SoftmaxRows::consider(Hypothesis hypothesis, const Alter& alter) const {
  const bool is_fitted = hypothesis.evidence == Evidence::fitted;
  const int64_t count = std::min(std::ssize(wrong_), is_fitted ? kFittedRows : 2 * kSample);
  if (count == 0) return;
  Strength strength = Strength::slight;
  bool only_zeros = true;
  for (const Row& row : std::span(wrong_).first(count)) {
    const std::optional<Alteration> alteration = tester_.wants(hypothesis.cause) ? alter(row) : std::nullopt;
    if (!alteration) return;
    const Verdict verdict = judge(row, *alteration);
    if (verdict.failed()) return;
    const Verdict without = alteration->ignores_lse ? judge(row, {.ignores_lse = true}) : row.verdict;
    only_zeros = only_zeros && verdict.magnitude == 0;
    if (without.failed()) strength = std::max(strength, strength_of(without, verdict));
    if (hypothesis.particulars.empty()) hypothesis.particulars = alteration->particulars;
  }
  if (is_fitted && count < kFittedRows) strength = std::min(strength, Strength::fair);
  // Dropping all of a row's keys gives zeros, as do other faults.
  if (only_zeros && std::string_view(hypothesis.cause) == cause::kKeysDropped)
    hypothesis.evidence = Evidence::circumstantial;
  const auto is_spoilt = [&](const Row& row) {
    const std::optional<Alteration> alteration = alter(row);
    return alteration && judge(row, *alteration).failed();
  };
  if (hypothesis.evidence == Evidence::exact && std::ranges::any_of(right_, is_spoilt))
    hypothesis.evidence = Evidence::partial;
  tester_.accept(hypothesis, strength);
}

void SoftmaxRows::consider(const Hypothesis& hypothesis, const Alteration& alteration) const {
  consider(hypothesis, [&](const Row& /*row*/) { return std::optional(alteration); });
}

RowNumbers SoftmaxRows::numbers(const Row& row, bool with_values) const {
  const Head& head = *row.head;
  const auto [begin, end] = head.range(row.index);
  const int64_t keys = std::max<int64_t>(end - begin, 0);
  RowNumbers n{.first = begin,
               .scores = std::vector<double>(keys),
               .biases = std::vector<double>(keys),
               .values = std::vector<double>(with_values ? keys * head.head_dim_v : 0),
               .width = head.head_dim_v,
               .softcap = head.softcap,
               .sink = head.sink(row.index),
               .out = std::vector<double>(head.head_dim_v),
               .lse = kNaN};
  head.bias(row.index, begin, n.biases);
  std::vector<double> q(head.head_dim);
  std::vector<double> k(head.head_dim);
  head.query(row.index, q.data());
  for (int64_t j = 0; j < keys; ++j) {
    if (!n.sees(j)) continue;
    head.key(begin + j, k.data());
    n.scores[j] = head.scale * std::inner_product(q.begin(), q.end(), k.begin(), 0.0);
    if (with_values) head.value(begin + j, &n.values[j * n.width]);
  }
  for (double& value : n.values) value *= head.value_scale;
  const Tensor& out = actual_.at("out");
  out.read_row(out.at(row.token, row.head_index), n.out.data());
  for (double& value : n.out) value *= problem_.scaled_output ? problem_.scaled_output->scale : 1;
  if (actual_.contains("lse")) {
    const double unit = tester_.contract().conventions.lse_base == LseBase::two ? std::numbers::ln2 : 1;
    n.lse = unit * actual_.at("lse").real(row.token, row.head_index);
  }
  return n;
}

}  // namespace attncheck
