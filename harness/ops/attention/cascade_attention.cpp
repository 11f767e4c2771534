#include "core/attention/cascade_attention.h"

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

struct CascadeSpec : AttentionSpec {
  static SettingRows<CascadeSpec, CascadeArgs> settings() {
    SettingRows<CascadeSpec, CascadeArgs> rows;
    rows.add_part(path_settings({"layout", "page_size", "num_splits", "descale", "wide_descale"}),
                  std::identity{}, &CascadeArgs::whole);
    rows.set_choices("descale", {"none", "tensor", "head"});
    rows.add(Setting::integer("common_prefix_len", 1, limits::kTokens))
        .read(&CascadeArgs::common_prefix_len)
        .shown();
    return rows;
  }

  static CascadeSpec draw(Draw& d, const DrawContext& context) {
    return {AttentionSpec::draw(d, context, Path::cascade)};
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): a spec is used only by its own type
  Case build(const Contract& contract) const {
    return as_cascade(*this, AttentionSpec::build(contract), contract);
  }
};

}  // namespace

Case as_cascade(const AttentionSpec& spec, Case c, const Contract& contract) {
  c.op = "cascade_attention";
  drop_other_params(c.params, contract);
  c.params["common_prefix_len"] = spec.shared_keys();
  return c;
}

struct CascadeAttentionOp {
  static constexpr auto kName = "cascade_attention";
  using Args = CascadeArgs;
  using Spec = CascadeSpec;

  static Contract::Schema schema() {
    return {.inputs = kCascadeInputs,
            .optional_outputs = {"lse"},
            .fields = softmax_fields({"tanh_error", "sink_in_lse", "states"})};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return describe_attention(a.whole);
  }

  static Tensors solve(const Args& a) {
    return reference::attend(reference::attention_problem(a.whole)).named();
  }

  // The state of each pass is stored once, and the two are merged.
  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    return judge_attention(a.whole, contract, path_arithmetic(a.whole, contract, /*merges=*/1, /*stores=*/1),
                           actual);
  }

  static Tensors defined_outputs(const Args& a, const Contract& contract, const Tensors& actual) {
    return defined_state(a.whole, contract, actual);
  }

  static std::vector<ExcessPoison> excess_poison(const Args& a, const Contract& contract) {
    return poisoned_live_keys(a.whole, contract);
  }

  static Case warm_up_case(Case c, const Args& a) { return vary_scale(std::move(c), a.whole.scale); }

  static std::optional<SingleRequest> single_request(const Case& c, const Args& a, int64_t pick) {
    return single_request_of(c, a.whole, pick);
  }

  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    return request_chunks(c, a.whole, seed);
  }

  static constexpr auto hypotheses = cascade_attention_hypotheses;
  static constexpr auto probes = cascade_attention_probes;
};

template Operation define_operation<CascadeAttentionOp>();

}  // namespace attncheck
