// The laws of attention's opt-in forms, their edges, their bad input, and their generator.
#include "property_tests/attention/opt_in_forms.h"

#include <rapidcheck/Shrinkable.h>

#include <map>

#include "core/attention/request.h"
#include "core/microscaling.h"
#include "harness/baseline/recipe.h"
#include "harness/generate/requests.h"
#include "harness/ops/attention/attention.h"
#include "harness/ops/non_finite.h"

namespace attncheck::testing {
namespace {

// Number d of a stored token, by the manual's tables and without KvCache.
double stored_number(const Case& c, const std::string& letter, Slot slot, int64_t head, int64_t d) {
  const auto text = [&](const char* name) {
    return c.params.contains(name) ? to_string(c.params.at(name)) : "";
  };
  const Tensor& cache = c.inputs.at(letter + "_cache");
  const auto [page, i] = slot;
  const int64_t x = 16 / size_of(cache.dtype);
  if (text("layout") == "striped" && letter == "v") return cache.real(page, head, d, i);
  if (text("layout") == "shuffled" && letter == "v") return cache.real(page, head, i / x, d, i % x);
  if (cache.rank() == 5) return cache.real(page, head, d / x, i, d % x);
  const auto of_head = [&](const Tensor& whole) {
    return whole.select(0, slot.page).select(text("layout") == "HND" ? 0 : 1, head);
  };
  const Tensor codes = of_head(cache);
  const Tensor scales = of_head(c.inputs.at(letter + "_scale_cache"));
  if (text("kv_format") == "token") return codes.real(i, d) * scales.real(i);
  if (text("kv_format") == "q8_0") return codes.real(i, d) * scales.real(i, d / 32);
  const int64_t n = scales.shape[1];
  const int64_t place = c.params.contains("swizzle_v") && letter == "v"
                            ? 4 * n * (i / 4) + 4 * (d / 16) + i % 4
                            : i * n + d / 16;
  return e2m1::decode(codes.integer(i, d / 2) >> (d % 2 * 4) & 15) * scales.real(place / n, place % n);
}

TEST(OptInForms, ACacheEqualsAPlainOneOfItsNumbers) {
  for (const char* form : {"kv_format=token", "kv_format=q8_0", "kv_format=nvfp4", "swizzle_v=true",
                           "cache_layout=striped", "cache_layout=shuffled"}) {
    for_cases(source_of_forms({form, "dtype=f32", "lk=21", "page_size=16", "kv_heads=2", "batch=2"}), 3,
              [](Case c) {
                for (auto& [name, scales] : c.inputs) {  // with 8 bits in a scale, fp32 holds every number
                  if (!name.ends_with("_scale_cache")) continue;
                  scales = scales.clone();
                  const Tensor flat = scales.reshaped({scales.numel()});
                  for (int64_t n = 0; n < flat.numel(); ++n)
                    flat.write(flat.at(n), decode(kBF16, encode(kBF16, flat.real(n))));
                }
                const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
                Case plain = c;
                for (const auto& [letter, shape] :
                     {std::pair{std::string("k"), args.k.shape}, {"v", args.v.shape}}) {
                  const Tensor numbers = plain.inputs[letter + "_cache"] = Tensor::zeros(DType::f32, shape);
                  for (const Request& request : requests_of(args)) {
                    for (int64_t n = 0; n < request.keys * shape[2] * shape[3]; ++n) {
                      const Slot slot = args.paging.locate(request.index, n / (shape[2] * shape[3]));
                      const int64_t head = n / shape[3] % shape[2];
                      numbers.write(numbers.at(slot.page, slot.offset, head, n % shape[3]),
                                    stored_number(c, letter, slot, head, n % shape[3]));
                    }
                  }
                  plain.inputs.erase(letter + "_scale_cache");
                }
                for (const char* name : {"kv_format", "swizzle_v", "layout"}) plain.params.erase(name);
                EXPECT_TRUE(close(solved_form(c), solved_form(plain)));
              });
  }
}

// The steps of the manual, for one pair.
bool is_shown(const AttentionArgs& a, const Request& r, int64_t head, int64_t i, int64_t j) {
  const int64_t p = a.top_left ? i : i + r.keys - r.queries;
  bool shown = (a.window_left < 0 || j >= p - a.window_left) &&
               (a.window_right < 0 || j <= p + a.window_right) &&
               (a.custom_mask ? a.mask_at(head, r.pair(i, j)) : !a.causal || j <= p);
  if (a.chunk > 0)
    shown = shown && p >= 0 && p / a.chunk >= j / a.chunk && p / a.chunk - j / a.chunk <= a.chunks_back;
  for (int64_t n = 0; a.spans && n < a.spans->shape[1]; ++n) {
    const int64_t first = a.spans->integer(r.index, n, 0);
    const int64_t last = a.spans->integer(r.index, n, 1);
    shown = shown || (last > first && std::min(p, j) >= first && std::max(p, j) <= last);
  }
  bool listed = !a.chosen;
  for (int64_t n = 0; a.chosen && n < a.chosen->shape[2]; ++n)
    listed = listed || a.chosen->integer(r.first_token + i, head / a.group() % a.chosen->shape[1], n) ==
                           j / a.chosen_block;
  return shown && listed;
}

TEST(OptInForms, EachRuleEqualsAMaskForEachHead) {
  for (const char* form : {"chosen=true", "chunk=true", "spans=true"}) {
    for_cases(source_of_forms({form, "positions=false", "kv_heads=2", "head_dim=32"}), 15, [](const Case& c) {
      const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
      std::vector<int64_t> entries;
      for (int64_t head = 0; head < args.heads(); ++head) {
        for (const Request& r : requests_of(args)) {
          for (int64_t n = 0; n < r.queries * r.keys; ++n)
            entries.push_back(is_shown(args, r, head, n / r.keys, n % r.keys) ? 1 : 0);
        }
      }
      Case masked = c;
      masked.inputs["custom_mask"] =
          Tensor::of(DType::u8, entries).reshaped({args.heads(), std::ssize(entries) / args.heads()});
      for (const char* name :
           {"chosen", "spans", "chosen_block", "chunk", "chunks_back", "window_left", "window_right"}) {
        masked.inputs.erase(name);
        masked.params.erase(name);
      }
      EXPECT_TRUE(close(solved_form(c), solved_form(masked)));
    });
  }
}

// Zero queries on eight keys, with one KV head of size 1.
Case eight_keys(int64_t queries, const Params& params, const Tensors& inputs = {}) {
  Case c{.op = "attention", .params = params, .inputs = inputs};
  c.inputs.insert({{"q", Tensor::zeros(DType::f16, {queries, 1, 1})},
                   {"k", Tensor::zeros(DType::f16, {8, 1, 1})},
                   {"v", tensor(DType::f16, {8, 1, 1}, {1, 2, 4, 8, 16, 32, 64, 128})},
                   {"cu_seqlens_q", Tensor::of(DType::i32, {0, queries})},
                   {"cu_seqlens_k", Tensor::of(DType::i32, {0, 8})}});
  return c;
}

// For each query, a bit for each key that it sees.
std::vector<int64_t> seen_bits(const Case& c) {
  const CaseCheck valid(c, operation_named(c.op).contract(""));
  const Tensors state = solved_form(c);
  std::vector<int64_t> bits;
  for (int64_t i = 0; i < c.inputs.at("q").shape[0]; ++i)
    bits.push_back(std::llround(state.at("out").real(i, 0, 0) * std::exp(state.at("lse").real(i, 0))));
  return bits;
}

TEST(OptInForms, TheEdgesOfSpansChunksAndLists) {
  using Bits = std::vector<int64_t>;
  const auto spans = [](const std::vector<int64_t>& ends) {
    return Tensors{{"spans", Tensor::of(DType::i64, ends).reshaped({1, std::ssize(ends) / 2, 2})}};
  };
  const Params own_key{{"causal", true}, {"window_left", int64_t{0}}};
  // Both ends belong to a span. Overlapping spans do not join. The last passes Lk.
  EXPECT_EQ(seen_bits(eight_keys(8, own_key, spans({1, 2, 2, 3, 6, int64_t{1} << 62}))),
            (Bits{1, 6, 14, 12, 16, 32, 192, 192}));
  EXPECT_EQ(seen_bits(eight_keys(3, own_key, spans({7, 5, -9, -9, 6, 6}))), (Bits{32, 64, 128}));
  // Without `causal` a query sees its whole chunk, and one before position 0 sees none.
  EXPECT_EQ(seen_bits(eight_keys(9, {{"chunk", int64_t{3}}})), (Bits{0, 7, 7, 7, 56, 56, 56, 192, 192}));
  EXPECT_EQ(seen_bits(eight_keys(3, {{"chunk", int64_t{3}}, {"chunks_back", int64_t{1}}, {"causal", true}})),
            (Bits{63, 120, 248}));
  EXPECT_EQ(seen_bits(eight_keys(1, {{"chunk", INT64_MAX}, {"chunks_back", INT64_MAX}})), Bits{255});
  // A list overrules a span. The last block is short.
  Tensors both = spans({0, 7});
  both["chosen"] = tensor(DType::i32, {3, 1, 3}, {2, -5, 0, -1, -1, -1, -1, -1, 1});
  EXPECT_EQ(seen_bits(eight_keys(3, {{"causal", true}, {"chosen_block", int64_t{3}}}, both)),
            (Bits{199, 0, 56}));
}

TEST(OptInForms, AnFp8OutputIsTheClampedQuotient) {
  for (const auto& [type, top] : {std::pair{"e4m3fn", 448.0}, {"e4m3fnuz", 240.0}, {"e5m2", 57344.0}}) {
    const Tensors state =
        solved_form(eight_keys(8, {{"causal", true}, {"window_left", int64_t{0}}, {"out_dtype", type}},
                               {{"out_scale", tensor(DType::f32, {}, {0x1.8p-10})}}));
    for (int i = 0; i < 8; ++i) {
      EXPECT_DOUBLE_EQ(state.at("out").real(i, 0, 0), std::min(top, std::ldexp(1.0, i) / 0x1.8p-10));
      EXPECT_EQ(state.at("lse").real(i, 0), 0);
    }
  }
}

TEST(OptInForms, BadInputIsNamed) {
  const auto refuses = [](const Case& c, const std::string& text) {
    return rejects([&] { const CaseCheck check(c, operation_named(c.op).contract("")); }, text);
  };
  const auto chosen = [](const std::vector<double>& entries) {
    return Tensors{{"chosen", tensor(DType::i32, {1, 1, std::ssize(entries)}, entries)}};
  };
  const Params fours{{"chosen_block", int64_t{4}}};
  const Tensor one = tensor(DType::f32, {1}, {1});
  const std::vector<std::pair<Case, std::string>> ragged{
      {eight_keys(1, fours, chosen({1, 2})),
       "chosen[0,0,1] is 2, but request 0 has 8 keys, in 2 blocks of 4"},
      {eight_keys(1, fours, chosen({1, -1, 1})), "chosen[0,0,2] is 1, which that list has already"},
      {eight_keys(1, {}, {{"chosen", Tensor::zeros(DType::i32, {1, 2, 1})}}), "chosen has 2 lists"},
      {eight_keys(1, fours), "chosen_block needs the input 'chosen'"},
      {eight_keys(1, {{"chosen_block", int64_t{0}}}, chosen({0})), "at least 1"},
      {eight_keys(1, {{"chunk", int64_t{-1}}}), "at least 0"},
      {eight_keys(1, {{"chunks_back", int64_t{1}}}), "chunks_back needs a chunk"},
      {eight_keys(1, {{"chunk", int64_t{2}}}, {{"custom_mask", Tensor::zeros(DType::u8, {8})}}),
       "chunk does not go with custom_mask"},
      {eight_keys(1, {}, {{"spans", tensor(DType::i32, {1, 1, 2}, {-1, 3})}}), "spans[0,0] is from -1 to 3"},
      {eight_keys(1, {}, {{"out_scale", one}}), "only an FP8 output takes an out_scale"},
      {eight_keys(1, {{"out_dtype", "e5m2"}}, {{"out_scale", tensor(DType::f32, {1}, {0})}}),
       "out_scale is 0"},
      {eight_keys(1, {{"kv_format", "token"}}), "is for paged caches"}};
  for (const auto& [c, text] : ragged) EXPECT_TRUE(refuses(c, text));

  // Five keys on a page of eight.
  const Case nvfp4{.op = "attention",
                   .params = {{"kv_format", "nvfp4"}, {"swizzle_v", true}},
                   .inputs = {{"q", Tensor::zeros(DType::bf16, {1, 1, 16})},
                              {"cu_seqlens_q", Tensor::of(DType::i32, {0, 1})},
                              {"k_cache", Tensor::zeros(DType::u8, {1, 8, 1, 8})},
                              {"v_cache", Tensor::zeros(DType::u8, {1, 8, 1, 32})},
                              {"k_scale_cache", Tensor::zeros(DType::e4m3fn, {1, 8, 1, 1})},
                              {"v_scale_cache", Tensor::zeros(DType::e4m3fn, {1, 8, 1, 4})},
                              {"block_table", Tensor::zeros(DType::i32, {1, 1})},
                              {"seq_lens", Tensor::of(DType::i32, {5})}}};
  const auto with = [&](const Params& params, const Tensors& inputs = {}) {
    Case c{.op = "attention", .params = params, .inputs = inputs};
    c.params.insert(nvfp4.params.begin(), nvfp4.params.end());
    c.inputs.insert(nvfp4.inputs.begin(), nvfp4.inputs.end());
    return c;
  };
  const auto with_nan_scale = [&](int64_t row, int64_t column) {
    const Tensor scales = nvfp4.inputs.at("v_scale_cache").clone();
    scales.write(scales.at(0, row, 0, column), kNaN);
    return with({}, {{"v_scale_cache", scales}});
  };
  EXPECT_NO_THROW(seen_bits(with_nan_scale(4, 1)));  // of token 5
  const std::vector<std::pair<Case, std::string>> paged{
      {with_nan_scale(7, 0), "v_scale_cache[0,7,0,0] is NaN"},  // of token 4
      {with({{"kv_format", "q8_0"}}), "swizzle_v is for kv_format \"nvfp4\""},
      {with({{"kv_format", "q8_0"}, {"swizzle_v", false}}), "k_cache is u8, but must be i8"},
      {with({{"layout", "striped"}}), "is for plain caches"},
      {with({}, {{"q", Tensor::zeros(DType::bf16, {1, 1, 24})}}),
       "D is 24, but kv_format \"nvfp4\" needs a multiple of 16"},
      {with({}, {{"v_cache", Tensor::zeros(DType::u8, {1, 8, 1, 16})}}),
       "Dv is 32, but swizzle_v needs a multiple of 64"},
      {with({}, {{"k_scale_cache", Tensor::zeros(DType::e4m3fn, {1, 8, 1})}}),
       "k_scale_cache has shape [1,8,1]"},
      {with({{"kv_format", "plain"}, {"swizzle_v", false}},
            {{"k_cache", Tensor::zeros(DType::bf16, {1, 8, 1, 16})}}),
       "'k_scale_cache' needs a kv_format"},
      {with({{"kv_format", "plain"}, {"swizzle_v", false}}), "'k_scale_cache' needs a kv_format"}};
  for (const auto& [c, text] : paged) EXPECT_TRUE(refuses(c, text));
  Case shuffled = with({{"kv_format", "plain"}, {"swizzle_v", false}, {"layout", "shuffled"}},
                       {{"k_cache", Tensor::zeros(DType::bf16, {1, 1, 2, 4, 8})}});
  shuffled.inputs.erase("k_scale_cache");
  EXPECT_TRUE(refuses(shuffled, "P is 4, but layout \"shuffled\" in bf16 needs a multiple of 8"));

  for (const char* op : {"cascade_attention", "dcp_attention", "mla_prefill"}) {
    const Case valid = source_of(op).generate(0);
    for (const auto& [name, value] : Params{
             {"kv_format", "plain"}, {"chunk", int64_t{4}}, {"layout", "striped"}, {"out_dtype", "e4m3fn"}}) {
      Case c = valid;
      c.params[name] = value;
      EXPECT_TRUE(refuses(c, "parameter '" + name)) << op;
    }
    for (const std::string name : {"chosen", "spans", "k_scale_cache", "out_scale"}) {
      Case c = valid;
      c.inputs[name] = one;
      EXPECT_TRUE(refuses(c, "unknown input '" + name)) << op;
    }
  }
}

TEST(OptInForms, EveryFormIsDrawnAndTheStoredReferencePasses) {
  const CaseSource source = source_of_forms();
  const Contract usual = source.operation->contract(R"({"supports": {"layout": "any", "kv_dtype": "any",
      "out_dtype": "any", "bias": "any", "head_bias": "any", "head_mask": "any", "top_left": "any", "wide_descale": "any"}})");
  std::map<std::string, int64_t> drawn;
  for_cases(source, 150, [&](const Case& c) {
    const CaseCheck check(c, source.contract);
    EXPECT_EQ(check.unsupported(), "");
    const Verdict verdict = check.judge(stored_solution(c));
    EXPECT_FALSE(verdict.failed()) << verdict.detail;
    const AttentionArgs a = AttentionArgs::read(c.inputs, c.params);
    const bool is_plain = !a.caches && !a.chosen && !a.spans && a.chunk == 0 && !is_fp8(a.out_dtype);
    EXPECT_EQ(CaseCheck(c, usual).unsupported().empty(), is_plain);
    drawn["plain"] += is_plain ? 1 : 0;
    for (const std::string& feature : source.allowed.features_of(check.setting_values())) ++drawn[feature];
    if (a.has_head_bias() || a.has_head_mask())
      ++drawn[a.paging.form == KeyForm::ragged ? "by head, ragged" : "by head, paged"];
  });
  EXPECT_GE(drawn["plain"], cases(75));
  for (const char* feature :
       {"kv_format=token", "kv_format=q8_0", "kv_format=nvfp4", "token_dtype=e4m3fn", "swizzle_v",
        "scale_dtype=f32", "cache_layout=striped", "cache_layout=shuffled", "fp8_out=e4m3fn", "chosen",
        "chosen_block", "chosen_heads=shared", "chosen_padding=anywhere", "chunk", "chunks_back", "spans",
        "by head, ragged", "by head, paged"})
    EXPECT_GT(drawn[feature], 0) << feature;
}

