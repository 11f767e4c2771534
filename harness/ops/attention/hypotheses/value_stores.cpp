// Where each operation that yields an attention state keeps its values.
#include "core/attention/cascade_attention.h"
#include "harness/ops/attention/hypotheses/hypotheses.h"
#include "harness/ops/attention/hypotheses/weight_probe.h"
#include "reference/attention/dcp_attention.h"
#include "reference/attention/merge_states.h"
#include "reference/mla/mla.h"

namespace attncheck {
namespace {

ValueStore paged_store(const AttentionArgs& args, reference::Problem problem, bool is_apart) {
  ValueStore store{std::move(problem), {args.v}, {}, args.paging.page_size, is_apart};
  for (const Request& request : requests_of(args)) {
    auto& places = store.requests.emplace_back();
    for (int64_t j = 0; j < request.keys; ++j) {
      const Slot slot = args.paging.locate(request.index, j);
      places.push_back({0, slot.page, slot.offset});
    }
  }
  return store;
}

ValueStore attention_store(const AttentionArgs& args) {
  // A wrong scale of K would read as a wrong key, so with scales the probe only counts.
  if (args.caches) args.caches->v.scales->given.fill(1);
  return paged_store(args, reference::attention_problem(args), /*is_apart=*/!args.caches);
}

ValueStore sharded_store(const Case& c) {
  const auto args = DcpArgs::read(c.inputs, c.params);
  const AttentionArgs whole = args.whole();
  ValueStore store{reference::attention_problem(whole, {}, reference::key_finder(args)),
                   args.v_shards,
                   {},
                   args.page_size(),
                   /*is_apart=*/true};
  store.tensors.push_back(args.fresh.v);  // the last pass
  for (const Request& request : requests_of(whole)) {
    auto& places = store.requests.emplace_back();
    for (int64_t j = 0; j < request.keys; ++j) {
      const KeyPlace place = args.locate(request.index, j);
      places.push_back({static_cast<size_t>(place.pass), place.slot.page, place.slot.offset});
    }
  }
  return store;
}

// The projection is made to copy a latent's first channels into each head's value.
ValueStore projected_store(const Case& c) {
  const auto args = MlaArgs::read_prefill(c.inputs, c.params);
  const int64_t width = std::min(args.latent_dim(), args.head_dim_v());
  const Tensor& projection = *args.kv_b_proj;
  projection.fill(0);
  for (int64_t head = 0; head < args.attention.heads(); ++head) {
    const int64_t first = head * (args.nope_dim() + args.head_dim_v()) + args.nope_dim();
    for (int64_t i = 0; i < width; ++i) projection.write(projection.at(first + i, i), 1);
  }
  ValueStore store =
      paged_store(args.attention, reference::mla_prefill_problem(args, {}), /*is_apart=*/false);
  store.tensors[0] = store.tensors[0].slice(3, 0, width);
  return store;
}

ValueStore latent_store(const Case& c) {
  const auto args = MlaArgs::read_decode(c.inputs, c.params);
  return paged_store(args.attention, reference::mla_decode_problem(args), /*is_apart=*/false);
}

// Each token is a request, whose keys are the states.
ValueStore merged_store(const Case& c) {
  const auto args = MergeStatesArgs::read(c.inputs, c.params);
  ValueStore store{reference::merge_states_problem(args), {args.outs}};
  for (int64_t token = 0; token < args.tokens(); ++token) {
    auto& places = store.requests.emplace_back();
    for (int64_t state = 0; state < args.states(); ++state) places.push_back({0, state, token});
  }
  return store;
}

}  // namespace

void attention_probes(HypothesisTester& tester) {
  const auto args = AttentionArgs::read(tester.c().inputs, tester.c().params);
  const KvForm form = args.kv_form();
  // A probe writes rows of V, and reads weights from the output.
  if (form.has_stripes() || form.format == KvFormat::nvfp4 || is_fp8(args.out_dtype)) return tester.abstain();
  probe_keys(tester, [](const Case& c) { return attention_store(AttentionArgs::read(c.inputs, c.params)); });
}

void cascade_attention_probes(HypothesisTester& tester) {
  probe_keys(tester,
             [](const Case& c) { return attention_store(CascadeArgs::read(c.inputs, c.params).whole); });
}

void dcp_attention_probes(HypothesisTester& tester) { probe_keys(tester, sharded_store); }

void merge_states_probes(HypothesisTester& tester) { probe_keys(tester, merged_store); }

void mla_probes(HypothesisTester& tester) {
  probe_keys(tester, tester.c().inputs.contains("kv_b_proj") ? projected_store : latent_store);
}

}  // namespace attncheck
