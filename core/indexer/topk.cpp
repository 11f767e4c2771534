#include "core/indexer/topk.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/indices.h"
#include "core/limits.h"

namespace attncheck {
namespace {

Tensor columns_of(const TopkArgs& a, int64_t row) {
  return a.logits.select(0, row).slice(0, a.start(row), a.start(row) + a.lengths.integer(row));
}

void check_position(const TopkArgs& a, const Tensor& positions, int64_t row) {
  const int64_t position = positions.integer(row);
  if (position < 0 || position > limits::kPosition)
    reject("positions[{}] is {}, but must be from 0 to {}", row, position, limits::kPosition);
  if (const int64_t groups = (position + 1) / a.expand; a.lengths.integer(row) > groups) {
    reject("lengths[{0}] is {1}, but positions[{0}] is {2}, which ends only {3} of {4}", row,
           a.lengths.integer(row), position, count_of(groups, "group"), a.expand);
  }
}

// One past the last token that the row may list.
int64_t tokens_spanned(const TopkArgs& a, int64_t row) {
  const TokenRange open = a.open_group(row);
  return open.size() > 0 ? open.end : a.lengths.integer(row) * a.expand;
}

void check_window(const TopkArgs& a, int64_t row) {
  const int64_t columns = a.logits.shape[1];
  const int64_t length = a.lengths.integer(row);
  const int64_t start = a.start(row);
  if (length < 0) reject("lengths[{}] is {}, which is negative", row, length);
  if (start < 0 || start > columns)
    reject("starts[{}] is {}, but logits has {}", row, start, count_of(columns, "column"));
  if (length > columns - start) {
    reject("lengths[{}] is {}, but logits has {}{}", row, length, count_of(columns - start, "column"),
           a.starts ? fmt::format(" from starts[{}] on", row) : "");
  }
  const std::vector<double> scores = a.is_finite(row) ? std::vector<double>{} : a.window(row);
  const auto nan = std::ranges::find_if(scores, [](double score) { return std::isnan(score); });
  if (nan != scores.end()) reject_non_finite("logits", {row, start + (nan - scores.begin())}, kNaN);
  if (a.positions) check_position(a, *a.positions, row);
  const int64_t offset = a.offsets ? a.offsets->integer(row) : 0;
  if (offset < 0 || offset > INT32_MAX - tokens_spanned(a, row) + 1)
    reject("offsets[{}] is {}, but the row's indices must be from 0 to {}", row, offset, INT32_MAX);
}

// The entries of a request's table that its rows may list.
struct UsedEntries {
  int64_t first = 0;  // so many
  std::set<int64_t> of_open_groups;
};

// They are distinct slots.
void check_slots(const Tensor& table, int64_t b, const UsedEntries& used) {
  std::vector<int64_t> columns(used.first);
  std::iota(columns.begin(), columns.end(), 0);
  columns.insert(columns.end(), used.of_open_groups.lower_bound(used.first), used.of_open_groups.end());
  std::vector<std::pair<int64_t, int64_t>> entries;
  for (const int64_t j : columns) {
    const int64_t slot = table.integer(b, j);
    if (slot < 0 || slot > INT32_MAX)
      reject("page_table[{}][{}] is {}, but a slot must be from 0 to {}", b, j, slot, INT32_MAX);
    entries.emplace_back(slot, j);
  }
  std::ranges::sort(entries);
  const auto twice = std::ranges::adjacent_find(entries, {}, &std::pair<int64_t, int64_t>::first);
  if (twice == entries.end()) return;
  reject("page_table[{0}][{1}] and page_table[{0}][{2}] are both {3}, but a request's slots must be distinct",
         b, twice->second, (twice + 1)->second, twice->first);
}

void check_page_table(const TopkArgs& a, const Tensor& table, const Tensor& cu_seqlens_q) {
  expect_offsets(cu_seqlens_q, a.tokens(), "logits");
  const int64_t batch = table.shape[0];
  std::vector<UsedEntries> used(batch);
  for (int64_t row = 0; row < a.tokens(); ++row) {
    const int64_t spanned = tokens_spanned(a, row);
    if (spanned == 0) continue;
    const int64_t length = a.lengths.integer(row);
    const auto claim = [&] {
      return a.expand == 1 ? fmt::format("lengths[{}] is {}", row, length)
                           : fmt::format("row {} may list token {}", row, spanned - 1);
    };
    const int64_t b = a.request_of(row);
    if (b == batch) reject("{}, but cu_seqlens_q gives that row no request", claim());
    if (spanned > table.shape[1])
      reject("{}, but page_table has {}", claim(), count_of(table.shape[1], "column"));
    used[b].first = std::max(used[b].first, length * a.expand);
    const TokenRange open = a.open_group(row);
    for (int64_t token = open.begin; token < open.end; ++token) used[b].of_open_groups.insert(token);
  }
  for (int64_t b = 0; b < batch; ++b) check_slots(table, b, used[b]);
}

}  // namespace

int64_t read_k(Arguments& arguments) { return required_size(arguments, "k", 1, limits::kRequests); }

TopkArgs TopkArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params,
               {"logits", "lengths", "starts", "offsets", "page_table", "cu_seqlens_q", "positions"},
               {"k", "expand"});
  TopkArgs a;
  a.logits = in.tensor("logits", {DType::f32, DType::bf16}, {{"T"}, {"N"}});
  expect_size("the number of rows", a.tokens(), 0, limits::kTokens);
  expect_size("the number of columns", a.logits.shape[1], 0, limits::kTokens);
  const Axes per_row{{"T", a.tokens()}};
  a.lengths = in.tensor("lengths", kIndexTypes, per_row);
  a.starts = in.optional_tensor("starts", kIndexTypes, per_row);
  a.offsets = in.optional_tensor("offsets", kIndexTypes, per_row);
  if (in.has("page_table") || in.has("cu_seqlens_q")) {
    const Tensor table = in.tensor("page_table", kIndexTypes, {{"B"}, {"context"}});
    if (a.offsets) reject("'offsets' and 'page_table' are two ways to map the indices; give at most one");
    expect_size("the number of requests", table.shape[0], 0, limits::kRequests);
    a.cu_seqlens_q = in.tensor("cu_seqlens_q", kIndexTypes, {{"B+1", table.shape[0] + 1}});
    a.page_table = table;
  }
  a.k = read_k(in);
  if (params.contains("expand")) a.expand = in.integer("expand", 1);
  expect_size("parameter 'expand'", a.expand, 1, kMostExpansion);
  a.positions = in.optional_tensor("positions", kIndexTypes, per_row);
  if (a.expand > 1 && !a.positions)
    reject("parameter 'expand' is {}, which needs the input 'positions'", a.expand);
  a.params = in.filled();
  return a;
}

void TopkArgs::check_values() const {
  for (int64_t row = 0; row < tokens(); ++row) check_window(*this, row);
  if (page_table && cu_seqlens_q) check_page_table(*this, *page_table, *cu_seqlens_q);
}

TokenRange TopkArgs::open_group(int64_t row) const {
  const int64_t end = positions ? positions->integer(row) + 1 : 0;
  return {end - end % expand, end};
}

std::vector<double> TopkArgs::window(int64_t row) const {
  std::vector<double> scores(lengths.integer(row));
  const Tensor columns = columns_of(*this, row);
  columns.read_row(columns.data, scores.data());
  return scores;
}

bool TopkArgs::is_finite(int64_t row) const {
  const Tensor columns = columns_of(*this, row);
  return columns.first_non_finite(columns.data) < 0;
}

int64_t TopkArgs::request_of(int64_t row) const {
  if (!cu_seqlens_q) return 0;
  int64_t low = 0;
  for (int64_t high = cu_seqlens_q->shape[0] - 1; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (cu_seqlens_q->integer(middle + 1) > row) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace attncheck
