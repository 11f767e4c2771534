// quantize, and the three cache writes.
#include "faults/models/entry_cache.h"
#include "faults/models/key_cache.h"
#include "faults/models/kv_side.h"
#include "reference/cache/write_cache.h"

namespace attncheck::faults {
namespace {

// Calls `store(token, slot)` for each token that has a slot.
template <class Store>
void for_each_store(const Call& call, Store store) {
  for (int64_t token = 0; token < call.inputs.at("slot_mapping").shape[0]; ++token) {
    if (const int64_t slot = call.slot_of(token); slot >= 0) store(token, slot);
  }
}

}  // namespace

void quantize(const Call& call) {
  const Tensor& x = call.inputs.at("x");
  const Tensor& codes = call.outputs.at("codes");
  const Tensor& scales = call.outputs.at("scales");
  const BlockFormat format = indexer_format(call.text("format", "e4m3fn"), call.param<int64_t>("block", 128));
  const int64_t size = size_of(scales.dtype);
  for (int64_t t = 0; t < x.shape[0]; ++t) {
    const CodedRow row = format.quantize(call, row_at(x, t));
    scatter_bytes(row.codes, [&](int64_t i) { return codes.at(t, i); });
    scatter_bytes(row.scales, [&](int64_t i) { return scales.at(t, i / size) + i % size; });
  }
}

void write_index_cache(const Call& call) {
  constexpr int64_t kRowsOfBlock = 4;  // that one block of threads takes
  const Tensor& k = call.inputs.at("k");
  const KeyCache cache(call, call.outputs.at("cache"), call.text("format", "e4m3fn"), k.shape[1]);
  for_each_store(call, [&](int64_t token, int64_t slot) {
    cache.store(slot, row_at(k, token), call.has(Fault::row_offset_in_slot) ? token % kRowsOfBlock : 0);
  });
}

void write_kv_cache(const Call& call) {
  for (const std::string side : {"k", "v"}) {
    const Tensor& rows = call.inputs.at(side);
    const Tensor* scale = call.input(side + "_scale");
    const KvSide cache(call, call.outputs, side);
    for_each_store(call, [&](int64_t token, int64_t slot) {
      for (int64_t head = 0; head < rows.shape[1]; ++head) {
        const double factor = scale == nullptr ? 1 : scale->numel() == 1 ? scale->real() : scale->real(head);
        cache.store({slot / cache.page_size(), slot % cache.page_size()}, head, row_at(rows, token, head),
                    static_cast<float>(factor));
      }
    });
  }
}

// The reference writes the format "v32".
void write_mla_cache(const Call& call) {
  if (const std::string format = call.text("cache_format", "v32"); format != "v32") {
    const EntryCache cache(call, call.outputs.at("kv_cache"), format);
    for_each_store(call,
                   [&](int64_t t, int64_t slot) { cache.store(slot, row_at(call.inputs.at("latent"), t)); });
    return;
  }
  auto args = WriteMlaCacheArgs::read(call.inputs, call.params);
  if (call.has(Fault::reserved_slot_written)) args.mapping.reserved = -1;
  reference::write_mla_cache(args);
}

}  // namespace attncheck::faults
