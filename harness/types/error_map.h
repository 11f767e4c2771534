// Where in an output a failure lies.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace attncheck {

// The largest share of its bound in each cell of an output's first two axes. Above 1 is wrong.
struct ErrorMap {
  std::string output;
  std::string row_name = "row";
  std::string column_name = "column";
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_step = 1;  // how many rows and columns a cell stands for
  int64_t column_step = 1;
  std::vector<float> cells;  // row-major
  std::string where;         // what text() says, if the caller indexes the output in another way

  // From a share for each element of `shape`.
  static std::shared_ptr<const ErrorMap> of(std::string output, const Shape& shape,
                                            std::span<const double> shares);

  int64_t cell_rows() const { return ceil_div(rows, row_step); }
  int64_t cell_columns() const { return ceil_div(columns, column_step); }

  // Small enough to keep for a report, and to draw.
  std::shared_ptr<const ErrorMap> coarse() const;

  // "wrong in tokens 5 to 7 of 40; every head"
  std::string text() const;
};

}  // namespace attncheck
