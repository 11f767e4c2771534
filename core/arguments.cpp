#include "core/arguments.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/spellings.h"

namespace attncheck {
namespace {

const Names kCommonOutputs{"out",    "lse",     "y",     "codes",   "scales",
                           "logits", "indices", "probs", "predict", "tokens"};

[[noreturn]] void reject_param(const std::string& name, const Value& value, std::string_view wanted) {
  const char* quote = std::holds_alternative<std::string>(value) ? "\"" : "";
  reject("parameter '{}' is {}{}{}, but must be {}", name, quote, to_string(value).substr(0, 60), quote,
         wanted);
}

}  // namespace

Names names_of(const DTypes& dtypes) {
  Names names;
  for (const DType dtype : dtypes) names.push_back(name_of(dtype));
  return names;
}

Arguments::Arguments(const Tensors& inputs, const Params& params, const Names& input_names,
                     const Names& param_names)
    : inputs_(inputs), params_(params) {
  for (const auto& input : inputs) {
    if (contains(kCommonOutputs, input.first) && !contains(input_names, input.first)) {
      reject("unknown input '{0}'; a kernel's output is saved as 'actual.{0}'", input.first);
    }
    expect_known("input", input.first, input_names);
  }
  for (const auto& param : params) expect_known("parameter", param.first, param_names);
}

Tensor Arguments::typed(const std::string& name, const DTypes& dtypes) const {
  if (!has(name)) reject("input '{}' is missing", name);
  Tensor found = inputs_.at(name);
  found.name = name;
  expect_type(found, dtypes);
  return found;
}

Tensor Arguments::tensor(const std::string& name, const DTypes& dtypes, const Axes& axes) const {
  Tensor found = typed(name, dtypes);
  expect_shape(found, axes);
  return found;
}

std::optional<Tensor> Arguments::optional_tensor(const std::string& name, const DTypes& dtypes,
                                                 const Axes& axes) const {
  if (!has(name)) return std::nullopt;
  return tensor(name, dtypes, axes);
}

std::optional<Tensor> Arguments::per_head(const std::string& name, const DTypes& dtypes, int64_t batch,
                                          Axis heads, bool scalar) const {
  if (!has(name)) return std::nullopt;
  Tensor view = typed(name, dtypes);
  const Shape whole{batch, heads.size};
  if (scalar && (view.shape.empty() || view.shape == Shape{1})) {
    view.strides = {0, 0};
  } else if (view.shape == Shape{heads.size}) {
    view.strides = {0, view.strides[0]};
  } else if (view.shape != whole) {
    reject("{0} has shape {1}, but must be {2}[{3}={4}] or [B={5},{3}={4}]", name, to_string(view.shape),
           scalar ? "[1], " : "", heads.name, heads.size, batch);
  }
  view.shape = whole;
  return view;
}

Value Arguments::given(const std::string& name, const Value& otherwise) const {
  const auto found = params_.find(name);
  return found == params_.end() ? otherwise : found->second;
}

void Arguments::require(const std::string& name) const {
  if (!params_.contains(name)) reject("parameter '{}' is missing, and has no default", name);
}

bool Arguments::flag(const std::string& name, bool otherwise) {
  const Value value = given(name, otherwise);
  const bool on = value == Value(true) || as_integer(value) == 1;
  if (!on && value != Value(false) && as_integer(value) != 0) reject_param(name, value, "true or false");
  filled_[name] = on;
  return on;
}

int64_t Arguments::integer(const std::string& name, int64_t otherwise, int64_t least) {
  const Value value = given(name, otherwise);
  const auto number = as_integer(value);
  if (!number) reject_param(name, value, "an integer");
  if (*number < least) reject_param(name, value, fmt::format("at least {}", least));
  filled_[name] = *number;
  return *number;
}

double Arguments::real(const std::string& name, double otherwise, double least) {
  const Value value = given(name, otherwise);
  const auto number = as_real(value);
  if (!number || !(std::abs(*number) <= largest(kF32)))
    reject_param(name, value, "a number that fits in fp32");
  if (*number < least) reject_param(name, value, fmt::format("at least {}", least));
  filled_[name] = *number;
  return *number;
}

std::string Arguments::choice(const std::string& name, const std::string& otherwise, const Names& choices) {
  const Value value = given(name, otherwise);
  std::string chosen = our_spelling(name, to_string(value), choices);
  if (!contains(choices, chosen)) reject_param(name, value, "one of " + join(choices));
  filled_[name] = chosen;
  return chosen;
}

void expect_type(const Tensor& tensor, const DTypes& dtypes) {
  if (std::find(dtypes.begin(), dtypes.end(), tensor.dtype) != dtypes.end()) return;
  reject("{} is {}, but must be {}", tensor.name, name_of(tensor.dtype), join(names_of(dtypes), " or "));
}

void expect_shape(const Tensor& tensor, const Axes& axes) {
  const auto fits = [](const Axis& axis, int64_t size) { return axis.size < 0 || axis.size == size; };
  if (std::equal(axes.begin(), axes.end(), tensor.shape.begin(), tensor.shape.end(), fits)) return;
  Names wanted;
  for (const Axis& axis : axes)
    wanted.push_back(axis.size < 0 ? axis.name : fmt::format("{}={}", axis.name, axis.size));
  reject("{} has shape {}, but must be [{}]", tensor.name, to_string(tensor.shape), join(wanted, ","));
}

void expect_size(std::string_view what, int64_t size, int64_t least, int64_t most) {
  if (size < least || size > most) reject("{} is {}, but must be from {} to {}", what, size, least, most);
}

void reject_non_finite(std::string_view name, const Shape& index, double value) {
  reject("{}{} is {}, and the operation reads it", name, to_string(index),
         std::isnan(value) ? "NaN" : "infinite");
}

void expect_finite(const Tensor& tensor) {
  const Tensor flat = tensor.reshaped({tensor.numel()});
  const int64_t index = flat.first_non_finite(flat.data);
  if (index >= 0) reject_non_finite(tensor.name, unravel(index, tensor.shape), flat.real(index));
}

void expect_offsets(const Tensor& offsets, int64_t total, std::string_view holder) {
  int64_t previous = 0;
  for (int64_t i = 0; i < offsets.shape[0]; ++i) {
    const int64_t offset = offsets.integer(i);
    if (i == 0 && offset != 0) reject("{}[0] is {}, but offsets start at 0", offsets.name, offset);
    if (offset < previous)
      reject("{} decreases from {} to {} at index {}", offsets.name, previous, offset, i);
    if (offset > total)
      reject("{}[{}] is {}, but {} has {}", offsets.name, i, offset, holder, count_of(total, "row"));
    previous = offset;
  }
}

}  // namespace attncheck
