// `compress_kv`: its edge rules, its bad input, and what its verdict tells apart.
#include "core/cache/compress_kv.h"
#include "property_tests/support/support.h"
#include "reference/cache/compress_kv.h"
#include "reference/indexer/hadamard.h"

namespace attncheck::testing {
namespace {

// One request with tokens 0 to 3, of which the last three are new. M = 2 and d = 2, with overlap.
Case overlapping_groups() {
  Case c{"compress_kv",
         {{"ratio", int64_t{2}}, {"overlap", true}},
         {{"x", tensor(DType::bf16, {3, 4}, {3, 4, 30, 40, 5, 6, 50, 60, 7, 8, 70, 80})},
          {"state_cache", Tensor::full(DType::f32, {2, 2, 8}, kNaN)},
          {"cu_seqlens_q", Tensor::of(DType::i32, {0, 3})},
          {"seq_lens", Tensor::of(DType::i32, {4})},
          {"block_table", tensor(DType::i32, {1, 2}, {1, 0})}}};
  const Tensor& state = c.inputs["state_cache"];
  state.write_row(state.at(1, 0), std::vector<double>{1, 2, 10, 20, 0, 0, 0, 0}.data());
  return c;
}

Tensors compressed(const Case& c) {
  const Operation& op = operation_named("compress_kv");
  op.validate(c, op.contract("{}"));
  return op.reference(c);
}

TEST(CompressKv, OverlapTakesTheEarlierGroupsFirstHalfAndGroupZeroHasNone) {
  EXPECT_TRUE(close({{"out", compressed(overlapping_groups()).at("out")}},
                    {{"out", tensor(DType::f64, {3, 2}, {20, 30, 0, 0, 31, 36.5})}}));
}

TEST(CompressKv, AnEntryTurnsByItsGroupsFirstPositionAndNeedsNoOtherRow) {
  Case c = overlapping_groups();
  c.inputs["cos_sin"] = tensor(DType::f32, {3, 2}, {1, 0, kNaN, kNaN, 0, 1});
  EXPECT_TRUE(close({{"out", compressed(c).at("out")}},
                    {{"out", tensor(DType::f64, {3, 2}, {20, 30, 0, 0, -36.5, 31})}}));
}

TEST(CompressKv, OnlyClosingTokensSlotsCount) {
  Case c = overlapping_groups();
  c.inputs["cache"] = Tensor::full(DType::bf16, {1, 2, 2}, 9);
  c.inputs["slot_mapping"] = Tensor::of(DType::i64, {-1, 99, 1});
  EXPECT_EQ(first_difference(compressed(c).at("cache"), tensor(DType::bf16, {1, 2, 2}, {9, 9, 31, 36.5})),
            -1);
}

TEST(CompressKv, AKernelWithoutOutNeedsACache) {
  const Contract fused = operation_named("compress_kv").contract(R"({"supports": {"omits": ["out"]}})");
  EXPECT_FALSE(CaseCheck(overlapping_groups(), fused).first_call().has_value());
}

TEST(CompressKv, BadInputIsNamed) {
  const auto refuses = [](const Tensors& inputs, const Params& params, const std::string& text) {
    Case c = overlapping_groups();
    for (const auto& [name, input] : inputs) c.inputs[name] = input;
    for (const auto& [name, value] : params) c.params[name] = value;
    EXPECT_TRUE(rejects([&] { compressed(c); }, text));
  };
  const Tensor slots = Tensor::of(DType::i32, {1, 0, 1});
  const Tensor plain = Tensor::zeros(DType::bf16, {1, 2, 2});
  const Tensor bytes = Tensor::zeros(DType::u8, {1, 2, 584});
  refuses({}, {{"ratio", int64_t{0}}}, "parameter 'ratio' is 0");
  refuses({}, {{"eps", 0.0}}, "parameter 'eps' is 0");
  refuses({{"x", Tensor::zeros(DType::bf16, {3, 5})}}, {}, "with 'overlap' it must be even");
  refuses({{"x", Tensor::zeros(DType::bf16, {3, 6})}}, {{"hadamard", true}}, "d is 3, but with 'hadamard'");
  refuses({{"x", Tensor::full(DType::bf16, {3, 4}, kNaN)}}, {}, "x[0,0] is NaN");
  refuses({{"seq_lens", Tensor::of(DType::i32, {2})}}, {}, "must count the request's 3 new tokens");
  refuses({{"seq_lens", Tensor::of(DType::i32, {5})}}, {}, "block_table holds 2 pages of 2");
  refuses({{"block_table", tensor(DType::i32, {1, 2}, {1, 2})}}, {}, "block_table[0][1] is 2");
  refuses({{"block_table", tensor(DType::i32, {1, 2}, {1, 1})}}, {}, "token 0 of request 0 and token 2 of");
  refuses({{"block_table", tensor(DType::i32, {1, 2}, {0, 1})}}, {}, "state_cache[0,0,0] is NaN");
  refuses({{"cos_sin", Tensor::zeros(DType::f32, {2, 2})}}, {}, "position 2, but cos_sin has 2 rows");
  refuses({{"cos_sin", Tensor::zeros(DType::f32, {4, 4})}}, {}, "from 2 to d = 2");
  refuses({{"scores", Tensor::full(DType::bf16, {3, 4}, 3e38)},
           {"score_bias", Tensor::full(DType::f32, {2, 4}, 3e38)}},
          {}, "does not fit in fp32");
  refuses({{"slot_mapping", slots}}, {}, "there is no input 'cache'");
  refuses({{"cache", plain}}, {}, "input 'slot_mapping' is missing");
  refuses({{"cache", plain}, {"slot_mapping", slots}}, {}, "slot_mapping[2] repeats slot 1");
  refuses({{"cache", plain}, {"slot_mapping", slots}}, {{"pow2_scale", true}}, "'pow2_scale' goes only with");
  refuses({{"cache", bytes}, {"slot_mapping", slots}}, {}, "without the parameter 'cache_format'");
  refuses({{"cache", bytes}, {"slot_mapping", slots}}, {{"cache_format", "v4"}}, "\"v4\" needs 512");
}

enum class CompressSlip : uint8_t { none, position, half, bias, eps, stale_row, gain };

// A kernel in fp32 that rounds to bf16 wherever the verdict lets it. Its state is always right.
class RoundingCompressor {
 public:
  RoundingCompressor(const Case& c, CompressSlip slip)
      : before_(CompressKvArgs::read(c.inputs, c.params)),
        a_(reference::with_new_states(before_)),
        slip_(slip) {}

