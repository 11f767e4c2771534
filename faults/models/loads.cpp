// Keys and values on their way from the cache.
#include "faults/models/batch.h"
#include "faults/models/kv_side.h"

namespace attncheck::faults {
namespace {

Tensor as_decoded(const Call& call, Tensor cache) {
  if (call.has(Fault::fnuz_as_fn) && cache.dtype == DType::e4m3fnuz) {
    cache.dtype = DType::e4m3fn;
  } else if (call.has(Fault::fn_as_fnuz) && cache.dtype == DType::e4m3fn) {
    cache.dtype = DType::e4m3fnuz;
  }
  return cache;
}

const std::byte* address(const Call& call, const Tensor& cache, Slot slot, int64_t head) {
  int64_t page_offset = slot.page * cache.strides[0];
  if (call.has(Fault::page_offset_wraps)) page_offset = static_cast<uint32_t>(page_offset);
  return cache.at(0, slot.offset, head) + page_offset * size_of(cache.dtype);
}

// With the lanes that pad a last tile or page.
int64_t lanes(const Call& call, const Request& request) {
  const AttentionArgs& args = *request.args;
  const bool decodes = args.paging.form != KeyForm::ragged && request.queries == 1;
  if (call.has(Fault::unmasked_padding_lanes) && decodes && !args.causal && request.is_dense() &&
      args.window_right < 0)
    return round_up(request.keys, 256);
  // ggml sets the padding's logits to -inf before the softcap, which turns that into -softcap. It takes
  // causality, windows and ALiBi as a mask, whose -inf comes after the softcap.
  const bool has_mask = args.causal || !request.is_dense() || args.window_left >= 0 ||
                        args.window_right >= 0 || args.alibi_slopes;
  if (call.has(Fault::softcapped_padding) && args.softcap > 0 && !has_mask && request.queries >= 64)
    return round_up(request.keys, 64);
  return call.has(Fault::page_tail_loaded) ? round_up(request.keys, args.paging.page_size) : request.keys;
}

// The last page's unused slots get codes of 0, but a faulty kernel still loads their scales.
Keys load_coded_or_tiled(const Call& call, const Request& request, int64_t kv_head) {
  const KvSide k(call, call.inputs, "k");
  const KvSide v(call, call.inputs, "v");
  const bool loads_tail = call.has(Fault::unused_scales_loaded);
  Keys keys(loads_tail ? round_up(request.keys, k.page_size()) : request.keys, k.width(), v.width());
  for (int64_t j = 0; j < keys.count(); ++j) {
    const Slot slot = request.args->paging.locate(request.index, j);
    keys.unguarded[j] = j >= request.keys;
    keys.k_scales.push_back(keys.unguarded[j] ? 1 : k.load(slot, kv_head, keys.k[j]));
    keys.v_scales.push_back(keys.unguarded[j] ? v.first_scale(slot, kv_head)
                                              : v.load(slot, kv_head, keys.v[j]));
  }
  return keys;
}

Keys load_rows(const Call& call, const Request& request, int64_t kv_head) {
  const AttentionArgs& args = *request.args;
  const Paging& paging = args.paging;
  const Tensor k = as_decoded(call, args.k);
  const Tensor v = as_decoded(call, args.v);
  Keys keys(lanes(call, request), k.shape[3], v.shape[3]);
  const bool page_lags =
      call.has(Fault::stale_value_page) && args.head_dim() == 256 && paging.page_size <= 32;
  for (int64_t j = 0; j < (call.has(Fault::page_tail_loaded) ? keys.count() : request.keys); ++j) {
    const Slot slot = paging.locate(request.index, j);
    const Slot value_slot = page_lags && j % 64 >= 32 ? paging.locate(request.index, j - 32) : slot;
    load_row(k, address(call, k, slot, kv_head), keys.k[j]);
    load_row(v, address(call, v, value_slot, kv_head), keys.v[j]);
    keys.unguarded[j] = j >= request.keys;
  }
  return keys;
}

}  // namespace

Keys load_keys(const Call& call, const Request& request, int64_t kv_head) {
  const AttentionArgs& args = *request.args;
  Keys keys = (KvSide::is_coded_or_tiled(call) ? load_coded_or_tiled : load_rows)(call, request, kv_head);
  if (args.k_descale && !call.has(Fault::k_descale_ignored))
    keys.k_scale = static_cast<float>(args.k_descale->real(request.index, kv_head));
  if (args.v_descale && !call.has(Fault::v_descale_ignored))
    keys.v_scale = static_cast<float>(args.v_descale->real(request.index, kv_head));
  return keys;
}

}  // namespace attncheck::faults
