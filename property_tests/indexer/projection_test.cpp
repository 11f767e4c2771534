// The verdicts on `hadamard` and `index_project`, on models of right and faulty kernels.
#include "core/error.h"
#include "property_tests/indexer/projection_model.h"
#include "property_tests/support/first_failure.h"
#include "reference/indexer/index_project.h"

namespace attncheck::testing {
namespace {

// The matrix product of the definition. `faulty` sees each running sum.
KernelFn dense_hadamard(const std::function<double(double sum, DType)>& faulty = nullptr) {
  return [faulty](const Call& call) {
    const Tensor &x = call.inputs.at("x"), &y = call.outputs.at("y");
    for (int64_t t = 0; t < x.shape[0]; ++t) {
      const std::vector<double> row = reference::row_of(x, x.at(t));
      for (size_t i = 0; i < row.size(); ++i) {
        float sum = 0;
        for (size_t j = 0; j < row.size(); ++j)
          sum += static_cast<float>(std::popcount(i & j) % 2 == 0 ? row[j] : -row[j]);
        y.write(y.at(t, i), static_cast<float>(faulty ? faulty(sum, x.dtype) : sum) /
                                std::sqrt(static_cast<float>(row.size())));
      }
    }
    return CallResult{{}, call.outputs};
  };
}

CaseSource narrow_rows(const std::string& arithmetic = "") {
  return source_of("hadamard", {"tokens=2"},
                   R"({"supports": {"width": [1, 2, 8, 32, 128]}, "arithmetic": {)" + arithmetic + "}}");
}

TEST(Hadamard, TheDefinitionInFp32Passes) {
  EXPECT_EQ(first_failure(narrow_rows(), dense_hadamard()).verdict.detail, "");
}

TEST(Hadamard, NarrowSumsPassOnlyWhereTheyAreDeclared) {
  const auto in_bf16 = dense_hadamard([](double sum, DType) { return decode(kBF16, encode(kBF16, sum)); });
  EXPECT_TRUE(first_failure(narrow_rows(), in_bf16).verdict.failed());
  EXPECT_EQ(first_failure(narrow_rows(R"("partials": "bf16")"), in_bf16).verdict.detail, "");
}

TEST(Hadamard, SumsThatOverflowAndAFactorThatIsSlightlyOffAreCaught) {
  const auto in_type = dense_hadamard(
      [](double sum, DType dtype) { return decode(format_of(dtype), encode(format_of(dtype), sum)); });
  EXPECT_EQ(first_failure(narrow_rows(R"("partials": "input")"), in_type).verdict.kind,
            FailureKind::not_finite);
  EXPECT_TRUE(first_failure(narrow_rows(), dense_hadamard([](double sum, DType) { return sum * 1.00001; }))
                  .verdict.failed());
}

// The models are slow, so they get few heads and tokens, and rows of real length only where a test says so.
CaseSource small_layers(const Names& settings = {}, const std::string& weights = "auto") {
  return source_of(
      "index_project", settings,
      R"({"supports": {"dtype": "any", "heads": {"max": 2}, "tokens": {"max": 3}, "hidden_dim": {"max": 256},
                                    "latent_dim": {"max": 64}, "far_offsets": false}, "arithmetic": {"weights": ")" +
          weights + "\"}}");
}

const std::vector<ProjectionModel> kRightModels{
    {},
    {.rounds_steps = false},
    {.bf16_rope = true, .truncates_sums = true, .one_pass_variance = true, .angles_by_exp = true}};

Verdict judged(const Case& c, const KernelFn& kernel) {
  return CaseCheck(c, operation_named(c.op).contract(c.contract.empty() ? R"({"supports": {"dtype": "any"}})"
                                                                        : c.contract))
      .run(kernel);
}

void expect_right_models_pass(const Case& c) {
  for (const ProjectionModel& model : kRightModels) {
    const Verdict verdict = judged(c, model);
    EXPECT_EQ(verdict.outcome, Outcome::pass) << verdict.detail;
  }
}

TEST(IndexProject, EnginesThatRoundAfterEachStepPass) {
  for_cases(small_layers(), 150, expect_right_models_pass);
}

TEST(IndexProject, OnlyKernelsInFp32PassWhereThatIsDeclared) {
  const CaseSource source = source_of(
      "index_project", {},
      R"({"supports": {"dtype": "any", "heads": {"max": 2}, "tokens": {"max": 3}, "hidden_dim": {"max": 256},
          "latent_dim": {"max": 64}, "far_offsets": false}, "arithmetic": {"activations": "f32"}})");
  const ProjectionModel fused{
      .rounds_steps = false, .truncates_sums = true, .one_pass_variance = true, .angles_by_exp = true};
  EXPECT_EQ(first_failure(source, fused).verdict.detail, "");
  EXPECT_TRUE(first_failure(source, ProjectionModel{}, Seconds(0)).verdict.failed());
  const KernelFn rounds_norm = [&](Call call) {
    Tensor& weight = call.inputs.at("k_norm_weight");
    weight = weight.clone();
    for (int64_t i = 0; i < weight.numel(); ++i)
      weight.write(weight.at(i), ProjectionModel::bf16(static_cast<float>(weight.real(i))));
    return fused(call);
  };
  EXPECT_TRUE(first_failure(source, rounds_norm, Seconds(0)).verdict.detail.starts_with("k["));
}

