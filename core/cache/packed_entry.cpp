#include "core/cache/packed_entry.h"

#include <algorithm>

#include "core/error.h"
#include "core/microscaling.h"

namespace attncheck {
namespace {

EntryOffsets offsets_in_page(const PackedEntry& entry, int64_t page_size, int64_t row_stride) {
  if (!entry.is_split()) return {row_stride, entry.rope_offset(), entry.scales_offset(), row_stride};
  const int64_t numbers = entry.code_bytes() + entry.tail_bytes();
  return {numbers, entry.code_bytes(), numbers * page_size, entry.bytes() - numbers};
}

}  // namespace

CacheFormat read_cache_format(Arguments& in, const Params& params, const std::string& name,
                              CacheFormat otherwise) {
  if (!params.contains(name)) return otherwise;
  const std::string chosen = in.choice(name, name_of(otherwise), kCacheFormatNames);
  return static_cast<CacheFormat>(std::ranges::find(kCacheFormatNames, chosen) - kCacheFormatNames.begin());
}

EntryOffsets PackedEntry::offsets_in(const Tensor& cache) const {
  return offsets_in_page(*this, cache.shape[1], cache.strides[1]);
}

void PackedEntry::expect_fits(const Tensor& cache, std::string_view name) const {
  if (format == CacheFormat::v32) {
    if (cache.dtype != DType::u8) return;
    if (latent_dim % kBlock != 0)
      reject("latent_dim is {}, but a packed cache needs a multiple of {}", latent_dim, kBlock);
    in_context(fmt::format("{} \"v32\", the default", name),
               [&] { expect_shape(cache, {{"pages"}, {"P"}, {"C+C/32+2R", bytes()}}); });
  } else {
    const std::string what = fmt::format("{} \"{}\"", name, name_of(format));
    if (cache.dtype != DType::u8) reject("{} is {}, but {} needs u8", cache.name, name_of(cache.dtype), what);
    if (latent_dim != kV4Numbers || rope_dim != 0) {
      reject("C is {} and R is {}, but {} needs C = {} and R = 0: its rotated numbers are part of the latent",
             latent_dim, rope_dim, what, kV4Numbers);
    }
    in_context(what, [&] { expect_shape(cache, {{"pages"}, {"P"}, {"bytes", bytes()}}); });
  }
  if (cache.numel() == 0) return;
  if (cache.strides[2] != 1) {
    reject("the bytes of a packed entry must be contiguous, but {} has strides {}", cache.name,
           to_string(cache.strides));
  }
  if (is_split() && cache.shape[1] > 1 && cache.strides[1] != bytes()) {
    reject("the bytes of a \"{}\" page must be contiguous, but {} has strides {}", name_of(format),
           cache.name, to_string(cache.strides));
  }
}

PackedParts::PackedParts(const PackedEntry& of, const Tensor& cache, int64_t slot)
    : PackedParts(of, cache.at(slot / cache.shape[1]), of.offsets_in(cache), slot % cache.shape[1]) {}

PackedParts::PackedParts(const PackedEntry& of, std::byte* entry)
    : PackedParts(of, entry, offsets_in_page(of, 1, of.bytes()), 0) {}

PackedParts::PackedParts(const PackedEntry& of, std::byte* page, const EntryOffsets& offsets, int64_t row)
    : layout(of),
      codes{of.code_type(), {of.code_bytes()}, {1}, page + row * offsets.entry_stride, {}, "codes"},
      scales{
          of.scale_type(), {of.blocks()}, {1}, page + offsets.scales_offset + row * offsets.scales_stride, {},
          "scales"},
      rope{PackedEntry::kRope, {of.tail()}, {1}, codes.data + offsets.tail_offset, {}, "rope"} {}

double PackedParts::scale(int64_t block) const {
  return scales.dtype == DType::u8 ? e8m0::decode(scales.integer(block)) : scales.real(block);
}

void PackedParts::set_scale(int64_t block, double value) const {
  if (scales.dtype == DType::u8) value = std::isnan(value) ? e8m0::kNanCode : e8m0::encode(value);
  scales.write(scales.at(block), value);
}

void PackedParts::read_unscaled(double* numbers) const {
  if (codes.dtype == DType::u8) {
    static constexpr auto kValues = [] {  // so that no branch depends on a sign
      std::array<double, 2 * e2m1::kSign> values{};
      for (uint32_t code = 0; code < values.size(); ++code) values[code] = e2m1::decode(code);
      return values;
    }();
    const int64_t count = layout.coded();
    for (int64_t i = 0; i < count; ++i) numbers[i] = kValues[e2m1::code_at(codes.data, i)];
  } else {
    codes.read_row(codes.data, numbers);
  }
  rope.read_row(rope.data, numbers + layout.coded());
}

void PackedParts::decode(double* numbers) const {
  read_unscaled(numbers);
  const int64_t block = layout.block();
  for (int64_t b = 0; b < layout.blocks(); ++b) {
    const double factor = scale(b);
    for (int64_t i = b * block; i < (b + 1) * block; ++i) numbers[i] *= factor;
  }
}

}  // namespace attncheck
