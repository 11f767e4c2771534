// Reads the two kinds of Python text that a dump holds. It only splits them: nothing is evaluated.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace attncheck::importing {

struct Parameter {
  std::string name;   // with its stars, as in "*args"
  std::string value;  // the text after "=", or empty
};

// Of a signature, "(q: Tensor, causal: bool = False) -> Tensor", or of a dataclass's repr, "Name(a=1, b=2)".
// Nothing if the text ends before its bracket closes.
std::optional<std::vector<Parameter>> split_parameters(std::string_view text);

// None, a flag, a number or a simple string.
std::optional<Json> python_literal(std::string_view text);

// From torch's repr of a tensor of integers. Nothing if the repr is of anything else, or leaves entries out.
std::optional<Tensor> printed_integers(std::string_view text);

}  // namespace attncheck::importing
