#include "harness/ops/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "core/attention/request.h"
#include "core/error.h"
#include "harness/ops/attention/alibi_forms.h"
#include "harness/ops/attention/attention_spec.h"
#include "harness/ops/attention/dense_draw.h"
#include "harness/ops/attention/hypotheses/hypotheses.h"
#include "harness/ops/attention/state_verdict.h"
#include "harness/ops/attention/unseen_keys.h"
#include "harness/ops/define.h"

namespace attncheck {
namespace {

std::string summary_of_requests(const std::vector<Request>& requests, bool is_dense) {
  constexpr size_t kShown = 5;
  if (requests.empty()) return "no requests";
  if (requests.size() == 1 || is_dense) {
    return fmt::format("{}: {}, {}", is_dense ? fmt::format("a batch of {}", requests.size()) : "1 request",
                       count_of(requests[0].queries, "query", "queries"), count_of(requests[0].keys, "key"));
  }
  Names sizes;
  for (size_t b = 0; b < std::min(kShown, requests.size()); ++b)
    sizes.push_back(fmt::format("({}, {})", requests[b].queries, requests[b].keys));
  return fmt::format("{} requests, as (queries, keys): {}{}", requests.size(), join(sizes, " "),
                     requests.size() > kShown ? " ..." : "");
}

std::string cache_types(const AttentionArgs& a) {
  const KvForm form = a.kv_form();
  if (form.format == KvFormat::q8_0) return ", scales " + name_of(a.caches->k.scales->given.dtype);
  return a.k.dtype == a.q.dtype || form.format == KvFormat::nvfp4 ? "" : ", KV " + name_of(a.k.dtype);
}

double largest_descale(const AttentionArgs& args) {
  double most = 1;
  for (const Request& request : requests_of(args)) {
    for (int64_t head = 0; request.queries > 0 && head < args.kv_heads(); ++head) {
      for (const auto* descale : {&args.k_descale, &args.v_descale}) {
        if (*descale) most = std::max(most, std::abs((*descale)->real(request.index, head)));
      }
    }
  }
  return most;
}

}  // namespace

reference::Arithmetic attention_arithmetic(const AttentionArgs& args, const Contract& contract) {
  reference::Arithmetic arithmetic = contract.arithmetic_for(args.q.dtype, args.out_dtype);
  if (is_fp8(args.out_dtype)) {  // which says nothing of the weights
    const reference::Rounding out = arithmetic.out;
    arithmetic = contract.arithmetic_for(args.q.dtype, default_out_dtype(args.q.dtype));
    arithmetic.out = out;
  }
  // A code times its scale may be rounded before the descale is applied.
  if (args.kv_form().has_scales()) arithmetic.kv.absolute *= largest_descale(args);
  return arithmetic;
}

bool has_custom_scale(const AttentionArgs& args) {
  return std::abs(args.scale * std::sqrt(static_cast<double>(args.head_dim())) - 1) > 1e-6;
}

CaseInfo describe_attention(const AttentionArgs& args) { return describe_attention(args, requests_of(args)); }

CaseInfo describe_attention(const AttentionArgs& args, const std::vector<Request>& requests) {
  const AttentionArgs& a = args;
  const bool paged = a.paging.form != KeyForm::ragged;
  Names parts{summary_of_requests(requests, a.axes.is_dense())};
  parts.push_back(paged ? fmt::format("{}page {}{}", a.paging.form == KeyForm::csr ? "CSR, " : "",
                                      a.paging.page_size, a.heads_first ? ", HND" : "")
                  : a.axes.is_dense() ? "dense"
                                      : "ragged");
  parts.push_back(fmt::format("{} of {}{}{}", count_of(a.heads(), "head"), a.head_dim(),
                              a.head_dim() == a.head_dim_v() ? "" : fmt::format("/{}", a.head_dim_v()),
                              a.group() == 1 ? "" : " on " + count_of(a.kv_heads(), "KV head")));
  parts.push_back(name_of(a.q.dtype) + cache_types(a) +
                  (a.out_dtype == a.q.dtype ? "" : ", out " + name_of(a.out_dtype)));
  if (has_custom_scale(a)) parts.push_back(fmt::format("scale {:.4g}", a.scale));
  Names keys{a.k.name, a.v.name};
  Names permutable{"lse"};
  for (const char* scales : {"k_scale_cache", "v_scale_cache"}) {
    if (a.kv_form().has_scales()) keys.emplace_back(scales);
    if (a.kv_form().format == KvFormat::token)
      permutable.emplace_back(scales);  // vLLM keeps them among the codes
  }
  return {.params = a.params,
          .summary = join(parts, "; "),
          .row_tensors = {"q", a.k.name, a.v.name, "out"},
          .caches = paged ? keys : Names{},
          .tables = paged ? Names{a.paging.table.name} : Names{},
          .permutable = permutable,
          .far = {{"q"}, keys, {"out"}, keys}};
}

Names softmax_fields(const Names& more) {
  Names fields{"query",
               "kv",
               "weights",
               "weight_scale",
               "partials",
               "merges",
               "truncated",
               "exp_error",
               "value_accumulator",
               "accumulator_bits",
               "accumulator_span",
               "accumulator_block",
               "flushes_subnormals",
               "lse_base",
               "lse_layout",
               "poisoned_keys"};
  fields.insert(fields.end(), more.begin(), more.end());
  return fields;
}

Verdict judge_attention(AttentionArgs args, const Contract& contract, const reference::Arithmetic& arithmetic,
                        const Tensors& actual, const reference::KeyFinder& find_key) {
  const auto expect = [&] {
    return reference::expect(reference::attention_problem(args, contract.arithmetic.alibi, find_key,
                                                          contract.arithmetic.v_scale_on_weights),
                             arithmetic);
  };
  reference::Expectation expectation = expect();
  if (args.sinks && !contract.conventions.sink_in_lse && actual.contains("lse")) {
    args.sinks.reset();
    replace_lse(expectation, expect());
  }
  const auto verdict = [&] {
    return judge_state(expectation, defined_state(args, contract, actual), contract, arithmetic.out);
  };
  if (const AlibiLse form = contract.conventions.alibi_lse; offsets_lse(args, form)) {
    // FlashAttention 2 leaves its causal path when there is a window, and then has no offset.
    if (form == AlibiLse::key_position && args.window_left >= 0) {
      if (Verdict plain = verdict(); !plain.failed()) return plain;
    }
    add_alibi_offsets(expectation, args, form);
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
  if (contract.conventions.window == WindowSize::count && window >= 0 && window < INT64_MAX) ++window;
}

Case vary_scale(Case c, double scale) {
  c.params["scale"] = scale * 0.625;
  return c;
}

// Where lengths decide which keys are seen, others could bring unused ones into sight.
Case vary_lengths(Case c, const AttentionArgs& args) {
  const Paging& paging = args.paging;
  if (paging.form == KeyForm::ragged || args.custom_mask || args.bias || args.positions ||
      args.window_left >= 0 || args.top_left || args.chosen || args.chunk > 0 || args.spans)
    return c;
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

struct PlainSpec : AttentionSpec {
  static PlainSpec draw(Draw& d, const DrawContext& context) {
    return {with_mask_stride(with_dense_forms(AttentionSpec::draw(d, context), d), d)};
  }
};

struct AttentionOp {
  static constexpr auto kName = "attention";
  using Args = AttentionArgs;
  using Spec = PlainSpec;

  static Contract::Schema schema() {
    return {.inputs = kAttentionInputs,
            .optional_outputs = {"lse"},
            .fields = softmax_fields({"alibi", "tanh_error", "empty_lse", "no_keys_lse", "sink_in_lse",
                                      "alibi_lse", "window", "causal", "v_scale_on_weights"})};
  }

  static CaseInfo describe(const Args& args, const Contract& contract) {
    CaseInfo info = describe_attention(args);
    // Under stripes, a cache's last axis is no row of a head. It is aligned only if its size allows that.
    if (!args.kv_form().has_stripes()) return info;
    for (const KvCache* cache : {&args.caches->k, &args.caches->v}) {
      const Tensor& codes = cache->codes.given;
      if (codes.shape.back() % contract.alignment != 0) std::erase(info.row_tensors, codes.name);
    }
    return info;
  }

  static Tensors solve(const Args& args) {
    return reference::attend(reference::attention_problem(args)).named();
  }

  static Verdict judge(const Args& args, const Contract& contract, const Tensors& actual) {
    const reference::Arithmetic arithmetic = attention_arithmetic(args, contract);
    Verdict verdict = judge_attention(args, contract, arithmetic, actual);
    if (!verdict.failed() || contract.conventions.no_keys_lse == NoKeysLse::empty ||
        std::ranges::any_of(requests_of(args), &Request::keys))
      return verdict;
    // Whether a library launches its kernel on such a call depends on more than the lengths.
    Contract unlaunched = contract;
    unlaunched.conventions.empty_lse = EmptyLse::plus_infinity;
    Verdict filled = judge_attention(args, unlaunched, arithmetic, actual);
    return filled.failed() ? verdict : filled;
  }

  static std::vector<ExcessPoison> excess_poison(const Args& args, const Contract& contract) {
    return poisoned_live_keys(args, contract);
  }

  static std::string unsupported(const Args& args, const Contract& contract) {
    if (std::string reason = alibi_form_differs(args, contract.conventions.alibi_lse); !reason.empty())
      return reason;
    const bool uses_positions = (args.causal && !args.custom_mask) || args.window_left >= 0 ||
                                args.window_right >= 0 || args.alibi_slopes || args.chunk > 0 || args.spans;
    if (contract.conventions.causal != CausalCorner::top_left || !uses_positions || args.top_left) return "";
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

  static Case warm_up_case(Case c, const Args& args) {
    return vary_lengths(vary_scale(std::move(c), args.scale), args);
  }

  static constexpr auto defined_outputs = defined_state;
  static constexpr auto to_kernel = window_to_kernel;
  static constexpr auto single_request = single_request_of;
  static constexpr auto chunks = request_chunks;
  static constexpr auto hypotheses = attention_hypotheses;
  static constexpr auto probes = attention_probes;
};

template Operation define_operation<AttentionOp>();

}  // namespace attncheck
