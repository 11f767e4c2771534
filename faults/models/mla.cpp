// mla_decode, mla_prefill, sparse_mla and write_mla_cache.
#include "core/mla/mla.h"

#include "faults/models/batch.h"
#include "reference/cache/write_cache.h"

namespace attncheck::faults {
namespace {

// As engines do it: the entries are descaled and rounded to q's type, and so is their projection.
Keys project(const MlaArgs& args, const Keys& entries, int64_t head) {
  const Rounder narrow(format_of(args.attention.q.dtype), false);
  const int64_t nope = args.nope_dim();
  const int64_t width = nope + args.head_dim_v();
  Matrix weights(width, args.latent_dim());
  for (int64_t i = 0; i < width; ++i)
    load_row(*args.kv_b_proj, args.kv_b_proj->at(head * width + i), weights[i]);
  Keys keys(entries.count(), nope + args.rope_dim(), args.head_dim_v());
  for (int64_t j = 0; j < keys.count(); ++j) {
    for (int64_t i = 0; i < width; ++i)
      (i < nope ? keys.k[j][i] : keys.v[j][i - nope]) = narrow(dot(weights[i], entries.v[j]));
    std::ranges::copy(entries.k[j].subspan(args.latent_dim(), args.rope_dim()), keys.k[j].begin() + nope);
  }
  return keys;
}

// A buffer load has a 32-bit offset in bytes, and gives zeros (here, null) from 2^31 on. Such loads are
// chosen for a cache of fewer bytes than that, although its strides may take it further.
std::byte* entry_of(const Call& call, const SparseMlaArgs& args, int64_t slot) {
  const Tensor& cache = args.kv_cache;
  if (!call.has(Fault::offsets_by_element_count) || cache.bytes() > INT32_MAX) return args.entry(slot);
  const auto offset = static_cast<uint32_t>(args.entry(slot) - cache.data);
  return offset > INT32_MAX ? nullptr : cache.data + offset;
}

// As FlashMLA does it: a scale is rounded to q's type, and then its products.
void unpack(const Call& call, const SparseMlaArgs& args, std::byte* stored, std::span<float> entry) {
  const Rounder narrow(format_of(args.q.dtype), false);
  const PackedParts parts(args.layout(), stored);
  load_row(parts.codes, parts.codes.data, entry);
  load_row(parts.rope, parts.rope.data, entry.subspan(args.latent_dim));
  for (int64_t block = 0; block < args.layout().blocks(); ++block) {
    auto scale = static_cast<float>(parts.scales.real(block));
    if (call.has(Fault::exponent_only_scales)) scale = std::ldexp(1.0F, std::ilogb(scale));
    multiply(entry.subspan(block * PackedEntry::kBlock, PackedEntry::kBlock), narrow(scale));
  }
  narrow.apply(entry);
}

Keys gather(const Call& call, const SparseMlaArgs& args, int64_t token) {
  Keys keys(args.listed(token), args.q.shape[2], args.latent_dim);
  for (int64_t j = 0; j < keys.count(); ++j) {
    int64_t slot = args.indices.integer(token, j);
    if (slot < 0) {
      keys.bias[j] = kNothing;
      if (!call.has(Fault::invalid_index_loads_slot_0)) continue;
      keys.unguarded[j] = true;
      slot = 0;
    }
    std::byte* stored = entry_of(call, args, slot);
    if (stored == nullptr) continue;
    if (args.is_packed()) {
      unpack(call, args, stored, keys.k[j]);
    } else {
      load_row(args.kv_cache, stored, keys.k[j]);
    }
    std::ranges::copy(keys.k[j].first(args.latent_dim), keys.v[j].begin());
  }
  return keys;
}

}  // namespace

void mla_decode(const Call& call) {
  const auto args = MlaArgs::read_decode(call.inputs, call.params);
  attend_batch(call, {args.attention, args.q_rope});
}

// A pass for each of up to eight chunks of the prefix, and one for the new tokens.
void mla_prefill(const Call& call) {
  const auto args = MlaArgs::read_prefill(call.inputs, call.params);
  Batch batch{args.attention};
  batch.args.k.shape[2] = batch.args.heads();
  Keys entries(0, 0, 0);
  batch.load = [&](const Request& request, int64_t head) {
    if (head == 0) {
      entries = load_keys(call, request, 0);
      for (const std::span<float> numbers : {entries.k.all(), entries.v.all()}) {
        multiply(numbers, entries.k_scale);
        Rounder(format_of(args.attention.q.dtype), false).apply(numbers);
      }
    }
    return project(args, entries, head);
  };
  batch.cuts = [&](const Request& request) {
    const int64_t prefix = std::max<int64_t>(request.keys - request.queries, 0);
    const int64_t chunks =
        args.chunk_tokens == 0 ? 1 : std::clamp<int64_t>(ceil_div(prefix, args.chunk_tokens), 1, 8);
    std::vector<int64_t> cuts = even_cuts(prefix, chunks, 1);
    cuts.push_back(request.keys);
    return cuts;
  };
  attend_batch(call, batch);
}

void sparse_mla(const Call& call) {
  const auto args = SparseMlaArgs::read(call.inputs, call.params);
  const Flash flash(call, args.q.dtype);
  for (int64_t t = 0; t < args.tokens(); ++t) {
    Keys keys = gather(call, args, t);
    flash.prepare(keys);
    const std::vector<int64_t> cuts = even_cuts(keys.count(), call.options.splits, flash.tile);
    Floats query(keys.k.stride());
    for (int64_t h = 0; h < args.heads(); ++h) {
      load_row(args.q, args.q.at(t, h), query);
      const float scale = flash.prepare(query, static_cast<float>(args.scale));
      std::vector<State> splits;
      for (size_t s = 1; s < cuts.size(); ++s)
        splits.push_back(flash.attend(query, scale, keys, cuts[s - 1], cuts[s]));
      const float sink = args.sinks ? static_cast<float>(args.sinks->real(h)) : kNothing;
      flash.finish(flash.reduce(std::move(splits)), sink, call.outputs.at("out"), t, h);
    }
  }
}

void write_mla_cache(const Call& call) {
  auto args = WriteMlaCacheArgs::read(call.inputs, call.params);
  if (call.has(Fault::reserved_slot_written)) args.mapping.reserved = -1;
  reference::write_mla_cache(args);
}

}  // namespace attncheck::faults