CaseSource real_rows(const std::string& family) {
  return source_of("index_project", {"family=" + family, "tokens=1", "heads=1", "head_dim=128", "rope_dim=64",
                                     "hidden_dim=7168", "latent_dim=1536", "hadamard=true",
                                     "long_positions=true", "calls=once"});
}

TEST(IndexProject, TheyPassAtRealSizesAndLongPositions) {
  for (const char* family : {"normal", "offset"}) for_cases(real_rows(family), 2, expect_right_models_pass);
}

// Equal numbers round alike, and the Hadamard transform adds all their errors up in one output.
TEST(IndexProject, TheyPassWhenEveryChannelIsTheSame) {
  for_cases(small_layers({"hadamard=true", "head_dim=256"}), 20, [](const Case& c) {
    for (const char* name : {"wq", "wk", "k_norm_weight", "k_norm_bias"}) {
      const Tensor& rows = c.inputs.at(name);
      for (int64_t i = 1; i < rows.shape[0]; ++i) rows.select(0, i).copy_from(rows.select(0, 0));
    }
    for (const bool bf16_rope : {false, true}) {
      const Verdict verdict = judged(c, ProjectionModel{.bf16_rope = bf16_rope});
      EXPECT_FALSE(verdict.failed()) << verdict.detail;
    }
  });
}

// The median bound over the RMS of the output.
double bluntness(const reference::Bounded& output) {
  const Tensor flat = output.value.reshaped({output.value.numel()});
  const std::vector<double> values = reference::row_of(flat, flat.data);
  std::vector<double> bounds = reference::row_of(flat, output.bound.data);
  std::sort(bounds.begin(), bounds.end());
  return bounds[bounds.size() / 2] /
         std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                   static_cast<double>(values.size()));
}

TEST(IndexProject, TheBoundStaysSharpAtRealSizes) {
  Case c = real_rows("normal").generate(0);
  for (const auto& [hadamard, position, most] :
       {std::tuple{false, 1000, 0.04}, {false, 131'072, 0.04}, {true, 1000, 0.12}, {true, 131'072, 0.2}}) {
    c.params["hadamard"] = hadamard;
    c.inputs.at("positions").fill(position);
    const reference::Projections p = reference::index_project(IndexProjectArgs::read(c.inputs, c.params));
    fmt::print("hadamard {}, position {}: q {:.3f}, k {:.3f}\n", hadamard, position, bluntness(p.q),
               bluntness(p.k));
    EXPECT_LT(std::max(bluntness(p.q), bluntness(p.k)), most);
  }
}

bool is_caught(const KernelFn& kernel) {
  return first_failure(small_layers(), kernel, Seconds(0)).verdict.failed();
}

TEST(IndexProject, FaultyStepsAreCaught) {
  using Model = ProjectionModel;
  EXPECT_TRUE(is_caught(Model{.epsilon = 1e-5F}));
  EXPECT_TRUE(is_caught(Model{.epsilon = 0}));
  EXPECT_TRUE(is_caught(Model{.keeps_mean = true}));
  EXPECT_TRUE(is_caught(Model{.unbiased_variance = true}));
  EXPECT_TRUE(is_caught(Model{.rotates_last = true}));
  EXPECT_TRUE(is_caught(Model{.bf16_frequencies = true}));
  EXPECT_TRUE(is_caught(Model{.bf16_sums = true}));
  EXPECT_TRUE(is_caught(Model{.rectifies_gate = true}));
}

KernelFn model_misreading(const std::function<void(Call&)>& misread) {
  return [misread](Call call) {
    for (const char* name : {"positions", "hidden"}) call.inputs[name] = call.inputs[name].clone();
    misread(call);
    return ProjectionModel{}(call);
  };
}

KernelFn with_positions(double (*change)(double)) {
  return model_misreading([change](Call& call) {
    const Tensor& positions = call.inputs.at("positions");
    for (int64_t t = 0; t < positions.numel(); ++t)
      positions.write(positions.at(t), change(positions.real(t)));
  });
}

