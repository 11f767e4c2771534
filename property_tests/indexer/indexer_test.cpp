// The verdicts, validation and generators of `index_logits` and `indexer`.
#include "reference/indexer/indexer.h"

#include <algorithm>
#include <map>

#include "harness/ops/indexer/index_batch.h"
#include "property_tests/indexer/runs.h"
#include "reference/indexer/index_logits.h"
#include "reference/indexer/topk.h"

namespace attncheck::testing {
namespace {

using CallChange = std::function<void(Call&)>;

// A copy in `dtype`, with each element changed.
Tensor mapped(const Tensor& given, DType dtype, const std::function<double(double)>& change) {
  const Tensor flat = given.reshaped({given.numel()});
  std::vector<double> values(flat.numel());
  flat.read_row(flat.data, values.data());
  std::ranges::transform(values, values.begin(), change);
  return tensor(dtype, given.shape, values);
}

CallChange on_input(const std::string& name, double (*change)(double)) {
  return [=](Call& call) {
    if (call.inputs.contains(name))
      call.inputs[name] = mapped(call.inputs[name], call.inputs[name].dtype, change);
  };
}

double to_bf16(double x) { return decode(kBF16, encode(kBF16, x)); }

// The reference, on a changed call.
KernelFn logits_kernel(const CallChange& before) {
  return [=](Call call) {
    before(call);
    const Tensor exact = reference::index_logits(IndexLogitsArgs::read(call.inputs, call.params));
    return CallResult{{}, {{"logits", mapped(exact, DType::f32, std::identity())}}};
  };
}

TEST(LogitsVerdict, CatchesFaults) {
  const std::map<std::string, CallChange> faults{
      {"the gates lose their sign", on_input("weights", [](double x) { return std::abs(x); })},
      {"the weights are rounded to bf16", on_input("weights", to_bf16)},
      {"k_scale is ignored", [](Call& call) { call.inputs.erase("k_scale"); }},
      {"a query misses its own key", on_input("seq_lens", [](double x) { return std::max(x - 1, 0.0); })},
      {"e4m3fnuz is read as e4m3fn", [](Call& call) {
         for (auto& [name, input] : call.inputs)
           input.dtype = input.dtype == DType::e4m3fnuz ? DType::e4m3fn : input.dtype;
       }}};
  EXPECT_EQ(run_until_failure(source_of("index_logits"), logits_kernel([](Call&) {}), cases(15)).failure, "");
  for (const auto& [name, fault] : faults)
    EXPECT_NE(run_until_failure(source_of("index_logits"), logits_kernel(fault), RunOptions().cases).failure,
              "")
        << name;
}

TEST(LogitsValidation, SaysWhatAndWhere) {
  const Case ragged{"index_logits",
                    {},
                    {{"q", Tensor::full(DType::bf16, {2, 1, 2}, 1)},
                     {"weights", Tensor::full(DType::f32, {2, 1}, 1)},
                     {"k", tensor(DType::bf16, {3, 2}, {1, 2, 3, 4, 5, kNaN})},
                     {"ks", ints({0, 1})},
                     {"ke", ints({1, 2})}}};
  EXPECT_TRUE(refuses(ragged, "ke", ints({1, 3}), "k[2,1] is NaN"));
  EXPECT_TRUE(refuses(ragged, "ke", ints({1, 4}), "ke[1] is 4, but k has 3 rows"));
  EXPECT_TRUE(refuses(ragged, "ke", ints({1, 0}), "ke[1] is 0, which is below ks[1], 1"));
  EXPECT_TRUE(
      refuses(ragged, "k_scale", tensor(DType::f32, {3}, {1, kInfinity, 1}), "k_scale[1] is infinite"));
  EXPECT_TRUE(refuses(ragged, "weights", tensor(DType::f32, {2, 1}, {1, kNaN}), "weights[1,0] is NaN"));
  EXPECT_TRUE(refuses(ragged, "seq_lens", ints({1}), "belong to different forms of keys"));

  const Case paged =
      source_of("index_logits", {"form=paged", "dtype=e4m3fn", "batch=1", "lk=5", "page_size=4"}).generate(0);
  const Shape& bytes = paged.inputs.at("cache").shape;
  EXPECT_TRUE(refuses(paged, "cache", Tensor::full(DType::u8, bytes, 0x7f), "key 0 of request 0"));
  EXPECT_TRUE(
      refuses(paged, "cache", Tensor::zeros(DType::u8, {bytes[0], bytes[1] + 1}), "multiple of d + 4"));
  EXPECT_TRUE(refuses(paged, "block_table", ints({0, 99}).reshaped({1, 2}), "block_table[0][1] is 99"));
  EXPECT_TRUE(refuses(paged, "q", Tensor::zeros(DType::bf16, paged.inputs.at("q").shape),
                      "cache is u8, but must be bf16"));
}

// The reference as a kernel, on a changed call. It gives the outputs that the call asks for.
KernelFn indexer_kernel(const CallChange& before,
                        const std::function<void(const Call&, Tensors&)>& after = {}) {
  return [=](const Call& call) {
    Call changed = call;
    before(changed);
    Tensors all = reference::indexer(IndexerArgs::read(changed.inputs, changed.params));
    if (after) after(call, all);
    CallResult call_result;
    for (const auto& [name, wanted] : call.outputs) {
      const Tensor& made = all.at(name);
      call_result.outputs[name] =
          made.dtype == wanted.dtype ? made : mapped(made, wanted.dtype, std::identity());
    }
    return call_result;
  };
}

const std::string kOnlyResults = R"({"supports": {"omits": ["q_codes", "q_scales", "weights", "logits"]}})";

TEST(IndexerVerdict, AcceptsOurKernelWithAnyOfItsIntermediates) {
  Backend backend("emu-cuda");
  const CaseSource source =
      source_of("indexer", {"long_context=false"}, backend.contract("indexer").value_or(""));
  const Names& optional = IndexerArgs::kIntermediates;
  for (int64_t index = 0; index < cases(32); ++index) {
    Contract contract = source.contract;
    for (size_t i = 0; i < optional.size(); ++i) {
      if ((index >> i & 1) != 0) contract.omits.push_back(optional[i]);
    }
    CaseCheck check(source.generate(index), contract);
    const Verdict& verdict = check.run(backend.kernel_fn());
    EXPECT_FALSE(verdict.failed() || verdict.outcome == Outcome::skip)
        << check.summary() << ", without " << join(contract.omits) << ": " << verdict.detail;
  }
}

TEST(IndexerVerdict, CatchesFaultsWithAndWithoutIntermediates) {
  const CallChange none = [](Call&) {};
  const std::map<std::string, KernelFn> faults{
      {"the other style of RoPE", indexer_kernel([](Call& call) {
         call.params["rope_style"] = call.params["rope_style"] == Value("neox") ? "interleaved" : "neox";
       })},
      {"positions wrap at 65,536",
       indexer_kernel(on_input("positions", [](double x) { return std::fmod(x, 65536); }))},
      {"the gates have the wrong sign", indexer_kernel(on_input("w_gate", [](double x) { return -x; }))},
      {"pow2_scale is ignored", indexer_kernel([](Call& call) { call.params["pow2_scale"] = false; })},
      {"keys are stored after scoring",
       indexer_kernel(
           [](Call& call) {
             const IndexerArgs args = IndexerArgs::read(call.inputs, call.params);
             const KeyPages keys = args.keys_in(call.inputs["cache"] = args.cache.clone());
             std::vector<double> zeros(args.project.head_dim());
             for (const auto [token, slot] : args.mapping.stores())
               store_key(keys, {slot / args.page_size(), slot % args.page_size()}, zeros, 1);
             call.inputs["slot_mapping"] = Tensor::full(DType::i32, {args.tokens()}, -1);
           },
           [](const Call& call, Tensors& out) {
             out["cache"] = reference::indexer(IndexerArgs::read(call.inputs, call.params)).at("cache");
           })},
      {"ranks leave their rows in rank order",
       indexer_kernel(none,
                      [](const Call& call, Tensors& out) {
                        const IndexerArgs args = IndexerArgs::read(call.inputs, call.params);
                        const Tensor right = out["indices"].clone();
                        for (int64_t rank = 0, row = 0;
                             args.form == IndexerForm::round_robin && rank < args.ranks; ++rank) {
                          for (int64_t t = rank; t < args.tokens(); t += args.ranks)
                            out["indices"].select(0, row++).copy_from(right.select(0, t));
                        }
                      })},
      {"the top-k sees only 4,096 keys", indexer_kernel(none, [](const Call& call, Tensors& out) {
         const Tensor seen = out["logits"].clone();
         if (seen.shape[1] > 4096) seen.slice(1, 4096, seen.shape[1]).fill(-kInfinity);
         const TopkArgs stage = reference::topk_stage(IndexerArgs::read(call.inputs, call.params), seen);
         out["indices"].slice(0, 0, stage.tokens()).copy_from(reference::topk(stage));
       })}};
  for (const std::string& contract : {std::string("{}"), kOnlyResults}) {
    const CaseSource source =
        source_of("indexer", {"hidden_dim=64", "latent_dim=32"}, contract);  // to save time
    EXPECT_EQ(run_until_failure(source, indexer_kernel(none), cases(15)).failure, "") << contract;
    for (const auto& [name, kernel] : faults)
      EXPECT_NE(run_until_failure(source, kernel, RunOptions().cases).failure, "") << name << contract;
  }
}

Case contested_case() {
  return source_of("indexer", {"form=paged", "family=normal", "cached_keys=normal", "k=16", "batch=1", "lq=2",
                               "lk=200", "heads=4", "padding=false"})
      .generate(0);
}

Tensors right_outputs(const Case& c) {
  Call call{c.op, c.params, c.inputs};
  for (const Output& output : IndexerArgs::read(c.inputs, c.params).outputs())
    call.outputs[output.name].dtype = output.dtype;
  return indexer_kernel([](Call&) {})(call).outputs;
}

TEST(IndexerVerdict, NamesTheFirstStageThatIsWrong) {
  const Case c = contested_case();
  const Tensors right = right_outputs(c);
  EXPECT_EQ(verdict_on(c, right).outcome, Outcome::pass);
  for (const std::string& name : IndexerArgs::kIntermediates) {
    Tensors actual = right;
    const double factor = name == "logits" ? 1.01 : -0.5;
    actual[name] = mapped(right.at(name), right.at(name).dtype, [&](double x) { return factor * x; });
    EXPECT_TRUE(verdict_on(c, actual).detail.starts_with(name + "[")) << verdict_on(c, actual).detail;
  }
  Tensors actual = right;
  actual["cache"] = right.at("cache").clone();
  const IndexerArgs args = IndexerArgs::read(c.inputs, c.params);
  const Slot cached = args.requests.paging.locate(0, 0);
  *args.keys_in(actual["cache"]).scale_bytes.value_or(Tensor{}).at(cached.page, cached.offset) ^=
      std::byte{1};
  EXPECT_NE(verdict_on(c, actual).detail.find("which no token goes to"), std::string::npos);
}

TEST(IndexerVerdict, CountsFewerUndecidedKeysTheMoreItIsGiven) {
  const Case c = contested_case();
  Tensors actual = right_outputs(c);
  actual.erase("logits");
  EXPECT_EQ(verdict_on(c, actual).detail, "0 of 399 keys were open");
  for (const std::string& name : IndexerArgs::kIntermediates) actual.erase(name);
  const Verdict verdict = verdict_on(c, actual);
  EXPECT_FALSE(verdict.failed()) << verdict.detail;
  EXPECT_GT(std::stoi(verdict.detail), 0);
}

TEST(IndexerVerdict, CountsOpenKeysAtRealSizes) {
  const Case c = source_of("indexer", {"form=paged", "family=normal", "cached_keys=normal", "k=2048",
                                       "batch=1", "lq=1", "lk=8192", "heads=64", "head_dim=128",
                                       "hidden_dim=7168", "latent_dim=1536", "rope_dim=64", "hadamard=true",
                                       "hidden_format=none", "pow2_scale=false", "long_positions=false"})
                     .generate(0);
  Tensors actual = right_outputs(c);
  for (const auto& [name, most] : {std::pair{"logits", 40}, {"weights", 2000}, {"q_codes", 6500}}) {
    actual.erase(name);
    const Verdict verdict = verdict_on(c, actual);
    fmt::print("without {}: {}\n", name, verdict.detail);
    ASSERT_EQ(verdict.outcome, Outcome::pass);
    EXPECT_LE(std::stoi(verdict.detail), most);
    if (const size_t at = verdict.detail.find(", so "); at != std::string::npos) {
      EXPECT_LE(2 * std::stoi(verdict.detail.substr(at + 5)), std::stoi(verdict.detail));
    } else {
      EXPECT_STREQ(name, "logits");
    }
  }
}

TEST(IndexerValidation, SaysWhatAndWhere) {
  Case c = contested_case();
  EXPECT_TRUE(refuses(c, "slot_mapping", ints({3, 3}), "slot_mapping"));
  EXPECT_TRUE(refuses(c, "seq_lens", ints({100000}), "seq_lens[0] is 100000"));
  EXPECT_TRUE(refuses(c, "cu_seqlens_q", ints({0, 3}), "cu_seqlens_q[1] is 3, but hidden has 2 rows"));
  EXPECT_TRUE(
      refuses(c, "cache", Tensor::full(DType::u8, c.inputs["cache"].shape, 0xff), "key 0 of request 0"));
  c.params["form"] = "unquantized";
  EXPECT_TRUE(refuses(c, "cache", c.inputs["cache"], "cache is u8, but must be bf16"));
  c.params["ranks"] = int64_t{0};
  EXPECT_TRUE(refuses(c, "cache", c.inputs["cache"], "'ranks' is 0"));
}

TEST(IndexerValidation, OnlyRowsThatAreStoredOrScoredMustBeFinite) {
  const Case c =
      source_of("indexer", {"padding=true", "poison=nan", "batch=1", "lq=1", "lk=40", "k=8"}).generate(0);
  const int64_t last = c.inputs.at("hidden").shape[0] - 1;
  ASSERT_TRUE(std::isnan(c.inputs.at("hidden").real(last, 0)));
  c.inputs.at("positions").slice(0, last, last + 1).fill(-1);
  EXPECT_EQ(verdict_on(c, right_outputs(c)).outcome, Outcome::pass);
  const Tensor slots = c.inputs.at("slot_mapping").clone();
  slots.slice(0, last, last + 1).fill(slots.real(0));
  slots.slice(0, 0, 1).fill(-1);
  EXPECT_TRUE(refuses(c, "slot_mapping", slots, fmt::format("hidden[{},0] is NaN", last)));
}

TEST(IndexerVerdict, NeedsNoMemoryForTheSpareColumnsOfTheTable) {
  Case c = source_of("indexer", {"form=paged", "page_size=64", "batch=1", "lq=1000", "lk=1000", "k=900",
                                 "heads=1", "head_dim=16", "padding=false"})
               .generate(0);
  Tensors actual = right_outputs(c);
  actual.erase("logits");
  const Tensor table =
      Tensor::full(c.inputs["block_table"].dtype, {1, 1 << 19}, -1);  // 268 GB of logits in float64
  table.slice(1, 0, 16).copy_from(c.inputs["block_table"].slice(1, 0, 16));
  c.inputs["block_table"] = table;
  c.placement.clear();
  EXPECT_EQ(verdict_on(c, actual).outcome, Outcome::pass);
}

TEST(IndexerGenerator, KeepsLongContextsToAFewQueries) {
  for (const char* pin : {"lq_above_lk=true", "lk=5000"}) {
    for_cases(source_of("index_logits", {"form=paged", "long_context=true", "heads=1", "head_dim=8", pin}),
              15, [](const Case& c) { EXPECT_LT(c.inputs.at("q").shape[0], 200); });
  }
}

TEST(IndexerChunks, FollowTheEnginesRule) {
  constexpr int64_t kGiB = int64_t{1} << 30;
  EXPECT_EQ(engine_chunk_rows(1000, 7999, 0, kGiB), 0);  // too small to chunk, even with no memory
  EXPECT_EQ(engine_chunk_rows(1000, 8000, 0, kGiB), 1);
  EXPECT_EQ(engine_chunk_rows(1000, 8000, 64'000'000, kGiB), 0);
  EXPECT_EQ(engine_chunk_rows(1000, 8000, 63'999'999, kGiB), 999);
  EXPECT_EQ(engine_chunk_rows(1000, 9000, 72'000'000, 120'000'000), 0);  // exactly 0.3 of the total
  EXPECT_EQ(engine_chunk_rows(1000, 9000, 72'000'000, 119'999'999), 1000);
  EXPECT_EQ(engine_chunk_rows(16384, 131072, 8 * kGiB, 80 * kGiB), 8192);
  EXPECT_EQ(engine_chunk_rows(kGiB << 10, kGiB << 10, kGiB, kGiB), 1);
  EXPECT_EQ(engine_chunk_rows(5, 0, 0, 0), 0);
  EXPECT_TRUE(rejects([] { engine_chunk_rows(1, 1, 2, 1); }, "the free memory is 2"));
}

}  // namespace
}  // namespace attncheck::testing
