#include "reference/attention/dcp_attention.h"

#include "core/error.h"
#include "core/limits.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/state_verdict.h"

namespace attncheck {
namespace {

DcpArgs dcp_args(const Case& c) { return DcpArgs::read(c.inputs, c.params); }

CaseInfo signature_of(const DcpArgs& args, const Contract& contract) {
  // Rank 0 holds a part of every page that is in use, so it stands for all.
  AttentionArgs first_rank = args.fresh;
  first_rank.paging = args.context;
  first_rank.paging.page_size = args.page_size();
  first_rank.paging.lengths = Tensor::zeros(args.context.lengths.dtype, {args.context.batch});
  const Tensor lengths = reference::local_lens(args);
  for (int64_t b = 0; b < args.context.batch; ++b)
    first_rank.paging.lengths.write(first_rank.paging.lengths.at(b), lengths.real(0, b));

  const AttentionArgs whole = args.whole();
  CaseInfo info = attention_info(first_rank, requests_of(whole), contract);
  info.outputs = in_convention(args.outputs(), contract);
  keep_known(info.setting_values, contract);
  info.setting_values.emplace_back("ranks", args.ranks());
  info.setting_values.emplace_back("interleave", args.interleave);
  info.row_tensors = {"q", "k", "v", "k_cache", "v_cache", "out"};
  info.summary += fmt::format("; {}; interleave {}", count_of(args.ranks(), "rank"), args.interleave);
  info.caches = {};  // their axis 0 is the rank
  return info;
}

CaseInfo validate_dcp(const Case& c, const Contract& contract) {
  const DcpArgs args = dcp_args(c);
  args.check_values();
  return signature_of(args, contract);
}

Tensors solve_dcp(const Case& c) {
  const DcpArgs args = dcp_args(c);
  Tensors outputs =
      reference::attend(reference::attention_problem(args.whole(), {}, reference::key_finder(args))).named();
  outputs["local_lens"] = reference::local_lens(args);
  return outputs;
}

// Engines store a rank's state, store it again once it is weighted, and add the N of them up in the same
// format: N + 1 roundings. That merge is followed by the one with the new tokens.
Verdict dcp_verdict(const Case& c, const Contract& contract, const Tensors& actual) {
  const DcpArgs args = dcp_args(c);
  Verdict lengths = judge_exact({{"local_lens", reference::local_lens(args)}}, actual);
  if (lengths.failed()) return lengths;
  const auto arithmetic = path_arithmetic(args.fresh, contract, /*merges=*/2, /*stores=*/args.ranks() + 1);
  return judge_attention(args.whole(), contract, arithmetic, actual, reference::key_finder(args));
}

// Deals each request's context out to the ranks, a run at a time, and moves its last keys to `fresh`.
void deal(const AttentionSpec& spec, const AttentionArgs& plain, const Tensor& source, const Tensor& shards,
          const Tensor& fresh) {
  for (const Request& request : requests_of(plain)) {
    const int64_t context = request.keys - request.queries;
    std::vector<int64_t> held(spec.ranks);
    for (int64_t t = 0; t < request.keys; ++t) {
      const Slot slot = plain.paging.locate(request.index, t);
      const int64_t rank = t / spec.interleave % spec.ranks;
      const Tensor target =
          t < context ? shards.select(0, rank).select(0, slot.page).select(0, held[rank]++ % spec.page_size)
                      : fresh.select(0, request.first_token + t - context);
      target.copy_from(source.select(0, slot.page).select(0, slot.offset));
    }
  }
}

}  // namespace

// A page of the plain case holds N * P keys, and becomes the page of that number on every rank.
Case as_dcp(const AttentionSpec& spec, Case c, const Contract& contract) {
  const AttentionArgs plain = AttentionArgs::read(c.inputs, c.params);
  const auto poison = [&](const std::string& name, DType dtype) {
    return poison_value(dtype, spec.placement.poison_for(name, contract));
  };
  for (const auto& [name, source] : {std::pair{std::string("k"), plain.k}, {"v", plain.v}}) {
    const int64_t width = source.shape[3];
    const Tensor shards = c.inputs[name + "_cache"] =
        Tensor::full(source.dtype, {spec.ranks, source.shape[0], spec.page_size, spec.kv_heads, width},
                     poison(name + "_cache", source.dtype));
    c.inputs[name] =
        Tensor::full(source.dtype, {plain.tokens(), spec.kv_heads, width}, poison(name, source.dtype));
    deal(spec, plain, source, shards, c.inputs[name]);
  }
  const Tensor table = c.inputs["block_table"] = plain.paging.table.clone();
  std::vector<int64_t> contexts;
  for (const RequestSpec& request : spec.requests) {
    const Tensor row = table.select(0, std::ssize(contexts));
    contexts.push_back(request.keys - request.queries);
    row.slice(0, ceil_div(contexts.back(), spec.page_keys()), row.shape[0])
        .fill(poison("block_table", table.dtype));
  }
  c.op = "dcp_attention";
  c.inputs.erase("seq_lens");
  c.inputs["context_lens"] = Tensor::of(plain.paging.lengths.dtype, contexts);
  for (const char* name : {"causal", "window_right", "layout", "num_splits"}) c.params.erase(name);
  c.params["interleave"] = spec.interleave;
  spec.placement.apply(c, signature_of(dcp_args(c), contract),
                       {{"lse"}, {{"q"}, {"k_cache", "v_cache"}, {"out"}, {"k", "v"}}}, contract);
  return c;
}

Operation dcp_attention_operation() {
  return {.name = "dcp_attention",
          .schema = path_schema(
              kDcpInputs, {"layout", "num_splits", "descale", "wide_descale"},
              {Setting::integer("ranks", 1, kMostRanks), Setting::integer("interleave", 1, limits::kTokens)}),
          .outputs = [](const Case& c,
                        const Contract& contract) { return in_convention(dcp_args(c).outputs(), contract); },
          .validate = validate_dcp,
          .reference = solve_dcp,
          .judge = dcp_verdict,
          .generator = [](Draw& draw,
                          const DrawContext& context) { return generate_path(Path::dcp, draw, context); },
          .defined_outputs =
              [](const Case& c, const Contract& contract, const Tensors& actual) {
                return defined_state(dcp_args(c).fresh, contract, actual);
              },
          .to_kernel = window_to_kernel,
          .warm_up_case =
              [](Case c) {
                const AttentionArgs args = dcp_args(c).fresh;
                return vary_scale(std::move(c), args.scale);
              },
          .single_request = [](const Case& c,
                               int64_t pick) { return single_request_of(c, dcp_args(c).fresh, pick); }};
}

}  // namespace attncheck
