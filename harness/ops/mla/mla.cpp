// mla_decode and mla_prefill.
#include "harness/ops/mla/mla.h"

#include <algorithm>

#include "core/limits.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/hypotheses/hypotheses.h"
#include "harness/ops/attention/state_verdict.h"
#include "harness/ops/attention/unseen_keys.h"
#include "harness/ops/define.h"
#include "harness/ops/mla/mla_spec.h"
#include "reference/mla/mla.h"

namespace attncheck {
namespace {

struct MlaDecodeArgs : MlaArgs {
  static MlaDecodeArgs read(const Tensors& inputs, const Params& params) {
    return {read_decode(inputs, params)};
  }
};

struct MlaPrefillArgs : MlaArgs {
  static MlaPrefillArgs read(const Tensors& inputs, const Params& params) {
    return {read_prefill(inputs, params)};
  }
};

// The attention that the case amounts to. Only its shapes mean anything.
AttentionArgs as_attention(const MlaArgs& args) {
  AttentionArgs a = args.attention;
  a.q.shape[2] = args.nope_dim() + args.rope_dim();
  a.v.shape[3] = args.head_dim_v();
  if (args.kv_b_proj) a.k.shape[2] = a.heads();
  return a;
}

reference::Problem problem_of(const MlaArgs& args, const std::optional<reference::Arithmetic>& arithmetic) {
  return args.kv_b_proj ? reference::mla_prefill_problem(args, arithmetic)
                        : reference::mla_decode_problem(args);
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

// The settings of both operations, with those of attention that are named in `more`.
template <class Spec, class Args>
SettingRows<Spec, Args> dense_settings(Names more) {
  more.insert(more.end(),
              {"kv_dtype", "form", "descale", "wide_descale", "batch", "lq", "lk", "causal", "padding",
               "shared_pages", "lq_above_lk", "empty_rows", "many_tiles", "long_context"});
  SettingRows<Spec, Args> rows;
  rows.add_part(latent_settings(more), &Spec::attention, as_attention);
  rows.set_choices("form", {"block_table", "csr"});
  rows.set_choices("descale", {"none", "tensor"});
  add_entry_settings(rows, [](const Args& a) { return a.attention.heads(); }, &Args::latent_dim);
  return rows;
}

struct MlaDecodeSpec : MlaSpec {
  static SettingRows<MlaDecodeSpec, MlaDecodeArgs> settings() {
    auto rows = dense_settings<MlaDecodeSpec, MlaDecodeArgs>({"custom_mask", "mask_dtype", "num_splits"});
    rows.add(Setting::flag("split_q")).read([](const MlaArgs& a) { return a.q_rope.has_value(); }).shown();
    rows.add(Setting::flag("v_descale")).input().shown();
    rows.add(Setting::opt_in(Setting::integer("window_left", -1, 2 * limits::kPosition, -1), int64_t{-1}))
        .classes({size_classes::kKeyTile})
        .read([](const MlaArgs& a) { return a.attention.window_left; })
        .shown();
    return rows;
  }

  static MlaDecodeSpec draw(Draw& d, const DrawContext& context) { return {draw_decode(d, context)}; }
};

struct MlaPrefillSpec : MlaSpec {
  static SettingRows<MlaPrefillSpec, MlaPrefillArgs> settings() {
    auto rows = dense_settings<MlaPrefillSpec, MlaPrefillArgs>({"head_dim_v"});
    rows.set_choices("dtype", names_of(kOutputTypes));
    rows.add(Setting::integer("nope_dim", 1, limits::kHeadDim / 2)).read(&MlaArgs::nope_dim);
    rows.add(Setting::integer("chunk_tokens", 0, INT32_MAX, 0)).read(&MlaArgs::chunk_tokens).shown();
    return rows;
  }

  static MlaPrefillSpec draw(Draw& d, const DrawContext& context) { return {draw_prefill(d, context)}; }
};

}  // namespace

Case select_mla_requests(const Case& c, const std::vector<int64_t>& indices) {
  const auto read = c.op == "mla_prefill" ? MlaArgs::read_prefill : MlaArgs::read_decode;
  return select_requests(c, read(c.inputs, c.params).attention, indices);
}

// All that the two operations share.
struct DenseMlaOp {
  static CaseInfo describe(const MlaArgs& a, const Contract& /*contract*/) {
    CaseInfo info = describe_attention(as_attention(a));
    info.summary += fmt::format("; entries of {}+{}", a.latent_dim(), a.rope_dim());
    info.caches = {"kv_cache"};
    info.row_tensors = {"kv_cache", "out", a.attention.q.name};
    if (a.q_rope && a.rope_dim() > 0) info.row_tensors.emplace_back("q_rope");
    if (a.kv_b_proj) info.row_tensors.emplace_back("kv_b_proj");
    info.far = {a.q_rope ? Names{"q_nope", "q_rope"} : Names{"q"}, info.caches, {"out"}, info.caches};
    return info;
  }

  static Tensors solve(const MlaArgs& a) { return reference::attend(problem_of(a, {})).named(); }

  static Tensors defined_outputs(const MlaArgs& a, const Contract& contract, const Tensors& actual) {
    return defined_state(a.attention, contract, actual);
  }

  static Verdict judge(const MlaArgs& a, const Contract& contract, const Tensors& actual) {
    const reference::Arithmetic arithmetic = arithmetic_of(a, contract);
    return judge_state(reference::expect(problem_of(a, arithmetic), arithmetic),
                       defined_outputs(a, contract, actual), contract, arithmetic.out);
  }

  static std::vector<ExcessPoison> excess_poison(const MlaArgs& a, const Contract& contract) {
    return poisoned_live_keys(a.attention, contract);
  }

  static Case warm_up_case(Case c, const MlaArgs& a) {
    return vary_lengths(vary_scale(std::move(c), a.attention.scale), a.attention);
  }

  static std::optional<SingleRequest> single_request(const Case& c, const MlaArgs& a, int64_t pick) {
    return single_request_of(c, a.attention, pick);
  }

  static Chunks chunks(const Case& c, const MlaArgs& a, int64_t seed) {
    return request_chunks(c, a.attention, seed);
  }

  static constexpr auto hypotheses = mla_hypotheses;
  static constexpr auto probes = mla_probes;
};

struct MlaDecodeOp : DenseMlaOp {
  static constexpr auto kName = "mla_decode";
  using Args = MlaDecodeArgs;
  using Spec = MlaDecodeSpec;

  static Contract::Schema schema() {
    return {.inputs = kMlaDecodeInputs, .optional_outputs = {"lse"}, .fields = softmax_fields({"empty_lse"})};
  }
};

struct MlaPrefillOp : DenseMlaOp {
  static constexpr auto kName = "mla_prefill";
  using Args = MlaPrefillArgs;
  using Spec = MlaPrefillSpec;

  static Contract::Schema schema() {
    return {.inputs = kMlaPrefillInputs,
            .optional_outputs = {"lse"},
            .fields = softmax_fields({"empty_lse", "states"})};
  }
};

template Operation define_operation<MlaDecodeOp>();
template Operation define_operation<MlaPrefillOp>();

}  // namespace attncheck
