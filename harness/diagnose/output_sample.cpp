#include "harness/diagnose/output_sample.h"

namespace attncheck {
namespace {

constexpr size_t kSampledRows = 16;
constexpr int64_t kSampledColumns = 256;  // of a row, around its worst element

struct WorstElement {
  double error = 0;  // beyond the output's rounding, relative to `size`
  double size = 0;   // the row's RMS
  int64_t row = 0;
  int64_t column = 0;
};

// The reference is not finite where an output is undefined.
WorstElement worst_in(const Tensor& actual, const Tensor& exact, int64_t row, const Rounder& stored) {
  WorstElement worst{.row = row};
  double count = 0;
  for (int64_t c = 0; c < exact.shape[1]; ++c) {
    const double expected = exact.real(row, c);
    if (!std::isfinite(expected)) continue;
    const double error = std::abs(actual.real(row, c) - expected) - stored.unit_at(expected) / 2;
    if (error > worst.error) std::tie(worst.error, worst.column) = std::pair(error, c);
    worst.size += expected * expected;
    ++count;
  }
  if (worst.size == 0) return {};
  worst.size = std::sqrt(worst.size / count);
  worst.error /= worst.size;
  return worst;
}

}  // namespace

OutputSample::OutputSample(const HypothesisTester& tester) {
  const auto found = tester.c().actual.find(tester.verdict().output);
  if (found == tester.c().actual.end()) return;
  const Tensor& given = found->second;
  if (!is_real(given.dtype) || is_fp8(given.dtype) || given.numel() == 0 || given.rank() == 0) return;
  const Shape shape{given.numel() / given.shape.back(), given.shape.back()};
  const Tensor actual = given.reshaped(shape);
  exact_ = tester.rerunner().operation().reference(tester.c()).at(found->first).reshaped(shape);
  const Rounder stored = Rounder::to(format_of(given.dtype));

  std::vector<WorstElement> worst;
  for (int64_t row = 0; row < shape[0]; ++row) worst.push_back(worst_in(actual, exact_, row, stored));
  std::ranges::stable_sort(worst, std::greater(), &WorstElement::error);
  for (const WorstElement& element : worst) {
    if (element.error == 0 || parts_.size() == kSampledRows) break;
    Part part{element.row};
    ObservedRow observed{.stored = stored, .size = element.size};
    const int64_t first = element.column / kSampledColumns * kSampledColumns;
    for (int64_t c = first; c < std::min(first + kSampledColumns, shape[1]); ++c) {
      if (!std::isfinite(exact(element.row, c))) continue;
      part.columns.push_back(c);
      observed.actual.push_back(actual.real(element.row, c));
    }
    if (std::ranges::count(observed_, observed.actual, &ObservedRow::actual) > 0) continue;  // nothing new
    parts_.push_back(std::move(part));
    observed_.push_back(std::move(observed));
  }
}

ModelledRows OutputSample::modelled(const Model& model) const {
  ModelledRows rows;
  for (const Part& part : parts_) {
    Numbers& numbers = rows.emplace_back();
    for (const int64_t column : part.columns) numbers.push_back(model(part.row, column));
  }
  return rows;
}

double OutputSample::evidence(const Model& model) const {
  const ModelledRows with = modelled(model);
  const ModelledRows without = modelled([&](int64_t row, int64_t column) { return exact(row, column); });
  if (!explains(observed_, with, without)) return 0;
  double bits = 0;
  for (size_t i = 0; i < observed_.size(); ++i) bits += bits_gained(observed_[i], with[i], without[i]);
  return bits;
}

}  // namespace attncheck
