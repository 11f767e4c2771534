#include "harness/python/message.h"

#include <bit>

#include "core/error.h"
#include "harness/report/json.h"
#include "harness/report/text.h"

namespace attncheck::python {
namespace {

Tensors tensors_from(const Json& json, const std::string& group, const std::string& prefix) {
  Tensors tensors;
  const Json entries = json.value(group, Json::object());
  for (const auto& item : entries.items()) {
    const Json& entry = item.value();
    const Shape shape = json_sizes(entry.at("shape"), "shape");
    tensors[item.key()] = {dtype_named(entry.at("dtype").get<std::string>()),
                           shape,
                           compact_strides(shape),
                           std::bit_cast<std::byte*>(entry.at("address").get<uintptr_t>()),
                           {},
                           prefix + item.key()};
  }
  return tensors;
}

}  // namespace

Case case_from(const Json& json) {
  Case c{json.at("op"),
         {},
         tensors_from(json, "inputs", ""),
         tensors_from(json, "expected", "expected."),
         tensors_from(json, "actual", "actual."),
         json.value("contract", ""),
         json.value("placement", ""),
         {}};
  for (const auto& item : json.at("params").items())
    c.params[item.key()] = json_value(item.value(), fmt::format("parameter '{}'", item.key()));
  return c;
}

Json view_message(const Bytes& memory, const std::byte* first, DType dtype, const Shape& shape,
                  const Shape& strides, Owners& owners) {
  owners.push_back(memory.data);
  return {{"address", std::bit_cast<uintptr_t>(memory.data.get())},
          {"bytes", memory.size},
          {"offset", (first - memory.data.get()) / size_of(dtype)},
          {"dtype", name_of(dtype)},
          {"shape", shape},
          {"strides", strides}};
}

Json to_message(const Params& params) {
  Json json = Json::object();
  for (const auto& [name, value] : params) json[name] = to_json(value);
  return json;
}

// Copies, so that they are aligned, and share nothing with a mapped file or with Python's inputs.
Json to_message(const Tensors& tensors, Owners& owners) {
  Json json = Json::object();
  for (const auto& [name, tensor] : tensors) {
    const Tensor copy = tensor.clone();
    json[name] = view_message({{copy.owner, copy.data}, copy.bytes()}, copy.data, copy.dtype, copy.shape,
                              copy.strides, owners);
  }
  return json;
}

Json to_message(const Case& c, Owners& owners) {
  return {{"op", c.op},
          {"params", to_message(c.params)},
          {"inputs", to_message(c.inputs, owners)},
          {"expected", to_message(c.expected, owners)},
          {"actual", to_message(c.actual, owners)},
          {"contract", c.contract},
          {"placement", c.placement}};
}

Json to_message(std::string_view title, const std::string& summary, const Verdict& verdict,
                const Diagnosis& diagnosis) {
  return {{"outcome", name_of(verdict.outcome)},
          {"kind", name_of(verdict.kind)},
          {"case", summary},
          {"detail", verdict.detail},
          {"only_hidden_rows", verdict.only_hidden_rows},
          {"diagnosis", to_json(diagnosis)},
          {"text", verdict_text(title, summary, verdict, diagnosis)}};
}

}  // namespace attncheck::python
