#include "harness/generate/shapes/batch_collector.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

constexpr int64_t kMostFileRequests = int64_t{1} << 26;

using CellLengths = std::vector<int64_t>;

CellLengths between_offsets(const CellLengths& offsets, const std::string& name) {
  if (offsets.empty() || offsets[0] != 0 || !std::ranges::is_sorted(offsets))
    reject("'{}' must be a list of offsets that starts at 0 and never falls", name);
  CellLengths lengths;
  for (size_t b = 1; b < offsets.size(); ++b) lengths.push_back(offsets[b] - offsets[b - 1]);
  return lengths;
}

std::vector<GivenBatch::Request> requests_in_row(const ShapeColumns& columns, const Names& cells) {
  using enum ColumnRole;
  const auto read = [&](ColumnRole role, ColumnRole offsets = other) -> std::optional<CellLengths> {
    const bool by_offsets = columns.of(role) < 0 && offsets != other;
    const int64_t column = columns.of(by_offsets ? offsets : role);
    if (column < 0) return std::nullopt;
    CellLengths lengths = lengths_in_cell(cells[column], columns.names[column]);
    return by_offsets ? between_offsets(lengths, columns.names[column]) : lengths;
  };
  std::optional<CellLengths> lq = read(queries, query_offsets);
  const std::optional<CellLengths> lk = read(keys, key_offsets);
  const std::optional<CellLengths> before = read(cached);
  const size_t size = lk ? lk->size() : before->size();
  if (lq && lq->size() == 1 && columns.of(queries) >= 0 && cells[columns.of(queries)][0] != '[') {
    // vLLM's num_scheduled_tokens is a list in some places, and the batch's sum in others.
    const std::string& name = columns.names[columns.of(queries)];
    if (size > 1 && std::cmp_greater_equal(lq->front(), size) &&
        letters_of(name).find("token") != std::string::npos) {
      reject(
          "'{}' is {}, which may be for each of the {} requests or their sum; give a list, or rename it to "
          "q_len",
          name, lq->front(), size);
    }
    lq->resize(size, lq->front());
  }
  for (const size_t other_size : {lq ? lq->size() : size, before ? before->size() : size}) {
    if (other_size != size) reject("one list has {} lengths, and another {}", other_size, size);
  }
  std::vector<GivenBatch::Request> requests;
  for (size_t b = 0; b < size; ++b) {
    const GivenBatch::Request request{lq ? (*lq)[b] : (*lk)[b] - (*before)[b],
                                      lk ? (*lk)[b] : (*lq)[b] + (*before)[b]};
    if (before && (request.queries < 0 || request.queries + (*before)[b] > request.keys)) {
      reject("'{}' is {}, which leaves no room for the queries among {} keys",
             columns.names[columns.of(cached)], (*before)[b], request.keys);
    }
    requests.push_back(request);
  }
  return requests;
}

bool has_lists(const ShapeColumns& columns, const Names& cells) {
  using enum ColumnRole;
  return std::ranges::any_of(std::array{keys, key_offsets, cached}, [&](ColumnRole role) {
    return columns.of(role) >= 0 && cells[columns.of(role)].find_first_of("[({") != std::string::npos;
  });
}

std::optional<int64_t> stated_size(const ShapeColumns& columns, const Names& cells) {
  const int64_t column = columns.of(ColumnRole::count);
  if (column < 0) return std::nullopt;
  const CellLengths size = lengths_in_cell(cells[column], columns.names[column]);
  if (size.size() != 1 || size[0] > limits::kRequests)
    reject("'{}' must be one number from 0 to {}", columns.names[column], limits::kRequests);
  return size[0];
}

}  // namespace

const ShapeColumns& BatchCollector::unnamed_columns(bool with_label) {
  static const ShapeColumns two(Names{"queries", "keys"});
  static const ShapeColumns three(Names{"batch", "queries", "keys"});
  return with_label ? three : two;
}

void BatchCollector::open_batch(int64_t line) {
  file_.batches.push_back({line, {}});
  is_open_ = true;
}

// Among numbered batches, a word most likely heads a row of sums or means.
void BatchCollector::expect_label_like_the_first(std::string_view label, const std::string& name) {
  constexpr std::string_view kDigits = "0123456789";
  if (by_label_.empty()) are_numbered_ = label.find_first_not_of(kDigits) == std::string_view::npos;
  if (are_numbered_ && label.find_first_of(kDigits) == std::string_view::npos)
    reject("'{}' is '{}', but earlier batches have numbers; remove the row if it is a summary", name,
           label.substr(0, 40));
}

GivenBatch& BatchCollector::batch_for(int64_t line, const ShapeColumns& columns, const Names& cells) {
  if (is_open_) return file_.batches.back();
  std::string label;
  for (const int64_t column : columns.labels) {
    std::string_view cell = cells[column];
    if (cell.empty()) reject("'{}' is empty, so the row's batch is unknown", columns.names[column]);
    if (cell.ends_with(".0")) cell.remove_suffix(2);
    if (cell.starts_with('[')) reject("'{}' is a list, but must name one batch", columns.names[column]);
    if (column == columns.labels[0]) expect_label_like_the_first(cell, columns.names[column]);
    label.append(cell).push_back('\0');
    if (columns.of(ColumnRole::label) >= 0 || columns.of(ColumnRole::count) >= 0) continue;
    doubtful_labels_.emplace(cell);
    ++doubtful_rows_;
  }
  for (const int64_t column : columns.parts) label.append(cells[column]).push_back('\0');
  const size_t next = file_.batches.size();
  const size_t place = label.empty() ? next : by_label_.try_emplace(label, next).first->second;
  if (place + 1 < next && first_rejoined_ == 0) first_rejoined_ = line;
  if (place == next) file_.batches.push_back({line, {}});
  return file_.batches[place];
}

