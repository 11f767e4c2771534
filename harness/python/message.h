// What passes between the Python package and its library: JSON, in which a tensor is an address in this
// process.
#pragma once

#include <memory>
#include <vector>

#include "core/case_file.h"
#include "core/json.h"
#include "harness/types/diagnosis.h"
#include "harness/types/verdict.h"

namespace attncheck::python {

// Keeps alive whatever a reply points to, until Python lets go of the reply.
using Owners = std::vector<std::shared_ptr<void>>;

// The tensors are views of Python's memory.
Case case_from(const Json& json);

Json to_message(const Params& params);
Json to_message(const Tensors& tensors, Owners& owners);
Json to_message(const Case& c, Owners& owners);
Json to_message(std::string_view title, const std::string& summary, const Verdict& verdict,
                const Diagnosis& diagnosis);

// A view of `memory`, with its first element at `first`.
Json view_message(const Bytes& memory, const std::byte* first, DType dtype, const Shape& shape,
                  const Shape& strides, Owners& owners);

}  // namespace attncheck::python
