#include "core/mla/listed_cache.h"

#include <cmath>

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

// With R = 0 a "v32" entry is as wide as a "v41" one, whose one-byte exponents read as fp32 numbers of 2^64
// or more, unless its block is under 10^-7. No fp32 product of two such numbers is finite.
constexpr double kLeastMisreadScale = 0x1p64;

void check_listed_entry(const ListedCache& list, int64_t slot) {
  const Tensor& cache = list.kv_cache;
  const int64_t page = slot / list.page_size();
  const int64_t row = slot % list.page_size();
  if (!list.is_packed()) {
    const int64_t channel = cache.first_non_finite(list.entry(slot));
    if (channel >= 0) reject_non_finite(cache.name, {page, row, channel}, cache.real(page, row, channel));
    return;
  }
  const PackedParts parts = list.parts(slot);
  const auto part_name = [&](const Tensor& part) {
    return fmt::format("{}{}.{}", cache.name, to_string(Shape{page, row}), part.name);
  };
  for (const Tensor* part : {&parts.codes, &parts.scales, &parts.rope}) {
    if (const int64_t i = part->first_non_finite(part->data); i >= 0)
      reject_non_finite(part_name(*part), {i}, part->real(i));
  }
  if (parts.scales.dtype == DType::e4m3fn) return;
  const bool may_be_v41 = list.packing.format == CacheFormat::v32 && list.packing.rope_dim == 0;
  for (int64_t b = 0; b < list.packing.blocks(); ++b) {
    const double scale = parts.scale(b);
    if (std::isnan(scale)) reject_non_finite(part_name(parts.scales), {b}, scale);
    if (may_be_v41 && std::abs(scale) >= kLeastMisreadScale) {
      reject(
          "{}[{}] is {:.3g}, but must be under 2^64. A packed entry has an fp32 scale for every 128 codes; "
          "for "
          "a cache with an e8m0 scale for every 32, as DeepSeek V4.1's, give {} = \"v41\"",
          part_name(parts.scales), b, scale, list.names.format);
    }
  }
}

}  // namespace

void ListedCache::read_list(const Arguments& in, const DTypes& cache_types, int64_t tokens) {
  kv_cache = in.tensor(names.cache, cache_types, {{"pages"}, {"P"}, {"entry"}});
  packing.expect_fits(kv_cache, names.format);
  if (!is_packed())
    expect_shape(kv_cache, {{"pages"}, {"P"}, {"C+R", packing.latent_dim + packing.rope_dim}});
  expect_size("the page size", page_size(), 1, limits::kTokens);
  expect_size("the number of slots", slots(), 0, INT32_MAX);
  indices = in.tensor(names.indices, kIndexTypes, {{"T", tokens}, {"k"}});
  expect_size("the length of a row of " + indices.name, topk(), 0, limits::kTokens);
  topk_length = in.optional_tensor(names.length, kIndexTypes, {{"T", tokens}});
}

void ListedCache::check_list() const {
  std::vector<bool> checked(slots());
  for (int64_t t = 0; t < indices.shape[0]; ++t) {
    const int64_t length = listed(t);
    expect_size(fmt::format("{}[{}]", names.length, t), length, 0, topk());
    for (int64_t i = 0; i < length; ++i) {
      const int64_t slot = indices.integer(t, i);
      if (slot >= slots()) {
        reject("{}[{}][{}] is {}, but {} has {}", names.indices, t, i, slot, names.cache,
               count_of(slots(), "slot"));
      }
      if (slot < 0 || checked[slot]) continue;
      check_listed_entry(*this, slot);
      checked[slot] = true;
    }
  }
}

void ListedCache::read_entry(int64_t slot, double* numbers) const {
  if (is_packed()) {
    parts(slot).decode(numbers);
  } else {
    kv_cache.read_row(entry(slot), numbers);
  }
}

}  // namespace attncheck