  Tensors outputs() const {
    Tensors all{{"out", Tensor::zeros(a_.out_dtype, {a_.tokens(), a_.head_dim()})},
                {"state_cache", a_.state_cache}};
    if (a_.cache) all["cache"] = a_.cache->tensor.clone();
    for (const CompressKvArgs::Token& token : a_.closing_tokens()) {
      std::vector<double> y(a_.head_dim());
      for (int64_t i = 0; i < a_.head_dim(); ++i) y[i] = rounded(pooled(token, i));
      if (a_.norm_weight) normalize(y);
      if (a_.cos_sin) rotate(y, slip_ == CompressSlip::position ? token.position : a_.group_start(token));
      if (a_.hadamard) reference::hadamard_row(y);
      for (double& number : y) number = rounded(number * (slip_ == CompressSlip::gain ? 1.05 : 1));
      all["out"].write_row(all["out"].at(token.row), y.data());
      if (a_.cache && a_.mapping.is_stored(token.row))
        reference::store_compressed_entry(a_.cache->in(all["cache"]), a_.mapping.slots.integer(token.row), y);
    }
    return all;
  }

 private:
  static double rounded(double x) { return decode(kBF16, encode(kBF16, x)); }

  float pooled(const CompressKvArgs::Token& token, int64_t i) const {
    const int64_t start = a_.group_start(token);
    float top = -FLT_MAX;
    float weight = 0;
    float sum = 0;
    for (int64_t j = a_.overlap && start > 0 ? start - a_.ratio : start; j <= token.position; ++j) {
      const int64_t channel =
          i + (a_.overlap && (j >= start) != (slip_ == CompressSlip::half) ? a_.head_dim() : 0);
      const bool stale = slip_ == CompressSlip::stale_row && j == token.position;
      const Tensor& state = (stale ? before_ : a_).state_cache;
      const auto [page, offset] = a_.paging.locate(token.request, j);
      auto score = static_cast<float>(state.real(page, offset, a_.width() + channel));
      if (slip_ == CompressSlip::bias)
        score -= static_cast<float>(a_.score_bias->real(j % a_.ratio, channel));
      const float kept = std::exp(top - std::max(top, score));
      top = std::max(top, score);
      weight = weight * kept + std::exp(score - top);
      sum = sum * kept + std::exp(score - top) * static_cast<float>(state.real(page, offset, channel));
    }
    return sum / weight;
  }

  void normalize(std::vector<double>& y) const {
    float squares = 0;
    for (const double number : y) squares += static_cast<float>(number * number);
    const double eps = slip_ == CompressSlip::eps ? 0 : a_.eps;
    const double factor = 1 / std::sqrt(squares / static_cast<double>(y.size()) + eps);
    for (int64_t i = 0; i < a_.head_dim(); ++i)
      y[i] = rounded(rounded(y[i] * factor) * a_.norm_weight->real(i));
  }

