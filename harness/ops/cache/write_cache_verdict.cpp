#include "harness/ops/cache/write_cache_verdict.h"

#include "core/error.h"
#include "harness/ops/cache/slotted_caches.h"
#include "reference/cache/write_cache.h"

namespace attncheck {
namespace {

// Numbers that are only copied, or rounded to the type of `stored`. The first is the row's number `first`.
Verdict judge_copy(std::span<const double> x, const Tensor& stored, int64_t first = 0) {
  const Tensor expected = Tensor::zeros(stored.dtype, stored.shape);
  expected.write_row(expected.data, x.data());
  const int64_t i = first_difference(expected, stored);
  if (i < 0) return {};
  return Verdict::failure(
      kind_of_wrong_number(stored.real(i)),
      fmt::format("number {} is {:.9g}, expected {:.9g}", first + i, stored.real(i), expected.real(i)));
}

// After a failure, `place` names its block, unless the rule has only one.
Verdict judge_blocks(std::span<const double> x, const BlockScaling& rule, const std::byte* codes,
                     const std::byte* scales, const Contract& contract, std::string& place) {
  const int64_t size = rule.block > 0 ? rule.block : std::ssize(x);
  for (int64_t b = 0; b < std::ssize(x) / size; ++b) {
    Verdict verdict = judge_block(x.subspan(b * size, size), rule, codes + rule.code_bytes(b * size),
                                  scales + b * rule.scale_bytes(), contract);
    if (!verdict.failed()) continue;
    if (rule.block > 0) place = fmt::format(", block {}", b);
    return verdict;
  }
  return {};
}

Verdict judge_part(const CachePart& after, const SlotMapping& mapping, const Contract& contract) {
  const KvCache& cache = after.cache;
  const auto by_head = [](const KvTensor& tensor, int64_t slot) {
    return slot_view(tensor, slot).reshaped({tensor.heads, tensor.column.size});
  };
  for (const SlotMapping::Store& store : mapping.stores()) {
    const Tensor codes = by_head(cache.codes, store.slot);
    const Tensor scales = cache.scales ? by_head(*cache.scales, store.slot) : Tensor{};
    for (int64_t head = 0; head < after.heads(); ++head) {
      const std::vector<double> x = reference::row_of(after.rows, after.rows.at(store.token, head));
      std::string block;
      Verdict verdict;
      if (cache.scales) {
        verdict = judge_blocks(x, after.scaling(head), codes.at(head), scales.at(head), contract, block);
      } else if (is_fp8(codes.dtype)) {
        verdict = judge_codes(x, after.scale_of(head), codes.dtype, codes.at(head), contract);
      } else {
        verdict = judge_copy(x, codes.select(0, head));
      }
      if (!verdict.failed()) continue;
      const bool of_scale = verdict.detail.starts_with("the scale");
      return located(place_of((of_scale ? scales : codes).name, after.page_size(), store, after.rows.name) +
                         (after.heads() > 1 ? fmt::format(", head {}", head) : "") + block,
                     verdict);
    }
  }
  return {};
}

// The kernels of V4 and V4.1 also turn the entry, and a turn by the angle 0 may flip the sign of a zero.
void take_signs_of_zeros(const PackedParts& entry, std::vector<double>& numbers) {
  std::vector<double> stored(numbers.size());
  entry.read_unscaled(stored.data());
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (numbers[i] == 0 && stored[i] == 0) numbers[i] = stored[i];
  }
}

Verdict judge_packed(const WriteMlaCacheArgs& after, const Contract& contract) {
  const PackedEntry layout = after.entry();
  const bool has_own_rope = layout.format == CacheFormat::v32;
  for (const SlotMapping::Store& store : after.mapping.stores()) {
    const auto place = [&](const char* source) {
      return place_of("kv_cache", after.page_size(), store, source);
    };
    const PackedParts entry(layout, after.kv_cache, store.slot);
    std::vector<double> numbers = reference::entry_numbers(after, store.token);
    if (!has_own_rope) take_signs_of_zeros(entry, numbers);
    std::string block;
    const Verdict coded = judge_blocks(std::span(numbers).first(layout.coded()), after.scaling,
                                       entry.codes.data, entry.scales.data, contract, block);
    if (coded.failed()) return located(place("latent") + block, coded);
    const Verdict tail =
        judge_copy(std::span(numbers).subspan(layout.coded()), entry.rope, has_own_rope ? 0 : layout.coded());
    if (tail.failed()) return located(place(has_own_rope ? "k_rope" : "latent"), tail);
  }
  return {};
}

}  // namespace

Verdict judge_stores(const WriteKvCacheArgs& after, const Contract& contract) {
  return both(judge_part(after.k, after.mapping, contract), judge_part(after.v, after.mapping, contract));
}

Verdict judge_stores(const WriteMlaCacheArgs& after, const Contract& contract) {
  if (after.packed()) return judge_packed(after, contract);
  const std::vector<CachePart> parts = after.parts();
  return both(judge_part(parts[0], after.mapping, contract), judge_part(parts[1], after.mapping, contract));
}

}  // namespace attncheck
