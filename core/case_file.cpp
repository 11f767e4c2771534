#include "core/case_file.h"

#include "core/error.h"
#include "core/json.h"

namespace attncheck {
namespace {

constexpr std::string_view kFormatVersion = "1";
constexpr std::string_view kExpected = "expected.";
constexpr std::string_view kActual = "actual.";

std::string take(Metadata& metadata, const std::string& key, std::string_view otherwise) {
  const auto entry = metadata.extract(key);
  return entry ? entry.mapped() : std::string(otherwise);
}

Params parse_params(const std::string& text) {
  Params params;
  const Json json = parse_json_object(text, "params");
  for (const auto& item : json.items()) {
    if (item.value().is_null()) continue;  // Python's None asks for the default
    params[item.key()] = json_value(item.value(), fmt::format("parameter '{}'", item.key().substr(0, 80)));
  }
  return params;
}

}  // namespace

Case parse_case(const Bytes& bytes) {
  Safetensors file = parse_safetensors(bytes);
  const std::string version = take(file.metadata, "attncheck", kFormatVersion);
  if (version != kFormatVersion) {
    reject("the case format is version '{}', and this release reads version {}", version.substr(0, 20),
           kFormatVersion);
  }
  Case c;
  c.op = take(file.metadata, "op", "");
  if (c.op.empty()) reject(R"(the metadata names no operation; save it with metadata={{"op": "attention"}})");
  c.params = parse_params(take(file.metadata, "params", "{}"));
  c.contract = take(file.metadata, "contract", "");
  c.placement = take(file.metadata, "placement", "");
  c.notes = std::move(file.metadata);
  for (auto& [name, tensor] : file.tensors) {
    tensor.name = name;
    if (name.starts_with(kExpected)) {
      c.expected[name.substr(kExpected.size())] = tensor;
    } else if (name.starts_with(kActual)) {
      c.actual[name.substr(kActual.size())] = tensor;
    } else {
      c.inputs[name] = tensor;
    }
  }
  return c;
}

void write_case(const Case& c, const ByteSink& sink) {
  Safetensors file{c.inputs, c.notes};
  for (const auto& [name, tensor] : c.expected) file.tensors[std::string(kExpected) + name] = tensor;
  for (const auto& [name, tensor] : c.actual) file.tensors[std::string(kActual) + name] = tensor;
  Json params = Json::object();
  for (const auto& [name, value] : c.params) params[name] = to_json(value);
  file.metadata["attncheck"] = kFormatVersion;
  file.metadata["op"] = c.op;
  file.metadata["params"] = to_text(params);
  if (!c.contract.empty()) file.metadata["contract"] = c.contract;
  if (!c.placement.empty()) file.metadata["placement"] = c.placement;
  write_safetensors(file, sink);
}

Case load_case(const std::filesystem::path& path) {
  const Bytes bytes = map_file(path);
  return in_context(path.string(), [&] { return parse_case(bytes); });
}

void save_case(const Case& c, const std::filesystem::path& path) {
  write_file(path, [&](const ByteSink& sink) { write_case(c, sink); });
}

}  // namespace attncheck
