#include <algorithm>
#include <cmath>

#include "core/limits.h"
#include "harness/generate/generator.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/state_verdict.h"
#include "harness/ops/mla/mla.h"
#include "harness/ops/mla/sparse_mla_spec.h"
#include "reference/mla/mla.h"

namespace attncheck {
namespace {

SparseMlaArgs sparse_args(const Case& c) { return SparseMlaArgs::read(c.inputs, c.params); }

std::vector<Output> sparse_outputs(const Case& c, const Contract& contract) {
  return in_convention(sparse_args(c).outputs(), contract);
}

bool has_pow2_scales(const SparseMlaArgs& a, int64_t slot) {
  const Tensor scales = PackedParts(a.layout(), a.entry(slot)).scales;
  int exponent = 0;
  for (int64_t b = 0; b < scales.shape[0]; ++b) {
    if (std::frexp(scales.real(b), &exponent) != 0.5) return false;
  }
  return true;
}

SettingValues list_traits(const SparseMlaArgs& a) {
  bool negative = false;
  bool duplicates = false;
  bool empty = false;
  std::vector<int64_t> last_token(a.kv_cache.shape[0] * a.page_size(), -1);  // that lists each slot
  std::optional<bool> pow2;
  for (int64_t t = 0; t < a.tokens(); ++t) {
    int64_t skipped = 0;
    for (int64_t i = 0; i < a.listed(t); ++i) {
      const int64_t slot = a.indices.integer(t, i);
      skipped += slot < 0 ? 1 : 0;
      if (slot < 0) continue;
      if (a.is_packed() && last_token[slot] < 0) pow2 = pow2.value_or(true) && has_pow2_scales(a, slot);
      duplicates = std::exchange(last_token[slot], t) == t || duplicates;
    }
    negative = negative || skipped > 0;
    empty = empty || skipped == a.listed(t);
  }
  SettingValues setting_values{{"topk_length", a.topk_length.has_value()},
                               {"negative_indices", negative},
                               {"duplicates", duplicates},
                               {"empty_rows", empty},
                               {"sinks", a.sinks.has_value()}};
  if (pow2) setting_values.emplace_back("pow2_scale", *pow2);
  return setting_values;
}

CaseInfo validate_sparse(const Case& c, const Contract& contract) {
  const SparseMlaArgs a = sparse_args(c);
  a.check_values();
  const std::string kv_dtype = a.is_packed() ? "packed" : name_of(a.kv_cache.dtype);
  std::string summary =
      fmt::format("{}; lists of {}; page {}; {} of {}+{}; {}, KV {}, out {}", count_of(a.tokens(), "token"),
                  a.topk(), a.page_size(), count_of(a.heads(), "head"), a.latent_dim, a.rope_dim(),
                  name_of(a.q.dtype), kv_dtype, name_of(a.out_dtype));
  SettingValues setting_values = list_traits(a);
  for (const auto& [name, value] : setting_values) summary += value == Value(true) ? "; " + name : "";
  setting_values.insert(setting_values.end(),
                        {{"dtype", name_of(a.q.dtype)},
                         {"kv_dtype", kv_dtype},
                         {"out_dtype", name_of(a.out_dtype)},
                         {"other_out_dtype", a.out_dtype != default_out_dtype(a.q.dtype)},
                         {"index_dtype", name_of(a.indices.dtype)},
                         {"mixed_indices", a.topk_length && a.topk_length->dtype != a.indices.dtype},
                         {"negative_scale", a.scale < 0},
                         {"infinite_sinks", a.sinks && a.sinks->first_non_finite(a.sinks->data) >= 0},
                         {"tokens", a.tokens()},
                         {"topk", a.topk()},
                         {"heads", a.heads()},
                         {"latent_dim", a.latent_dim},
                         {"rope_dim", a.rope_dim()},
                         {"page_size", a.page_size()}});
  if (a.topk_length) setting_values.emplace_back("index_dtype", name_of(a.topk_length->dtype));
  if (a.sinks) setting_values.emplace_back("sink_dtype", name_of(a.sinks->dtype));
  return {.params = a.params,
          .outputs = sparse_outputs(c, contract),
          .setting_values = setting_values,
          .row_tensors = a.is_packed() ? Names{"q", "out"} : Names{"q", "kv_cache", "out"},
          .summary = summary,
          .caches = {"kv_cache"},
          .slots = {"indices"},
          .page_size = a.page_size()};
}

Tensors solve_sparse(const Case& c) {
  return reference::attend(reference::sparse_mla_problem(sparse_args(c))).named();
}

Tensors defined_sparse(const Case& c, const Contract& contract, const Tensors& actual) {
  return leading_tokens(actual, contract, c.inputs.at("q").shape[0]);
}

Verdict sparse_verdict(const Case& c, const Contract& contract, const Tensors& actual) {
  SparseMlaArgs args = sparse_args(c);
  const reference::Arithmetic arithmetic = contract.arithmetic_for(args.q.dtype, args.out_dtype);
  reference::Expectation expectation = reference::expect(reference::sparse_mla_problem(args), arithmetic);
  if (args.sinks && !contract.conventions.sink_in_lse && actual.contains("lse")) {
    args.sinks.reset();
    replace_lse(expectation, reference::expect(reference::sparse_mla_problem(args), arithmetic));
  }
  return judge_state(expectation, defined_sparse(c, contract, actual), contract, arithmetic.out);
}

std::optional<SingleRequest> isolate_sparse(const Case& c, int64_t pick) {
  const int64_t tokens = c.inputs.at("q").shape[0];
  if (tokens < 2) return std::nullopt;
  SingleRequest single{{c.op, c.params, c.inputs}, pick % tokens};
  for (auto& [name, tensor] : single.alone.inputs) {
    if (name != "kv_cache" && name != "sinks")
      tensor = tensor.slice(0, single.first_row, single.first_row + 1).clone();
  }
  return single;
}

}  // namespace

Operation sparse_mla_operation() {
  Settings settings = latent_settings({"sinks", "infinite_sinks", "sink_dtype"});
  std::find_if(settings.begin(), settings.end(), [](const Setting& setting) {
    return setting.name == "kv_dtype";
  })->choices.emplace_back("packed");
  settings.insert(settings.end(), {Setting::integer("tokens", 0, limits::kTokens),
                                   Setting::integer("topk", 0, limits::kTokens), Setting::flag("topk_length"),
                                   Setting::flag("negative_indices"), Setting::flag("duplicates"),
                                   Setting::flag("pow2_scale")});
  Names fields = latent_fields();
  fields.emplace_back("sink_in_lse");
  return {.name = "sparse_mla",
          .schema = {with_placement_settings(settings, kCallsNames), kSparseMlaInputs, {"lse"}, fields},
          .outputs = sparse_outputs,
          .validate = validate_sparse,
          .reference = solve_sparse,
          .judge = sparse_verdict,
          .generator = generator_of<SparseMlaSpec>,
          .defined_outputs = defined_sparse,
          .warm_up_case =
              [](Case c) {
                const double scale = sparse_args(c).scale;
                return vary_scale(std::move(c), scale);
              },
          .single_request = isolate_sparse};
}

}  // namespace attncheck
