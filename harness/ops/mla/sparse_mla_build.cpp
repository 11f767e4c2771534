// Turns a spec of sparse MLA into tensors.
#include <cmath>
#include <numeric>
#include <span>

#include "core/keyed_random.h"
#include "core/microscaling.h"
#include "harness/generate/shuffle.h"
#include "harness/ops/mla/sparse_mla_spec.h"

namespace attncheck {
namespace {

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
List list_of(const SparseMlaSpec& s, int64_t token, int64_t pool, bool empty, KeyedRandom random) {
  List list{std::vector<int64_t>(pool), s.topk};
  std::vector<int64_t>& keys = list.keys;
  std::iota(keys.begin(), keys.end(), 0);
  if (token > 0) keys = random_order(pool, random);
  const int64_t least = std::min(s.least_listed(), s.topk);
  if (s.topk_length) list.length = least + random("length").below(s.topk - least + 1);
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

// Each block draws how much of its codes' range it uses, so that a neighbour's scale is mostly another.
double scale_of_block(const SparseMlaSpec& s, int64_t block, double most, KeyedRandom random) {
  if (s.cache_format == CacheFormat::v41_fp4) {
    // The first channel steers the logits. Rounded differently in each key, it would leave one key all the
    // weight.
    const bool steers = block == 0 && s.dense.attention.family == Family::shifted;
    return most / e2m1::kLargest * (steers ? 1 : random[block].uniform(0.9, 2.2));
  }
  const int least = std::ilogb(most / largest(kE4M3FN)) + 1;
  const KeyedRandom headroom = random("headroom")[block];
  if (s.cache_format != CacheFormat::v32)
    return std::ldexp(1.0, least + static_cast<int>(headroom.below(10)));
  // Two cases in three have scales of four significant bits, whose products with codes are exact in 16 bits
  // and widen no bound. They are still no powers of two.
  const double factor = s.pow2_scale ? 1
                        : s.dense.attention.seed % 3 == 0
                            ? random[block].uniform(1.05, 1.95)
                            : static_cast<double>(9 + random[block].below(7)) / 8;
  return std::ldexp(factor, least + static_cast<int>(headroom.below(3)));
}

// The inverse of PackedParts::read_unscaled.
void write_unscaled(const PackedParts& parts, const std::vector<double>& numbers) {
  if (parts.codes.dtype == DType::u8) {
    for (int64_t i = 0; i < parts.layout.coded(); ++i)
      e2m1::set_code(parts.codes.data, i, e2m1::encode(numbers[i]));
  } else {
    parts.codes.write_row(parts.codes.data, numbers.data());
  }
  parts.rope.write_row(parts.rope.data, numbers.data() + parts.layout.coded());
}

void pack(const SparseMlaSpec& s, std::vector<double>& numbers, const PackedParts& parts,
          KeyedRandom random) {
  for (int64_t b = 0; b < parts.layout.blocks(); ++b) {
    const std::span block(numbers.data() + b * parts.layout.block(), parts.layout.block());
    double most = 0.25;
    for (const double number : block) most = std::max(most, std::abs(number));
    double scale = scale_of_block(s, b, most, random);
    parts.set_scale(b, scale);
    if (parts.scales.dtype != DType::f32) scale = parts.scale(b);
    for (double& number : block) number /= scale;
  }
  write_unscaled(parts, numbers);
}

// A spare byte keeps the poison of the whole cache.
void poison_entries(const Tensor& cache, const PackedEntry& layout, Poison poison) {
  const Tensor pattern = Tensor::full(DType::u8, {layout.bytes()}, poison == Poison::stale ? 0 : 0xff);
  const PackedParts parts(layout, pattern.data);
  const auto poison_as = [&](DType dtype) {
    return poison_value(dtype == DType::u8 ? DType::f32 : dtype, poison);
  };
  std::vector<double> numbers(layout.coded(), poison_as(layout.code_type()));
  numbers.resize(layout.coded() + layout.tail(), poison_as(PackedEntry::kRope));
  write_unscaled(parts, numbers);
  for (int64_t b = 0; b < layout.blocks(); ++b) parts.set_scale(b, poison_as(layout.scale_type()));

  const int64_t page_bytes = cache.shape[1] * layout.bytes();
  const int64_t front = layout.is_split() ? layout.offsets_in(cache).entry_stride : layout.bytes();
  for (int64_t page = 0; page < cache.shape[0]; ++page) {
    const int64_t fronts = cache.shape[1] * front;
    fill_pattern(cache.at(page), fronts, pattern.data, front);
    if (layout.is_split())
      fill_pattern(cache.at(page) + fronts, page_bytes - fronts, pattern.data + front,
                   layout.bytes() - front);
  }
}

// `slots` has each key's slot in `dense`, and `first` is where that cache starts in the new one.
Tensor cache_of(const SparseMlaSpec& s, const Tensor& dense, int64_t first,
                const std::map<int64_t, int64_t>& slots, Poison poison, KeyedRandom random) {
  const PackedEntry layout{s.dense.latent_dim, s.dense.rope_dim, s.cache_format};
  const int64_t page_size = dense.shape[1];
  const Tensor cache = Tensor::zeros(
      s.packed ? DType::u8 : dense.dtype,
      {first / page_size + dense.shape[0], page_size, s.packed ? layout.bytes() : dense.shape[2]});
  if (s.packed) {
    poison_entries(cache, layout, poison);
  } else {
    cache.fill(poison_value(cache.dtype, poison));
  }
  std::vector<double> numbers(dense.shape[2]);
  for (const auto& [key, slot] : slots) {
    dense.read_row(dense.at(slot / page_size, slot % page_size), numbers.data());
    if (s.packed) {
      pack(s, numbers, PackedParts(layout, cache, first + slot), random[key]);
    } else {
      cache.write_row(cache.at((first + slot) / page_size, slot % page_size), numbers.data());
    }
  }
  return cache;
}

// A case with one cache, whose inputs have these names. is_empty(t) says whether token t lists no key.
Case build_with_list(const SparseMlaSpec& s, const Contract& contract, const ListNames& names,
                     int64_t request, const std::function<bool(int64_t)>& is_empty) {
  const AttentionSpec& a = s.dense.attention;
  const KeyedRandom random = request == 0 ? KeyedRandom(a.seed) : KeyedRandom(a.seed)("extra");
  const int64_t pool = s.topk + (s.tokens > 1 ? s.topk / 2 : 0) + 1;
  MlaSpec with_request = s.dense;
  with_request.attention.requests = {{request, s.tokens, pool}};
  Case c = with_request.build_tensors(contract);
  const Tensor table = c.inputs.at("block_table");
  const Tensor dense = c.inputs.at("kv_cache");
  const DType length_type = c.inputs.at("seq_lens").dtype;
  for (const char* name : {"cu_seqlens_q", "block_table", "seq_lens", "kv_cache"}) c.inputs.erase(name);
  const auto slot_of = [&](int64_t key) {
    return table.integer(0, key / a.page_size) * a.page_size + key % a.page_size;
  };

  // Kernels that redirect a skipped entry read slot 0, so that is mostly left unused.
  const int64_t first = s.negative_indices && a.seed % 4 != 0 ? a.page_size : 0;
  const Poison past_length = a.placement.poison_for(names.indices, contract);
  const Tensor indices = c.inputs[names.indices] = Tensor::zeros(a.index_dtype, {s.tokens, s.topk});
  std::vector<int64_t> lengths;
  std::map<int64_t, int64_t> used;
  const Poison poison = a.placement.poison_for(names.cache, contract);
  const bool fills_past_length = poison == Poison::stale || contract.poisoned_keys == PoisonedKeys::none;
  for (int64_t t = 0; t < s.tokens; ++t) {
    const List list = list_of(s, t, pool, is_empty(t), random("list")[t]);
    lengths.push_back(list.length);
    for (int64_t i = 0; i < s.topk; ++i) {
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
  if (s.topk_length) c.inputs[names.length] = Tensor::of(length_type, lengths);
  c.inputs[names.cache] = cache_of(s, dense, first, used, poison, random("scale"));
  return c;
}

}  // namespace

Case SparseMlaSpec::build(const Contract& contract) const {
  const SparseMlaSpec second = extra();
  // After the first token, one in two has keys in only one of its lists.
  const auto empties = [&](int64_t list, const SparseMlaSpec& own) {
    return [&, list, may_be = own.may_have_empty_list()](int64_t token) {
      if (empty_rows && token == tokens - 1) return !extra_cache || may_be;
      return extra_cache && may_be && token > 0 && topk > 0 && second.topk > 0 &&
             KeyedRandom(dense.attention.seed)("one list")[token].below(4) == list;
    };
  };
  Case c = build_with_list(*this, contract, kFirstList, 0, empties(0, *this));
  if (cache_format != CacheFormat::v32) c.params["cache_format"] = name_of(cache_format);
  if (!extra_cache) return c;
  // Of what both cases have, such as q, the first one's stays.
  c.inputs.merge(build_with_list(second, contract, kExtraList, 1, empties(1, second)).inputs);
  if (extra_format != "same") c.params["extra_format"] = extra_format;
  return c;
}

}  // namespace attncheck