TEST(OptInForms, Nvfp4ScalesReachBothEndsOfTheirRangeWithoutADescale) {
  const CaseSource source = source_of("attention", {"head_dim=64", "lk=40", "poison=nan"},
                                      R"({"supports": {"kv_format": "nvfp4", "descale": false}})");
  int64_t largest_scales = 0;
  int64_t subnormal_scales = 0;
  for_cases(source, 20, [&](const Case& c) {
    const Tensor& given = c.inputs.at("v_scale_cache");
    const Tensor scales = given.reshaped({given.numel()});
    for (int64_t i = 0; i < scales.numel(); ++i) {
      largest_scales += scales.real(i) == 448 ? 1 : 0;
      subnormal_scales += scales.real(i) > 0 && scales.real(i) < 0x1p-6 ? 1 : 0;
    }
  });
  EXPECT_GT(largest_scales, 0);
  EXPECT_GT(subnormal_scales, 0);
}

TEST(OptInForms, AListMayLackItsQuerysBlockEvenIfNoRowMayBeEmpty) {
  const CaseSource source = source_of(
      "attention", {"batch=1", "lq=1", "lk=90", "window_left=false", "custom_mask=false", "positions=false"},
      R"({"supports": {"chosen": true, "empty_rows": false}})");
  int64_t lacking = 0;
  for_cases(source, 30, [&](const Case& c) {
    const std::vector<int64_t> list = integers_of(c.inputs.at("chosen").select(0, 0).select(0, 0));
    lacking += std::ranges::count(list, 89) == 0 ? 1 : 0;
    EXPECT_GE(std::ranges::max(list), 0);
  });
  EXPECT_GT(lacking, 0);
}

