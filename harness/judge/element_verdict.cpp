#include "harness/judge/element_verdict.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/error.h"
#include "harness/types/error_map.h"
#include "harness/types/placement.h"

namespace attncheck {
namespace {

Tensor flattened(const Tensor& tensor) { return tensor.reshaped({tensor.numel()}); }

std::vector<double> values_of(const Tensor& tensor) {
  const Tensor flat = flattened(tensor);
  std::vector<double> values(flat.numel());
  if (!values.empty()) flat.read_row(flat.data, values.data());
  return values;
}

Verdict counted(Verdict verdict, int64_t wrong, int64_t judged) {
  verdict.detail += fmt::format("; {} of {}", wrong, count_of(judged, "element"));
  return verdict;
}

// Whether zeros would pass for these elements although they are not the answer. If so, the largest of them.
std::optional<int64_t> largest_if_zeros_pass(const std::vector<double>& exact,
                                             const std::vector<double>& bounds, int64_t first, int64_t end,
                                             double rounding_at_zero) {
  std::optional<int64_t> largest;
  for (int64_t i = first; i < end; ++i) {
    const double excess = std::abs(exact[i]) - rounding_at_zero;
    if (std::isnan(bounds[i]) || excess <= 0) continue;
    if (excess > bounds[i]) return std::nullopt;
    if (!largest || std::abs(exact[i]) > std::abs(exact[*largest])) largest = i;
  }
  return largest;
}

// Names the first request for which zeros would pass, or is empty.
std::string undecided_request(std::string_view name, const Shape& shape, const std::vector<double>& exact,
                              const std::vector<double>& bounds, const reference::Rounding& rounding,
                              std::span<const int64_t> request_rows) {
  const int64_t rows = shape.empty() ? 1 : shape[0];
  const int64_t width = std::ssize(exact) / rows;
  const bool by_row = request_rows.empty();
  const int64_t requests = by_row ? rows : std::ssize(request_rows) - 1;
  const auto start = [&](int64_t b) { return width * (by_row ? b : request_rows[b]); };
  const char* unit = by_row ? "row" : "request";
  std::string first;
  int64_t undecided = 0;
  for (int64_t b = 0; b < requests; ++b) {
    const auto at = largest_if_zeros_pass(exact, bounds, start(b), start(b + 1), rounding.at(0));
    if (!at || ++undecided > 1) continue;
    first = fmt::format("zeros would pass for {} {} of {}, whose largest element, {}{}, is {:.3g} ± {:.2g}",
                        unit, b, name, name, to_string(unravel(*at, shape)), exact[*at], bounds[*at]);
  }
  if (undecided == 0) return "";
  return fmt::format(
      "{} ({} of {}); inputs whose terms cancel less, or a contract with finer arithmetic, would decide it",
      first, undecided, count_of(requests, unit));
}

}  // namespace

Verdict located(const std::string& place, Verdict verdict) {
  if (verdict.failed()) verdict.detail = place + ": " + verdict.detail;
  return verdict;
}

FailureKind kind_of_wrong_number(double actual, bool unwritten, double expected) {
  if (unwritten) return FailureKind::unwritten;
  const bool not_finite = std::isnan(actual) || (std::isinf(actual) && std::isfinite(expected));
  return not_finite ? FailureKind::not_finite : FailureKind::wrong;
}

Verdict wrong_element(std::string_view name, const Tensor& actual, const Shape& index, double expected,
                      double allowed, std::string_view wanted, const Shape& shown) {
  const std::byte* element =
      actual.data + size_of(actual.dtype) *
                        std::inner_product(index.begin(), index.end(), actual.strides.begin(), int64_t{0});
  const double value = actual.read_real(element);
  // FP8 has no NaN to spare for marking, so a kernel that computes NaN may write the very same code.
  const bool is_marked = is_unwritten(element, actual.dtype);
  const bool unwritten = is_marked && !is_fp8(actual.dtype);
  const double needed = std::log10(std::abs(expected) / (allowed + 1e-300) + 1) + 2;
  const int digits = allowed == 0 ? 10 : static_cast<int>(std::clamp(needed, 4.0, 9.0));
  Verdict failure =
      Verdict::failure(kind_of_wrong_number(value, unwritten, expected),
                       fmt::format("{}{} {}, expected {}", name, to_string(shown.empty() ? index : shown),
                                   unwritten   ? "was never written"
                                   : is_marked ? "is NaN, or was never written"
                                               : fmt::format("is {:.{}g}", value, digits),
                                   wanted.empty() ? fmt::format("{:.{}g} ± {:.2g}", expected, digits, allowed)
                                                  : std::string(wanted)));
  failure.output = name;
  return failure;
}

Verdict judge_exact(const Tensors& expected, const Tensors& actual) {
  for (const auto& [name, tensor] : expected) {
    const int64_t first = first_difference(tensor, actual.at(name));
    if (first < 0) continue;
    const Tensor wanted = flattened(tensor);
    const Tensor given = flattened(actual.at(name));
    std::vector<double> shares(wanted.numel());
    for (int64_t i = first; i < wanted.numel(); ++i)
      shares[i] = std::equal(wanted.at(i), wanted.at(i + 1), given.at(i)) ? 0 : kInfinity;
    const double value = wanted.real(first);
    Verdict failure =
        wrong_element(name, actual.at(name), unravel(first, tensor.shape), value, 0,
                      std::isnan(value) ? "the NaN that was there" : fmt::format("{:.10g}", value));
    failure.map = ErrorMap::of(name, tensor.shape, shares);
    return counted(failure, std::ranges::count(shares, kInfinity), tensor.numel());
  }
  return {};
}

Verdict judge_within(std::string_view name, const Tensor& actual, const Tensor& expected, const Tensor& bound,
                     const reference::Rounding& rounding, std::span<const int64_t> request_rows) {
  const std::vector<double> given = values_of(actual);
  const std::vector<double> exact = values_of(expected);
  const std::vector<double> bounds = values_of(bound);
  const double limit = largest(format_of(actual.dtype));
  Verdict verdict;
  std::vector<double> allowances;
  int64_t worst = 0;
  int64_t wrong = 0;
  for (int64_t i = 0; i < std::ssize(given); ++i) {
    if (std::isnan(bounds[i])) continue;
    const double share = share_of_bound(given[i], exact[i], bounds[i], rounding, limit);
    if (share > verdict.share) worst = i;
    verdict.share = std::max(verdict.share, share);
    wrong += share > 1 ? 1 : 0;
    verdict.magnitude += exact[i] * exact[i];
    verdict.rms_error += (given[i] - exact[i]) * (given[i] - exact[i]);
    allowances.push_back(bounds[i] + rounding.at(exact[i]));
  }
  const int64_t judged = std::ssize(allowances);
  if (judged == 0) return {};
  verdict.magnitude = std::sqrt(verdict.magnitude / static_cast<double>(judged));
  verdict.rms_error = std::sqrt(verdict.rms_error / static_cast<double>(judged));
  if (wrong > 0) {
    Verdict failure = wrong_element(name, actual, unravel(worst, actual.shape), exact[worst],
                                    bounds[worst] + rounding.at(exact[worst]));
    failure.share = verdict.share;
    failure.rms_error = verdict.rms_error;
    std::vector<double> shares(given.size());
    for (size_t i = 0; i < given.size(); ++i)
      shares[i] = std::isnan(bounds[i]) ? 0 : share_of_bound(given[i], exact[i], bounds[i], rounding, limit);
    failure.map = ErrorMap::of(std::string(name), actual.shape, shares);
    return counted(failure, wrong, judged);
  }
  std::nth_element(allowances.begin(), allowances.begin() + judged / 2, allowances.end());
  verdict.typical_bound = allowances[judged / 2];
  verdict.detail = undecided_request(name, actual.shape, exact, bounds, rounding, request_rows);
  if (!verdict.detail.empty()) verdict.outcome = Outcome::weak;
  return verdict;
}

Verdict both(const Verdict& first, const Verdict& second) {
  if (first.failed()) return first;
  if (second.failed()) return second;
  Verdict verdict = second.outcome == Outcome::weak && first.outcome != Outcome::weak ? second : first;
  verdict.share = std::max(first.share, second.share);
  return verdict;
}

}  // namespace attncheck
