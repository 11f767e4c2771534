#include "harness/types/error_map.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/text.h"

namespace attncheck {
namespace {

std::string places_text(const std::set<int64_t>& places, int64_t all, const std::string& name) {
  constexpr int64_t kListed = 4;
  const int64_t count = std::ssize(places);
  if (count == all) return (all == 1 ? "the only " : "every ") + name;
  const int64_t first = *places.begin();
  const int64_t last = *places.rbegin();
  if (count > 2 && last - first + 1 == count)
    return fmt::format("{}s {} to {} of {}", name, first, last, all);
  if (count > kListed) return fmt::format("{} of {} {}s, from {} to {}", count, all, name, first, last);
  Names listed;
  for (const int64_t place : places) listed.push_back(std::to_string(place));
  return fmt::format("{}{} {} of {}", name, count > 1 ? "s" : "", join(listed), all);
}

}  // namespace

std::shared_ptr<const ErrorMap> ErrorMap::of(std::string output, const Shape& shape,
                                             std::span<const double> shares) {
  ErrorMap map{.output = std::move(output),
               .rows = shape.empty() ? 1 : shape[0],
               .columns = shape.size() < 2 ? 1 : shape[1]};
  map.cells.resize(map.rows * map.columns);
  const size_t depth = shares.size() / std::max<size_t>(map.cells.size(), 1);
  for (size_t i = 0; i < shares.size(); ++i)
    map.cells[i / depth] = std::max(map.cells[i / depth], static_cast<float>(shares[i]));
  if (shape.size() == 3 && (map.output == "out" || map.output == "q")) {
    map.row_name = "token";
    map.column_name = "head";
  }
  return std::make_shared<const ErrorMap>(std::move(map));
}

std::shared_ptr<const ErrorMap> ErrorMap::coarse() const {
  constexpr int64_t kMostRows = 96;
  constexpr int64_t kMostColumns = 32;
  const int64_t down = ceil_div(std::max<int64_t>(cell_rows(), 1), kMostRows);
  const int64_t across = ceil_div(std::max<int64_t>(cell_columns(), 1), kMostColumns);
  ErrorMap map{output, row_name, column_name, rows, columns, row_step * down, column_step * across,
               {},     where};
  map.cells.resize(map.cell_rows() * map.cell_columns());
  for (int64_t i = 0; i < std::ssize(cells); ++i) {
    float& cell = map.cells[i / cell_columns() / down * map.cell_columns() + i % cell_columns() / across];
    cell = std::max(cell, cells[i]);
  }
  return std::make_shared<const ErrorMap>(std::move(map));
}

std::string ErrorMap::text() const {
  if (!where.empty()) return where;
  std::set<int64_t> wrong_rows;
  std::set<int64_t> wrong_columns;
  for (int64_t i = 0; i < std::ssize(cells); ++i) {
    if (cells[i] <= 1) continue;
    wrong_rows.insert(i / cell_columns());
    wrong_columns.insert(i % cell_columns());
  }
  if (wrong_rows.empty()) return "";
  return fmt::format("wrong in {}{}", places_text(wrong_rows, cell_rows(), row_name),
                     columns == 1 ? "" : "; " + places_text(wrong_columns, cell_columns(), column_name));
}

}  // namespace attncheck