TEST(OptInForms, EveryShrinkIsAValidCase) {
  for (const char* form :
       {"swizzle_v=true", "kv_format=q8_0", "cache_layout=shuffled", "chosen=true", "spans=true"}) {
    const CaseSource source = source_of_forms({form, "lk=40", "kv_heads=1", "batch=2", "page_size=16"});
    for (const AnySpec& smaller : source.draw_unplanned(0).value().shrinks())
      EXPECT_NO_THROW(CaseCheck(source.build(smaller), source.contract)) << form;
  }
}

TEST(OptInForms, ARequestAloneAndItsPiecesKeepTheirRows) {
  for (const char* form : {"chosen=true", "chunk=true", "spans=true"}) {
    const CaseSource source = source_of_forms({form, "batch=3", "causal=true", "kv_heads=2", "head_dim=32"});
    int64_t pieces = 0;
    for_cases(source, 8, [&](const Case& c, int64_t index) {
      const auto expect_part = [&](const Case& whole, const SingleRequest& part) {
        const CaseCheck valid(Case{part.alone.op, part.alone.params, part.alone.inputs}, source.contract);
        Tensors rows = solved_form(whole);
        for (auto& output : rows)
          output.second =
              output.second.slice(0, part.first_row, part.first_row + part.alone.inputs.at("q").shape[0]);
        EXPECT_TRUE(close(rows, solved_form(part.alone)));
      };
      const Chunks chunks = source.operation->chunks(c, index);
      if (!chunks.whole) return;
      expect_part(c, *chunks.whole);
      for (const SingleRequest& piece : chunks.pieces) expect_part(chunks.whole->alone, piece);
      pieces += std::ssize(chunks.pieces);
    });
    EXPECT_GT(pieces, 0) << form;
  }
}

