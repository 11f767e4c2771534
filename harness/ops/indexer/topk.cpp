#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/ops/chunks.h"
#include "harness/ops/define.h"
#include "harness/ops/indexer/choice_verdict.h"
#include "harness/ops/indexer/non_finite_scores.h"
#include "harness/ops/indexer/topk_hypotheses.h"
#include "harness/ops/indexer/topk_spec.h"
#include "reference/indexer/topk.h"

namespace attncheck {

struct TopkOp {
  static constexpr auto kName = "topk";
  using Args = TopkArgs;
  using Spec = TopkSpec;

  static Contract::Schema schema() { return {.inputs = {"logits", "page_table"}, .fields = {"open_group"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    const std::vector<int64_t> lengths = integers_of(a.lengths);
    const auto [shortest, longest] =
        lengths.empty() ? std::ranges::minmax_result<int64_t>{} : std::ranges::minmax(lengths);
    return {.summary = fmt::format("k {}; {} of {}{}", a.k, count_of(a.tokens(), "row"),
                                   shortest < longest ? fmt::format("{} to ", shortest) : "",
                                   count_of(longest, "score")),
            .row_tensors = {"logits"},
            .far = {{"logits"}, {"indices"}}};
  }

  static void amend(CaseInfo& info) {
    if (std::ranges::count(info.setting_values, SettingValues::value_type{"infinite_scores", true}) > 0)
      info.scores = {"logits"};
  }

  static Tensors solve(const Args& a) { return {{"indices", reference::topk(a)}}; }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    return judge_choice(a, nullptr, actual.at("indices"), contract.conventions.open_group);
  }

  // The same shapes with rows half as long, which leaves a kernel that keeps counts between calls with
  // others.
  static Case warm_up_case(Case c, const Args& a) {
    const Tensor lengths = c.inputs["lengths"] = a.lengths.clone();
    for (int64_t row = 0; row < lengths.numel(); ++row)
      lengths.write(lengths.at(row), std::floor(lengths.real(row) / 2));
    return c;
  }

  static std::optional<SingleRequest> single_request(const Case& c, const Args& a, int64_t pick) {
    if (a.tokens() < 2) return std::nullopt;
    const int64_t row = pick % a.tokens();
    if (a.page_table && a.request_of(row) == a.page_table->shape[0]) return std::nullopt;
    Case alone{c.op, c.params, c.inputs, {}, {}, {}, {}, {}};
    for (auto& [name, tensor] : alone.inputs) {
      const int64_t first = name == "page_table" ? a.request_of(row) : row;
      tensor = name == "cu_seqlens_q" ? Tensor::of(tensor.dtype, {0, 1})
                                      : tensor.slice(0, first, first + 1).clone();
    }
    return SingleRequest{alone, row};
  }

  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    return row_chunks(c, a.tokens(), {"logits", "lengths", "starts", "offsets", "positions"}, seed);
  }

  using NonFinite = NonFiniteTopk;
  static constexpr auto hypotheses = topk_hypotheses;
};

template Operation define_operation<TopkOp>();

}  // namespace attncheck
