#include "harness/types/contract.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/json.h"
#include "core/spellings.h"
#include "harness/types/contract_layers.h"
#include "harness/types/placement.h"
#include "harness/types/typed_json.h"

namespace attncheck {
namespace {

using reference::Rounding;

const Names kPrecisionNames{"none", "auto",   "input",    "f32",  "tf32", "f16",
                            "bf16", "e4m3fn", "e4m3fnuz", "e5m2", "q8_0"};
const Names kEmptyLseNames{"-inf", "+inf", "0", "very_negative", "any"};

// The precisions that each field takes.
const Names kFormats{"none", "input", "f32", "tf32", "f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"};
const Names kQueryFormats{"none", "input",  "f32",      "tf32", "f16",
                          "bf16", "e4m3fn", "e4m3fnuz", "e5m2", "q8_0"};
const Names kWeightFormats{"auto", "input", "f32", "tf32", "f16", "bf16", "e4m3fn", "e4m3fnuz", "e5m2"};
const Names kTruncatable{"query", "kv", "weights", "partials", "out"};

template <class ArithmeticType, class Visitor>
void visit_arithmetic(ArithmeticType& a, Visitor& v) {
  v.section("arithmetic");
  v.precision("query", a.query, kQueryFormats);
  v.precision("kv", a.kv, kFormats);
  v.precision("weights", a.weights, kWeightFormats);
  v.precision("partials", a.partials, kFormats);
  v.precision("states", a.states, {"auto", "f32", "f16", "bf16"});
  v.precision("value_accumulator", a.value_accumulator, {"f32", "f16", "bf16"});
  v.precision("activations", a.activations, {"auto", "f32"});
  v.choice("alibi", a.alibi, {"position", "distance"});
  v.names("truncated", a.truncated, kTruncatable);
  v.real("weight_scale", a.weight_scale, 0x1p-16, 0x1p16);
  v.integer("merges", a.merges, 1, 1024);
  v.automatic("exp_error", a.exp_error);
  v.automatic("tanh_error", a.tanh_error);
  v.integer("accumulator_bits", a.accumulator_bits, 8, 24);
  v.integer("accumulator_span", a.accumulator_span, 0, INT32_MAX);
  v.integer("accumulator_block", a.accumulator_block, 1, 32);
  v.flag("flushes_subnormals", a.flushes_subnormals);
  v.flag("v_scale_on_weights", a.v_scale_on_weights);
  v.choice("scaling", a.scaling, {"divide", "reciprocal"});
}

// Lists every field but the settings and the lists of tensors once, for both reading and writing.
template <class ContractType, class Visitor>
void visit_fields(ContractType& contract, Visitor& v) {
  v.section("supports");
  v.integer("alignment", contract.alignment, 1, 256);
  v.choice("poisoned_keys", contract.poisoned_keys, {"none", "freed", "masked"});
  visit_arithmetic(contract.arithmetic, v);
  auto& c = contract.conventions;
  v.section("conventions");
  v.choice("lse_base", c.lse_base, {"e", "2"});
  v.choice("lse_layout", c.lse_layout, {"TH", "HT"});
  v.choice("empty_lse", c.empty_lse, kEmptyLseNames);
  v.choice("no_keys_lse", c.no_keys_lse, {"empty", "+inf"});
  v.flag("sink_in_lse", c.sink_in_lse);
  v.choice("alibi_lse", c.alibi_lse, {"distance", "key_position", "index_difference"});
  v.choice("window", c.window, {"radius", "count"});
  v.choice("causal", c.causal, {"bottom_right", "top_left"});
  v.choice("coins", c.coins, {"given", "own"});
  v.flag("scale_floor", c.scale_floor);
  v.choice("open_group", c.open_group, {"next", "fixed"});
  v.section("promises");
  v.flag("repeatable", contract.repeatable);
  v.flag("batch_invariant", contract.batch_invariant);
  v.flag("chunk_invariant", contract.chunk_invariant);
  v.flag("indices_in_range", contract.indices_in_range);
}

class Writer {
 public:
  Json json = Json::object();