TEST(IndexProject, MisreadInputsAreCaught) {
  EXPECT_TRUE(is_caught(with_positions([](double p) { return p > 100'000 ? p + 1 : p; })));
  EXPECT_TRUE(is_caught(with_positions([](double p) { return std::fmod(p, 65536); })));
  EXPECT_TRUE(is_caught(with_positions([](double p) { return std::min(p, 131'071.0); })));
  for (const auto& wrong : Params{{"rope_style", "neox"},
                                  {"yarn_factor", 1.0},
                                  {"yarn_original_len", int64_t{4096}},
                                  {"rope_theta", 1e4}})
    EXPECT_TRUE(is_caught(model_misreading([&](Call& call) { call.params[wrong.first] = wrong.second; })))
        << wrong.first;
  EXPECT_TRUE(is_caught(model_misreading([](Call& call) {
    if (call.inputs.contains("hidden_scale"))
      call.inputs["hidden_scale"] = call.inputs["hidden_scale"].slice(1, 0, 1);
  })));
}

TEST(IndexProject, RoundedFactorsPassOnlyWhereTheyAreDeclared) {
  const KernelFn kernel = model_misreading([](Call& call) {
    const Tensor wide = call.inputs.at("w_gate").reshaped({call.inputs.at("w_gate").numel()});
    call.inputs["w_gate"] =
        tensor(DType::bf16, call.inputs.at("w_gate").shape, reference::row_of(wide, wide.data));
  });
  const Names settings{"dtype=bf16", "wide_gate=true", "head_dim=16"};
  EXPECT_TRUE(first_failure(small_layers(settings), kernel, Seconds(0)).verdict.detail.starts_with("gate["));
  EXPECT_EQ(first_failure(small_layers(settings, "bf16"), kernel).verdict.detail, "");
}

TEST(IndexProject, LosingOneColumnOfSevenThousandIsCaught) {
  const KernelFn kernel =
      model_misreading([](Call& call) { call.inputs.at("hidden").select(1, 7167).fill(0); });
  EXPECT_TRUE(judged(real_rows("sparse").generate(0), kernel).failed());
}

TEST(IndexProject, AFailureShrinksToWhatItNeeds) {
  const CaseResult result = first_failure(small_layers({"dtype=bf16"}),
                                          with_positions([](double p) { return std::fmod(p, 65536); }));
  EXPECT_EQ(result.smallest_summary,
            "1 token up to position 65537; 1 head of 8; bf16 hidden of 8; latent of 8; neox RoPE on 8");
}

TEST(IndexProject, BadInputIsNamed) {
  const Case good = small_layers({"tokens=2", "heads=2", "head_dim=32", "hidden_dim=24", "hidden_format=none",
                                  "yarn=false", "dtype=bf16"})
                        .generate(0);
  const auto refused = [&](const std::function<void(Case&)>& change, const std::string& text) {
    Case c = good;
    change(c);
    return rejects([&] { judged(c, nullptr); }, text);
  };
  EXPECT_TRUE(refused([](Case& c) { c.params.erase("rope_dim"); }, "'rope_dim' is missing"));
  EXPECT_TRUE(refused([](Case& c) { c.params["rope_dim"] = int64_t{34}; }, "at most the head size, 32"));
  EXPECT_TRUE(refused([](Case& c) { c.params["rope_dim"] = int64_t{7}; }, "must be even"));
  EXPECT_TRUE(refused([](Case& c) { c.params["rope_theta"] = 1.0; }, "must be above 1"));
  EXPECT_TRUE(refused([](Case& c) { c.params["yarn_factor"] = 4.0; }, "'yarn_original_len' is missing"));
  EXPECT_TRUE(refused([](Case& c) { c.inputs["positions"] = Tensor::of(DType::i32, {0, -1}); },
                      "positions[1] is -1"));
  EXPECT_TRUE(refused([](Case& c) { c.inputs["wq"] = c.inputs["wq"].slice(0, 0, 32); }, "must be [H*d=64,"));
  EXPECT_TRUE(refused([](Case& c) { c.inputs["hidden_scale"] = Tensor::zeros(DType::f32, {2, 1}); },
                      "only FP8 takes a hidden_scale"));
  EXPECT_TRUE(refused(
      [](Case& c) {
        c.inputs["hidden"] = Tensor::zeros(DType::e4m3fn, {2, 24});
        c.inputs["hidden_scale"] = Tensor::zeros(DType::f32, {2, 5});
      },
      "must divide the width of hidden, 24"));
}

}  // namespace
}  // namespace attncheck::testing
