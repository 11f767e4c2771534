// Validation of the exact stores, and their verdict on models of right and faulty kernels.
#include "reference/codes.h"
#include "core/cache/write_cache.h"
#include "core/files.h"
#include "core/indexer/quantize.h"
#include "property_tests/support/first_failure.h"

namespace attncheck::testing {
namespace {

const std::string kReciprocal = R"({"arithmetic": {"scaling": "reciprocal"}})";

// A quantizer in plain fp32, any step of which can be replaced.
struct Quantizer {
  int64_t skipped = 0;  // numbers at the end of a block that amax misses
  float floor = 1e-4F;
  float fnuz_top = 224;
  std::function<float(float, float)> scale = [](float amax, float top) { return amax * (1 / top); };
  std::function<float(float)> raise = [](float s) {
    return static_cast<float>(std::exp2(std::ceil(std::log2(double{s}))));
  };
  std::function<float(float, float)> quotient = [](float x, float s) { return x / s; };
  std::function<uint32_t(const Format&, double)> code = encode;

  CallResult operator()(const Call& call) const {
    const auto a = QuantizeArgs::read(call.inputs, call.params);
    const Tensor codes = call.outputs.at("codes"), scales = call.outputs.at("scales");
    for (int64_t t = 0; t < a.tokens(); ++t) {
      const std::vector<double> row = reference::row_of(a.x, a.x.at(t));
      for (int64_t b = 0; b < a.blocks(); ++b) {
        const double* x = &row[b * a.block];
        float amax = floor;
        for (int64_t i = 0; i < a.block - skipped; ++i)
          amax = std::max(amax, static_cast<float>(std::abs(x[i])));
        float s = scale(amax, codes.dtype == DType::e4m3fnuz ? fnuz_top : 448);
        if (a.scaling.pow2) s = raise(s);
        scales.write(scales.at(t, b), s);
        std::byte* out = codes.at(t, b * a.block);
        for (int64_t i = 0; i < a.block; ++i)
          out[i] =
              static_cast<std::byte>(code(format_of(codes.dtype), quotient(static_cast<float>(x[i]), s)));
      }
    }
    return {{}, call.outputs};
  }
};

float times_reciprocal(float x, float s) { return x * (1 / s); }

CaseResult run(const Quantizer& kernel, const std::string& contract = "{}") {
  return first_failure(source_of("quantize", {"tokens=4", "blocks=2"}, contract), kernel);
}

::testing::AssertionResult fails_with(const CaseResult& result, const std::string& text) {
  if (!result.verdict.failed()) return ::testing::AssertionFailure() << "no case failed";
  if (result.smallest_verdict.detail.find(text) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << result.smallest_summary << ": " << result.smallest_verdict.detail;
}

TEST(Codes, BothFormulasForTheScalePass) {
  EXPECT_EQ(run({}).verdict.detail, "");
  EXPECT_EQ(run({.scale = std::divides<float>()}).verdict.detail, "");
}

TEST(Codes, AReciprocalPassesOnlyWhereItIsDeclared) {
  EXPECT_TRUE(fails_with(run({.quotient = times_reciprocal}), "x * (1 / scale) gives that code"));
  EXPECT_EQ(run({.quotient = times_reciprocal}, kReciprocal).verdict.detail, "");
  EXPECT_EQ(run({}, kReciprocal).verdict.detail, "");
}

TEST(Codes, WrongScalesAreCaught) {
  EXPECT_TRUE(fails_with(run({.skipped = 1}), "the scale is"));
  EXPECT_TRUE(fails_with(run({.floor = 0}), "the scale is"));
  EXPECT_TRUE(fails_with(run({.floor = 1e-10F}), "the scale is"));
  EXPECT_TRUE(fails_with(run({.fnuz_top = 240}), "the scale is"));
  EXPECT_TRUE(
      fails_with(run({.raise = [](float s) { return std::ldexp(2.0F, std::ilogb(s)); }}), "the scale is"));
  EXPECT_TRUE(fails_with(run({.raise = [](float s) { return std::exp2(std::round(std::log2(s))); }}),
                         "the scale is"));
}

TEST(Codes, AScaleHasNoFloorOnlyWhereThatIsDeclared) {
  const std::string no_floor =
      R"({"conventions": {"scale_floor": false}, "arithmetic": {"scaling": "reciprocal"}})";
  const auto clamped = [](float x, float s) {
    return std::fmin(std::fmax(times_reciprocal(x, s), -448.0F), 448.0F);
  };
  const auto one_for_zeros = [](float amax, float top) { return amax == 0 ? 1 : amax / top; };
  EXPECT_EQ(run({.floor = 0, .quotient = clamped}, no_floor).verdict.detail, "");
  EXPECT_EQ(run({.floor = 0, .scale = one_for_zeros}, no_floor).verdict.detail, "");
  EXPECT_TRUE(fails_with(run({.floor = 0}, no_floor), "(nan)"));  // 0/0
  EXPECT_TRUE(fails_with(run({}, no_floor), "the scale is"));
  EXPECT_TRUE(fails_with(first_failure(source_of("quantize", {"family=tiny"}), Quantizer{.floor = 0}),
                         R"(declares "scale_floor": false)"));
}

TEST(Codes, EveryStoreWithAFloorKnowsTheConvention) {
  for (const char* op : {"write_index_cache", "write_mla_cache"}) {
    Names settings{"family=tiny", "pow2_scale=true"};
    const auto floored = misreading([](Call&) {});
    EXPECT_TRUE(
        fails_with(first_failure(source_of(op, settings, R"({"conventions": {"scale_floor": false}})"),
                                 floored, Seconds(0)),
                   "the scale is"))
        << op;
  }
}

TEST(Codes, AV41CacheIsNotReadAsPackedEntries) {
  const Case c{"sparse_mla",
               {{"scale", 0.3}, {"latent_dim", int64_t{512}}},
               {{"q", Tensor::full(DType::bf16, {1, 1, 512}, 1)},
                {"kv_cache", Tensor::full(DType::u8, {1, 1, 528}, 0x78)},  // codes of 256, and scales of 2^-7
                {"indices", Tensor::zeros(DType::i32, {1, 1})}}};
  EXPECT_TRUE(rejects([&] { CaseCheck(c, operation_named(c.op).contract("")); }, "DeepSeek V4.1"));
}

TEST(Codes, WrongRoundingIsCaughtEvenWhereAReciprocalIsDeclared) {
  const auto ties_away = [](const Format& format, double x) { return encode(format, x * (1 + 0x1p-40)); };
  const auto through_f16 = [](const Format& format, double x) {
    return encode(format, decode(kF16, encode(kF16, x)));
  };
  const auto no_subnormals = [](const Format& format, double x) {
    return encode(format, std::abs(x) < std::ldexp(1.0, 1 - format.bias) ? 0 * x : x);
  };
  const auto signed_zero = [](const Format& format, double x) {
    return encode(format, x) | (std::signbit(x) ? 0x80U : 0);
  };
  for (const std::string& contract : {std::string("{}"), kReciprocal}) {
    EXPECT_TRUE(fails_with(run({.code = ties_away}, contract), ": code "));
    EXPECT_TRUE(fails_with(run({.code = through_f16}, contract), ": code "));
    EXPECT_TRUE(fails_with(run({.code = no_subnormals}, contract), ": code "));
    EXPECT_TRUE(fails_with(run({.code = signed_zero}, contract), "is 0x80 (nan)"));
  }
}

TEST(Codes, AFailureShrinksToOneBlock) {
  const CaseResult result = first_failure(source_of("quantize"), Quantizer{.fnuz_top = 240});
  EXPECT_EQ(result.smallest_summary, "1 token; 1 block of 8; bf16 to e4m3fnuz");
}

const Names kCacheWrites{"write_kv_cache", "write_mla_cache", "write_index_cache"};

TEST(CacheFaults, APaddingTokenThatIsStored) {
  for (const std::string& op : kCacheWrites) {
    const auto clamped = [](Call& call) {
      const Tensor& slots = call.inputs.at("slot_mapping");
      for (int64_t i = 0; i < slots.numel(); ++i) slots.write(slots.at(i), std::max(0.0, slots.real(i)));
    };
    EXPECT_TRUE(fails_with(first_failure(source_of(op, {"poison=huge"}), misreading(clamped)),
                           "slot 0 (page 0, offset 0)"))
        << op;
  }
}

TEST(CacheFaults, ALastTokenThatIsNotStored) {
  for (const std::string& op : kCacheWrites) {
    const auto shortened = [](Call& call) {
      Tensor& slots = call.inputs.at("slot_mapping");
      slots = slots.slice(0, 0, std::min<int64_t>(slots.numel(), 8));
    };
    const CaseResult result = first_failure(source_of(op, {"padding=false"}), misreading(shortened));
    EXPECT_TRUE(fails_with(result, "[8]")) << op;
  }
}

TEST(CacheFaults, ScalesThatAreMixedUp) {
  const auto run_with = [](const std::string& op, const std::function<void(Tensors&)>& change) {
    return first_failure(source_of(op), misreading([&](Call& call) { change(call.inputs); }));
  };
  EXPECT_TRUE(
      fails_with(run_with("write_kv_cache", [](Tensors& in) { in.erase("v_scale"); }), "v_cache, slot"));
  EXPECT_TRUE(fails_with(run_with("write_kv_cache",
                                  [](Tensors& in) {
                                    if (in.contains("k_scale")) in["v_scale"] = in["k_scale"];
                                  }),
                         "v_cache, slot"));
  EXPECT_TRUE(fails_with(run_with("write_kv_cache",
                                  [](Tensors& in) {
                                    if (in.contains("k_scale")) in["k_scale"] = in["k_scale"].slice(0, 0, 1);
                                  }),
                         "head 1"));
  EXPECT_TRUE(
      fails_with(run_with("write_mla_cache", [](Tensors& in) { in.erase("kv_scale"); }), "kv_cache, slot"));
}

TEST(CacheFaults, PackedScalesThatBecomePowersOfTwo) {
  const auto rounded = [](Call& call) {
    call.params["pow2_scale"] = call.inputs.at("kv_cache").dtype == DType::u8;
  };
  EXPECT_TRUE(
      fails_with(first_failure(source_of("write_mla_cache"), misreading(rounded)), "block 0: the scale is"));
}

TEST(CacheFaults, AScaleThatFollowsItsCodes) {
  const KernelFn interleaving = [](Call call) {
    const Shape shape = call.inputs.at("cache").shape;
    const int64_t entry = call.inputs.at("k").shape[1] + 4;
    call.inputs["cache"] = call.inputs["cache"].reshaped({shape[0] * shape[1] / entry, entry});
    return CallResult{{}, {{"cache", reference_for(call).at("cache").reshaped(shape)}}};
  };
  const CaseResult result = first_failure(source_of("write_index_cache"), interleaving);
  EXPECT_TRUE(result.smallest_summary.starts_with("1 token; page 2; keys of 8;")) << result.smallest_summary;
}

TEST(CacheFaults, AnFnuzCacheThatIsWrittenAsE4m3fn) {
  const KernelFn confused = [](Call call) {
    const DType type = call.inputs.at("kv_cache").dtype;
    if (type == DType::e4m3fnuz) call.inputs["kv_cache"].dtype = DType::e4m3fn;
    Tensors out = reference_for(call);
    out["kv_cache"].dtype = type;
    return CallResult{{}, out};
  };
  EXPECT_TRUE(fails_with(first_failure(source_of("write_mla_cache"), confused), "from latent[0]: code"));
}

// Three tokens, and two pages of four slots.
Case small(const std::string& op) {
  const auto ones = [](DType dtype, const Shape& shape) { return Tensor::full(dtype, shape, 1); };
  const Tensor slots = Tensor::of(DType::i64, {5, -1, 2});
  const Tensor rows = ones(DType::bf16, {3, 8});
  if (op == "write_index_cache")
    return {op, {}, {{"k", rows}, {"slot_mapping", slots}, {"cache", ones(DType::u8, {2, 48})}}};
  if (op == "write_mla_cache")
    return {op,
            {},
            {{"latent", rows},
             {"k_rope", rows.clone()},
             {"slot_mapping", slots},
             {"kv_cache", ones(DType::e5m2, {2, 4, 16})}}};
  const Tensor heads = ones(DType::bf16, {3, 2, 8}), cache = ones(DType::e4m3fn, {2, 4, 2, 8});
  return {
      op,
      {},
      {{"k", heads}, {"v", heads.clone()}, {"slot_mapping", slots}, {"k_cache", cache}, {"v_cache", cache}}};
}

// An examination makes no call, and so touches no cache, unless it can be constructed.
::testing::AssertionResult refuses(Case c, const Tensors& inputs, const std::string& text,
                                   const Params& params = {}) {
  for (const auto& [name, input] : inputs) c.inputs[name] = input;
  c.params = params;
  return rejects([&] { CaseCheck(c, operation_named(c.op).contract("")); }, text);
}

TEST(StoreValidation, BadSlotsAreNamed) {
  for (const std::string& op : kCacheWrites) {
    const auto with_slots = [&](const std::vector<int64_t>& slots, const std::string& text) {
      return refuses(small(op), {{"slot_mapping", Tensor::of(DType::i64, slots)}}, text);
    };
    EXPECT_TRUE(with_slots({5, -1, 5}, "slot_mapping[2] repeats slot 5 of slot_mapping[0]"));
    EXPECT_TRUE(with_slots({7, 8}, "slot_mapping[1] is 8, but "));
    EXPECT_TRUE(with_slots({int64_t{1} << 62}, "cache has 8 slots (2 pages of 4)"));
    EXPECT_TRUE(with_slots({0, 1, 2, 3}, "slot_mapping has 4 entries, but the case has only 3 tokens"));
  }
}

// The file is its own output, so its cache is the one at stake. Token 0 has a good slot.
TEST(StoreValidation, ABadSlotLeavesTheCacheAsItWas) {
  const ScratchFolder folder;
  const std::string path = folder / "case.safetensors";
  for (const std::string& op : kCacheWrites) {
    Case c = small(op);
    c.inputs["slot_mapping"] = Tensor::of(DType::i64, {1, 5, 5});
    save_case(c, path);
    const std::string before = read_text_file(path);
    for (const Ran& ran : {attncheck({"eval", path, "-o", path}),
                           attncheck({"eval", path, "-o", path, "--backend", "emu-hip"})}) {
      EXPECT_EQ(ran.status, 2);
      EXPECT_TRUE(ran.said("repeats slot 5")) << ran.output;
    }
    EXPECT_EQ(read_text_file(path), before);
  }
}

TEST(StoreValidation, PinsThatNoMemoryHoldsAreRefused) {
  for (const std::string& op : kCacheWrites)
    EXPECT_TRUE(rejects([&] { source_of(op, {"tokens=60000000", "page_size=60000000"}).generate(0); },
                        "3e8 numbers"));
}

TEST(StoreValidation, OnlyStoredRowsMustBeFinite) {
  const Case c = small("write_kv_cache");
  const Tensor& v = c.inputs.at("v");
  v.select(0, 1).fill(kNaN);
  EXPECT_NO_THROW(CaseCheck(c, operation_named(c.op).contract("")));
  v.write(v.at(2, 1, 3), kInfinity);
  EXPECT_TRUE(refuses(c, {}, "v[2,1,3] is infinite"));
}

TEST(StoreValidation, CachesAndScalesMustFit) {
  const auto zeros = Tensor::zeros;
  const Case kv = small("write_kv_cache"), mla = small("write_mla_cache");
  EXPECT_TRUE(
      refuses(kv, {{"k_scale", zeros(DType::f32, {1})}}, "k_scale[0] is 0, but must be finite and at least"));
  EXPECT_TRUE(refuses(kv, {{"v_scale", zeros(DType::f32, {3})}}, "must be [1] or [Hk=2]"));
  EXPECT_TRUE(
      refuses(kv, {{"k_cache", zeros(DType::f16, {2, 4, 2, 8})}}, "k_cache is f16, but must be bf16 or"));
  EXPECT_TRUE(
      refuses(kv, {{"v_cache", zeros(DType::e4m3fn, {3, 4, 2, 8})}}, "must be [pages=2,P=4,Hk=2,Dv=8]"));
  EXPECT_TRUE(refuses(kv, {}, "must be [pages,Hk=2,P,D=8]", {{"layout", "HND"}}));
  EXPECT_TRUE(refuses(mla, {}, "only a packed cache", {{"pow2_scale", true}}));
  EXPECT_TRUE(
      refuses(mla, {{"kv_cache", zeros(DType::u8, {2, 4, 28})}}, "a packed cache needs a multiple of 128"));
  const Tensor latent = zeros(DType::bf16, {3, 128});
  EXPECT_TRUE(refuses(mla, {{"latent", latent}, {"kv_cache", zeros(DType::u8, {2, 4, 136})}}, "=148]"));
  EXPECT_TRUE(refuses(
      mla,
      {{"latent", latent}, {"kv_cache", zeros(DType::u8, {2, 4, 148})}, {"kv_scale", zeros(DType::f32, {1})}},
      "only an FP8 cache takes a kv_scale"));
  EXPECT_TRUE(
      refuses(small("write_index_cache"), {{"cache", zeros(DType::u8, {2, 50})}}, "multiple of d + 4 = 12"));
  EXPECT_TRUE(refuses({"quantize"}, {{"x", zeros(DType::f32, {1, 100})}},
                      "'block' is 128, but must divide the width of x, 100"));
  EXPECT_TRUE(refuses({"quantize"}, {{"x", Tensor::full(DType::f32, {1, 128}, kNaN)}}, "x[0,0] is NaN"));
  EXPECT_TRUE(
      refuses({"hadamard"}, {{"x", zeros(DType::f32, {1, 24})}}, "is 24, but must be a power of two"));
}

}  // namespace
}  // namespace attncheck::testing
