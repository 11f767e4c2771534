// Shapes as a table: CSV, or the same with tabs, semicolons, bars or spaces.
#include <algorithm>
#include <optional>

#include "core/error.h"
#include "harness/generate/shapes/batch_collector.h"

namespace attncheck {
namespace {

constexpr std::string_view kDelimiters = "\t;,| ";
constexpr int64_t kMostTitleRows = 50;
constexpr int64_t kMostColumns = 16384;  // as in a spreadsheet

class CsvRows {
 public:
  CsvRows(std::string_view text, char delimiter) : text_(text), delimiter_(delimiter) {}

  // Goes to the next row that is neither empty nor a rule. Its empty cells at the end are dropped.
  bool next() {
    while (!text_.empty()) {
      line = next_line_;
      cells.clear();
      do {
        cells.emplace_back(without_blanks(take_cell()));
        if (std::ssize(cells) > kMostColumns) reject("line {}: has more than {} columns", line, kMostColumns);
      } while (take(delimiter_));
      take('\r');
      take('\n');
      ++next_line_;
      while (!cells.empty() && cells.back().empty()) cells.pop_back();
      if (delimiter_ == ' ' && cells.size() > 1 && cells[0] == "#") {  // as NumPy writes a header
        cells.erase(cells.begin());
        cells[0].insert(0, "# ");
      }
      const auto has_content = [](const std::string& cell) {
        return cell.find_first_not_of("-=:+|`~ ") != std::string::npos;
      };
      if (std::ranges::any_of(cells, has_content)) return true;
    }
    return false;
  }

  // Neither a column named #, a label such as #1, nor a spreadsheet's error such as #REF! starts one.
  bool is_comment() const {
    const std::string& first = cells[0];
    const bool is_value =
        first.find(' ') == std::string::npos && (first.find_first_of("0123456789!?") != std::string::npos ||
                                                 first == "#N/A" || (first == "#" && cells.size() > 1));
    return first.starts_with('#') && !is_value;
  }

  Names cells;
  int64_t line = 0;

 private:
  bool take(char c) {
    if (!text_.starts_with(c)) return false;
    text_.remove_prefix(1);
    return true;
  }

  std::string take_quoted() {
    std::string cell;
    while (true) {
      const size_t quote = text_.find('"');
      if (quote == std::string_view::npos) reject("line {}: a quote is never closed", line);
      cell += text_.substr(0, quote);
      text_.remove_prefix(quote + 1);
      if (!take('"')) break;
      cell += '"';
    }
    next_line_ += std::ranges::count(cell, '\n');
    return cell;
  }

  // A list in brackets is one cell even without quotes, as a print statement writes it.
  std::string take_cell() {
    text_.remove_prefix(std::min(text_.find_first_not_of(' '), text_.size()));
    const std::string quoted = take('"') ? take_quoted() : "";
    size_t end = 0;
    const auto skip_to = [&](char stop) {
      while (end < text_.size() && text_[end] != stop && text_[end] != '\n' && text_[end] != '\r') ++end;
    };
    if (text_.starts_with('[')) skip_to(']');
    if (text_.starts_with("tensor(") || text_.starts_with("array(")) skip_to(')');
    skip_to(delimiter_);
    const std::string_view rest = text_.substr(0, end);
    text_.remove_prefix(end);
    return quoted + std::string(rest);
  }

