#include "core/error.h"
#include "core/limits.h"
#include "harness/baseline/element_text.h"
#include "harness/baseline/filler.h"
#include "harness/baseline/recipe.h"

namespace attncheck::baseline {
namespace {

Filling filling_from(const Json& json) {
  expect_fields(json, "a filling", {"kind", "dtype", "count", "exponent", "hidden", "choices"});
  Filling filling{enum_named<Filling::Kind>("kind", json_text(field(json, "kind", "a filling"), "kind"),
                                            Filling::kKindNames),
                  dtype_named(json_text(field(json, "dtype", "a filling"), "dtype")),
                  json_integer(field(json, "count", "a filling"), "count", 0, limits::kTensorBytes),
                  json_integer(json.value("exponent", Json(0)), "exponent", -200, 200),
                  json_integer(json.value("hidden", Json(0)), "hidden", 0, 256),
                  {}};
  if (filling.kind == Filling::Kind::choice) {
    for (const Json& bits : field(json, "choices", "a filling"))
      filling.choices.push_back(json_integer(bits, "a choice", INT64_MIN, INT64_MAX));
    if (filling.choices.empty()) reject("it has no choices");
  } else if (filling.kind != Filling::Kind::bytes && !is_real(filling.dtype)) {
    reject("{} cannot hold real numbers", name_of(filling.dtype));
  }
  return filling;
}

void fill_as_told(const Tensor& tensor, const Json& list, uint64_t key) {
  std::vector<Filling> fillings;
  int64_t bytes = 0;
  for (const Json& json : list) {
    fillings.push_back(filling_from(json));
    bytes += fillings.back().count * size_of(fillings.back().dtype);
    if (bytes > limits::kTensorBytes) break;
  }
  if (tensor.rank() == 3 && bytes == tensor.shape[1] * tensor.shape[2] * size_of(tensor.dtype))
    return fill(tensor.reshaped({tensor.shape[0], tensor.shape[1] * tensor.shape[2]}), fillings, key);
  if (tensor.rank() == 0 || bytes != tensor.shape.back() * size_of(tensor.dtype))
    reject("its fillings take {}, which is not one row or page", count_of(bytes, "byte"));
  fill(tensor, fillings, key);
}

// The table numbers the pages in the order in which it names them, which makes long runs.
void shuffle_pages(const Tensor& table, int64_t pages, uint64_t key) {
  const std::vector<int64_t> order = shuffled(pages, key);
  const Tensor flat = table.reshaped({table.numel()});
  for (int64_t i = 0; i < flat.numel(); ++i) {
    const int64_t page = bits_at(flat, i);
    if (page >= 0 && page < pages) flat.write(flat.at(i), static_cast<double>(order[page]));
  }
}

Tensor input_from(const Json& json, uint64_t key) {
  expect_fields(json, "the input", {"dtype", "shape", "elements", "shuffle", "fill"});
  const Tensor tensor = Tensor::zeros(dtype_named(json_text(field(json, "dtype", "it"), "dtype")),
                                      json_sizes(field(json, "shape", "it"), "shape"));
  if (json.contains("fill")) {
    fill_as_told(tensor, json["fill"], key);
  } else {
    read_elements(json_text(field(json, "elements", "it"), "elements"), tensor);
  }
  if (json.contains("shuffle"))
    shuffle_pages(tensor, json_integer(json["shuffle"], "shuffle", 1, limits::kTokens), key);
  return tensor;
}

}  // namespace

Case case_from_recipe(const std::string& op, const Json& recipe) {
  expect_fields(recipe, "the recipe", {"key", "params", "placement", "inputs"});
  const int64_t key = json_integer(field(recipe, "key", "the recipe"), "key", 0, INT64_MAX);
  Case c{.op = op, .placement = to_text(field(recipe, "placement", "the recipe"))};
  for (const auto& param : field(recipe, "params", "the recipe").items())
    c.params[param.key()] = json_value(param.value(), param.key());
  for (const auto& input : field(recipe, "inputs", "the recipe").items()) {
    c.inputs[input.key()] =
        in_context(input.key(), [&] { return input_from(input.value(), hash_of(input.key(), key)); });
  }
  return c;
}

}  // namespace attncheck::baseline
