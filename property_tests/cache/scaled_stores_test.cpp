// Validation of the writes to V4's entries and to KV caches with scales or stripes, and their verdict on
// models of right and faulty kernels.
#include <rapidcheck.h>

#include "core/cache/write_cache.h"
#include "property_tests/support/first_failure.h"
#include "reference/codes.h"

namespace attncheck::testing {
namespace {

CaseSource kv_writes(Names settings) {
  settings.insert(settings.end(), {"tokens=6", "kv_heads=2", "head_dim=64", "head_dim_v=64", "page_size=16"});
  return source_of("write_kv_cache", settings,
                   R"({"supports": {"kv_format": "any", "token_dtype": "any", "scale_dtype": "any",
  "swizzle_v": "any", "cache_layout": "any"}})");
}

CaseSource entry_writes(const std::string& format) {
  return source_of("write_mla_cache", {"cache_format=" + format, "tokens=3", "page_size=4"},
                   R"({"supports": {"cache_format": "any"}})");
}

// The first failure's detail, or nothing.
std::string complaint(const CaseSource& source, const KernelFn& kernel) {
  const auto failure = find_failure(source, kernel, 40, Seconds(0)).failure;
  return failure ? failure->verdict.detail : "";
}

::testing::AssertionResult mentions(const std::string& detail, const std::string& text) {
  if (detail.find(text) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << (detail.empty() ? "no case failed" : detail);
}

// A write to a cache with scales in plain fp32, any step of which can be replaced.
struct ScaledWriter {
  std::function<float(float, float, float)> scale = [](float amax, float top, float t) {
    return amax / (top * t);
  };
  std::function<float(float, float, float, float)>
      quotient;  // of x, the scale before and after rounding, and t
  std::function<double(double)> before_rounding = [](double x) { return x; };

  void write_block(std::span<const double> x, const BlockScaling& rule, std::byte* codes,
                   std::byte* at) const {
    float exact = std::max(scale(reference::amax_of(x), rule.top, rule.tensor_scale), rule.least_scale);
    if (exact < FLT_MIN) exact = 0;
    const float stored = ScaleType{rule.scale_type}.rounded(exact);
    ScaleType{rule.scale_type}.store(at, stored);
    const float divisor = rule.inverts ? exact : stored * rule.tensor_scale;
    const CodeType type{rule.format};
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const auto value = static_cast<float>(x[i]);
      float q = 0;
      if (stored > 0) q = quotient ? quotient(value, exact, stored, rule.tensor_scale) : value / divisor;
      type.set(codes, i, type.encode(before_rounding(q)));
    }
  }

  CallResult operator()(Call call) const {
    for (auto& input : call.inputs) input.second = input.second.clone();
    const auto a = WriteKvCacheArgs::read(call.inputs, call.params);
    for (const auto [token, slot] : a.mapping.stores()) {
      const Slot place{slot / a.page_size(), slot % a.page_size()};
      for (const CachePart* part : {&a.k, &a.v}) {
        const int64_t size = part->cache.block();
        for (int64_t n = 0; n < part->heads() * part->width(); n += size) {
          const int64_t head = n / part->width(), first = n % part->width();
          const BlockScaling rule = part->scaling(head);
          write_block(std::span<const double>(reference::row_of(part->rows, part->rows.at(token, head)))
                          .subspan(first, size),
                      rule, part->cache.codes.at(place, head, rule.code_bytes(first)),
                      part->cache.scales->at(place, head, first / size));
        }
      }
    }
    Tensors caches;
    for (const Output& output : a.outputs()) caches[output.name] = call.inputs.at(output.name);
    return {{}, caches};
  }
};

// The reference, with `change` made to its outputs.
KernelFn tampering(const std::function<void(const Call&, Tensors&)>& change) {
  return [change](const Call& call) {
    Tensors outputs = reference_for(call);
    change(call, outputs);
    return CallResult{{}, outputs};
  };
}

// Every f16 number, which takes in every tie and both infinities, and the fp32 numbers beside it.
TEST(ScaledStores, VectorsOfCodesMatchSingleOnes) {
  std::vector<double> x;
  for (uint32_t code = 0; code < 1U << 16U; ++code) {
    const auto value = static_cast<float>(decode(kF16, code));
    if (!std::isnan(value))
      x.insert(x.end(), {value, std::nextafter(value, 0.0F), std::nextafter(value, 2 * value)});
  }
  for (const DType dtype : {DType::e4m3fn, DType::e4m3fnuz, DType::e5m2, DType::i8, DType::u8}) {
    const CodeType type{dtype};
    std::vector<std::byte> codes(x.size());
    reference::store_codes(x, 1, dtype, codes.data());
    int64_t i = 0;
    while (i < std::ssize(x) && type.at(codes.data(), i) == type.encode(x[i])) ++i;
    EXPECT_EQ(i, std::ssize(x)) << name_of(dtype);
  }
}

