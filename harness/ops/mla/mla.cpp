// mla_decode and mla_prefill.
#include "harness/ops/mla/mla.h"

#include <algorithm>

#include "core/limits.h"
#include "harness/generate/generator.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/state_verdict.h"
#include "harness/ops/mla/mla_spec.h"
#include "reference/mla/mla.h"

namespace attncheck {
namespace {

const Names kDenseKnobs{"wide_descale", "batch",        "lq",          "lk",         "causal",
                        "padding",      "shared_pages", "lq_above_lk", "many_tiles", "long_context"};

MlaArgs mla_args(const Case& c) {
  return c.op == "mla_prefill" ? MlaArgs::read_prefill(c.inputs, c.params)
                               : MlaArgs::read_decode(c.inputs, c.params);
}

std::vector<Output> mla_outputs(const Case& c, const Contract& contract) {
  return in_convention(mla_args(c).outputs(), contract);
}

// The attention that the case amounts to. Only its shapes mean anything.
AttentionArgs as_attention(const MlaArgs& args) {
  AttentionArgs a = args.attention;
  a.q.shape[2] = args.nope_dim() + args.rope_dim();
  a.v.shape[3] = args.head_dim_v();
  if (args.kv_b_proj) a.k.shape[2] = a.heads();
  return a;
}

CaseInfo validate_mla(const Case& c, const Contract& contract) {
  const MlaArgs args = mla_args(c);
  args.check_values();
  CaseInfo info = attention_info(as_attention(args), contract);
  SettingValues& setting_values = info.setting_values;
  setting_values.insert(setting_values.end(), {{"heads", args.attention.heads()},
                                               {"latent_dim", args.latent_dim()},
                                               {"rope_dim", args.rope_dim()},
                                               {"nope_dim", args.nope_dim()},
                                               {"chunk_tokens", args.chunk_tokens},
                                               {"split_q", args.q_rope.has_value()},
                                               {"v_descale", c.inputs.contains("v_descale")}});
  keep_known(setting_values, contract);
  info.caches = {"kv_cache"};
  info.row_tensors = {"kv_cache", "out"};
  for (const char* name : {"q", "q_nope", "q_rope", "kv_b_proj"}) {
    if (c.inputs.contains(name) && c.inputs.at(name).shape.back() > 0) info.row_tensors.emplace_back(name);
  }
  info.summary += fmt::format("; entries of {}+{}", args.latent_dim(), args.rope_dim());
  if (args.q_rope) info.summary += "; split_q";
  if (c.inputs.contains("v_descale")) info.summary += "; v_descale";
  if (args.chunk_tokens > 0) info.summary += fmt::format("; chunk_tokens {}", args.chunk_tokens);
  return info;
}

reference::Problem problem_of(const MlaArgs& args, const std::optional<reference::Arithmetic>& arithmetic) {
  return args.kv_b_proj ? reference::mla_prefill_problem(args, arithmetic)
                        : reference::mla_decode_problem(args);
}

Tensors solve_mla(const Case& c) { return reference::attend(problem_of(mla_args(c), {})).named(); }

Tensors defined_mla(const Case& c, const Contract& contract, const Tensors& actual) {
  return defined_state(mla_args(c).attention, contract, actual);
}

// Engines merge the chunks of a prefix one after another, and store the state before each merge.
reference::Arithmetic arithmetic_of(const MlaArgs& args, const Contract& contract) {
  const AttentionArgs& a = args.attention;
  if (!args.kv_b_proj) return contract.arithmetic_for(a.q.dtype, a.out_dtype);
  int64_t prefix = 0;
  for (const Request& request : requests_of(a)) {
    if (request.queries > 0) prefix = std::max(prefix, request.keys - request.queries);
  }
  const int64_t chunk =
      args.chunk_tokens > 0 ? std::min(args.chunk_tokens, limits::kTokens) : limits::kTokens;
  const int64_t chunks = ceil_div(prefix, chunk);
  return path_arithmetic(a, contract, /*merges=*/chunks, /*stores=*/chunks);
}

Verdict mla_verdict(const Case& c, const Contract& contract, const Tensors& actual) {
  const MlaArgs args = mla_args(c);
  const reference::Arithmetic arithmetic = arithmetic_of(args, contract);
  return judge_state(reference::expect(problem_of(args, arithmetic), arithmetic),
                     defined_mla(c, contract, actual), contract, arithmetic.out);
}

std::optional<SingleRequest> isolate_mla(const Case& c, int64_t pick) {
  return single_request_of(c, mla_args(c).attention, pick);
}

template <MlaSpec (*kDraw)(Draw&, const DrawContext&)>
AnySpec generate(Draw& draw, const DrawContext& context) {
  const MlaSpec spec = kDraw(draw, context);
  return draw.conflict().empty() ? any_spec(spec) : AnySpec{};
}

Operation dense_operation(std::string name, Settings settings, const Names& inputs,
                          decltype(Operation::generator) generator) {
  settings.push_back(Setting::choice("form", {"block_table", "csr"}));
  settings.push_back(Setting::choice("descale", {"none", "tensor"}, "none"));
  return {
      .name = std::move(name),
      .schema = {with_placement_settings(std::move(settings), kCallsNames), inputs, {"lse"}, latent_fields()},
      .outputs = mla_outputs,
      .validate = validate_mla,
      .reference = solve_mla,
      .judge = mla_verdict,
      .generator = generator,
      .defined_outputs = defined_mla,
      .warm_up_case =
          [](Case c) {
            const AttentionArgs args = mla_args(c).attention;
            return vary_lengths(vary_scale(std::move(c), args.scale), args);
          },
      .single_request = isolate_mla};
}

}  // namespace

Settings latent_settings(const Names& shared) {
  const Names common{"dtype",         "kv_dtype",       "out_dtype", "other_out_dtype", "index_dtype",
                     "mixed_indices", "negative_scale", "family",    "page_size",       "empty_rows"};
  Settings settings = attention_operation().schema.settings;
  std::erase_if(settings, [&](const Setting& setting) {
    return !contains(common, setting.name) && !contains(shared, setting.name);
  });
  settings.insert(settings.end(), {Setting::integer("heads", 1, limits::kHeads),
                                   Setting::integer("latent_dim", 1, limits::kHeadDim / 2),
                                   Setting::integer("rope_dim", 0, limits::kHeadDim / 2)});
  return settings;
}

Names latent_fields() {
  return {"query",      "kv",        "weights",          "weight_scale",     "partials",           "merges",
          "truncated",  "exp_error", "accumulator_bits", "accumulator_span", "flushes_subnormals", "lse_base",
          "lse_layout", "empty_lse"};
}

Case select_mla_requests(const Case& c, const std::vector<int64_t>& indices) {
  return select_requests(c, mla_args(c).attention, indices);
}

Operation mla_decode_operation() {
  Names shared = kDenseKnobs;
  shared.insert(shared.end(), {"custom_mask", "mask_dtype", "num_splits"});
  Settings settings = latent_settings(shared);
  settings.insert(settings.end(), {Setting::flag("split_q"), Setting::flag("v_descale")});
  return dense_operation("mla_decode", settings, kMlaDecodeInputs, generate<MlaSpec::draw_decode>);
}

Operation mla_prefill_operation() {
  Settings settings = latent_settings(kDenseKnobs);
  std::find_if(settings.begin(), settings.end(), [](const Setting& setting) {
    return setting.name == "dtype";
  })->choices = names_of(kOutputTypes);
  settings.insert(settings.end(), {Setting::integer("nope_dim", 1, limits::kHeadDim / 2),
                                   Setting::integer("head_dim_v", 1, limits::kHeadDim),
                                   Setting::integer("chunk_tokens", 0, INT32_MAX, int64_t{0})});
  Operation operation =
      dense_operation("mla_prefill", settings, kMlaPrefillInputs, generate<MlaSpec::draw_prefill>);
  operation.schema.fields.emplace_back("states");
  return operation;
}

}  // namespace attncheck