void BatchCollector::add_row(int64_t line, const ShapeColumns& columns, const Names& cells) {
  std::vector<GivenBatch::Request> requests = requests_in_row(columns, cells);
  const bool is_list = requests.size() != 1 || has_lists(columns, cells);
  const std::optional<int64_t> size = stated_size(columns, cells);
  const bool repeats = size && !is_list && columns.labels.empty();
  if (repeats) requests.assign(*size, GivenBatch::Request(requests[0]));
  const bool is_unnamed = &columns == &unnamed_columns(false) || &columns == &unnamed_columns(true);
  if (file_.reading.empty())
    file_.reading =
        is_unnamed ? "its columns have no names, and are read as " + join(columns.names) : columns.reading();
  if (is_unnamed)
    reversed_ += std::ranges::count_if(requests, [](const auto& r) { return r.queries > r.keys; });
  // A row of lists is a batch, whatever its 'batch' means.
  const bool is_whole = is_list && columns.of(ColumnRole::label) < 0 && !is_open_;
  if (is_whole) file_.batches.push_back({line, {}});
  GivenBatch& batch = is_whole ? file_.batches.back() : batch_for(line, columns, cells);
  batch.requests.insert(batch.requests.end(), requests.begin(), requests.end());
  if (size && !repeats) stated_sizes_[&batch - file_.batches.data()] = *size;
  requests_ += std::ssize(requests);
  if (requests_ > kMostFileRequests)
    reject("the file has more than {} requests; take a sample of its batches", kMostFileRequests);
}

// Benchmarks call the batch's size 'batch', and logs its number. Numbers count up, from 0 or by ones.
void BatchCollector::expect_labels_are_no_sizes() const {
  std::set<int64_t> numbers;
  for (const std::string& label : doubtful_labels_) {
    int64_t number = 0;
    if (std::from_chars(label.data(), label.data() + label.size(), number).ec != std::errc() || number <= 0)
      return;
    numbers.insert(number);
  }
  if (numbers.empty() || *numbers.rbegin() == 1) return;
  if (numbers.size() > 1 && *numbers.rbegin() - *numbers.begin() + 1 == std::ssize(numbers)) return;
  const bool are_round = std::ranges::all_of(numbers, [](int64_t n) { return n % 8 == 0 || 8 % n == 0; });
  if (are_round || doubtful_rows_ == std::ssize(numbers)) {
    reject(
        "line {}: 'batch', with values up to {}, may be a batch's number or its size; name the column "
        "batch_id or batch_size",
        file_.batches[0].line, *numbers.rbegin());
  }
}

// A spreadsheet's row of sums has no heading if the table has no column for one. Of two rows, the next may be
// their sum by chance.
void BatchCollector::expect_last_row_is_no_total() const {
  const GivenBatch& last = file_.batches.back();
  if (last.requests.size() != 1 || requests_ < 4) return;
  GivenBatch::Request sum;
  for (const GivenBatch& batch : file_.batches) {
    for (const auto& [queries, keys] : batch.requests) sum = {sum.queries + queries, sum.keys + keys};
  }
  if (sum.keys > 0 && sum.queries == 2 * last.requests[0].queries && sum.keys == 2 * last.requests[0].keys)
    reject("line {}: is the sum of the rows above it; remove it if it is a total, or else move it up",
           last.line);
}

ShapesFile BatchCollector::finish() {
  for (const auto& [place, size] : stated_sizes_) {
    const GivenBatch& batch = file_.batches[place];
    if (std::ssize(batch.requests) != size) {
      reject(
          "line {}: the batch's size is given as {}, but it has {}. To repeat a row's request, remove the "
          "column that numbers the batches",
          batch.line, size, count_of(std::ssize(batch.requests), "request"));
    }
  }
  std::erase_if(file_.batches, [](const GivenBatch& batch) { return batch.requests.empty(); });
  if (file_.batches.empty()) reject("has no requests");
  expect_labels_are_no_sizes();
  if (2 * reversed_ > requests_) {
    reject(
        "most requests would have more queries than keys, so the keys may come first; name the lengths "
        "q_len and kv_len");
  }
  for (const GivenBatch& batch : file_.batches) {
    int64_t queries = 0;
    int64_t longest = 0;
    for (const GivenBatch::Request& request : batch.requests) {
      queries += request.queries;
      longest = std::max(longest, request.keys);
    }
    if (std::ssize(batch.requests) > limits::kRequests || std::max(queries, longest) > limits::kTokens) {
      reject(
          "line {}: the batch is past the limits of {} requests, {} queries, and as many keys in a request",
          batch.line, limits::kRequests, limits::kTokens);
    }
  }
  expect_last_row_is_no_total();
  if (first_rejoined_ > 0) {
    file_.reading += fmt::format(
        "; line {} joins an earlier batch, so if the numbering starts again there, renumber the batches",
        first_rejoined_);
  }
  return std::move(file_);
}

}  // namespace attncheck
