#include "harness/diagnose/contracts.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/json.h"

namespace attncheck {
namespace {

// The contract with these `fields` of a section changed, if the operation has them all. They are JSON, so
// that the text which the user is told to write is the text that was tried.
std::optional<Contract> amended(const HypothesisTester& tester, const char* section,
                                const std::string& fields) {
  const Operation& operation = tester.rerunner().operation();
  const Json changes = Json::parse("{" + fields + "}");
  const Json own = Json::parse(tester.c().contract);
  Json other = own;
  other[section].update(changes);
  if (other == own) return std::nullopt;
  Contract changed = operation.contract(to_text(other));  // throws if a field is misspelt
  for (const auto& item : changes.items()) {
    if (!contains(operation.schema.fields, item.key())) return std::nullopt;
  }
  return changed;
}

std::string section_text(const char* section, const std::string& fields) {
  return fmt::format(R"("{}": {{{}}})", section, fields);
}

bool takes_other_types(const Contract& contract, DType input) {
  const auto is_taken = [&](DType other) {
    return other != input && contract.supports.allows("dtype", name_of(other));
  };
  using enum DType;
  return std::ranges::any_of(std::array{f32, f16, bf16, e4m3fn, e4m3fnuz, e5m2}, is_taken);
}

// The type of a cache that differs from q's. A rounding that is seen there may be that of its conversion, and
// must not loosen the cases without one. But the contract's own fields for q's type would override it.
std::optional<DType> converted_cache(const HypothesisTester& tester, DType input, const std::string& fields) {
  const Contract::FieldsByType& by_dtype = tester.rerunner().contract().by_dtype;
  if (const auto own = by_dtype.find(name_of(input)); own != by_dtype.end()) {
    const Json declared = Json::parse(own->second);
    const Json wanted = Json::parse("{" + fields + "}");
    for (const auto& item : wanted.items()) {
      if (declared.contains(item.key())) return std::nullopt;
    }
  }
  const CaseInfo info = tester.rerunner().operation().validate(tester.c(), tester.contract());
  for (const DType type : kInputTypes) {
    if (type != input &&
        std::ranges::count(info.setting_values, SettingValues::value_type("kv_dtype", name_of(type))) > 0)
      return type;
  }
  return std::nullopt;
}

// An experiment samples a few rows, but to show that a looser contract excuses a bug takes the whole bound of
// every row. On so many rows that would use up the time, and no later case could add evidence.
bool is_large_dump(const HypothesisTester& tester) {
  constexpr int64_t kLarge = 1 << 15;  // elements of an output
  return !tester.rerunner().has_kernel() && std::ranges::any_of(tester.c().actual, [](const auto& output) {
    return output.second.numel() > kLarge;
  });
}

// Says which types the advice is for, if the contract has others.
void confine(Hypothesis& hypothesis, const HypothesisTester& tester, DType input, const std::string& fields) {
  if (const std::optional<DType> cache = converted_cache(tester, input, fields)) {
    hypothesis.type_table = "by_kv_dtype";
    hypothesis.by_type = section_text(name_of(*cache).c_str(), fields);
  } else if (takes_other_types(tester.contract(), input) || tester.rerunner().contract().varies_by_type()) {
    // A field for one type overrides a plain one, so a contract that has such fields is given another.
    hypothesis.by_type = section_text(name_of(input).c_str(), fields);
  }
}

}  // namespace

void consider_rounding(HypothesisTester& tester, const UndeclaredRounding& rounding,
                       const std::function<double()>& evidence, std::optional<DType> input) {
  Hypothesis hypothesis{cause::kPrecision, "lower precision than declared: " + rounding.words,
                        rounding.shown_by, Evidence::rounding, section_text("arithmetic", rounding.fields)};
  if (tester.verdict().kind != FailureKind::wrong || !tester.wants(hypothesis)) return;
  const std::optional<Contract> looser = amended(tester, "arithmetic", rounding.fields);
  if (!looser) return;
  const std::optional<double> bits = is_large_dump(tester) ? std::optional(evidence()) : std::nullopt;
  if (bits && *bits <= 0) return;
  if (!tester.verdict_if([&](Case& /*other*/, Contract& terms) { terms = *looser; })) return;
  if (input) confine(hypothesis, tester, *input, rounding.fields);
  tester.accept(hypothesis, Strength::slight, std::max(0.0, bits ? *bits : evidence()));
}

std::string truncated_field(const HypothesisTester& tester, const Names& names) {
  Names all = tester.contract().arithmetic.truncated;
  for (const std::string& name : names) {
    if (!contains(all, name)) all.push_back(name);
  }
  return fmt::format(R"("truncated": ["{}"])", join(all, R"(", ")"));
}

std::vector<NamedFormat> narrow_formats(DType input) {
  return {
      {is_fp8(input) ? "bf16" : "input", "16 bits", format_of(working_type(input)), /*follows_input=*/true},
      {"f16", "f16", kF16},
      {"bf16", "bf16", kBF16}};
}

void convention_hypotheses(HypothesisTester& tester) {
  const auto convention = [&](cause::Name cause, const std::string& claim, const std::string& fields,
                              const std::function<void(Case&)>& change = nullptr) {
    const std::optional<Contract> changed =
        tester.wants(cause) ? amended(tester, "conventions", fields) : std::nullopt;
    if (!changed) return;
    tester.as_if({.cause = cause, .claim = claim, .declaration = section_text("conventions", fields)},
                 [&](Case& other, Contract& terms) {
                   terms = *changed;
                   if (change) change(other);
                 });
  };
  if (tester.c().params.contains("expand")) {
    convention(cause::kWrongPadding, "the open group starts at column k * expand, after the padding",
               R"("open_group": "fixed")");
    convention(cause::kWrongPadding, "the open group follows the last chosen place",
               R"("open_group": "next")");
  }
  if (!tester.c().actual.contains("lse")) return;
  convention(cause::kLseBase, "the LSE is in base 2", R"("lse_base": "2")");
  convention(cause::kLseBase, "the LSE is in base e", R"("lse_base": "e")");
  for (const char* layout : {"TH", "HT"}) {
    convention(cause::kLseLayout, "the LSE's axes are swapped", fmt::format(R"("lse_layout": "{}")", layout),
               [](Case& c) {
                 Tensor& lse = c.actual.at("lse");
                 lse = lse.reshaped({lse.shape[1], lse.shape[0]});
               });
  }
  for (const char* empty : {"-inf", "+inf", "0", "very_negative"}) {  // `any` would excuse a bug too
    convention(cause::kEmptyRow, fmt::format("a row that sees nothing gets another LSE, {}", empty),
               fmt::format(R"("empty_lse": "{}")", empty));
  }
  convention(cause::kSinkMissing, "the sink is left out of the LSE", R"("sink_in_lse": false)");
  convention(cause::kSinkRepeated, "the sink is in the LSE", R"("sink_in_lse": true)");
  convention(cause::kAlibi, "the LSE holds ALiBi by distance", R"("alibi_lse": "distance")");
  convention(cause::kAlibi, "the LSE holds ALiBi by position", R"("alibi_lse": "key_position")");
  convention(cause::kAlibi, "the LSE holds ALiBi by index", R"("alibi_lse": "index_difference")");
  convention(cause::kEmptyRow, "a call with no keys at all gets an LSE of +inf", R"("no_keys_lse": "+inf")");
}

}  // namespace attncheck