TEST(OptInForms, PoisonInUnseenKeysIsReplacedForAContractThatTakesNone) {
  for (const char* form : {"kv_format=token", "swizzle_v=true", "cache_layout=shuffled"}) {
    const CaseSource source = source_of_forms(
        {form, "chosen=true", "chosen_block=4", "chosen_count=2", "lq=1", "lk=40", "poison=nan"});
    const Contract clean = source_of_forms({}, "none").contract;
    for_cases(source, 2, [&](Case c) {
      const Tensors before = solved_form(c);
      c.inputs = cloned(c.inputs);
      const std::vector<ExcessPoison> excess = source.operation->excess_poison(c, clean);
      EXPECT_FALSE(excess.empty());
      for (const auto& [part, numbers] : excess) part.copy_from(numbers);
      EXPECT_TRUE(close(before, solved_form(c)));
      for (const char* name : {"chosen", "chosen_block", "window_left", "chunk", "chunks_back", "custom_mask",
                               "bias", "top_left"}) {
        c.inputs.erase(name);
        c.params.erase(name);
      }
      c.placement.clear();
      EXPECT_NO_THROW(CaseCheck(c, clean));  // though every key is now seen
    });
  }
}

// A baseline refills a case's numbers, and shuffles its pages. A right kernel must not overflow on them.
TEST(OptInForms, ABaselineHoldsNoPoisonedScaleAndNoHugeBias) {
  for (const auto& [form, name] : {std::pair{"kv_format=token", "v_scale_cache"}, {"bias=bf16", "bias"}}) {
    const CaseSource source =
        source_of_forms({form, "poison=huge", "batch=2", "lq=12", "lk=40", "kv_heads=1", "page_size=16"});
    for (int64_t index = 0; index < 12; ++index) {
      const std::optional<Json> recipe = baseline::draw_recipe(source, index);
      ASSERT_TRUE(recipe.has_value()) << form;
      const Tensor input = baseline::case_from_recipe("attention", *recipe).inputs.at(name);
      const Tensor flat = input.reshaped({input.numel()});
      const bool is_refilled = recipe->at("inputs").at(name).contains("fill");
      EXPECT_TRUE(is_refilled || input.rank() == 2);  // a short bias is stored as it is
      for (int64_t n = 0; is_refilled && n < flat.numel(); ++n) ASSERT_LT(flat.real(n), 100) << form;
    }
  }
}

}  // namespace
}  // namespace attncheck::testing
