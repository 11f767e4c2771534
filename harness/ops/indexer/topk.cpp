#include "harness/ops/indexer/topk.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/limits.h"
#include "harness/ops/indexer/choice_verdict.h"
#include "harness/ops/indexer/topk_spec.h"
#include "reference/indexer/topk.h"

namespace attncheck {
namespace {

TopkArgs topk_args(const Case& c) { return TopkArgs::read(c.inputs, c.params); }

CaseInfo validate_topk(const Case& c, const Contract& /*contract*/) {
  const TopkArgs a = topk_args(c);
  a.check_values();
  const std::string& transform = kTransformNames[a.offsets ? 1 : a.page_table ? 2 : 0];
  SettingValues setting_values{
      {"k", a.k}, {"tokens", a.tokens()}, {"starts", a.starts.has_value()}, {"transform", transform}};
  for (const auto& [name, tensor] : c.inputs) {
    if (name != "logits") setting_values.emplace_back("index_dtype", name_of(tensor.dtype));
  }
  int64_t shortest = INT64_MAX;
  int64_t longest = 0;
  bool infinite = false;
  for (int64_t row = 0; row < a.tokens(); ++row) {
    const int64_t length = a.lengths.integer(row);
    setting_values.emplace_back("length", length);
    shortest = std::min(shortest, length);
    longest = std::max(longest, length);
    infinite = infinite || !a.is_finite(row);
  }
  setting_values.insert(setting_values.end(),
                        {{"long_rows", longest > kLongRow}, {"infinite_scores", infinite}});
  return {.params = a.params,
          .outputs = a.outputs(),
          .setting_values = setting_values,
          .row_tensors = {"logits"},
          .summary = fmt::format("k {}; {} of {}{}{}{}", a.k, count_of(a.tokens(), "row"),
                                 shortest < longest ? fmt::format("{} to ", shortest) : "",
                                 count_of(longest, "score"), a.starts ? "; starts" : "",
                                 transform == "none" ? "" : "; " + transform),
          .scores = infinite ? Names{"logits"} : Names{}};
}

// The same shapes with rows half as long, which leaves a kernel that keeps counts between calls with others.
Case warm_up_case(Case c) {
  const Tensor lengths = c.inputs["lengths"] = c.inputs.at("lengths").clone();
  for (int64_t row = 0; row < lengths.numel(); ++row)
    lengths.write(lengths.at(row), std::floor(lengths.real(row) / 2));
  return c;
}

std::optional<SingleRequest> single_request(const Case& c, int64_t pick) {
  const TopkArgs a = topk_args(c);
  if (a.tokens() < 2) return std::nullopt;
  const int64_t row = pick % a.tokens();
  if (a.page_table && a.request_of(row) == a.page_table->shape[0]) return std::nullopt;
  Case alone{c.op, c.params, c.inputs, {}, {}, {}, {}, {}};
  for (auto& [name, tensor] : alone.inputs) {
    const int64_t first = name == "page_table" ? a.request_of(row) : row;
    tensor =
        name == "cu_seqlens_q" ? Tensor::of(tensor.dtype, {0, 1}) : tensor.slice(0, first, first + 1).clone();
  }
  return SingleRequest{alone, row};
}

}  // namespace

Operation topk_operation() {
  return {.name = "topk",
          .schema = {.settings = with_placement_settings(
                         {Setting::integer("k", 1, limits::kRequests),
                          Setting::integer("tokens", 0, limits::kTokens),
                          Setting::integer("length", 0, limits::kTokens), Setting::flag("long_rows"),
                          Setting::flag("starts"), Setting::choice("transform", kTransformNames, "none"),
                          Setting::choice("index_dtype", names_of(kIndexTypes)),
                          Setting::choice("family", kScoresNames), Setting::flag("infinite_scores")},
                         kCallsNames),
                     .inputs = {"logits", "page_table"}},
          .outputs = [](const Case& c, const Contract& /*contract*/) { return topk_args(c).outputs(); },
          .validate = validate_topk,
          .reference = [](const Case& c) { return Tensors{{"indices", reference::topk(topk_args(c))}}; },
          .judge =
              [](const Case& c, const Contract& /*contract*/, const Tensors& actual) {
                return judge_choice(topk_args(c), nullptr, actual.at("indices"));
              },
          .generator = draw_topk,
          .warm_up_case = warm_up_case,
          .single_request = single_request};
}

}  // namespace attncheck
