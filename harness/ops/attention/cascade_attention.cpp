#include "core/attention/cascade_attention.h"

#include "core/error.h"
#include "core/limits.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/state_verdict.h"

namespace attncheck {
namespace {

AttentionArgs whole_of(const Case& c) { return CascadeArgs::read(c.inputs, c.params).whole; }

CaseInfo signature_of(const CascadeArgs& args, const Contract& contract) {
  CaseInfo info = attention_info(args.whole, contract);
  keep_known(info.setting_values, contract);
  info.setting_values.emplace_back("common_prefix_len", args.common_prefix_len);
  info.summary += fmt::format("; common_prefix_len {}", args.common_prefix_len);
  return info;
}

CaseInfo validate_cascade(const Case& c, const Contract& contract) {
  const auto args = CascadeArgs::read(c.inputs, c.params);
  args.check_values();
  return signature_of(args, contract);
}

// The state of each pass is stored once, and the two are merged.
Verdict cascade_verdict(const Case& c, const Contract& contract, const Tensors& actual) {
  const AttentionArgs args = whole_of(c);
  return judge_attention(args, contract, path_arithmetic(args, contract, /*merges=*/1, /*stores=*/1), actual);
}

}  // namespace

Case as_cascade(const AttentionSpec& spec, Case c, const Contract& contract) {
  c.op = "cascade_attention";
  for (const char* name : {"causal", "window_left", "window_right"}) c.params.erase(name);
  c.params["common_prefix_len"] = spec.shared_keys();
  const CaseInfo info = signature_of(CascadeArgs::read(c.inputs, c.params), contract);
  spec.placement.apply(c, info, {{"lse"}, {{"q"}, info.caches, {"out"}, info.caches}}, contract);
  return c;
}

Operation cascade_attention_operation() {
  return {
      .name = "cascade_attention",
      .schema = path_schema(kCascadeInputs,
                            {"window_left", "window", "alibi", "alibi_dtype", "descale", "shared_pages"},
                            {Setting::choice("descale", {"none", "tensor", "head"}, "none"),
                             Setting::integer("common_prefix_len", 1, limits::kTokens)}),
      .outputs = [](const Case& c,
                    const Contract& contract) { return in_convention(whole_of(c).outputs(), contract); },
      .validate = validate_cascade,
      .reference =
          [](const Case& c) { return reference::attend(reference::attention_problem(whole_of(c))).named(); },
      .judge = cascade_verdict,
      .generator = [](Draw& draw,
                      const DrawContext& context) { return generate_path(Path::cascade, draw, context); },
      .defined_outputs = [](const Case& c, const Contract& contract,
                            const Tensors& actual) { return defined_state(whole_of(c), contract, actual); },
      .warm_up_case =
          [](Case c) {
            const AttentionArgs args = whole_of(c);
            return vary_scale(std::move(c), args.scale);
          },
      .single_request = [](const Case& c, int64_t pick) { return single_request_of(c, whole_of(c), pick); }};
}

}  // namespace attncheck
