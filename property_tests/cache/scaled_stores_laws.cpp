// Laws of the writes to V4's entries, and to KV caches with scales or stripes.
#include "core/cache/write_cache.h"
#include "property_tests/support/kernel_under_test.h"
#include "reference/codes.h"

namespace attncheck::testing {
namespace {

CaseSource source_of_any_form(const std::string& op, const Names& settings) {
  const char* forms = op == "write_kv_cache"
                          ? R"("kv_format": "any", "token_dtype": "any", "scale_dtype": "any",
  "swizzle_v": "any", "cache_layout": "any")"
                          : R"("cache_format": "any")";
  return source_of(op, settings, std::string(R"({"supports": {)") + forms + "}}");
}

Case after_write(KernelUnderTest& writer, Case c) {
  for (const auto& [name, cache] : writer.outputs(c)) c.inputs.at(name) = cache;
  return c;
}

// Each number is within `share` of its block's amax: half the codes' widest step, over the code of amax.
void expect_near_by_block(std::span<const double> x, std::span<const double> read, int64_t block,
                          double share) {
  for (int64_t first = 0; first < std::ssize(x); first += block) {
    const double error = share * reference::amax_of(x.subspan(first, block));
    for (int64_t i = first; i < first + block; ++i) ASSERT_NEAR(read[i], x[i], error) << "number " << i;
  }
}

// In e2m1 that step is 2, and an e4m3fn scale may be 1/16 off.
constexpr double kE2m1Share = 1.0 / 6 * 17 / 16;
constexpr double kE4m3Share = 1.0 / 16;

TEST(Laws, AV4EntryReadsBackAsWhatWasWritten) {
  KernelUnderTest writer("write_mla_cache");
  const Names settings{"cache_format=v4,v41,v41_fp4", "family=normal", "dtype=bf16", "tokens=5"};
  for_cases(source_of_any_form("write_mla_cache", settings), 9, [&](const Case& c) {
    const Case written = after_write(writer, c);
    const auto a = WriteMlaCacheArgs::read(written.inputs, written.params);
    const PackedEntry layout = a.entry();
    for (const auto [token, slot] : a.mapping.stores()) {
      const std::vector<double> x = reference::row_of(a.latent, a.latent.at(token));
      std::vector<double> read(x.size());
      PackedParts(layout, a.kv_cache, slot).decode(read.data());
      expect_near_by_block(std::span(x).first(layout.coded()), read, layout.block(),
                           a.format == CacheFormat::v41_fp4 ? kE2m1Share : kE4m3Share);
      EXPECT_TRUE(std::equal(x.begin() + layout.coded(), x.end(), read.begin() + layout.coded()));
    }
  });
}

TEST(Laws, ACacheWithScalesReadsBackAsWhatWasWritten) {
  KernelUnderTest writer("write_kv_cache");
  const Names settings{"kv_format=token,q8_0,nvfp4", "family=normal", "kv_scale=none", "tokens=5",
                       "kv_heads=2"};
  for_cases(source_of_any_form("write_kv_cache", settings), 16, [&](const Case& c) {
    const Case written = after_write(writer, c);
    const auto a = WriteKvCacheArgs::read(written.inputs, written.params);
    const DType codes = a.k.code_type();
    const double share = codes == DType::i8   ? 0.5 / 127 + 0x1p-10
                         : codes == DType::u8 ? kE2m1Share
                                              : kE4m3Share;
    for (const auto [token, slot] : a.mapping.stores()) {
      for (const CachePart* part : {&a.k, &a.v}) {
        std::vector<double> read(part->width());
        part->cache.decode({slot / a.page_size(), slot % a.page_size()}, 1, read.data());
        expect_near_by_block(reference::row_of(part->rows, part->rows.at(token, 1)), read,
                             part->cache.block(), share);
      }
    }
  });
}

// [pages,P,Hk,width], by the axes that the manual gives.
Tensor without_stripes(const Tensor& cache, bool keys) {
  const Shape& s = cache.shape;
  if (keys) return cache.transposed(2, 3).transposed(1, 2).reshaped({s[0], s[3], s[1], s[2] * s[4]});
  if (cache.rank() == 4) return cache.transposed(2, 3).transposed(1, 2).compact();
  return cache.transposed(3, 4).reshaped({s[0], s[1], s[2] * s[4], s[3]}).transposed(1, 2).compact();
}

TEST(Laws, AWriteToStripesIsThePlainWritePermuted) {
  KernelUnderTest writer("write_kv_cache");
  const Names settings{"cache_layout=striped,shuffled", "tokens=7", "kv_heads=2"};
  for_cases(source_of_any_form("write_kv_cache", settings), 10, [&](const Case& c) {
    Case plain = c;
    plain.params["layout"] = "NHD";
    Tensors permuted = writer.outputs(c);
    for (auto& [name, cache] : permuted) {
      cache = without_stripes(cache, name == "k_cache");
      plain.inputs[name] = without_stripes(c.inputs.at(name), name == "k_cache");
    }
    const Tensors expected = writer.outputs(plain);
    for (const auto& [name, cache] : permuted)
      EXPECT_EQ(first_difference(cache, expected.at(name)), -1) << name;
  });
}

// The bytes of K's codes and scales for one head of 32 numbers, which starts with `numbers` and ends in
// zeros.
std::pair<std::vector<int>, Tensor> stored_head(const char* format, DType codes, DType scales,
                                                std::vector<double> numbers) {
  numbers.resize(32);
  Case c{"write_kv_cache", {{"kv_format", format}}, {{"slot_mapping", Tensor::of(DType::i32, {0})}}};
  const int64_t bytes = codes == DType::u8 ? 16 : 32;
  for (const std::string name : {"k", "v"}) {
    c.inputs[name] = tensor(DType::f32, {1, 1, 32}, numbers);
    c.inputs[name + "_cache"] = Tensor::full(codes, {1, 1, 1, bytes}, 9);
    c.inputs[name + "_scale_cache"] =
        Tensor::full(scales, std::string(format) == "token" ? Shape{1, 1, 1} : Shape{1, 1, 1, 32 / bytes}, 9);
  }
  const Tensors out = KernelUnderTest("write_kv_cache").outputs(c);
  std::vector<int> stored(8);
  for (int i = 0; i < 8; ++i) stored[i] = static_cast<int>(out.at("k_cache").integer(0, 0, 0, i));
  return {stored, out.at("k_scale_cache")};
}

TEST(Laws, TiesGoToTheEvenE2m1CodeAndAwayFromZeroInI8) {
  using Bytes = std::vector<int>;
  const auto nvfp4 = [](const std::vector<double>& x) {
    return stored_head("nvfp4", DType::u8, DType::e4m3fn, x);
  };
  EXPECT_EQ(nvfp4({0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.25, -5}).first,
            (Bytes{0x20, 0x42, 0x64, 0x76, 0xe8, 0, 0, 0}));
  EXPECT_EQ(stored_head("q8_0", DType::i8, DType::f16, {-127, 0.5, -0.5, 2.5, 0.5 - 0x1p-25, 126.5}).first,
            (Bytes{-127, 1, -1, 3, 0, 127, 0, 0}));

  const auto [saturated, largest_scale] = nvfp4({1e6, -3000, 448});
  EXPECT_EQ(saturated, (Bytes{0xf7, 0x02, 0, 0, 0, 0, 0, 0}));
  EXPECT_EQ(largest_scale.real(0), 448);
  const auto [signs, no_scale] = nvfp4({-1e-4, 1e-4});
  EXPECT_EQ(signs, (Bytes{0x08, 0, 0, 0, 0, 0, 0, 0}));
  EXPECT_EQ(no_scale.real(0), 0);
}

TEST(Laws, SmallBlocksGetTheFloorOrAScaleOfZero) {
  const auto [floored, floor] = stored_head("token", DType::i8, DType::f32, {1e-5});
  EXPECT_EQ(floored[0], 10);
  EXPECT_EQ(floor.real(0), 1e-6F);
  const auto [zeros, flushed] = stored_head("q8_0", DType::i8, DType::f32, {100 * 0x1p-126});
  EXPECT_EQ(zeros[0], 0);
  EXPECT_EQ(flushed.real(0), 0);
  const auto [kept, lost] = stored_head("q8_0", DType::i8, DType::f16, {1e-9});  // the codes come first
  EXPECT_EQ(kept[0], 127);
  EXPECT_EQ(lost.real(0), 0);
}

}  // namespace
}  // namespace attncheck::testing
