// The settings of attention. The other paths and MLA each take some of them.
#include <algorithm>
#include <cmath>

#include "core/attention/request.h"
#include "core/limits.h"
#include "harness/ops/attention/attention.h"
#include "harness/ops/attention/attention_spec.h"
#include "harness/ops/attention/cache_forms.h"
#include "harness/ops/attention/key_rules.h"

namespace attncheck {
namespace {

using AttentionRows = SettingRows<AttentionSpec, AttentionArgs>;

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

template <class Test>
auto any_request(Test test) {
  return [test](const AttentionArgs& a) { return std::ranges::any_of(requests_of(a), test); };
}

auto each_request(int64_t Request::* length) {
  return [length](const AttentionArgs& a) {
    std::vector<int64_t> lengths;
    for (const Request& request : requests_of(a)) lengths.push_back(request.*length);
    return lengths;
  };
}

auto type_of(std::optional<Tensor> AttentionArgs::* input) {
  return
      [input](const AttentionArgs& a) { return a.*input ? std::optional((a.*input)->dtype) : std::nullopt; };
}

template <class Field>
std::optional<Field> if_paged(const AttentionArgs& a, Field value) {
  return a.paging.form == KeyForm::ragged ? std::nullopt : std::optional(value);
}

// An old setting says nothing of a case in which an opt-in one takes its place.
template <class Field>
std::optional<Field> unless(bool is_replaced, Field value) {
  return is_replaced ? std::nullopt : std::optional(value);
}

void add_shapes(AttentionRows& rows) {
  rows.add(Setting::choice("dtype", names_of(kInputTypes))).read([](const AttentionArgs& a) {
    return a.q.dtype;
  });
  rows.add(Setting::choice("kv_dtype", names_of(kInputTypes))).read([](const AttentionArgs& a) {
    return unless(a.kv_form().has_scales(), a.k.dtype);
  });
  rows.add(Setting::choice("out_dtype", names_of(kOutputTypes))).read([](const AttentionArgs& a) {
    return unless(is_fp8(a.out_dtype), a.out_dtype);
  });
  rows.add(Setting::choice("form", kKeyFormNames)).read([](const AttentionArgs& a) { return a.paging.form; });
  rows.add(Setting::choice("layout", {"NHD", "HND"})).read([](const AttentionArgs& a) {
    return unless(a.paging.form == KeyForm::ragged || a.kv_form().has_stripes(),
                  a.heads_first ? "HND" : "NHD");
  });
  rows.add(Setting::choice("family", kFamilyNames)).member(&AttentionSpec::family);
  rows.add(Setting::integer("batch", 0, limits::kRequests))
      .classes(size_classes::kBatch)
      .read(&AttentionArgs::batch);
  rows.add(Setting::integer("lq", 0, limits::kTokens))
      .classes(size_classes::kQueries)
      .classes_times("group", size_classes::kRows)
      .read(each_request(&Request::queries));
  rows.add(Setting::integer("lk", 0, limits::kTokens))
      .classes(size_classes::kKeys)
      .tile(size_classes::kKeyTile)
      .read(each_request(&Request::keys));
  rows.add(Setting::integer("kv_heads", 1, limits::kHeads))
      .classes({2})
      .classes_times("group", {17})
      .read(&AttentionArgs::kv_heads);
  rows.add(Setting::integer("group", 1, limits::kHeads))
      .classes(size_classes::kGroup)
      .read(&AttentionArgs::group);
  rows.add(Setting::integer("head_dim", 1, limits::kHeadDim))
      .classes(size_classes::kHeadDim)
      .tile(size_classes::kChannelTile)
      .read(&AttentionArgs::head_dim);
  rows.add(Setting::integer("head_dim_v", 1, limits::kHeadDim))
      .classes({65, 129})
      .read(&AttentionArgs::head_dim_v);
  rows.add(Setting::integer("page_size", 1, limits::kTokens))
      .classes(size_classes::kPageSize)
      .tile(size_classes::kPageTile)
      .read([](const AttentionArgs& a) { return if_paged(a, a.paging.page_size); });
}

// A case's parameter, which the spec keeps under the same name.
template <class InSpec, class InArgs>
AttentionRows::Row add_param(AttentionRows& rows, const Setting& setting, InSpec in_spec, InArgs in_args) {
  return rows.add(setting).member(in_spec).read(in_args).parameter().shown();
}

void add_params(AttentionRows& rows) {
  add_param(rows, Setting::flag("causal"), &AttentionSpec::causal, &AttentionArgs::causal);
  add_param(rows, Setting::integer("window_left", -1, 2 * limits::kPosition, -1), &AttentionSpec::window_left,
            &AttentionArgs::window_left)
      .classes({size_classes::kKeyTile});
  add_param(rows, Setting::integer("window_right", -1, 2 * limits::kPosition, -1),
            &AttentionSpec::window_right, &AttentionArgs::window_right);
  add_param(rows, Setting::real("softcap", 0, 1 << 20, 0.0), &AttentionSpec::softcap, &AttentionArgs::softcap)
      .classes({4})  // a lower cap bends ordinary logits
      .chance(0.14, [](Draw& d) -> Value { return static_cast<double>(d.one_of({3, 10, 60, 100})) / 2; });
  add_param(rows, Setting::integer("num_splits", 0, INT32_MAX, 0), &AttentionSpec::num_splits,
            &AttentionArgs::num_splits)
      .classes({2})
      .chance(0.3, [](Draw& d) -> Value { return d.one_of({1, 2, 2, 3, 4, 7, 16, 64}); });
  rows.add(Setting::flag("custom_scale")).read(has_custom_scale);
  rows.add(Setting::opt_in(Setting::flag("negative_scale"), false))
      .member(&AttentionSpec::negative_scale)
      .read([](const AttentionArgs& a) { return a.scale < 0; });
}

void add_optional_inputs(AttentionRows& rows) {
  rows.add(Setting::choice("alibi", {"none", "head", "request"}, "none"))
      .read([](const AttentionArgs& a) { return scope_of({a.alibi_slopes}); })
      .shown(" by ");
  rows.add(Setting::choice("descale", kScopeNames, "none"))
      .member(&AttentionSpec::descale)
      .read([](const AttentionArgs& a) { return scope_of({a.q_descale, a.k_descale, a.v_descale}); })
      .shown(" by ");
  rows.add(Setting::opt_in(Setting::flag("wide_descale"), false))
      .member(&AttentionSpec::wide_descale)
      .read([](const AttentionArgs& a) {
        const KvFormat format = a.kv_form().format;
        const bool is_narrow = format == KvFormat::plain ? is_fp8(a.k.dtype) : format == KvFormat::nvfp4;
        return (a.q_descale && !is_fp8(a.q.dtype)) || ((a.k_descale || a.v_descale) && !is_narrow);
      });
  rows.add(Setting::flag("sinks")).member(&AttentionSpec::sinks).input().shown();
  rows.add(Setting::flag("custom_mask")).input().shown();
  rows.add(Setting::flag("positions")).member(&AttentionSpec::positions).input().shown();
  rows.add(Setting::flag("infinite_sinks"))
      .member(&AttentionSpec::infinite_sinks)
      .read([](const AttentionArgs& a) { return a.sinks && a.sinks->first_non_finite(a.sinks->data) >= 0; })
      .shown();
}

void add_dense_forms(AttentionRows& rows) {
  const auto add_flag = [&](const char* name, bool AttentionSpec::* in_spec, auto in_args) {
    return rows.add(Setting::opt_in(Setting::flag(name), false)).member(in_spec).read(in_args);
  };
  add_flag("dense", &AttentionSpec::dense, [](const AttentionArgs& a) { return a.axes.is_dense(); });
  add_flag("top_left", &AttentionSpec::top_left, &AttentionArgs::top_left).shown();
  add_flag("head_mask", &AttentionSpec::head_mask, &AttentionArgs::has_head_mask).shown();
  rows.add(Setting::opt_in(Setting::choice("bias", kBiasTypeNames, "none"), "none"))
      .member(&AttentionSpec::bias)
      .read([](const AttentionArgs& a) { return a.bias ? name_of(a.bias->dtype) : std::string("none"); })
      .shown(" in ");
  add_flag("head_bias", &AttentionSpec::head_bias, &AttentionArgs::has_head_bias).shown();
  rows.add(Setting::opt_in(Setting::integer("mask_stride", 0, limits::kTokens, 0), int64_t{0}))
      .member(&AttentionSpec::mask_stride)
      .read(&AttentionArgs::mask_stride)
      .shown();
}

// What follows from the lengths and the types.
void add_consequences(AttentionRows& rows) {
  rows.add(Setting::flag("unequal_head_dims")).read([](const AttentionArgs& a) {
    return a.head_dim() != a.head_dim_v();
  });
  rows.add(Setting::flag("other_kv_dtype")).read([](const AttentionArgs& a) {
    return unless(a.kv_form().has_scales(), a.k.dtype != a.q.dtype);
  });
  rows.add(Setting::flag("other_out_dtype")).read([](const AttentionArgs& a) {
    return unless(is_fp8(a.out_dtype), a.out_dtype != default_out_dtype(a.q.dtype));
  });
  rows.add(Setting::flag("padding"))
      .read([](const AttentionArgs& a) { return a.cu_seqlens_q.integer(a.batch()) < a.tokens(); })
      .shown();
  rows.add(Setting::flag("shared_pages"))
      .read([](const AttentionArgs& a) { return shares_pages(a.paging); })
      .shown();
  rows.add(Setting::flag("lq_above_lk")).read(any_request([](const Request& r) {
    return r.queries > r.keys;
  }));
  rows.add(Setting::flag("empty_rows")).read(any_request(has_empty_row));
  rows.add(Setting::flag("many_tiles")).read(any_request([](const Request& r) {
    return r.queries > 0 && r.keys > kManyTiles;
  }));
  rows.add(Setting::flag("long_context")).read(any_request([](const Request& r) {
    return r.queries > 0 && r.keys > kLongContext;
  }));
}

void add_small_types(AttentionRows& rows) {
  rows.add_mixed_indices().member(&AttentionSpec::mixed_indices).shown();
  rows.add_index_dtype().member(&AttentionSpec::index_dtype);
  rows.add(Setting::choice("mask_dtype", names_of(kMaskTypes)))
      .member(&AttentionSpec::mask_dtype)
      .read(type_of(&AttentionArgs::custom_mask))
      .shrinks_to("u8");
  rows.add(Setting::opt_in(Setting::choice("sink_dtype", names_of(kOutputTypes)), "f32"))
      .member(&AttentionSpec::sink_dtype)
      .read(type_of(&AttentionArgs::sinks))
      .shrinks_to("f32");
  rows.add(Setting::opt_in(Setting::choice("alibi_dtype", names_of(kOutputTypes)), "f32"))
      .member(&AttentionSpec::alibi_dtype)
      .read(type_of(&AttentionArgs::alibi_slopes))
      .shrinks_to("f32");
}

}  // namespace

SettingRows<AttentionSpec, AttentionArgs> AttentionSpec::settings() {
  AttentionRows rows;
  add_shapes(rows);
  add_params(rows);
  add_optional_inputs(rows);
  add_dense_forms(rows);
  add_consequences(rows);
  add_small_types(rows);
  add_cache_forms(rows);
  add_key_rules(rows);
  return rows;
}

}  // namespace attncheck
