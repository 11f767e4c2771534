#include "harness/ops/attention/alibi_forms.h"

#include <algorithm>
#include <cmath>

#include "core/attention/request.h"
#include "core/error.h"

namespace attncheck {

// `key_position` is the path for rows that look only back, which a right window of 0 takes too.
bool offsets_lse(const AttentionArgs& args, AlibiLse form) {
  if (!args.alibi_slopes || form == AlibiLse::distance) return false;
  return form == AlibiLse::index_difference || (!args.custom_mask && (args.causal || args.window_right == 0));
}

// In place of -slope * (p - r), the bias slope * r adds slope * p, and slope * (r - i) adds slope * (p - i).
void add_alibi_offsets(reference::Expectation& expectation, const AttentionArgs& args, AlibiLse form) {
  const reference::State exact = {expectation.exact.out, expectation.exact.lse.clone()};
  const Tensor rounding = Tensor::zeros(DType::f64, {expectation.rows});
  for (const Request& request : requests_of(args)) {
    for (int64_t n = 0; n < request.queries * args.heads(); ++n) {
      const int64_t row = request.first_token * args.heads() + n;
      const int64_t i = n / args.heads();
      const int64_t steps = request.query_position(i) - (form == AlibiLse::index_difference ? i : 0);
      const double offset =
          args.alibi_slopes->real(request.index, n % args.heads()) * static_cast<double>(steps);
      exact.lse_row(row) += offset;
      rounding.write(rounding.at(row), 8 * reference::kEps * std::abs(offset));  // as for the LSE itself
    }
  }
  expectation.exact = exact;
  expectation.bound = [bound = expectation.bound, rounding](int64_t row, std::span<const int64_t> channels) {
    reference::RowBound widened = bound(row, channels);
    widened.lse += rounding.real(row);
    return widened;
  };
}

std::string alibi_form_differs(const AttentionArgs& args, AlibiLse form) {
  if (!args.alibi_slopes || form != AlibiLse::index_difference) return "";
  for (const Request& request : requests_of(args)) {
    for (int64_t i = 0; i < request.queries; ++i) {
      const int64_t position = request.query_position(i);
      const int64_t first =
          args.positions ? std::min(position + 1, request.keys - request.queries) : position + 1;
      const auto [begin, end] = request.range(i);
      for (int64_t j = std::max(begin, first); j < end; ++j) {
        if (!request.visible_in_some_head(i, j) || (j <= position && request.key_position(j) == j)) continue;
        return fmt::format(
            "the contract's ALiBi is slope * (j - i), which differs from -slope * |p - r| where query {} of "
            "request {} sees key {}",
            i, request.index, j);
      }
    }
  }
  return "";
}

}  // namespace attncheck
