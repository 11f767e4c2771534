#include "harness/ops/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "core/attention/request.h"
#include "core/limits.h"
#include "harness/generate/generator.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/state_verdict.h"
#include "reference/attention/attention.h"

namespace attncheck {
namespace {

AttentionArgs args_of(const Case& c) { return AttentionArgs::read(c.inputs, c.params); }

Settings settings() {
  return with_placement_settings(
      {Setting::choice("dtype", names_of(kInputTypes)),
       Setting::choice("kv_dtype", names_of(kInputTypes)),
       Setting::choice("out_dtype", names_of(kOutputTypes)),
       Setting::choice("index_dtype", names_of(kIndexTypes)),
       Setting::choice("mask_dtype", names_of(kMaskTypes)),
       Setting::opt_in(Setting::choice("sink_dtype", names_of(kOutputTypes)), "f32"),
       Setting::opt_in(Setting::choice("alibi_dtype", names_of(kOutputTypes)), "f32"),
       Setting::opt_in(Setting::flag("mixed_indices"), false),
       Setting::opt_in(Setting::flag("wide_descale"), false),
       Setting::opt_in(Setting::flag("negative_scale"), false),
       Setting::choice("form", kKeyFormNames),
       Setting::choice("layout", {"NHD", "HND"}),
       Setting::choice("family", kFamilyNames),
       Setting::integer("batch", 0, limits::kRequests),
       Setting::integer("lq", 0, limits::kTokens),
       Setting::integer("lk", 0, limits::kTokens),
       Setting::integer("kv_heads", 1, limits::kHeads),
       Setting::integer("group", 1, limits::kHeads),
       Setting::integer("head_dim", 1, limits::kHeadDim),
       Setting::integer("head_dim_v", 1, limits::kHeadDim),
       Setting::integer("page_size", 1, limits::kTokens),
       Setting::flag("causal"),
       Setting::integer("window_left", -1, 2 * limits::kPosition, int64_t{-1}),
       Setting::integer("window_right", -1, 2 * limits::kPosition, int64_t{-1}),
       Setting::real("softcap", 0, 1 << 20, 0.0),
       Setting::integer("num_splits", 0, INT32_MAX, int64_t{0}),
       Setting::choice("alibi", {"none", "head", "request"}, "none"),
       Setting::choice("descale", kScopeNames, "none"),
       Setting::flag("sinks"),
       Setting::flag("infinite_sinks"),
       Setting::flag("custom_mask"),
       Setting::flag("positions"),
       Setting::flag("custom_scale"),
       Setting::flag("unequal_head_dims"),
       Setting::flag("other_out_dtype"),
       Setting::flag("padding"),
       Setting::flag("shared_pages"),
       Setting::flag("lq_above_lk"),
       Setting::flag("empty_rows"),
       Setting::flag("many_tiles"),
       Setting::flag("long_context")},
      kCallsNames);
}

std::vector<Output> outputs(const Case& c, const Contract& contract) {
  return in_convention(args_of(c).outputs(), contract);
}

CaseInfo validate(const Case& c, const Contract& contract) {
  const AttentionArgs args = args_of(c);
  args.check_values();
  return attention_info(args, contract);
}

Tensors solve(const Case& c) { return reference::attend(reference::attention_problem(args_of(c))).named(); }

Tensors defined_outputs(const Case& c, const Contract& contract, const Tensors& actual) {
  return defined_state(args_of(c), contract, actual);
}

// A causal kernel may use the bias slope * r in place of -slope * (p - r), which adds slope * p to its LSE.
void add_alibi_offsets(reference::Expectation& expectation, const AttentionArgs& args, const Tensor& slopes) {
  const reference::State exact = {expectation.exact.out, expectation.exact.lse.clone()};
  const Tensor rounding = Tensor::zeros(DType::f64, {expectation.rows});
  for (const Request& request : requests_of(args)) {
    for (int64_t i = 0; i < request.queries * args.heads(); ++i) {
      const int64_t row = request.first_token * args.heads() + i;
      const double offset = slopes.real(request.index, i % args.heads()) *
                            static_cast<double>(request.query_position(i / args.heads()));
      exact.lse_row(row) += offset;
      rounding.write(rounding.at(row), 8 * reference::kEps * std::abs(offset));  // as for the LSE itself
    }
  }
  expectation.exact = exact;
  expectation.bound = [bound = expectation.bound, rounding](int64_t row) {
    reference::RowBound widened = bound(row);
    widened.lse += rounding.real(row);
    return widened;
  };
}

Verdict judge(const Case& c, const Contract& contract, const Tensors& actual) {
  const AttentionArgs args = args_of(c);
  return judge_attention(args, contract, contract.arithmetic_for(args.q.dtype, args.out_dtype), actual);
}

std::string unsupported(const Case& c, const Contract& contract) {
  const AttentionArgs args = args_of(c);
  const bool uses_positions = (args.causal && !args.custom_mask) || args.window_left >= 0 ||
                              args.window_right >= 0 || args.alibi_slopes;
  if (contract.conventions.causal != "top_left" || !uses_positions) return "";
  for (const Request& request : requests_of(args)) {
    if (request.queries > 0 && request.queries != request.keys) {
      return fmt::format(
          "the contract aligns queries top-left, which differs from bottom-right in request {}; give a "
          "custom_mask instead",
          request.index);
    }
  }
  return "";
}

}  // namespace

Verdict judge_attention(AttentionArgs args, const Contract& contract, const reference::Arithmetic& arithmetic,
                        const Tensors& actual, const reference::KeyFinder& find_key) {
  const auto factor = contract.arithmetic.alibi == "distance" ? reference::AlibiFactor::distance
                                                              : reference::AlibiFactor::position;
  const auto expect = [&] {
    return reference::expect(reference::attention_problem(args, factor, find_key), arithmetic);
  };
  reference::Expectation expectation = expect();
  if (args.sinks && !contract.conventions.sink_in_lse && actual.contains("lse")) {
    args.sinks.reset();
    replace_lse(expectation, expect());
  }
  const auto verdict = [&] {
    return judge_state(expectation, defined_state(args, contract, actual), contract, arithmetic.out);
  };
  if (args.alibi_slopes && args.causal && !args.custom_mask &&
      contract.conventions.alibi_lse == "key_position") {
    // FlashAttention 2 leaves its causal path when there is a window, and then has no offset.
    if (args.window_left >= 0) {
      if (Verdict plain = verdict(); !plain.failed()) return plain;
    }
    add_alibi_offsets(expectation, args, *args.alibi_slopes);
  }
  return verdict();
}

Tensors defined_state(const AttentionArgs& args, const Contract& contract, const Tensors& actual) {
  Tensors state = actual;
  std::erase_if(state, [](const auto& output) { return output.first != "out" && output.first != "lse"; });
  return leading_tokens(state, contract, args.cu_seqlens_q.integer(args.batch()));
}

void window_to_kernel(Case& call, Placement& /*placement*/, const Contract& contract) {
  auto& window = std::get<int64_t>(call.params.at("window_left"));
  if (contract.conventions.window == "count" && window >= 0 && window < INT64_MAX) ++window;
}

Case vary_scale(Case c, double scale) {
  c.params["scale"] = scale * 0.625;
  return c;
}

// Where lengths decide which keys are seen, others could bring unused ones into sight.
Case vary_lengths(Case c, const AttentionArgs& args) {
  const Paging& paging = args.paging;
  if (paging.form == KeyForm::ragged || args.custom_mask || args.positions || args.window_left >= 0) return c;
  const Tensor lengths = c.inputs[paging.form == KeyForm::csr ? "kv_last_page_len" : "seq_lens"] =
      paging.lengths.clone();
  for (const Request& request : requests_of(args)) {
    const int64_t spare = std::max<int64_t>(request.keys - request.queries, 0);
    const int64_t length = lengths.integer(request.index);
    lengths.write(lengths.at(request.index), static_cast<double>(length - std::min(length / 2, spare)));
  }
  return c;
}

std::optional<SingleRequest> single_request_of(const Case& c, const AttentionArgs& args, int64_t pick) {
  std::vector<Request> requests = requests_of(args);
  std::erase_if(requests, [](const Request& request) { return request.queries == 0; });
  if (args.batch() < 2 || requests.empty()) return std::nullopt;
  const Request& request = requests[pick % std::ssize(requests)];
  return SingleRequest{select_requests(c, args, {request.index}), request.first_token};
}

AnySpec generate_path(Path path, Draw& draw, const DrawContext& context) {
  const AttentionSpec spec = AttentionSpec::draw(draw, context, path);
  return draw.conflict().empty() ? any_spec(spec) : AnySpec{};
}

Operation attention_operation() {
  return {
      .name = "attention",
      .schema = {.settings = settings(),
                 .inputs = kAttentionInputs,
                 .optional_outputs = {"lse"},
                 .fields = {"query",
                            "kv",
                            "weights",
                            "weight_scale",
                            "partials",
                            "alibi",
                            "merges",
                            "truncated",
                            "exp_error",
                            "tanh_error",
                            "accumulator_bits",
                            "accumulator_span",
                            "flushes_subnormals",
                            "lse_base",
                            "lse_layout",
                            "empty_lse",
                            "sink_in_lse",
                            "alibi_lse",
                            "window",
                            "causal"}},
      .outputs = outputs,
      .validate = validate,
      .reference = solve,
      .judge = judge,
      .generator = generator_of<AttentionSpec>,
      .defined_outputs = defined_outputs,
      .unsupported = unsupported,
      .to_kernel = window_to_kernel,
      .warm_up_case =
          [](Case c) {
            const AttentionArgs args = args_of(c);
            return vary_lengths(vary_scale(std::move(c), args.scale), args);
          },
      .single_request = [](const Case& c, int64_t pick) { return single_request_of(c, args_of(c), pick); }};
}

}  // namespace attncheck
