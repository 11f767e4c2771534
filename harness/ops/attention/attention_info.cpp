// What a case of attention is like: its traits, and one line for a reader.
#include <algorithm>
#include <cmath>

#include "core/attention/request.h"
#include "core/error.h"
#include "harness/ops/attention/attention.h"
#include "harness/ops/attention/attention_spec.h"
#include "harness/ops/attention/state_verdict.h"

namespace attncheck {
namespace {

std::string scope_of(const std::vector<std::optional<Tensor>>& tensors) {
  Scope widest = Scope::none;
  for (const auto& tensor : tensors) {
    if (!tensor) continue;
    widest = std::max(widest, tensor->strides[0] != 0   ? Scope::request
                              : tensor->strides[1] != 0 ? Scope::head
                                                        : Scope::tensor);
  }
  return kScopeNames[static_cast<size_t>(widest)];
}

bool shares_pages(const Paging& paging) {
  if (paging.form == KeyForm::ragged) return false;
  std::vector<bool> used(paging.pages);
  for (int64_t b = 0; b < paging.batch; ++b) {
    for (int64_t i = 0; i < ceil_div(paging.keys(b), paging.page_size); ++i) {
      if (used[paging.page(b, i)]) return true;
      used[paging.page(b, i)] = true;
    }
  }
  return false;
}

bool has_empty_row(const Request& request) {
  for (int64_t i = 0; i < request.queries; ++i) {
    if (request.is_empty_row(i)) return true;
  }
  return false;
}

bool has_custom_scale(const AttentionArgs& a) {
  return std::abs(a.scale * std::sqrt(static_cast<double>(a.head_dim())) - 1) > 1e-6;
}

// The types of the small inputs.
void add_side_types(const AttentionArgs& a, SettingValues& setting_values) {
  bool mixed = false;
  for (const Tensor& indices :
       {a.cu_seqlens_q, a.paging.offsets, a.paging.table, a.paging.lengths, a.positions.value_or(Tensor{})}) {
    if (indices.rank() == 0) continue;  // this form has none
    setting_values.emplace_back("index_dtype", name_of(indices.dtype));
    mixed = mixed || indices.dtype != a.cu_seqlens_q.dtype;
  }
  setting_values.emplace_back("mixed_indices", mixed);
  if (a.custom_mask) setting_values.emplace_back("mask_dtype", name_of(a.custom_mask->dtype));
  if (a.sinks) setting_values.emplace_back("sink_dtype", name_of(a.sinks->dtype));
  if (a.alibi_slopes) setting_values.emplace_back("alibi_dtype", name_of(a.alibi_slopes->dtype));
}

SettingValues setting_values_of(const AttentionArgs& a, const std::vector<Request>& requests) {
  const auto any = [&](auto test) { return std::any_of(requests.begin(), requests.end(), test); };
  SettingValues setting_values{
      {"dtype", name_of(a.q.dtype)},
      {"kv_dtype", name_of(a.k.dtype)},
      {"out_dtype", name_of(a.out_dtype)},
      {"form", kKeyFormNames[static_cast<size_t>(a.paging.form)]},
      {"batch", a.batch()},
      {"kv_heads", a.kv_heads()},
      {"group", a.group()},
      {"head_dim", a.head_dim()},
      {"head_dim_v", a.head_dim_v()},
      {"causal", a.causal},
      {"window_left", a.window_left},
      {"window_right", a.window_right},
      {"softcap", a.softcap},
      {"num_splits", a.num_splits},
      {"alibi", scope_of({a.alibi_slopes})},
      {"descale", scope_of({a.q_descale, a.k_descale, a.v_descale})},
      {"sinks", a.sinks.has_value()},
      {"custom_mask", a.custom_mask.has_value()},
      {"positions", a.positions.has_value()},
      {"custom_scale", has_custom_scale(a)},
      {"negative_scale", a.scale < 0},
      {"wide_descale",
       (a.q_descale && !is_fp8(a.q.dtype)) || ((a.k_descale || a.v_descale) && !is_fp8(a.k.dtype))},
      {"infinite_sinks", a.sinks && a.sinks->first_non_finite(a.sinks->data) >= 0},
      {"unequal_head_dims", a.head_dim() != a.head_dim_v()},
      {"other_out_dtype", a.out_dtype != default_out_dtype(a.q.dtype)},
      {"padding", a.cu_seqlens_q.integer(a.batch()) < a.tokens()},
      {"shared_pages", shares_pages(a.paging)},
      {"lq_above_lk", any([](const Request& r) { return r.queries > r.keys; })},
      {"empty_rows", any(has_empty_row)},
      {"many_tiles", any([](const Request& r) { return r.queries > 0 && r.keys > kManyTiles; })},
      {"long_context", any([](const Request& r) { return r.queries > 0 && r.keys > kLongContext; })}};
  add_side_types(a, setting_values);
  if (a.paging.form != KeyForm::ragged) {
    setting_values.emplace_back("layout", a.heads_first ? "HND" : "NHD");
    setting_values.emplace_back("page_size", a.paging.page_size);
  }
  for (const Request& request : requests) {
    setting_values.emplace_back("lq", request.queries);
    setting_values.emplace_back("lk", request.keys);
  }
  return setting_values;
}

std::string describe_requests(const std::vector<Request>& requests) {
  constexpr size_t kShown = 5;
  if (requests.empty()) return "no requests";
  if (requests.size() == 1) {
    return fmt::format("1 request: {}, {}", count_of(requests[0].queries, "query", "queries"),
                       count_of(requests[0].keys, "key"));
  }
  Names sizes;
  for (size_t b = 0; b < std::min(kShown, requests.size()); ++b)
    sizes.push_back(fmt::format("({}, {})", requests[b].queries, requests[b].keys));
  return fmt::format("{} requests, as (queries, keys): {}{}", requests.size(), join(sizes, " "),
                     requests.size() > kShown ? " ..." : "");
}

std::string describe(const AttentionArgs& a, const std::vector<Request>& requests,
                     const SettingValues& setting_values) {
  Names parts{describe_requests(requests)};
  parts.push_back(a.paging.form == KeyForm::ragged
                      ? "ragged"
                      : fmt::format("{}page {}{}", a.paging.form == KeyForm::csr ? "CSR, " : "",
                                    a.paging.page_size, a.heads_first ? ", HND" : ""));
  parts.push_back(fmt::format("{} of {}{}{}", count_of(a.heads(), "head"), a.head_dim(),
                              a.head_dim() == a.head_dim_v() ? "" : fmt::format("/{}", a.head_dim_v()),
                              a.group() == 1 ? "" : " on " + count_of(a.kv_heads(), "KV head")));
  parts.push_back(name_of(a.q.dtype) + (a.k.dtype == a.q.dtype ? "" : ", KV " + name_of(a.k.dtype)) +
                  (a.out_dtype == a.q.dtype ? "" : ", out " + name_of(a.out_dtype)));
  if (has_custom_scale(a)) parts.push_back(fmt::format("scale {:.4g}", a.scale));
  const Names flags{"causal",    "sinks",   "infinite_sinks", "custom_mask",
                    "positions", "padding", "shared_pages",   "mixed_indices"};
  const Params off{{"window_left", int64_t{-1}},
                   {"window_right", int64_t{-1}},
                   {"softcap", 0.0},
                   {"num_splits", int64_t{0}}};
  for (const auto& [name, value] : setting_values) {
    if (contains(flags, name) && value == Value(true)) parts.push_back(name);
    if (off.contains(name) && value != off.at(name)) parts.push_back(name + " " + to_string(value));
    if ((name == "alibi" || name == "descale") && value != Value("none"))
      parts.push_back(name + " by " + to_string(value));
  }
  return join(parts, "; ");
}

}  // namespace

CaseInfo attention_info(const AttentionArgs& args, const Contract& contract) {
  return attention_info(args, requests_of(args), contract);
}

CaseInfo attention_info(const AttentionArgs& args, const std::vector<Request>& requests,
                        const Contract& contract) {
  const SettingValues setting_values = setting_values_of(args, requests);
  const bool paged = args.paging.form != KeyForm::ragged;
  return {args.params,
          in_convention(args.outputs(), contract),
          setting_values,
          {"q", args.k.name, args.v.name, "out"},
          describe(args, requests, setting_values),
          paged ? Names{args.k.name, args.v.name} : Names{},
          paged ? Names{args.paging.table.name} : Names{}};
}

}  // namespace attncheck
