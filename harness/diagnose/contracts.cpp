// Hypotheses under which the kernel is right, and its contract wrong.
#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "harness/diagnose/hypotheses.h"
#include "harness/diagnose/hypothesis_tester.h"

namespace attncheck {
namespace {

// Tries the contract with these `fields` of a section changed, if the operation has them all. They are JSON,
// so that the text which the user is told to write is the text that was tried.
void under(HypothesisTester& tester, Hypothesis hypothesis, const char* section, const std::string& fields,
           const std::function<void(Case&)>& change = nullptr) {
  if (!tester.wants(hypothesis.cause)) return;
  const Operation& operation = tester.rerunner().operation();
  const Json changes = Json::parse("{" + fields + "}");
  const Json own = Json::parse(tester.c().contract);
  Json amended = own;
  amended[section].update(changes);
  if (amended == own) return;
  const Contract changed = operation.contract(to_text(amended));  // throws if a field is misspelt
  for (const auto& item : changes.items()) {
    if (!contains(operation.schema.fields, item.key())) return;
  }
  hypothesis.claim += fmt::format(R"(: it passes with "{}": {{{}}})", section, fields);
  tester.as_if(hypothesis, [&](Case& other, Contract& terms) {
    terms = changed;
    if (change) change(other);
  });
}

void other_conventions(HypothesisTester& tester) {
  const auto convention = [&](cause::Name cause, const char* claim, const std::string& fields,
                              const std::function<void(Case&)>& change = nullptr) {
    under(tester, {cause, claim}, "conventions", fields, change);
  };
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
  for (const char* empty : {"-inf", "+inf", "0", "very_negative", "any"}) {
    convention(cause::kEmptyRow, "a row that sees nothing gets another LSE",
               fmt::format(R"("empty_lse": "{}")", empty));
  }
  convention(cause::kSinkMissing, "the sink is left out of the LSE", R"("sink_in_lse": false)");
  convention(cause::kSinkRepeated, "the sink is in the LSE", R"("sink_in_lse": true)");
  convention(cause::kAlibi, "the LSE holds ALiBi by position", R"("alibi_lse": "key_position")");
}

// The tighter and the more usual come first.
void coarser_arithmetic(HypothesisTester& tester) {
  if (tester.verdict().kind != FailureKind::wrong) return;
  Names changes{R"("scaling": "reciprocal")",  R"("flushes_subnormals": true)",
                R"("accumulator_span": 0)",    R"("truncated": ["out"])",
                R"("truncated": ["weights"])", R"("truncated": ["weights", "out"])",
                R"("query": "input")",         R"("query": "input", "kv": "input")"};
  const auto q = tester.c().inputs.find("q");
  if (q != tester.c().inputs.end() && q->second.dtype == DType::f32) {
    const std::string tf32 = R"("query": "tf32", "kv": "tf32", "weights": "tf32")";
    changes.insert(changes.end(), {tf32, tf32 + R"(, "truncated": ["query", "kv", "weights"])"});
  }
  for (const char* format : {"f16", "bf16"}) {
    for (const char* field : {"weights", "partials", "states", "query", "kv"})
      changes.push_back(fmt::format(R"("{}": "{}")", field, format));
    changes.push_back(fmt::format(R"("query": "{0}", "kv": "{0}")", format));
  }
  changes.insert(changes.end(), {R"("tanh_error": 0.004)", R"("exp_error": 0.004)",
                                 R"("weights": "e4m3fn", "weight_scale": 256)", R"("weights": "e4m3fn")"});
  for (const int bits : {22, 16, 14, 11, 8})
    changes.push_back(fmt::format(R"("accumulator_bits": {})", bits));
  for (const std::string& fields : changes) {
    // One allowance covers most cases of two roundings, but not all.
    const char* note =
        fields == R"("query": "input")" ? R"(logits kept in 16 bits also need "kv": "input")" : "";
    under(tester, {cause::kPrecision, "lower precision than declared", note, Evidence::looser}, "arithmetic",
          fields);
  }
}

}  // namespace

void contract_hypotheses(HypothesisTester& tester) {
  other_conventions(tester);
  coarser_arithmetic(tester);
}

}  // namespace attncheck