  void section(const char* name) { section_ = name; }
  template <class Enum>
  void choice(const char* name, Enum value, const Names& names) {
    json[section_][name] = names[static_cast<size_t>(value)];
  }
  void precision(const char* name, Precision value, const Names& /*known*/) {
    choice(name, value, kPrecisionNames);
  }
  void names(const char* name, const Names& value, const Names& /*known*/) { json[section_][name] = value; }
  void real(const char* name, double value, double /*least*/, double /*most*/) {
    json[section_][name] = value;
  }
  void integer(const char* name, int64_t value, int64_t /*least*/, int64_t /*most*/) {
    json[section_][name] = value;
  }
  void flag(const char* name, bool value) { json[section_][name] = value; }
  void automatic(const char* name, std::optional<double> value) {
    json[section_][name] = value ? Json(*value) : Json("auto");
  }

 private:
  std::string section_;
};

class Reader {
 public:
  explicit Reader(const Json& json) : json_(json) {}

  void section(const char* name) { section_ = name; }
  template <class Enum>
  void choice(const char* name, Enum& value, const Names& names) {
    if (has(name)) value = enum_named<Enum>(name, known_spelling(name, word(name), names), names);
  }
  void precision(const char* name, Precision& value, const Names& known) {
    if (has(name)) known_spelling(name, word(name), known);
    choice(name, value, kPrecisionNames);
  }
  void names(const char* name, Names& value, const Names& known) {
    if (has(name)) value = json_names(at(name).is_string() ? as_typed_list(at(name)) : at(name), name);
    for (const std::string& item : value) expect_known(fmt::format("entry of {}", name), item, known);
  }
  void real(const char* name, double& value, double least, double most) {
    if (has(name)) value = json_real(number(name), name, least, most);
  }
  void integer(const char* name, int64_t& value, int64_t least, int64_t most) {
    if (has(name)) value = json_integer(number(name), name, least, most);
  }
  void flag(const char* name, bool& value) {
    if (has(name)) value = json_flag(as_typed_flag(at(name)), name);
  }
  void automatic(const char* name, std::optional<double>& value) {
    if (has(name))
      value =
          is_word(at(name), "auto") ? std::nullopt : std::optional(json_real(number(name), name, 0, 0.25));
  }

 private:
  bool has(const char* name) const { return json_.contains(section_) && json_[section_].contains(name); }
  const Json& at(const char* name) const { return json_[section_][name]; }
  Json number(const char* name) const { return as_typed_number(at(name)); }
  std::string word(const char* name) const {
    return at(name).is_number_integer() ? to_text(at(name)) : json_text(at(name), name);
  }

