#include "harness/import/dumped_call.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "core/limits.h"
#include "harness/import/case_folder.h"
#include "harness/import/python_text.h"

namespace attncheck::importing {
namespace {

// What the decode wrapper's plan() takes through its *deprecated_positional_args and **kwargs.
constexpr std::string_view kDecodePlanOptions =
    "(pos_encoding_mode='NONE', window_left=-1, logits_soft_cap=None, q_data_type='float16', "
    "kv_data_type=None, o_data_type=None, data_type=None, sm_scale=None, rope_scale=None, rope_theta=None, "
    "non_blocking=True, block_tables=None, seq_lens=None, fixed_split_size=None, disable_split_kv=False, "
    "q_len_per_req=1, *, window_right=0, use_token_head_sf=False, v_sf_swizzled=False)";

std::vector<Parameter> parameters_of(const Json& record) {
  const std::string signature = json_text(field(record, "function_signature", "its record"), "the signature");
  const auto listed = split_parameters(signature);
  if (!listed) reject("its function_signature is not a signature: {}", signature.substr(0, 60));
  std::vector<Parameter> parameters;
  for (const Parameter& parameter : *listed) {
    if (parameter.name == "*deprecated_positional_args") {
      const std::vector<Parameter> options = *split_parameters(kDecodePlanOptions);
      parameters.insert(parameters.end(), options.begin(), options.end());
    } else if (parameter.name != "/") {
      parameters.push_back(parameter);
    }
  }
  return parameters;
}

Names tensor_keys(const Json& record, const std::string& list) {
  return json_names(field(field(record, "tensor_info", "its record"), list, "tensor_info"), list);
}

// As FlashInfer describes a tensor that is inside a tuple.
Json tensor_argument(const std::string& key) { return {{"type", "torch.Tensor"}, {"tensor_key", key}}; }

bool is_tensor(const Json& argument) { return argument.contains("tensor_key"); }

Tensor tensor_at(const Tensors& file, const std::string& key, std::string_view file_name) {
  const auto found = file.find(key);
  if (found == file.end()) reject("{} has no tensor '{}'", file_name, key.substr(0, 80));
  return found->second;
}

std::string describe_argument(const Json& argument) {
  if (is_tensor(argument)) return "a tensor";
  if (argument.is_object() && argument.contains("type"))
    return "a " + to_text(argument["type"]).substr(0, 60);
  return to_text(argument).substr(0, 60);
}

}  // namespace

Json read_record(const SourceFolder& source, const std::string& folder) {
  const Bytes bytes = map_file(source.file(folder + "/metadata.jsonl"));
  std::string_view text(reinterpret_cast<const char*>(bytes.data.get()), bytes.size);
  const bool is_long = bytes.size > limits::kHeaderBytes;
  if (is_long) text.remove_prefix(bytes.size - limits::kHeaderBytes);
  text = text.substr(0, text.find_last_not_of(" \r\n") + 1);
  const size_t line = text.rfind('\n') + 1;  // 0 if there is only one
  if (is_long && line == 0)
    reject("the last line of metadata.jsonl is past the limit of {} MiB", limits::kHeaderBytes >> 20);
  if (text.empty()) reject("metadata.jsonl is empty");
  return parse_json_object(text.substr(line), "the last line of metadata.jsonl");
}

DumpedCall::DumpedCall(const SourceFolder& source, std::string folder, Json record)
    : source_(&source), folder_(std::move(folder)), record_(std::move(record)) {
  const auto text_field = [&](const char* name) {
    return json_text(field(record_, name, "its record"), name);
  };
  if (record_.contains("graph_capture") && json_flag(record_["graph_capture"], "graph_capture"))
    decline("it was captured in a CUDA graph, whose inputs FlashInfer saves only after the replay");
  if (const std::string status = text_field("execution_status"); status != "completed")
    decline("the call did not return, or its results were not saved: its status is '{}'",
            status.substr(0, 60));
  if (text_field("tensor_format") != "safetensors")
    decline("its tensors are in a pickle, which is never opened; set FLASHINFER_DUMP_SAFETENSORS=1");
  bind();
}

void DumpedCall::bind() {
  const std::vector<Parameter> parameters = parameters_of(record_);
  Names by_position;
  bool starred = false;
  for (const Parameter& parameter : parameters) {
    starred = starred || parameter.name.starts_with('*');
    if (!starred) by_position.push_back(parameter.name);
    if (const std::optional<Json> literal = python_literal(parameter.value))
      defaults_[parameter.name] = *literal;
  }

  Json arguments = field(record_, "input_metadata", "its record");
  expect_object(arguments, "input_metadata");
  for (const std::string& key : tensor_keys(record_, "input_tensor_keys"))
    arguments[key] = tensor_argument(key);
  for (const auto& item : arguments.items()) {
    const std::string_view key = item.key();
    if (key.find("__") != std::string_view::npos && is_tensor(item.value())) continue;  // part of a tuple
    if (key.starts_with("kwarg_")) {
      keywords_.emplace_back(key.substr(6));
      passed_[keywords_.back()] = item.value();
      continue;
    }
    size_t index = 0;
    const char* end = key.data() + key.size();
    if (!key.starts_with("arg_") || key.size() == 4 || std::from_chars(key.data() + 4, end, index).ptr != end)
      reject("'{}' in its record names no argument", key.substr(0, 80));
    ++positional_;
    if (index == 0 && record_.contains("self_id")) continue;
    passed_[index < by_position.size() ? by_position[index] : fmt::format("extra argument {}", index)] =
        item.value();
  }
}

Json DumpedCall::value(const std::string& name) {
  read_.insert(name);
  if (passed_.contains(name)) return passed_.at(name);
  return defaults_.contains(name) ? defaults_.at(name) : Json();
}

bool DumpedCall::has(const std::string& name) { return !value(name).is_null(); }

bool DumpedCall::flag(const std::string& name, bool otherwise) {
  const Json given = value(name);
  if (given.is_null()) return otherwise;
  if (given.is_boolean()) return given.get<bool>();
  if (!given.is_number_integer()) decline("{} is {}, but must be a flag", name, describe_argument(given));
  return given != 0;
}

int64_t DumpedCall::integer(const std::string& name, int64_t otherwise) {
  const Json given = value(name);
  if (given.is_null()) return otherwise;
  if (!given.is_number()) decline("{} is {}, but must be an integer", name, describe_argument(given));
  return json_integer(given, name, INT32_MIN, INT32_MAX);
}

std::optional<double> DumpedCall::real(const std::string& name) {
  const Json given = value(name);
  if (given.is_null()) return std::nullopt;
  if (given.is_number()) return given.get<double>();
  if (is_tensor(given)) {
    const Tensor one = input(given, name);
    if (one.numel() == 1) return one.read_real(one.data);
  }
  decline("{} is {}, but only one number is converted", name, describe_argument(given));
}

std::string DumpedCall::text(const std::string& name, const std::string& otherwise) {
  const Json given = value(name);
  if (given.is_null()) return otherwise;
  if (!given.is_string()) decline("{} is {}, but must be a string", name, describe_argument(given));
  return given.get<std::string>().substr(0, 80);
}

Tensor DumpedCall::input(const Json& argument, const std::string& name) {
  if (!is_tensor(argument)) decline("{} is {}, but must be a tensor", name, describe_argument(argument));
  const std::string key = json_text(argument["tensor_key"], "tensor_key");
  if (!inputs_ && !printed_.contains(key)) inputs_ = source_->tensors(folder_ + "/inputs.safetensors");
  Tensor found = printed_.contains(key) ? printed_.at(key) : tensor_at(*inputs_, key, "inputs.safetensors");
  found.name = name;
  return found;
}

Tensor DumpedCall::tensor(const std::string& name) { return input(value(name), name); }

std::vector<Tensor> DumpedCall::tensors(const std::string& name) {
  const Json given = value(name);
  if (!given.contains("items")) return {input(given, name)};
  const Json& items = given["items"];
  if (!items.is_array() || items.size() != 2) decline("{} must be a tensor or a pair of tensors", name);
  return {input(items[0], name + "[0]"), input(items[1], name + "[1]")};
}

void DumpedCall::unpack_dataclass(const std::string& name) {
  const Json given = value(name);
  if (given.is_null()) return;
  const auto fields = split_parameters(json_text(field(given, "repr", name), "its repr"));
  const auto take = [&](const Parameter& one) {
    if (const std::optional<Json> literal = python_literal(one.value)) {
      if (!literal->is_null()) passed_[one.name] = *literal;
      return true;
    }
    const std::optional<Tensor> printed = printed_integers(one.value);
    if (!printed) return false;
    const std::string key = name + "." + one.name;
    printed_[key] = *printed;
    passed_[one.name] = tensor_argument(key);
    return true;
  };
  if (!fields || !std::ranges::all_of(*fields, take)) {
    decline(
        "FlashInfer dumps only the first 1,000 characters of `{}` as text, and no tensor in it; pass its "
        "tables as arguments of their own",
        name);
  }
}

void DumpedCall::ignore(const Names& names) { read_.insert(names.begin(), names.end()); }

void DumpedCall::expect_all_read() const {
  for (const auto& [name, given] : passed_) {
    const Json usual = defaults_.contains(name) ? defaults_.at(name) : Json();
    if (!read_.contains(name) && given != usual)
      decline("{} is {}, which may change the result", name.substr(0, 80), describe_argument(given));
  }
}

bool DumpedCall::has_form(int64_t positional, const Names& keywords) const {
  return positional == positional_ && std::ranges::is_permutation(keywords, keywords_);
}

std::vector<Tensor> DumpedCall::results() const {
  const Names keys = tensor_keys(record_, "output_tensor_keys");
  if (keys != Names{"result"} && keys != Names{"result_0", "result_1"})
    decline("it returned neither a tensor nor a pair of tensors");
  const Tensors file = source_->tensors(folder_ + "/outputs.safetensors");
  std::vector<Tensor> returned;
  for (const std::string& key : keys) {
    returned.push_back(tensor_at(file, key, "outputs.safetensors"));
    returned.back().name = key;
  }
  return returned;
}

}  // namespace attncheck::importing
