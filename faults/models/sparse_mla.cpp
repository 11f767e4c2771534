#include <algorithm>

#include "core/mla/mla.h"
#include "faults/models/entry_cache.h"
#include "faults/models/flash.h"

namespace attncheck::faults {
namespace {

// One of the two caches, with its lists.
class ListedCache {
 public:
  ListedCache(const Call& call, bool is_extra)
      : call_(call),
        q_(call.inputs.at("q")),
        cache_(call.inputs.at(is_extra ? "extra_cache" : "kv_cache")),
        indices_(call.inputs.at(is_extra ? "extra_indices" : "indices")),
        lengths_(call.input(is_extra ? "extra_length" : "topk_length")),
        latent_dim_(call.outputs.at("out").shape[2]),
        page_size_((call.has(Fault::extra_page_size) ? call.inputs.at("kv_cache") : cache_).shape[1]) {
    std::string format = call.text("cache_format", "v32");
    if (is_extra) format = call.text("extra_format", format);
    if (format != "v32") entries_.emplace(call, cache_, format);
  }

  int64_t listed(int64_t token) const {
    return lengths_ != nullptr ? lengths_->integer(token) : indices_.shape[1];
  }

  // Into the keys from `first` on.
  void gather(int64_t token, Keys& keys, int64_t first) const {
    for (int64_t j = first; j < first + listed(token); ++j) {
      int64_t slot = indices_.integer(token, j - first);
      if (slot < 0) {
        keys.bias[j] = kNothing;
        if (!call_.has(Fault::invalid_index_loads_slot_0)) continue;
        keys.unguarded[j] = true;
        slot = 0;
      }
      load({slot / page_size_, slot % page_size_}, keys.k[j]);
      std::ranges::copy(keys.k[j].first(latent_dim_), keys.v[j].begin());
    }
  }

 private:
  void load(Slot slot, std::span<float> entry) const {
    if (entries_) return entries_->load(slot, entry);
    std::byte* stored = address_of(slot);
    if (stored == nullptr) return;
    if (cache_.dtype == DType::u8) return unpack(stored, entry);
    load_row(cache_, stored, entry);
  }

  // A buffer load has a 32-bit offset in bytes, and gives zeros (here, null) from 2^31 on. Such loads are
  // chosen for a cache of fewer bytes than that, although its strides may take it further.
  std::byte* address_of(Slot slot) const {
    std::byte* stored = cache_.at(slot.page, slot.offset);
    if (!call_.has(Fault::offsets_by_element_count) || cache_.bytes() > INT32_MAX) return stored;
    const auto offset = static_cast<uint32_t>(stored - cache_.data);
    return offset > INT32_MAX ? nullptr : cache_.data + offset;
  }

  // The format "v32", as FlashMLA reads it: a scale is rounded to q's type, and then its products.
  void unpack(std::byte* stored, std::span<float> entry) const {
    constexpr int64_t kCodes = 128;  // that share a scale
    const Rounder narrow(format_of(q_.dtype), false);
    const auto next = [&](DType dtype, int64_t count) {
      return row_at(
          Tensor{dtype, {count}, {1}, std::exchange(stored, stored + count * size_of(dtype)), {}, {}});
    };
    std::ranges::copy(next(DType::e4m3fn, latent_dim_), entry.begin());
    int64_t first = 0;
    for (float scale : next(DType::f32, latent_dim_ / kCodes)) {
      if (call_.has(Fault::exponent_only_scales)) scale = std::ldexp(1.0F, std::ilogb(scale));
      multiply(entry.subspan(std::exchange(first, first + kCodes), kCodes), narrow(scale));
    }
    std::ranges::copy(next(DType::bf16, q_.shape[2] - latent_dim_), entry.begin() + latent_dim_);
    narrow.apply(entry);
  }

  const Call& call_;
  const Tensor& q_;
  const Tensor& cache_;
  const Tensor& indices_;
  const Tensor* lengths_;
  int64_t latent_dim_;
  int64_t page_size_;
  std::optional<EntryCache> entries_;
};

float descale_of(const Call& call, std::string_view name) {
  return call.input(name) != nullptr ? static_cast<float>(call.input(name)->real(0)) : 1;
}

}  // namespace

// The second list is a split of its own.
void sparse_mla(const Call& call) {
  const Tensor& q = call.inputs.at("q");
  const Tensor& out = call.outputs.at("out");
  const Tensor* sinks = call.input("sinks");
  const ListedCache cache(call, false);
  std::optional<ListedCache> extra;
  if (call.inputs.contains("extra_cache")) extra.emplace(call, true);
  const auto scale = static_cast<float>(SparseMlaArgs::read(call.inputs, call.params).scale);
  const Flash flash(call, q.dtype);
  for (int64_t t = 0; t < q.shape[0]; ++t) {
    Keys keys(cache.listed(t) + (extra ? extra->listed(t) : 0), q.shape[2], out.shape[2]);
    keys.k_scale = keys.v_scale = descale_of(call, "kv_descale");
    cache.gather(t, keys, 0);
    std::vector<int64_t> cuts = even_cuts(cache.listed(t), call.options.splits, flash.tile);
    if (extra) {
      extra->gather(t, keys, cache.listed(t));
      cuts.push_back(keys.count());
    }
    flash.prepare(keys);
    Floats query(keys.k.stride());
    for (int64_t h = 0; h < q.shape[1]; ++h) {
      load_row(q, q.at(t, h), query);
      const float rest = flash.prepare(query, scale * descale_of(call, "q_descale"));
      std::vector<State> splits;
      for (size_t s = 1; s < cuts.size(); ++s)
        splits.push_back(flash.attend(query, rest, keys, cuts[s - 1], cuts[s]));
      const float sink = sinks != nullptr ? static_cast<float>(sinks->real(h)) : kNothing;
      if (extra && call.has(Fault::sink_in_both_lists)) add_sink(splits.back(), sink);
      flash.finish(flash.reduce(std::move(splits)), sink, out, t, h);
    }
  }
}

}  // namespace attncheck::faults
