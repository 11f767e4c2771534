// What the rows of an input hold, so that a baseline can put other numbers there.
#pragma once

#include <string>
#include <vector>

#include "core/case_file.h"

namespace attncheck {

// Some elements of each row. A row of a packed cache has several fields.
struct RowField {
  enum class Holds : uint8_t { numbers, factors, probabilities, any_bits, biases };

  Holds holds = Holds::numbers;
  DType dtype = DType::f32;
  int64_t count = 0;
};

// They take up one row, or in a cache [pages,P,bytes] perhaps one page. Empty if the input must stay as it
// is, as indices and masks must.
std::vector<RowField> fields_of(const Case& c, const std::string& input);

}  // namespace attncheck
