#include "harness/ops/mla/sparse_mla_spec.h"

#include <cmath>
#include <numeric>

#include "core/json.h"
#include "core/keyed_random.h"
#include "core/mla/mla.h"
#include "harness/generate/schedule.h"
#include "harness/generate/shuffle.h"

namespace attncheck {
namespace {

// Multiply-adds in one case, by Size.
constexpr int64_t kMostSparseWork[] = {100'000'000, 20'000'000'000};

constexpr int64_t kSkipped = -1;

// A token's list, as keys of the request.
struct List {
  std::vector<int64_t> keys;
  int64_t length = 0;
};

// The positions in a list that hold a key. The others are its end, as after a top-k, or its start, or
// scattered.
std::vector<int64_t> kept_positions(const SparseMlaSpec& s, int64_t length, KeyedRandom random) {
  std::vector<int64_t> kept(length);
  std::iota(kept.begin(), kept.end(), 0);
  if (!s.negative_indices || length < s.least_listed()) return kept;
  const int64_t dropped = 1 + random("dropped").below(length - s.least_listed() + 1);
  const int64_t style = random("style").below(3);
  if (style == 0) std::rotate(kept.begin(), kept.begin() + dropped, kept.end());
  if (style == 1) kept = random_order(length, random("scatter"));
  kept.resize(length - dropped);
  std::sort(kept.begin(), kept.end());
  return kept;
}

// The first token lists the keys in order, so that needles meet the edges of tiles and splits. The request's
// first and last keys are needles too, and every list starts and ends with them.
List list_of(const SparseMlaSpec& s, int64_t token, int64_t pool) {
  const KeyedRandom random = KeyedRandom(s.dense.attention.seed)("list")[token];
  List list{std::vector<int64_t>(pool), s.topk};
  std::vector<int64_t>& keys = list.keys;
  std::iota(keys.begin(), keys.end(), 0);
  if (token > 0) keys = random_order(pool, random);
  const int64_t least = std::min(s.least_listed(), s.topk);
  if (s.topk_length) list.length = least + random("length").below(s.topk - least + 1);
  const bool empty = s.empty_rows && token == s.tokens - 1;
  if (empty && s.topk_length && (!s.negative_indices || random("empty").chance(0.5))) list.length = 0;

  const std::vector<int64_t> kept = empty ? std::vector<int64_t>{} : kept_positions(s, list.length, random);
  if (!kept.empty()) {
    std::swap(keys[kept.front()], *std::find(keys.begin(), keys.end(), 0));
    std::swap(keys[kept.back()], *std::find(keys.begin(), keys.end(), pool - 1));
  }
  for (int64_t i = 1; s.duplicates && i < std::ssize(kept); ++i) {
    if (i == 1 || random("repeat")[i].chance(0.1)) keys[kept[i]] = keys[kept[random("of")[i].below(i)]];
  }
  for (int64_t i = 0; i < list.length; ++i) {
    if (!std::binary_search(kept.begin(), kept.end(), i)) keys[i] = kSkipped;
  }
  keys.resize(s.topk);
  return list;
}

// Two cases in three have scales of four significant bits, whose products with codes are exact in 16 bits and
// widen no bound. They are still no powers of two.
void pack(const SparseMlaSpec& s, std::vector<double>& numbers, const PackedParts& parts,
          KeyedRandom random) {
  for (int64_t b = 0; b < parts.scales.shape[0]; ++b) {
    const std::span block(numbers.data() + b * PackedEntry::kBlock, PackedEntry::kBlock);
    double most = 0.25;
    for (const double number : block) most = std::max(most, std::abs(number));
    const double factor = s.pow2_scale                      ? 1
                          : s.dense.attention.seed % 3 == 0 ? random[b].uniform(1.05, 1.95)
                                                            : static_cast<double>(9 + random[b].below(7)) / 8;
    const auto headroom = static_cast<int>(1 + random("headroom")[b].below(3));
    const double scale = std::ldexp(factor, std::ilogb(most / largest(kE4M3FN)) + headroom);
    parts.scales.write(parts.scales.at(b), scale);
    for (double& number : block) number /= scale;
  }
  parts.codes.write_row(parts.codes.data, numbers.data());
  parts.rope.write_row(parts.rope.data, numbers.data() + parts.codes.shape[0]);
}

// `slots` has each key's slot in `dense`, and `first` is where that cache starts in the new one.
Tensor cache_of(const SparseMlaSpec& s, const Tensor& dense, int64_t first,
                const std::map<int64_t, int64_t>& slots, Poison poison) {
  const PackedEntry layout{s.dense.latent_dim, s.dense.rope_dim};
  const int64_t page_size = dense.shape[1];
  const Tensor from = dense.reshaped({dense.shape[0] * page_size, dense.shape[2]});
  const Tensor cache = Tensor::zeros(s.packed ? DType::u8 : dense.dtype,
                                     {first + from.shape[0], s.packed ? layout.bytes() : from.shape[1]});
  if (s.packed) {
    const PackedParts parts(layout, cache.data);
    for (const Tensor& part : {parts.codes, parts.scales, parts.rope})
      part.fill(poison_value(part.dtype, poison));
    fill_pattern(cache.data + layout.bytes(), cache.bytes() - layout.bytes(), cache.data, layout.bytes());
  } else {
    cache.fill(poison_value(cache.dtype, poison));
  }
  std::vector<double> numbers(from.shape[1]);
  for (const auto& [key, slot] : slots) {
    from.read_row(from.at(slot), numbers.data());
    if (s.packed) {
      pack(s, numbers, PackedParts(layout, cache.at(first + slot)),
           KeyedRandom(s.dense.attention.seed)("scale")[key]);
    } else {
      cache.write_row(cache.at(first + slot), numbers.data());
    }
  }
  return cache.reshaped({cache.shape[0] / page_size, page_size, cache.shape[1]});
}

}  // namespace

SparseMlaSpec SparseMlaSpec::draw(Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  const bool real = full ? !is_due(context, 5, 0) : is_due(context, 5, 2);
  const bool whole_topk = real && (full || is_due(context, 50, 7));
  SparseMlaSpec s;
  const AllowedSettings& allowed = d.allowed();
  const bool may_be_plain = std::any_of(kInputTypes.begin(), kInputTypes.end(), [&](DType type) {
    return allowed.allows("kv_dtype", name_of(type));
  });
  s.packed = allowed.allows("kv_dtype", "packed") && (!may_be_plain || d.chance(real ? 0.75 : 0.3));
  s.dense.draw_entry(d, real);
  if (s.packed) s.dense.latent_dim = round_up(s.dense.latent_dim, PackedEntry::kBlock);
  d.require("latent_dim", s.dense.latent_dim);
  s.pow2_scale = s.packed && d.flag("pow2_scale", 0.2);
  if (!s.packed) d.leave_out("pow2_scale");

  AttentionDraw attention(d);
  if (s.packed) attention.limit("kv_dtype", "any");
  for (const char* size : {"batch", "lq", "lk", "group"}) attention.limit(size, 1);
  for (const char* flag : {"many_tiles", "long_context", "empty_rows"}) attention.limit(flag, false);
  if (real) attention.prefer("page_size", {1, 64});
  if (d.chance(0.25)) attention.prefer("sinks", true);
  AttentionSpec& a = s.dense.attention = attention.draw(context);
  a.requests.clear();
  const bool of_model = d.given().scale > 0;
  if (of_model)
    a.scale_factor = d.given().scale * std::sqrt(static_cast<double>(s.dense.latent_dim + s.dense.rope_dim));
  if (s.packed && is_fp8(a.dtype)) d.rule_out("kv_dtype");
  if (s.packed) {
    a.kv_dtype = a.dtype;
    d.require("kv_dtype", "packed");
  }
  a.group = d.integer("heads", [&] {
    if (real) return whole_topk && !full ? 16 : d.one_of({16, 32, 64, 128});
    return d.one_of({1, 2, 3, 4, 8, 16, 17, 33});
  });

  s.topk = d.integer("topk", [&] {
    if (whole_topk) return int64_t{2048};
    if (d.chance(0.5)) return d.log_between(1, real ? 130 : 600) - (d.chance(0.1) ? 1 : 0);
    return d.one_of({16, 32, 64, 64, 128, real ? 128 : 256}) + d.between(-1, 1);
  });
  const int64_t work =
      round_up(a.group, 16) * round_up(s.topk + 1, 32) * (2 * s.dense.latent_dim + s.dense.rope_dim + 64);
  // With a model's heads and top-k, the budget alone would never allow a second token.
  const int64_t most_tokens =
      std::clamp<int64_t>(kMostSparseWork[full ? 1 : 0] / work, of_model ? 3 : 1, full ? 512 : 9);
  s.tokens =
      d.integer("tokens", [&] { return has_no_requests(context) ? 0 : d.log_between(1, most_tokens); });
  if (static_cast<double>(s.tokens + 1024) * static_cast<double>(s.topk + a.group * 1024) > 4e9)
    d.rule_out("at most 4e9 numbers in a case");

  s.topk_length = d.flag("topk_length", a.mixed_indices ? 1 : 0.4);
  if (a.mixed_indices && !s.topk_length) d.rule_out("mixed_indices");
  const bool lists = s.tokens > 0 && s.topk > 0;
  const bool all_valid = contains(context.contract.finite_unused, "indices");
  s.negative_indices = d.flag("negative_indices", lists && s.topk > 1 && !all_valid ? 0.6 : 0);
  s.duplicates = d.flag("duplicates", lists && s.topk > 2 ? 0.25 : 0);
  if (s.least_listed() > (lists ? s.topk : 1)) d.rule_out(s.duplicates ? "duplicates" : "negative_indices");
  const bool may_empty = s.tokens > 1 && (s.topk_length || s.negative_indices);
  s.empty_rows = may_empty && d.flag("empty_rows", 0.35);
  d.require("empty_rows", s.empty_rows || (s.tokens > 0 && s.topk == 0));
  return s;
}

std::vector<SparseMlaSpec> SparseMlaSpec::shrinks() const {
  using S = SparseMlaSpec;
  Shrinks<S> shrinks(*this);
  shrinks.lower(&S::tokens, 1);
  shrinks.lower(&S::topk, 1);
  shrinks.set(&S::packed, false);
  settings_of<S>().shrink(shrinks);
  for (const MlaSpec& simpler : dense.shrinks()) {
    if (!packed || simpler.latent_dim % PackedEntry::kBlock == 0) shrinks.set(&S::dense, simpler);
  }
  return shrinks.take();
}

Case SparseMlaSpec::build(const Contract& contract) const {
  const AttentionSpec& a = dense.attention;
  const int64_t pool = topk + (tokens > 1 ? topk / 2 : 0) + 1;
  MlaSpec with_request = dense;
  with_request.attention.requests = {{0, tokens, pool}};
  Case c = with_request.build_tensors(contract);
  const Tensor table = c.inputs.at("block_table");
  const DType length_type = c.inputs.at("seq_lens").dtype;
  for (const char* name : {"cu_seqlens_q", "block_table", "seq_lens"}) c.inputs.erase(name);
  const auto slot_of = [&](int64_t key) {
    return table.integer(0, key / a.page_size) * a.page_size + key % a.page_size;
  };

  // Kernels that redirect a skipped entry read slot 0, so that is mostly left unused.
  const int64_t first = negative_indices && a.seed % 4 != 0 ? a.page_size : 0;
  const Poison past_length = a.placement.poison_for("indices", contract);
  const Tensor indices = c.inputs["indices"] = Tensor::zeros(a.index_dtype, {tokens, topk});
  std::vector<int64_t> lengths;
  std::map<int64_t, int64_t> used;
  const Poison poison = a.placement.poison_for("kv_cache", contract);
  const bool fills_past_length = poison == Poison::stale || contract.poisoned_keys == PoisonedKeys::none;
  for (int64_t t = 0; t < tokens; ++t) {
    const List list = list_of(*this, t, pool);
    lengths.push_back(list.length);
    for (int64_t i = 0; i < topk; ++i) {
      const int64_t key = list.keys[i];
      if (key != kSkipped && (i < list.length || fills_past_length)) used[key] = slot_of(key);
      // Past the length, every other entry is still a slot, or a kernel that skips -1 could ignore the
      // length.
      const bool poisoned = i >= list.length && past_length != Poison::stale && (i - list.length) % 2 == 1;
      indices.write(indices.at(t, i),
                    poisoned ? poison_value(indices.dtype, past_length)
                             : static_cast<double>(key == kSkipped ? key : first + slot_of(key)));
    }
  }
  if (topk_length) c.inputs["topk_length"] = Tensor::of(length_type, lengths);
  c.inputs["kv_cache"] = cache_of(*this, c.inputs.at("kv_cache"), first, used, poison);
  return c;
}

}  // namespace attncheck