TEST(ScaledStores, DivisionsAndReciprocalsBothPass) {
  const CaseSource source = kv_writes({"kv_format=token,q8_0,nvfp4"});
  EXPECT_EQ(complaint(source, ScaledWriter{}), "");
  const auto by_reciprocals = [](float amax, float top, float t) { return (1 / t) * (amax * (1 / top)); };
  EXPECT_EQ(complaint(source, ScaledWriter{.scale = by_reciprocals}), "");
  const auto as_vllm = [](float x, float /*exact*/, float stored, float t) {
    return x * (1 / (stored * (1 / (1 / t))));
  };
  EXPECT_EQ(complaint(kv_writes({"kv_format=nvfp4"}), ScaledWriter{by_reciprocals, as_vllm}), "");
}

TEST(ScaledStores, AHalfMayGoToEitherI8) {
  const auto to_even = [](double x) { return std::nearbyint(x); };
  EXPECT_EQ(complaint(kv_writes({"kv_format=q8_0", "family=ties"}), ScaledWriter{.before_rounding = to_even}),
            "");
}

TEST(ScaledStores, WrongCodesAreCaught) {
  const auto truncated = [](double x) { return std::trunc(x); };
  EXPECT_TRUE(mentions(
      complaint(kv_writes({"kv_format=token", "token_dtype=i8"}), ScaledWriter{.before_rounding = truncated}),
      ": code "));
  const auto ties_away = [](double x) { return x * (1 + 0x1p-40); };
  for (const char* format : {"token_dtype=e4m3fn", "kv_format=nvfp4"})
    EXPECT_TRUE(
        mentions(complaint(kv_writes({format}), ScaledWriter{.before_rounding = ties_away}), ": code "))
        << format;
  const auto by_stored = [](float x, float /*exact*/, float stored, float t) { return x / (stored * t); };
  EXPECT_TRUE(
      mentions(complaint(kv_writes({"kv_format=q8_0"}), ScaledWriter{.quotient = by_stored}), ": code "));
  const auto by_exact = [](float x, float exact, float /*stored*/, float t) { return x / (exact * t); };
  EXPECT_TRUE(
      mentions(complaint(kv_writes({"kv_format=nvfp4"}), ScaledWriter{.quotient = by_exact}), ": code "));
}

TEST(ScaledStores, WrongScalesAreCaught) {
  const auto caught = [](const char* format, const std::function<float(float, float, float)>& scale) {
    return mentions(complaint(kv_writes({format}), ScaledWriter{.scale = scale}), "_scale_cache, slot");
  };
  EXPECT_TRUE(caught("kv_format=q8_0", [](float amax, float, float) { return amax / 128; }));
  EXPECT_TRUE(caught("kv_format=token",
                     [](float amax, float top, float) { return amax / (top == 224 ? 240 : top); }));
  EXPECT_TRUE(
      caught("kv_format=token", [](float amax, float top, float) { return std::max(amax / top, 2e-6F); }));
  EXPECT_TRUE(caught("kv_format=nvfp4", [](float amax, float top, float) { return amax / top; }));
  EXPECT_TRUE(caught("kv_format=nvfp4",
                     [](float amax, float top, float t) { return std::max(amax / (top * t), 0x1p-9F); }));
}

TEST(ScaledStores, AnIgnoredSwizzleIsCaught) {
  const auto unswizzled = misreading([](Call& call) { call.params.erase("swizzle_v"); });
  EXPECT_TRUE(mentions(complaint(kv_writes({"swizzle_v=true"}), unswizzled), "v_scale_cache, slot"));
}

// Each cache's last element belongs to its last slot, in every form.
TEST(ScaledStores, AStrayWriteNamesItsSlot) {
  const auto check = [](const CaseSource& source, const std::string& name) {
    for_cases(source, 2, [&](Case c) {
      c.inputs["slot_mapping"] = Tensor::of(DType::i64, {-1});
      const Tensors outputs = source.operation->reference(c);
      const Tensor& cache = outputs.at(name);
      cache.data[cache.bytes() - 1] ^= std::byte{1};
      const int last = c.op == "write_kv_cache" ? 15 : 3;
      EXPECT_TRUE(mentions(source.operation->judge(c, source.contract, outputs).detail,
                           "(page " + std::to_string(cache.shape[0] - 1) + ", offset " +
                               std::to_string(last) + "), which no token"));
    });
  };
  check(kv_writes({"cache_layout=striped"}), "k_cache");
  check(kv_writes({"cache_layout=shuffled"}), "v_cache");
  check(kv_writes({"swizzle_v=true"}), "v_scale_cache");
  check(entry_writes("v4"), "kv_cache");
}

