// A tensor's elements as text, bit for bit.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace attncheck::baseline {

// Element `flat` of a compact tensor. An integer is itself, and a real number is its bits.
int64_t bits_at(const Tensor& tensor, int64_t flat);
double value_of(DType dtype, int64_t bits);

// Runs between spaces: "7" is one element, "7x3" three of them, and "7:10" is 7, 8 and 9. Or, if every
// element is 0 or 1 and that is shorter, "bits " and a hexadecimal digit for each four, lowest bit first.
// Nothing, if that takes more than `most` letters.
std::optional<std::string> element_text(const Tensor& tensor, size_t most);

// Writes the elements to a compact tensor. Rejects text that has more or fewer.
void read_elements(std::string_view text, const Tensor& tensor);

}  // namespace attncheck::baseline
