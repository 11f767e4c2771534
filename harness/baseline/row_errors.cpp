#include "harness/baseline/row_errors.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "harness/baseline/outputs.h"

namespace attncheck::baseline {
namespace {

// Smaller errors count as this one. Rounding to the output's type gives about 0.4 of its unit roundoff, so a
// row below a quarter was lucky. Sums in fp32 stay below 2^-17 in any order, and one rounding to a narrower
// type goes well above.
double least_error(DType dtype) {
  return std::max(0x1p-17, std::ldexp(0.25, -1 - format_of(dtype).mantissa_bits));
}

// Adds the logarithm of each row's error to `sum`. An error in an LSE is a relative error in a sum, so there
// the row's size counts as at least 1.
void add_rows(const Tensor& actual, const Tensor& expected, bool is_lse, RowError& sum) {
  if (actual.numel() == 0 || actual.rank() == 0) return;
  const int64_t width = actual.shape.back();
  const Tensor got_rows = actual.reshaped({actual.numel() / width, width});
  const Tensor wanted_rows = expected.reshaped(got_rows.shape);
  std::vector<double> got(width);
  std::vector<double> wanted(width);
  for (int64_t row = 0; row < got_rows.shape[0]; ++row) {
    got_rows.read_row(got_rows.at(row), got.data());
    wanted_rows.read_row(wanted_rows.at(row), wanted.data());
    double errors = 0;
    double squares = 0;
    int64_t counted = 0;
    for (int64_t i = 0; i < width; ++i) {
      if (!std::isfinite(got[i]) || !std::isfinite(wanted[i])) continue;
      errors += (got[i] - wanted[i]) * (got[i] - wanted[i]);
      squares += std::max(wanted[i] * wanted[i], is_lse ? 1.0 : 0.0);
      ++counted;
    }
    if (!std::isnormal(squares)) continue;
    sum.size += std::log(std::clamp(std::sqrt(errors / squares), least_error(actual.dtype), 1.0));
    sum.rows += 1;
    sum.in_fp32 = actual.dtype == DType::f32;
    sum.elements += counted;
  }
}

Tensor lse_in_convention(const Tensor& lse, const Contract::Conventions& conventions) {
  const Tensor scaled = lse.clone().reshaped({lse.numel()});
  for (int64_t i = 0; conventions.lse_base == LseBase::two && i < scaled.numel(); ++i)
    scaled.write(scaled.at(i), scaled.real(i) * std::numbers::log2e);
  const Tensor shaped = scaled.reshaped(lse.shape);
  return conventions.lse_layout == LseLayout::heads_first ? shaped.transposed(0, 1) : shaped;
}

struct TokenRange {
  int64_t begin = 0;
  int64_t end = 0;
};

// Those of the requests that have the most keys. None, unless the output has a row for each query.
std::vector<TokenRange> longest_requests(const SettingValues& values, const Tensor& output) {
  std::vector<int64_t> queries;
  std::vector<int64_t> keys;
  for (const auto& [name, value] : values) {
    if (name == "lq" || name == "lk") (name == "lq" ? queries : keys).push_back(std::get<int64_t>(value));
  }
  const int64_t tokens = std::accumulate(queries.begin(), queries.end(), int64_t{0});
  if (queries.size() != keys.size() || output.rank() < 2 || output.shape[0] != tokens) return {};
  int64_t most = 0;
  for (size_t b = 0; b < keys.size(); ++b) most = std::max(most, queries[b] > 0 ? keys[b] : 0);
  std::vector<TokenRange> ranges;
  int64_t begin = 0;
  for (size_t b = 0; b < keys.size(); begin += queries[b++]) {
    if (keys[b] == most) ranges.push_back({begin, begin + queries[b]});
  }
  return ranges;
}

}  // namespace

// The mean is geometric, so a long request counts as much as a short one, whose outputs are larger. An output
// that is updated in place is mostly a copy, and is left out.
RowErrors row_errors(const CaseCheck& check) {
  const Case& c = check.record();
  Names measured;
  for (const auto& [name, tensor] : c.actual) {
    if (is_real(tensor.dtype) && !c.inputs.contains(name)) measured.push_back(name);
  }
  if (measured.empty()) return {};
  const Tensors reference = check.contract().operation->reference(c);
  Tensors expected = c.actual;
  for (const std::string& name : measured) {
    const Tensor& exact = reference.at(name);
    expected[name] = name == "lse" ? lse_in_convention(exact, check.contract().conventions) : exact;
  }
  expected = defined_outputs(check, expected);

  RowErrors errors;
  auto& [all, longest, lse] = errors;
  for (const auto& [name, tensor] : defined_outputs(check, c.actual)) {
    if (!contains(measured, name)) continue;
    add_rows(tensor, expected.at(name), name == "lse", name == "lse" ? lse : all);
    if (name == "lse") continue;
    for (const auto [begin, end] : longest_requests(check.info().setting_values, tensor))
      add_rows(tensor.slice(0, begin, end), expected.at(name).slice(0, begin, end), false, longest);
  }
  for (RowError& error : errors)
    error.size = error.rows == 0 ? 0 : std::exp(error.size / static_cast<double>(error.rows));
  return errors;
}

}  // namespace attncheck::baseline