// `change` is made to every entry that is stored.
KernelFn changing_entries(const std::function<void(const PackedParts&)>& change) {
  return tampering([change](const Call& call, Tensors& outputs) {
    const auto a = WriteMlaCacheArgs::read(call.inputs, call.params);
    for (const SlotMapping::Store& store : a.mapping.stores())
      change(PackedParts(a.entry(), outputs.at("kv_cache"), store.slot));
  });
}

TEST(V4Stores, TheSpareByteMayHoldAnything) {
  uint8_t calls = 0;
  const auto spoil = [&](const PackedParts& entry) { entry.scales.data[7] = std::byte{++calls}; };
  EXPECT_EQ(complaint(entry_writes("v4"), changing_entries(spoil)), "");
}

TEST(V4Stores, OnlyAZeroMayLoseItsSign) {
  const auto unsign = [](const PackedParts& entry) {
    std::replace(entry.codes.data, entry.codes.data + entry.codes.numel(), std::byte{0x80}, std::byte{0});
  };
  CaseSource zeros = entry_writes("v41");
  zeros.allowed.pin("family=zeros");
  EXPECT_EQ(complaint(zeros, changing_entries(unsign)), "");
  EXPECT_TRUE(mentions(complaint(entry_writes("v41"), changing_entries(unsign)), "expected 0x80"));
}

TEST(V4Stores, WrongEntriesAreCaught) {
  const auto caught = [](const char* format, const std::string& text, void (*change)(const PackedParts&)) {
    return mentions(complaint(entry_writes(format), changing_entries(change)), text);
  };
  EXPECT_TRUE(
      caught("v4", "block 6: the scale is", [](const PackedParts& e) { e.set_scale(6, e.scale(5)); }));
  EXPECT_TRUE(caught("v4", "number 511 is", [](const PackedParts& e) { e.rope.write(e.rope.at(63), 0); }));
  EXPECT_TRUE(caught("v41", "block 0: the scale is",
                     [](const PackedParts& e) { e.set_scale(0, std::max(e.scale(0), 0x1p-13)); }));
  EXPECT_TRUE(caught("v41_fp4", "block 31: code 14", [](const PackedParts& e) {
    std::byte& pair = *e.codes.at(255);
    pair = pair << 4U | pair >> 4U;
  }));
}

TEST(ScaledStores, BadInputIsNamed) {
  const auto refused = [](const CaseSource& source, const std::function<void(Case&)>& change,
                          const std::string& text) {
    Case c = source.generate(0);
    change(c);
    return rejects([&] { source.operation->validate(c, source.contract); }, text);
  };
  const auto with_input = [](const char* name, const Tensor& input) {
    return [=](Case& c) { c.inputs[name] = input; };
  };
  const Tensor one = Tensor::full(DType::f32, {1}, 1);
  EXPECT_TRUE(refused(kv_writes({"kv_format=token"}), with_input("k_scale", one),
                      R"(kv_format "token" takes no k_scale)"));
  EXPECT_TRUE(refused(
      kv_writes({"kv_format=nvfp4"}), [](Case& c) { c.inputs.erase("v_scale_cache"); }, "v_scale_cache"));
  EXPECT_TRUE(refused(kv_writes({"kv_format=q8_0", "scale_dtype=f16", "dtype=f32", "padding=false"}),
                      with_input("v", Tensor::full(DType::f32, {6, 2, 64}, 1e7)),
                      "must fit in the f16 of v_scale_cache"));
  EXPECT_TRUE(refused(entry_writes("v4"), with_input("kv_scale", one), "only an FP8 cache takes a kv_scale"));
  EXPECT_TRUE(
      refused(entry_writes("v41"), [](Case& c) { c.params["pow2_scale"] = true; }, "'pow2_scale' is for"));
  EXPECT_TRUE(refused(entry_writes("v41"), [](Case& c) { c.params["cache_format"] = "v4"; }, "bytes=584"));
}

TEST(ScaledStores, EveryShrinkIsAValidCase) {
  for (const CaseSource& source : {kv_writes({"kv_format=token,q8_0,nvfp4"}),
                                   kv_writes({"cache_layout=shuffled"}), entry_writes("v4")}) {
    for (int64_t index = 0; index < 3; ++index) {
      for (const AnySpec& smaller : source.draw(index).value().shrinks())
        EXPECT_NO_THROW(source.operation->validate(smaller.build(source.contract), source.contract));
    }
  }
}

}  // namespace
}  // namespace attncheck::testing
