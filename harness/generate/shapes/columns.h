// What the columns of a file of shapes mean, and the lengths in its cells. A JSON field counts as a column.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.h"

namespace attncheck {

enum class ColumnRole : uint8_t {
  queries,
  query_offsets,  // 0, then running sums
  keys,           // with those of the queries
  key_offsets,
  cached,   // the keys before the queries
  context,  // engines mean `keys` by it, or `cached`
  count,    // of requests
  label,    // rows that have the same one are a batch
  label_or_count,
  part,  // such as a rank or a layer: it divides the rows that have one label
  other
};

ColumnRole role_of_column(std::string_view name);

// The name or cell in lower case, without anything but its letters and digits.
std::string letters_of(std::string_view text);

struct ShapeColumns {
  // Rejects names that do not tell a request's queries and keys.
  explicit ShapeColumns(Names all);

  int64_t of(ColumnRole role) const { return first_[static_cast<size_t>(role)]; }  // or -1
  std::string reading() const;

  Names names;
  std::vector<int64_t> labels;
  std::vector<int64_t> parts;  // none without labels

 private:
  std::array<int64_t, static_cast<size_t>(ColumnRole::other)> first_{};
};

// One length such as 512 or 512.0, or a list such as [512, 7]. `name` is the column's, for a complaint.
std::vector<int64_t> lengths_in_cell(std::string_view cell, std::string_view name);

std::string_view without_blanks(std::string_view text);  // at its ends

}  // namespace attncheck
