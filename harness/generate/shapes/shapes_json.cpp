// Shapes as JSON: one value on each line, or one list of them all.
#include <algorithm>
#include <optional>

#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"
#include "harness/generate/python_json.h"
#include "harness/generate/shapes/batch_collector.h"

namespace attncheck {
namespace {

constexpr std::string_view kBetweenValues = " \t\r\n,";

struct JsonPiece {
  int64_t line = 0;
  std::string_view text;
};

// The lists and objects that follow one another in `whole`. Each is parsed alone, so that a complaint has a
// line.
std::vector<JsonPiece> json_pieces(const JsonPiece& whole) {
  const std::string_view text = whole.text;
  std::vector<JsonPiece> pieces;
  int64_t line = whole.line;
  int64_t depth = 0;
  size_t start = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\n' && in_string) break;
    if (c == '\n') ++line;
    if (in_string) {
      if (c == '\\') ++at;
      in_string = c != '"';
    } else if (c == '[' || c == '{') {
      if (depth++ == 0) {
        pieces.push_back({line, {}});
        start = at;
      }
      if (depth > limits::kJsonDepth) break;
    } else if (depth == 0 && starts_remark(text.substr(at))) {
      at = std::min(text.find('\n', at), text.size()) - 1;
    } else if (depth == 0) {
      if (kBetweenValues.find(c) == std::string_view::npos)
        reject("line {}: expected a JSON object or list, but found '{}'", line, text.substr(at, 1));
    } else if (c == ']' || c == '}') {
      if (--depth == 0) pieces.back().text = text.substr(start, at + 1 - start);
    } else {
      in_string = c == '"';
    }
  }
  if (depth > limits::kJsonDepth) reject("line {}: nests deeper than {} levels", line, limits::kJsonDepth);
  if (depth > 0) reject("line {}: the JSON that starts here is cut short", pieces.back().line);
  return pieces;
}

std::string cell_of(Json value) {
  for (size_t i = 0; value.is_array() && i < value.size(); ++i) {  // some loggers write numbers as text
    if (!value[i].is_string()) continue;
    Json number = Json::parse(value[i].get_ref<const std::string&>(), nullptr, false);
    if (number.is_number_integer()) value[i] = std::move(number);
  }
  return value.is_string() ? std::string(without_blanks(value.get_ref<const std::string&>()))
                           : to_text(value);
}

bool is_list_of_requests(const Json& value) {
  return value.is_array() && !value.empty() && value[0].is_structured();
}

class JsonRows {
 public:
  explicit JsonRows(BatchCollector& batches) : batches_(batches) {}

  void add(const JsonPiece& piece) {
    line_ = piece.line;
    in_context(fmt::format("line {}", line_), [&] {
      const Json value = Json::parse(with_non_finite_quoted(piece.text), nullptr, false);
      if (value.is_discarded()) reject("is not valid JSON: {}", piece.text.substr(0, 60));
      const Json* requests = &value;
      for (const char* name : {"requests", "reqs", "batch", "seqs", "sequences", "shapes"}) {
        if (value.is_object() && value.contains(name) && value[name].is_array()) requests = &value[name];
      }
      if (requests->is_array() && requests->empty()) return;
      if (!is_list_of_requests(*requests)) {
        add_row(value);
        return;
      }
      batches_.open_batch(line_);
      for (const Json& request : *requests) add_row(request);
      batches_.close_batch();
    });
  }

 private:
  // Such as {"step": [0, 0, 1], "q_len": [1, 1, 17], ...}. False if `table` has no list of labels.
  bool add_table_by_columns(const Json& table) {
    size_t rows = 0;
    for (const auto& item : table.items()) {
      if (!item.value().is_array()) continue;
      const ColumnRole role = role_of_column(item.key());
      if (role == ColumnRole::label || role == ColumnRole::label_or_count) rows = item.value().size();
    }
    for (size_t at = 0; at < rows; ++at) {
      Json row = Json::object();
      for (const auto& item : table.items()) {
        const Json& column = item.value();
        if (role_of_column(item.key()) == ColumnRole::other) continue;
        if (column.is_array() && column.size() != rows)
          reject("'{}' has {} entries, but the list of batches has {}", item.key(), column.size(), rows);
        row[item.key()] = column.is_array() ? column[at] : column;
      }
      add_row(row);
    }
    return rows > 0;
  }

  void add_row(const Json& row) {
    Names names;
    Names cells;
    if (row.is_array() && row.size() == 2) {
      batches_.add_row(line_, BatchCollector::unnamed_columns(false), {cell_of(row[0]), cell_of(row[1])});
      return;
    }
    if (!row.is_object()) reject("{} is not a pair of queries and keys", to_text(row).substr(0, 60));
    if (add_table_by_columns(row)) return;
    for (const auto& item : row.items()) {
      if (item.value().is_object() && role_of_column(item.key()) < ColumnRole::context)
        reject("'{}' is an object, but must be a length or a list. With pandas, write orient='records'",
               item.key());
      names.push_back(item.key());
      cells.push_back(item.value().is_null() ? "" : cell_of(item.value()));
    }
    if (!columns_ || columns_->names != names) columns_.emplace(names);
    batches_.add_row(line_, *columns_, cells);
  }

  BatchCollector& batches_;
  std::optional<ShapeColumns> columns_;
  int64_t line_ = 0;
};

// Whether it starts as a list of objects or of batches does, and not as one batch of pairs.
bool holds_all_batches(std::string_view text) {
  std::string opening;
  for (size_t at = 0; at < text.size() && opening.size() < 3; ++at) {
    if (kBetweenValues.find(text[at]) == std::string_view::npos) opening += text[at];
  }
  return opening.starts_with("[{") || opening == "[[[" || opening == "[[{";
}

}  // namespace

void collect_json(std::string_view text, BatchCollector& batches) {
  std::vector<JsonPiece> pieces = json_pieces({1, text});
  if (pieces.size() == 1 && holds_all_batches(pieces[0].text))
    pieces = json_pieces({pieces[0].line, pieces[0].text.substr(1, pieces[0].text.size() - 2)});
  JsonRows rows(batches);
  for (const JsonPiece& piece : pieces) rows.add(piece);
}

}  // namespace attncheck