  const Json& json_;
  std::string section_;
};

Names keys_of(const Json& object) {
  Names keys;
  for (const auto& item : object.items()) keys.push_back(item.key());
  return keys;
}

Json every_field(const Contract& contract) {
  Writer writer;
  visit_fields(contract, writer);
  writer.json["supports"].update(contract.supports.to_json());
  writer.json["supports"]["finite_unused"] = contract.finite_unused;
  writer.json["supports"]["omits"] = contract.omits;
  return writer.json;
}

// Rejects a field of `object` that belongs in a section other than `own`, and names that section.
void expect_in_place(const Json& object, const std::string& own, const Json& defaults) {
  if (!object.is_object()) return;
  for (const auto& item : object.items()) {
    if (defaults.contains(own) && defaults[own].contains(item.key())) continue;
    for (const char* section : {"supports", "arithmetic", "conventions", "promises"}) {
      if (defaults[section].contains(item.key()))
        reject("unknown {} field '{}'; it belongs under \"{}\"", own, item.key(), section);
    }
  }
}

void keep_only(Json& json, const Names& fields) {
  for (const char* section : {"arithmetic", "conventions"}) {
    for (const std::string& name : keys_of(json.value(section, Json::object()))) {
      if (!contains(fields, name)) json[section].erase(name);
    }
  }
  if (json.contains("supports") && !contains(fields, "poisoned_keys"))
    json["supports"].erase("poisoned_keys");
}

Contract::Arithmetic with_fields_of(std::string_view type, const Contract::FieldsByType& table,
                                    Contract::Arithmetic arithmetic) {
  if (const auto found = table.find(type); found != table.end()) {
    const Json json{{"arithmetic", Json::parse(found->second)}};
    Reader reader(json);
    visit_arithmetic(arithmetic, reader);
  }
  return arithmetic;
}

// The fields of `arithmetic` in a JSON object, as we would write them.
std::string checked_fields(const std::string& text) {
  const Contract::Arithmetic arithmetic = with_fields_of("", {{"", text}}, {});
  Writer writer;
  visit_arithmetic(arithmetic, writer);
  Json fields = Json::parse(text);
  for (const std::string& name : keys_of(fields)) fields[name] = writer.json["arithmetic"][name];
  return to_text(fields);
}

// Empty if the case has no such setting.
std::string choice_of(const SettingValues& values, std::string_view name) {
  const auto found = std::ranges::find(values, name, &SettingValues::value_type::first);
  return found == values.end() ? "" : to_string(found->second);
}

// bf16, tf32 and fp32 share a range that ends in flushing; the other formats underflow gradually.
Rounding rounding_to(const Format& format, bool truncated, bool flushes) {
  const double least_normal = std::ldexp(1.0, 1 - format.bias);
  const double relative = std::ldexp(1.0, -format.mantissa_bits - (truncated ? 0 : 1));
  return {relative, format.exponent_bits == 8 || flushes ? least_normal : least_normal * relative, truncated};
}

// Of a precision other than `none` and `automatic`.
Format number_format(Precision precision, DType input) {
  if (precision == Precision::tf32) return {8, 10, 127, Specials::ieee};
  if (precision == Precision::q8_0) return kF16;  // of a block's scale
  if (precision == Precision::input) return format_of(input);
  return format_of(dtype_named(kPrecisionNames[static_cast<size_t>(precision)]));
}

// Two promises each bring a kind of case that no other kernel is given. An operation without that kind passes
// over the promise.
void apply_promises(Contract& contract) {
  AllowedSettings& supports = contract.supports;
  const std::string& chunked = name_of(Calls::chunked);
  if (!supports.has("calls") || !contains(supports.setting("calls").choices, chunked)) {
    contract.chunk_invariant = false;
  } else if (!contract.chunk_invariant) {
    supports.withhold("calls", chunked, "chunk_invariant");
  }
  if (!supports.has("non_finite")) {
    contract.indices_in_range = false;
  } else if (!contract.indices_in_range) {
    supports.withhold("non_finite", true, "indices_in_range");
  }
}

}  // namespace

Precision precision_of(DType dtype) {
  return enum_named<Precision>("precision", name_of(dtype), kPrecisionNames);
}

const std::string& name_of(EmptyLse convention) { return kEmptyLseNames[static_cast<size_t>(convention)]; }

Contract Contract::parse(std::string_view text, const Schema& schema) {
  Contract contract;
  contract.fields = schema.fields;
  contract.supports = AllowedSettings(schema.settings);
  if (text.empty()) {
    apply_promises(contract);
    return contract;
  }
  Json json = parse_json_object(text, "the contract");
  const Json defaults = every_field(contract);
  expect_in_place(json, "contract", defaults);
  expect_fields(json, "contract", {"arithmetic", "conventions", "operations", "promises", "supports"});
  respell_types(json);
  apply_own_operation(json, schema);
  Names arithmetic_fields = keys_of(defaults["arithmetic"]);
  for (const auto& [name, table] :
       {std::pair{"by_dtype", &contract.by_dtype}, {"by_kv_dtype", &contract.by_kv_dtype}}) {
    *table = take_fields_by_type(json, name, keys_of(defaults["arithmetic"]), schema.fields);
    for (auto& entry : *table) {
      entry.second = in_context(fmt::format("contract: {}.{}", name, entry.first),
                                [&] { return checked_fields(entry.second); });
    }
    arithmetic_fields.emplace_back(name);
  }
  for (const auto& section : json.items()) {
    expect_in_place(section.value(), section.key(), defaults);
    expect_fields(section.value(), section.key(),
                  section.key() == "arithmetic" ? arithmetic_fields : keys_of(defaults[section.key()]));
  }
  keep_only(json, schema.fields);
  in_context("contract", [&] {
    Reader reader(json);
    visit_fields(contract, reader);
    apply_promises(contract);
    reader.section("supports");
    if (256 % contract.alignment != 0)
      reject("alignment is {}, but must be a power of two", contract.alignment);
    reader.names("finite_unused", contract.finite_unused, schema.inputs);
    reader.names("omits", contract.omits, schema.optional_outputs);
    const Json supports = json.value("supports", Json::object());
    for (const auto& item : supports.items()) {
      if (contract.supports.has(item.key())) contract.supports.restrict(item.key(), item.value());
    }
  });
  return contract;
}

std::string Contract::to_json() const {
  Json json = every_field(*this);
  keep_only(json, fields);
  for (const auto& [type, own] : by_dtype) json["arithmetic"]["by_dtype"][type] = Json::parse(own);
  for (const auto& [type, own] : by_kv_dtype) json["arithmetic"]["by_kv_dtype"][type] = Json::parse(own);
  return to_text(json);
}

Contract Contract::for_case(const SettingValues& setting_values) const {
  const std::string dtype = choice_of(setting_values, "dtype");
  std::string cache = choice_of(setting_values, "kv_format");  // one with scales goes by its format
  if (cache.empty() || cache == "plain") cache = choice_of(setting_values, "kv_dtype");
  const Arithmetic shared = with_fields_of(cache, by_kv_dtype, arithmetic);
  Contract own = *this;
  own.arithmetic = with_fields_of(dtype, by_dtype, shared);
  own.by_dtype = own.by_kv_dtype = {};

  // A case that quantizes to a `format` may go on to multiply those codes, so that type keeps its fields.
  const std::string codes = choice_of(setting_values, "format");
  if (codes.empty() || by_dtype.empty()) return own;
  Writer of_case;
  Writer of_codes;
  const Arithmetic for_codes = with_fields_of(codes, by_dtype, shared);
  visit_arithmetic(own.arithmetic, of_case);
  visit_arithmetic(for_codes, of_codes);
  Json& differing = of_codes.json["arithmetic"];
  for (const std::string& name : keys_of(differing)) {
    if (differing[name] == of_case.json["arithmetic"][name]) differing.erase(name);
  }
  if (!differing.empty()) own.by_dtype[codes] = to_text(differing);
  return own;
}

reference::Arithmetic Contract::arithmetic_for(DType input, DType output) const {
  const Arithmetic a = with_fields_of(name_of(input), by_dtype, arithmetic);
  const auto rounding = [&](const char* what, Precision precision, bool is_operand, DType own) {
    if (precision == Precision::none) return Rounding{};
    const Format format = number_format(precision, own);
    return rounding_to(format, contains(a.truncated, what),
                       is_operand && a.flushes_subnormals && format.bits() == 16);
  };
  const bool automatic = a.weights == Precision::automatic;
  reference::Arithmetic numbers;
  numbers.query = rounding("query", a.query, true, input);
  if (a.query == Precision::q8_0) {
    constexpr double kLargestCode = 127;
    numbers.query.absolute *= kLargestCode;
    // Half a step of the codes, or a whole one. The last factor covers the scale's rounding and fp32's.
    numbers.query_step = (numbers.query.biased ? 1 : 0.5) / kLargestCode * (1 + 2 * numbers.query.relative);
  }
  numbers.kv = rounding("kv", a.kv, true, input);
  numbers.partials = rounding("partials", a.partials, false, input);
  numbers.out = rounding("out", Precision::input, false, output);
  if (a.value_accumulator != Precision::f32)
    numbers.value_accumulator = rounding("value_accumulator", a.value_accumulator, false, input);
  numbers.weights = rounding("weights", automatic ? Precision::input : a.weights, true, input);
  if (automatic) {  // the narrower of the input's and the output's, in precision and in range
    const Rounding other = rounding("weights", Precision::input, true, output);
    numbers.weights.relative = std::max(numbers.weights.relative, other.relative);
    numbers.weights.absolute = std::max(numbers.weights.absolute, other.absolute);
  }
  numbers.weights.absolute /= a.weight_scale;
  numbers.merges = a.merges;

  // Kernels with narrow weights take exp from a short polynomial and tanh from tanh.approx.f32. Those with
  // fp32 weights are allowed 16 units in the last place.
  const bool full_precision = numbers.weights.relative <= 2 * reference::kEps;
  numbers.exp_error = a.exp_error.value_or(full_precision ? 0x1p-19 : 0x1p-12);
  numbers.tanh_error = a.tanh_error.value_or(full_precision ? 0x1p-19 : 0x1p-11);
  if (a.flushes_subnormals) numbers.flush_below = input == DType::f16 ? 0x1p-14 : reference::kTiniest;
  numbers.least_normal = std::ldexp(1.0, 1 - format_of(input).bias);
  if (a.accumulator_bits < 24)
    numbers.narrow_step = std::ldexp(1.0, 1 - static_cast<int>(a.accumulator_bits));
  numbers.narrow_span = a.accumulator_span;
  numbers.narrow_block = a.accumulator_block;
  return numbers;
}

}  // namespace attncheck
