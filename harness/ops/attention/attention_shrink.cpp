// The simpler specs that a failing spec of attention is tried against.
#include <algorithm>

#include "core/attention/attention.h"
#include "harness/ops/attention/attention_spec.h"

namespace attncheck {
namespace {

void shrink_features(const AttentionSpec& spec, Shrinks<AttentionSpec>& shrinks) {
  using S = AttentionSpec;
  shrinks.change([](S& s) {
    if (s.kv_format == KvFormat::plain) return;
    if (!is_fp8(s.dtype) && !s.wide_descale) s.descale = Scope::none;
    s.kv_format = KvFormat::plain;
    s.kv_dtype = s.dtype;
    s.swizzle_v = false;
  });
  settings_of<S>().shrink(shrinks);
  shrinks.set(&S::out_scale, false);
  for (const auto flag : {&S::heads_first, &S::shuffled}) shrinks.set(flag, false);
  for (const auto count : {&S::shared_pages, &S::padding, &S::spare}) shrinks.set(count, 0);
  shrinks.set(&S::alibi, Scope::none);
  shrinks.set(&S::mask, Mask::none);
  shrinks.set(&S::bias_mask, Mask::none);
  shrinks.set(&S::bias_spread, 0);
  shrinks.set(&S::hiding_bias, -kInfinity);
  shrinks.set(&S::scale_factor, 1);
  if (spec.descale == Scope::none && spec.kv_format == KvFormat::plain) shrinks.set(&S::kv_dtype, spec.dtype);
  shrinks.change([](S& s) { s.dtype = is_fp8(s.dtype) ? DType::bf16 : s.dtype; });
  shrinks.set(&S::out_dtype, default_out_dtype(spec.dtype));
  shrinks.change([](S& s) {
    s.form = KeyForm::ragged;
    s.page_size = 1;
    s.shared_pages = 0;
    s.heads_first = s.shuffled = false;
  });
  shrinks.part(&S::placement);
}

// In a dense batch, all requests shrink together.
std::vector<Requests> shorter_batches(const AttentionSpec& spec) {
  if (!spec.dense || spec.requests.empty()) return shorter_requests(spec.requests, spec.positions);
  std::vector<Requests> batches;
  for (const Requests& one : shorter_requests({spec.requests[0]}, spec.positions)) {
    for (RequestSpec& request : batches.emplace_back(spec.requests))
      request = {request.id, one[0].queries, one[0].keys};
  }
  return batches;
}

}  // namespace

// The steps that save the most time come first.
std::vector<AttentionSpec> AttentionSpec::shrinks() const {
  using S = AttentionSpec;
  Shrinks<S> shrinks(*this);
  shrinks.set_each(&S::requests, fewer_requests(requests));
  shrinks.lower(&S::kv_heads, 1);
  shrinks.lower(&S::group, 1);
  const std::vector<int64_t> widths{8, 16, 32, 64, 128};
  for (const int64_t width : widths) {
    if (width < std::max(head_dim, head_dim_v))
      shrinks.change([width](S& s) { s.head_dim = s.head_dim_v = width; });
  }
  if (path == Path::cascade) {
    shrinks.lower(shared_pages, 1, [](S& s, int64_t pages) {
      for (RequestSpec& request : s.requests) request.keys -= (s.shared_pages - pages) * s.page_size;
      s.shared_pages = pages;
    });
  }
  shrinks.lower(&S::ranks, 1);
  shrinks.lower(&S::interleave, 1);
  shrinks.set_each(&S::requests, shorter_batches(*this));
  shrink_features(*this, shrinks);
  shrinks.lower(&S::window_left, 0);
  shrinks.lower(&S::window_right, 0);
  shrinks.lower(&S::num_splits, 1);
  shrinks.lower(&S::chosen_count, 1);
  shrinks.lower_to(&S::chosen_block, {4, 16, 64});
  shrinks.lower(&S::chunk, 1);
  shrinks.lower(&S::chunks_back, 1);
  shrinks.lower(&S::mask_stride, most_keys(requests));
  shrinks.lower_to(&S::page_size, {1, 4, 16, 64});
  std::vector<S> simpler = shrinks.take();
  std::erase_if(simpler, [](const S& s) { return !s.fits_path() || !s.fits_kv_form(); });
  return simpler;
}

}  // namespace attncheck
