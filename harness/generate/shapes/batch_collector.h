// Makes batches of the rows of a file of shapes, whatever its format.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "harness/generate/shapes/columns.h"
#include "harness/generate/shapes/shapes_file.h"

namespace attncheck {

class BatchCollector {
 public:
  // A row has one cell for each column, and gives one request or several.
  void add_row(int64_t line, const ShapeColumns& columns, const Names& cells);

  // Between these two, all rows are of one batch.
  void open_batch(int64_t line);
  void close_batch() { is_open_ = false; }

  // For columns that are known only by their place.
  static const ShapeColumns& unnamed_columns(bool with_label);

  ShapesFile finish();

 private:
  GivenBatch& batch_for(int64_t line, const ShapeColumns& columns, const Names& cells);
  void expect_label_like_the_first(std::string_view label, const std::string& name);
  void expect_labels_are_no_sizes() const;
  void expect_last_row_is_no_total() const;

  ShapesFile file_;
  std::unordered_map<std::string, size_t> by_label_;
  std::map<size_t, int64_t> stated_sizes_;  // by the batch's place
  std::set<std::string> doubtful_labels_;   // of a column that may hold batch sizes
  int64_t doubtful_rows_ = 0;
  int64_t requests_ = 0;
  int64_t reversed_ = 0;        // requests in unnamed columns that have more queries than keys
  int64_t first_rejoined_ = 0;  // the first line that goes back to an earlier batch
  bool is_open_ = false;
  bool are_numbered_ = false;  // the first label is a number
};

}  // namespace attncheck