  std::string_view text_;
  char delimiter_;
  int64_t next_line_ = 1;
};

bool is_numeric(const std::string& cell) {
  return cell.find_first_not_of("0123456789.,eE+-[]() ") == std::string::npos &&
         cell.find_first_of("0123456789") != std::string::npos;
}

// How much a row looks like a header: the number of its cells that are names we know.
int64_t known_names(const Names& cells) {
  return std::ranges::count_if(
      cells, [](const std::string& cell) { return role_of_column(cell) != ColumnRole::other; });
}

struct CsvStart {
  CsvRows rows;       // at the header, or at the first row of numbers if there is none
  int64_t score = 0;  // of the delimiter
  bool has_header = false;
};

// Titles and comments may come first. The header is the last row before the numbers that has names we know.
CsvStart start_with(std::string_view text, char delimiter) {
  CsvRows rows(text, delimiter);
  CsvStart start{rows};
  std::optional<CsvRows> damaged;  // the first row that has a number, and so may be no title
  for (int64_t row = 0; row < kMostTitleRows && rows.next(); ++row) {
    const int64_t numbers = rows.is_comment() ? 0 : std::ranges::count_if(rows.cells, is_numeric);
    const int64_t known = numbers > 0 ? 0 : known_names(rows.cells);
    const bool is_data = numbers >= 2 && start.has_header && rows.cells.size() <= start.rows.cells.size();
    if (is_data) return {start.rows, start.score + kMostColumns, true};
    if (numbers >= 2 && numbers == std::ssize(rows.cells)) {
      if (start.has_header && start.score > 1) return start;
      return {damaged && damaged->cells.size() <= rows.cells.size() ? *damaged : rows, 1, false};
    }
    if (numbers > 0 && !damaged) damaged = rows;
    // A prose comment is no header, though it may well speak of queries and keys.
    if (rows.is_comment() && 2 * known <= std::ssize(rows.cells)) continue;
    if (numbers == 0 && (known > 0 || rows.cells.size() > 1) && known >= start.score)
      start = {rows, known, true};
  }
  return start;
}

CsvStart find_start(std::string_view text) {
  std::optional<CsvStart> best;
  std::optional<BadInput> complaint;
  for (const char delimiter : kDelimiters) {
    try {
      CsvStart start = start_with(text, delimiter);
      if (!best || start.score > best->score) best = std::move(start);
    } catch (const BadInput& error) {
      complaint = error;
    }
  }
  if (best && best->score > 0) return *best;
  if (complaint) reject("{}", complaint->what());
  reject("has no header such as q_len,kv_len and no rows of two numbers in its first {} lines",
         kMostTitleRows);
}

bool is_total(const Names& cells) {
  const auto first = std::ranges::find_if(cells, [](const std::string& cell) { return !cell.empty(); });
  return !is_numeric(*first) &&
         (first->ends_with(" Total") ||  // as Excel heads a subtotal
          contains({"total", "totals", "subtotal", "grandtotal", "sum", "average", "mean"},
                   letters_of(*first)));
}

// pandas numbers the columns of a table that has no names for them.
bool numbers_two_columns(const Names& cells) {
  return cells == Names{"0", "1"} || cells == Names{"", "0", "1"};
}

}  // namespace

void collect_csv(std::string_view text, BatchCollector& batches) {
  CsvStart start = find_start(text);
  CsvRows& rows = start.rows;
  const Names first = rows.cells;
  const int64_t start_line = rows.line;
  if (!start.has_header && (first.size() < 2 || first.size() > 3))
    reject("line {}: has {} and no header; add one that names q_len and kv_len", rows.line,
           count_of(std::ssize(first), "column"));
  std::optional<ShapeColumns> named;
  if (start.has_header) in_context(fmt::format("line {}", rows.line), [&] { named.emplace(first); });
  const ShapeColumns& columns = named ? *named : BatchCollector::unnamed_columns(first.size() == 3);
  for (bool more = (!named && !numbers_two_columns(first)) || rows.next(); more; more = rows.next()) {
    if (rows.is_comment() || (named && rows.cells == first) || is_total(rows.cells)) continue;
    in_context(fmt::format("line {}", rows.line), [&] {
      if (rows.cells.size() > first.size()) {
        reject("has {} cells, but line {} has {}; a number such as 1,024 must be written 1024",
               rows.cells.size(), start_line, first.size());
      }
      rows.cells.resize(first.size());
      batches.add_row(rows.line, columns, rows.cells);
    });
  }
}

}  // namespace attncheck