  void rotate(std::vector<double>& y, int64_t position) const {
    const int64_t pairs = a_.rope_dim() / 2;
    for (int64_t i = 0; i < pairs; ++i) {
      double* pair = &y[a_.head_dim() - a_.rope_dim() + 2 * i];
      const double cos = rounded(a_.cos_sin->real(position, i));
      const double sin = rounded(a_.cos_sin->real(position, pairs + i));
      const double first = rounded(rounded(pair[0] * cos) - rounded(pair[1] * sin));
      pair[1] = rounded(rounded(pair[1] * cos) + rounded(pair[0] * sin));
      pair[0] = first;
    }
  }

  CompressKvArgs before_;
  CompressKvArgs a_;
  CompressSlip slip_;
};

TEST(CompressVerdict, PassesAKernelThatRoundsAfterEveryStep) {
  const CaseSource source =
      source_of("compress_kv", {}, R"({"supports": {"ratio": {"max": 20}, "lq": {"max": 24}}})");
  for_cases(source, 60, [&](const Case& c) {
    const Verdict verdict =
        CaseCheck(c, source.contract).judge(RoundingCompressor(c, CompressSlip::none).outputs());
    EXPECT_EQ(verdict.outcome, Outcome::pass) << verdict.detail;
  });
}

TEST(CompressVerdict, FailsThoseRoundingsUnderFp32Activations) {
  const CaseSource source =
      source_of("compress_kv", {"norm_weight=true", "head_dim=128", "ratio=4", "lq=4", "family=normal"},
                R"({"arithmetic": {"activations": "f32"}})");
  for_cases(source, 5, [&](const Case& c) {
    EXPECT_TRUE(
        CaseCheck(c, source.contract).judge(RoundingCompressor(c, CompressSlip::none).outputs()).failed());
  });
}

// From the cache alone, in every case.
TEST(CompressVerdict, FailsEachSlipInEachFormat) {
  for (const std::string format : {"bf16", "v4", "v41", "v41_fp4", "e4m3fn", "e4m3fnuz", "mxfp4"}) {
    for (const std::string hadamard : {"false", "true"}) {
      const bool packed = EntryCache::is_packed(format);
      if (packed && hadamard == "true") continue;
      const CaseSource source = source_of(
          "compress_kv",
          {"cache_format=" + format, "hadamard=" + hadamard, packed ? "head_dim=512" : "head_dim=128",
           "ratio=4", "overlap=true", "scores=true", "score_bias=true", "norm_weight=true", "rope_dim=64",
           "family=tiny", "rejected_drafts=true", "skipped_slots=false", "batch=1", "lq=12", "lk=17"});
      for_cases(source, 1, [&](const Case& c) {
        const CaseCheck check(c, source.contract);
        for (int slip = 0; slip <= static_cast<int>(CompressSlip::gain); ++slip) {
          Tensors outputs = RoundingCompressor(c, static_cast<CompressSlip>(slip)).outputs();
          outputs.erase("out");
          const bool is_too_fine =
              slip == static_cast<int>(CompressSlip::gain) && hadamard == "true" && format != "bf16";
          if (!is_too_fine) {
            EXPECT_EQ(check.judge(outputs).failed(), slip > 0) << format << ", slip " << slip;
          }
        }
      });
    }
  }
}

TEST(CompressVerdict, HoldsTheStateAndTheRestOfTheCacheToTheirBits) {
  const CaseSource source = source_of("compress_kv", {"cache_format=v4", "cache_page_size=2", "ratio=2",
                                                      "batch=1", "lq=2", "lk=2", "skipped_slots=false"});
  for_cases(source, 2, [&](const Case& c) {
    const auto a = CompressKvArgs::read(c.inputs, c.params);
    const int64_t slot = a.mapping.slots.integer(1);
    const auto with_flipped = [&](const std::function<std::byte*(const Tensors&)>& byte_of) {
      const Tensors outputs = RoundingCompressor(c, CompressSlip::none).outputs();
      *byte_of(outputs) ^= std::byte{1};
      return CaseCheck(c, source.contract).judge(outputs);
    };
    const auto entry = [&](const Tensors& outputs, int64_t at) {
      return a.cache->in(outputs.at("cache")).at(at);
    };
    EXPECT_FALSE(with_flipped([&](const Tensors& t) { return entry(t, slot).spare.data(); }).failed());
    EXPECT_EQ(with_flipped([&](const Tensors& t) { return entry(t, slot ^ 1).spare.data(); }).output,
              "cache");
    EXPECT_EQ(with_flipped([&](const Tensors& t) { return entry(t, slot).scales.data(); }).output, "cache");
    EXPECT_EQ(with_flipped([&](const Tensors& t) { return t.at("state_cache").data; }).output, "state_cache");
  });
}

}  // namespace
}  // namespace attncheck::testing
