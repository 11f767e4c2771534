// The verdict on the whole indexer, for kernels that round as engines do and may write no intermediate.
#include "core/keyed_random.h"
#include "harness/ops/indexer/index_batch.h"
#include "property_tests/indexer/projection_model.h"
#include "property_tests/indexer/runs.h"
#include "reference/indexer/index_logits.h"
#include "reference/indexer/indexer.h"
#include "reference/indexer/quantize.h"
#include "reference/indexer/topk.h"

namespace attncheck::testing {
namespace {

Tensor copy_as(DType dtype, const Tensor& given) {
  const Tensor flat = given.reshaped({given.numel()});
  return tensor(dtype, given.shape, reference::row_of(flat, flat.data));
}

// The model's projections, and then the exact stages of a quantized form.
Tensors engine_outputs(const Case& c, const ProjectionModel& model) {
  const auto a = IndexerArgs::read(c.inputs, c.params);
  const int64_t d = a.project.head_dim();
  Call call{"index_project"};
  for (const auto& [name, input] : c.inputs) {
    if (contains(IndexProjectArgs::kInputs, name)) call.inputs[name] = input;
  }
  for (const auto& [name, value] : c.params) {
    if (contains(IndexProjectArgs::kParams, name)) call.params[name] = value;
  }
  for (const Output& output : a.project.outputs())
    call.outputs[output.name] = Tensor::zeros(output.dtype, output.shape);
  const Tensors made = model(call).outputs;
  const Tensor& q = made.at("q");
  const Tensors quantized =
      reference::quantize({q.reshaped({a.tokens(), a.project.heads() * d}), a.scaling, d, {}});
  const Tensor codes = quantized.at("codes").reshaped(q.shape);
  const Tensor &scales = quantized.at("scales"), &weights = made.at("gate");
  for (int64_t t = 0; t < a.tokens(); ++t) {
    for (int64_t h = 0; h < a.project.heads(); ++h)
      weights.write(weights.at(t, h), weights.real(t, h) * scales.real(t, h));
  }
  const Tensor cache =
      reference::write_index_cache({made.at("k"), a.mapping, {a.cache, d, a.page_size()}, a.scaling, {}});
  const Tensor logits =
      copy_as(DType::f32, reference::index_logits(reference::logits_stage(a, codes, weights, cache)));
  return {{"indices", reference::topk(reference::topk_stage(a, logits))},
          {"cache", cache},
          {"q_codes", codes},
          {"q_scales", scales},
          {"weights", weights},
          {"logits", logits}};
}

Tensors results_and(const Tensors& all, const Names& intermediates = {}) {
  Tensors kept{{"indices", all.at("indices")}, {"cache", all.at("cache")}};
  for (const std::string& name : intermediates) kept[name] = all.at(name);
  return kept;
}

CaseSource engine_cases(Names settings) {
  settings.insert(settings.end(), {"form=paged", "padding=false", "lq_above_lk=false", "keys_only=false",
                                   "shared_pages=false", "calls=once", "far_offsets=false"});
  return source_of("indexer", settings);
}

// The real heads. Narrow inputs save time.
CaseSource real_heads(Names settings) {
  settings.insert(settings.end(),
                  {"heads=64", "head_dim=128", "rope_dim=64", "hidden_dim=64", "latent_dim=32",
                   "hidden_format=none", "batch=1", "lq=1", "lk=300", "k=64"});
  return engine_cases(settings);
}

const std::string kInFp32 = R"({"arithmetic": {"activations": "f32"}})";

void expect_engines_pass(const Case& c) {
  for (const auto& [model, contract] :
       {std::pair{ProjectionModel{.bf16_rope = true, .truncates_sums = true}, std::string("{}")},
        {ProjectionModel{.rounds_steps = false, .truncates_sums = true, .angles_by_exp = true}, kInFp32}}) {
    // With the logits, every one of them is held to the bound that a choice is judged by.
    const Verdict verdict = verdict_on(c, results_and(engine_outputs(c, model), {"logits"}), contract);
    EXPECT_FALSE(verdict.failed()) << contract << verdict.detail;
  }
}

TEST(IndexerWithoutCodes, EnginesPass) { for_cases(real_heads({}), 10, expect_engines_pass); }

// Their errors add up in step, which the bound must notice.
TEST(IndexerWithoutCodes, EnginesPassWhenHeadsOrChannelsAreAlike) {
  const auto law = [](const Case& c, int64_t index) {
    const int64_t period = index % 2 == 0 ? 128 : 1;
    const double difference = index % 4 < 2 ? 0 : 0.01;
    const Tensor &wq = c.inputs.at("wq"), &gates = c.inputs.at("w_gate");
    for (int64_t i = period; i < wq.shape[0]; ++i) {
      for (int64_t j = 0; j < wq.shape[1]; ++j)
        wq.write(wq.at(i, j), wq.real(i % period, j) + difference * wq.real(i, j));
    }
    for (int64_t h = 1; h < gates.shape[0]; ++h) gates.select(0, h).copy_from(gates.select(0, 0));
    expect_engines_pass(c);
  };
  for_cases(real_heads({"family=normal", "cached_keys=normal"}), 8, law);
}

TEST(IndexerWithoutCodes, ARealLayerIsDecided) {
  const Case c = engine_cases({"family=normal", "cached_keys=normal", "k=2048", "batch=1", "lq=1", "lk=8192",
                               "heads=64", "head_dim=128", "hidden_dim=7168", "latent_dim=1536",
                               "rope_dim=64", "hadamard=true", "hidden_format=none", "pow2_scale=true"})
                     .generate(0);
  const Tensors all = engine_outputs(c, {});
  Tensors actual = results_and(all);
  EXPECT_EQ(verdict_on(c, actual).outcome, Outcome::pass);

  std::vector<double> negated = reference::row_of(all.at("logits"), all.at("logits").data);
  negated.resize(8192);
  for (double& score : negated) score = -score;
  const std::vector<int64_t> worst = reference::top_places(negated, 2048);
  actual["indices"] = ints(worst).reshaped({1, 2048});
  EXPECT_TRUE(verdict_on(c, actual).failed());

  actual["indices"] = all.at("indices").clone();
  actual["indices"].write(actual["indices"].at(0, 5),
                          static_cast<double>(reference::top_places(negated, 1)[0]));
  EXPECT_TRUE(verdict_on(c, actual).detail.starts_with("indices[0,5]"));
}

TEST(IndexerWithoutCodes, OneRequestCanLeaveTheCaseUndecided) {
  Case c = engine_cases({"family=normal", "cached_keys=normal", "batch=2", "lq=1", "lk=200", "k=16",
                         "heads=32", "head_dim=64", "hidden_dim=64", "latent_dim=32"})
               .generate(0);
  const Tensor& slots = c.inputs.at("slot_mapping");
  const auto a = IndexerArgs::read(c.inputs, c.params);
  const auto fill_second_request = [&](double growth) {
    std::vector<double> codes(64);
    for (int64_t i = 0; i < 64; ++i) codes[i] = 32 * KeyedRandom(seed())[i].normal();
    for (int64_t j = 0; j < 200; ++j)
      store_key(a.keys_in(a.cache), a.requests.paging.locate(1, j), codes,
                1 + growth * static_cast<double>(j));
  };
  slots.write(slots.at(1), -1);
  fill_second_request(0);  // every choice is right
  EXPECT_EQ(verdict_on(c, results_and(engine_outputs(c, {}))).outcome, Outcome::pass);

  fill_second_request(1e-4);
  const Tensors all = engine_outputs(c, {});
  for (const Names& given : {Names{}, Names{"logits"}}) {
    const Verdict verdict = verdict_on(c, results_and(all, given));
    EXPECT_EQ(verdict.outcome, Outcome::weak);
    EXPECT_TRUE(verdict.detail.starts_with("any choice would pass for request 1")) << verdict.detail;
  }
  EXPECT_EQ(verdict_on(c, results_and(all, {"q_codes", "weights"})).outcome, Outcome::pass);
}

TEST(IndexerWithoutCodes, KeysThatZerosCouldStandForAreUndecided) {
  Case c =
      source_of("indexer", {"form=paged", "keys_only=true", "batch=1", "lq=1", "lk=5", "k=8", "head_dim=16",
                            "rope_dim=16", "hadamard=true", "yarn=false", "padding=false"})
          .generate(0);
  EXPECT_EQ(verdict_on(c, results_and(engine_outputs(c, {}))).outcome, Outcome::pass);
  c.inputs.at("positions").fill(1 << 29);  // fp32 has no such angles
  const Verdict verdict = verdict_on(c, results_and(engine_outputs(c, {})));
  EXPECT_EQ(verdict.outcome, Outcome::weak);
  EXPECT_TRUE(verdict.detail.starts_with("zeros would pass for the keys that request 0 stores"))
      << verdict.detail;
}

TEST(IndexerInFp32, NormWeightsThatAreRoundedToBf16AreCaught) {
  int64_t caught = 0;
  const CaseSource source = engine_cases(
      {"wide_norm=true", "family=normal", "hidden_format=none", "heads=1", "head_dim=128", "hidden_dim=64",
       "latent_dim=8", "long_positions=false", "hadamard=false", "batch=1", "lq=32", "lk=64", "k=8"});
  for_cases(source, 4, [&](const Case& c) {
    const ProjectionModel fused{.rounds_steps = false};
    EXPECT_EQ(verdict_on(c, engine_outputs(c, fused), kInFp32).outcome, Outcome::pass);
    Case rounded = c;
    for (const char* name : {"k_norm_weight", "k_norm_bias"})
      rounded.inputs[name] = copy_as(DType::bf16, c.inputs.at(name));
    caught +=
        verdict_on(c, engine_outputs(rounded, fused), kInFp32).detail.starts_with("cache, slot") ? 1 : 0;
  });
  EXPECT_EQ(caught, cases(4));
}

TEST(IndexerScales, HaveNoFloorOnlyWhereThatIsDeclared) {
  const std::string no_floor = R"({"conventions": {"scale_floor": false}})";
  const Case c = engine_cases({"family=normal", "batch=1", "lq=2", "lk=40", "k=8", "heads=2", "head_dim=16",
                               "hidden_dim=64", "latent_dim=32", "pow2_scale=false"})
                     .generate(0);
  // Token 0's q is 2^-20 of token 1's, so its amax is under the floor, and token 1's then becomes zeros.
  const Tensor& latent = c.inputs.at("q_latent");
  for (int64_t j = 0; j < 32; ++j) latent.write(latent.at(0, j), latent.real(1, j));
  const Tensors usual = engine_outputs(c, {.rounds_steps = false});
  for (int64_t j = 0; j < 32; ++j) latent.write(latent.at(0, j), std::ldexp(latent.real(1, j), -20));
  latent.select(0, 1).fill(0);
  Tensors actual = engine_outputs(c, {.rounds_steps = false});
  EXPECT_FALSE(verdict_on(c, actual).failed());
  EXPECT_TRUE(verdict_on(c, actual, no_floor).detail.starts_with("q_scales[0,0]"));

  actual["q_codes"].select(0, 0).copy_from(usual.at("q_codes").select(0, 0));
  for (const double of_zeros : {0.0, 1.0}) {
    for (int64_t h = 0; h < 2; ++h) {
      actual["q_scales"].write(actual["q_scales"].at(0, h), std::ldexp(usual.at("q_scales").real(0, h), -20));
      actual["q_scales"].write(actual["q_scales"].at(1, h), of_zeros);
    }
    const Tensors given = results_and(actual, {"q_codes", "q_scales"});
    given.at("indices").select(0, 0).copy_from(usual.at("indices").select(0, 0));
    EXPECT_EQ(verdict_on(c, given, no_floor).outcome, Outcome::pass) << verdict_on(c, given, no_floor).detail;
    EXPECT_TRUE(verdict_on(c, given).detail.starts_with("q_scales[0,0]"));
  }
}

}  // namespace
}  // namespace attncheck::testing
