#include "reference/attention/dcp_attention.h"

#include <utility>

#include "core/error.h"
#include "core/limits.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/hypotheses/hypotheses.h"
#include "harness/ops/attention/unseen_keys.h"
#include "harness/ops/define.h"
#include "reference/attention/attention.h"
#include "reference/attention/state.h"

namespace attncheck {
namespace {

// Rank 0 holds a part of every page that is in use, so its pages stand for those of all ranks.
AttentionArgs first_rank(const DcpArgs& args) {
  AttentionArgs rank = args.fresh;
  rank.paging = args.context;
  rank.paging.page_size = args.page_size();
  rank.paging.lengths = reference::local_lens(args).select(0, 0);
  return rank;
}

struct DcpSpec : AttentionSpec {
  static SettingRows<DcpSpec, DcpArgs> settings() {
    SettingRows<DcpSpec, DcpArgs> rows;
    rows.add_part(path_settings({"window_left", "alibi", "alibi_dtype"}), std::identity{}, &DcpArgs::whole);
    rows.add_part(settings_of<AttentionSpec>().only({"page_size", "shared_pages"}), std::identity{},
                  first_rank);
    rows.add(Setting::integer("ranks", 1, kMostRanks)).classes({2, 3, 5}).read(&DcpArgs::ranks);
    rows.add(Setting::integer("interleave", 1, limits::kTokens)).read(&DcpArgs::interleave);
    return rows;
  }

  static DcpSpec draw(Draw& d, const DrawContext& context) {
    return {AttentionSpec::draw(d, context, Path::dcp)};
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a spec is used only by its own type
  Case build(const Contract& contract) const {
    return as_dcp(*this, AttentionSpec::build(contract), contract);
  }
};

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
  for (const auto& [name, source] : {std::pair{std::string("k"), plain.k}, {"v", plain.v}}) {
    const int64_t width = source.shape[3];
    const Tensor shards = c.inputs[name + "_cache"] = spec.placement.poisoned(
        name + "_cache", source.dtype, {spec.ranks, source.shape[0], spec.page_size, spec.kv_heads, width},
        contract);
    c.inputs[name] =
        spec.placement.poisoned(name, source.dtype, {plain.tokens(), spec.kv_heads, width}, contract);
    deal(spec, plain, source, shards, c.inputs[name]);
  }
  const Tensor table = c.inputs["block_table"] = plain.paging.table.clone();
  std::vector<int64_t> contexts;
  for (const RequestSpec& request : spec.requests) {
    const Tensor row = table.select(0, std::ssize(contexts));
    contexts.push_back(request.keys - request.queries);
    row.slice(0, ceil_div(contexts.back(), spec.page_keys()), row.shape[0])
        .fill(poison_value(table.dtype, spec.placement.poison_for("block_table", contract)));
  }
  c.op = "dcp_attention";
  c.inputs.erase("seq_lens");
  c.inputs["context_lens"] = Tensor::of(plain.paging.lengths.dtype, contexts);
  drop_other_params(c.params, contract);
  c.params["interleave"] = spec.interleave;
  return c;
}

struct DcpAttentionOp {
  static constexpr auto kName = "dcp_attention";
  using Args = DcpArgs;
  using Spec = DcpSpec;

  static Contract::Schema schema() {
    return {.inputs = kDcpInputs,
            .optional_outputs = {"lse"},
            .fields = softmax_fields({"alibi", "tanh_error", "sink_in_lse", "window", "states"})};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    const AttentionArgs whole = a.whole();
    CaseInfo info = describe_attention(first_rank(a), requests_of(whole));
    info.summary += fmt::format("; {}; interleave {}", count_of(a.ranks(), "rank"), a.interleave);
    info.row_tensors = {"q", "k", "v", "k_cache", "v_cache", "out"};
    info.sharded_caches = std::exchange(info.caches, {});
    info.far = {{"q"}, {"k_cache", "v_cache"}, {"out"}, {"k", "v"}};
    return info;
  }

  static Tensors solve(const Args& a) {
    Tensors outputs =
        reference::attend(reference::attention_problem(a.whole(), {}, reference::key_finder(a))).named();
    outputs["local_lens"] = reference::local_lens(a);
    return outputs;
  }

  // Engines store a rank's state, store it again once it is weighted, and add the N of them up in the same
  // format: N + 1 roundings. That merge is followed by the one with the new tokens.
  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    Verdict lengths = judge_exact({{"local_lens", reference::local_lens(a)}}, actual);
    if (lengths.failed()) return lengths;
    const auto arithmetic = path_arithmetic(a.fresh, contract, /*merges=*/2, /*stores=*/a.ranks() + 1);
    return judge_attention(a.whole(), contract, arithmetic, actual, reference::key_finder(a));
  }

  static Tensors defined_outputs(const Args& a, const Contract& contract, const Tensors& actual) {
    return defined_state(a.fresh, contract, actual);
  }

  static std::vector<ExcessPoison> excess_poison(const Args& a, const Contract& contract) {
    return poisoned_live_keys(a.whole(), contract, a.ranks() * a.page_size(), reference::key_finder(a));
  }

  static Case warm_up_case(Case c, const Args& a) { return vary_scale(std::move(c), a.fresh.scale); }

  static std::optional<SingleRequest> single_request(const Case& c, const Args& a, int64_t pick) {
    return single_request_of(c, a.fresh, pick);
  }

  static constexpr auto to_kernel = window_to_kernel;
  static constexpr auto hypotheses = dcp_attention_hypotheses;
  static constexpr auto probes = dcp_attention_probes;
};

template Operation define_operation<DcpAttentionOp>();

}  // namespace attncheck
