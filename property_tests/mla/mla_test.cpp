// Validation, the generators and the verdicts of latent attention.
#include "harness/ops/mla/mla.h"

#include <cmath>
#include <numeric>
#include <set>

#include "core/attention/request.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

using Change = std::function<void(Case&)>;

// Page 2 is unused. The packed cache has C = 128 and R = 8.
Case small_case(const std::string& op) {
  if (op == "sparse_mla") {
    return {op,
            {{"scale", 0.1}, {"latent_dim", int64_t{128}}},
            {{"q", Tensor::zeros(DType::bf16, {1, 2, 136})},
             {"kv_cache", Tensor::zeros(DType::u8, {3, 4, 148})},
             {"indices", tensor(DType::i32, {1, 3}, {5, -1, 0})}}};
  }
  Case c{op,
         {{"scale", 0.1}, {"latent_dim", int64_t{16}}},
         {{"q", Tensor::zeros(DType::f16, {2, 2, 24})},
          {"cu_seqlens_q", Tensor::of(DType::i32, {0, 2})},
          {"kv_cache", Tensor::zeros(DType::f16, {3, 4, 24})},
          {"block_table", tensor(DType::i32, {1, 2}, {1, 0})},
          {"seq_lens", Tensor::of(DType::i32, {5})}}};
  if (op == "mla_prefill") c.inputs["kv_b_proj"] = Tensor::zeros(DType::f16, {48, 16});
  return c;
}

TEST(Mla, BadInputIsNamed) {
  struct Bad {
    std::string op;
    Params params;
    Tensors inputs;
    std::string message;
    std::string erased;
  };
  const auto with = [](Tensor t, double value, auto... index) {
    t.write(t.at(index...), value);
    return t;
  };
  const auto f16 = [](const Shape& shape) { return Tensor::zeros(DType::f16, shape); };
  const std::vector<Bad> table{
      {"mla_decode", {}, {}, "parameter 'scale' is missing", "scale"},
      {"mla_decode", {}, {}, "parameter 'latent_dim' is missing", "latent_dim"},
      {"mla_decode", {}, {}, "no pages: give block_table", "block_table"},
      {"mla_decode",
       {{"latent_dim", int64_t{25}}},
       {},
       "latent_dim is 25, but must be from 1 to C+R, which is 24"},
      {"mla_decode", {}, {{"q_rope", f16({2, 2, 8})}}, "but not both"},
      {"mla_decode",
       {},
       {{"q_nope", f16({2, 2, 8})}, {"q_rope", f16({2, 2, 16})}},
       "is 16, but q_nope has shape [2,2,8]",
       "q"},
      {"mla_decode",
       {},
       {{"q_nope", f16({2, 2, 16})}, {"q_rope", with(f16({2, 2, 8}), kNaN, 1, 0, 3)}},
       "q_rope[1,0,3] is NaN",
       "q"},
      {"mla_decode", {}, {{"kv_cache", f16({3, 4, 16})}}, "must be [pages,P,C+R=24]"},
      {"mla_decode", {}, {{"kv_cache", with(f16({3, 4, 24}), kNaN, 1, 2, 20)}}, "kv_cache[1,2,20] is NaN"},
      {"mla_decode",
       {},
       {{"kv_descale", Tensor::zeros(DType::f32, {1, 1})}},
       "kv_descale has shape [1,1], but must be [1]"},
      {"mla_decode",
       {},
       {{"block_table", tensor(DType::i32, {1, 2}, {1, 3})}},
       "block_table[0][1] is 3, but kv_cache has 3 pages"},
      {"mla_prefill", {}, {{"kv_b_proj", f16({32, 16})}}, "kv_b_proj has 32 rows"},
      {"mla_prefill",
       {},
       {{"kv_b_proj", with(f16({48, 16}), kInfinity, 47, 1)}},
       "kv_b_proj[47,1] is infinite"},
      {"mla_prefill", {}, {{"q", f16({2, 2, 8})}}, "leaves no Dn"},
      {"sparse_mla",
       {},
       {{"indices", tensor(DType::i32, {1, 2}, {0, 12})}},
       "indices[0][1] is 12, but kv_cache has 12 slots"},
      {"sparse_mla",
       {},
       {{"topk_length", Tensor::of(DType::i32, {4})}},
       "topk_length[0] is 4, but must be from 0 to 3"},
      {"sparse_mla", {{"latent_dim", int64_t{64}}}, {}, "a packed cache needs a multiple of 128"},
      {"sparse_mla", {}, {{"kv_cache", Tensor::zeros(DType::u8, {3, 4, 136})}}, "=148]"},
      {"sparse_mla",
       {},
       {{"kv_cache", with(Tensor::zeros(DType::u8, {3, 4, 148}), 0x7f, 1, 1, 9)}},
       "kv_cache[1,1].codes[9] is NaN"}};
  for (const Bad& bad : table) {
    Case c = small_case(bad.op);
    const Contract contract = operation_named(bad.op).contract("");
    EXPECT_NO_THROW(CaseCheck(c, contract));
    for (const auto& [name, value] : bad.params) c.params[name] = value;
    for (const auto& [name, value] : bad.inputs) c.inputs[name] = value;
    c.params.erase(bad.erased);
    c.inputs.erase(bad.erased);
    EXPECT_TRUE(rejects([&] { CaseCheck(c, contract); }, bad.message));
  }
}

TEST(Mla, PinsThatNoMemoryHoldsAreRefused) {
  const Names sizes{"heads=2048", "latent_dim=2048", "nope_dim=128", "head_dim_v=256", "lk=1",
                    "lq=1",       "page_size=1"};
  EXPECT_TRUE(rejects([&] { source_of("mla_prefill", sizes).generate(0); }, "numbers in kv_b_proj"));
}

TEST(Mla, RealSizesAreAmongAnyTenCases) {
  for (const char* op : {"mla_decode", "mla_prefill", "sparse_mla"}) {
    const CaseSource source = source_of(op);
    int64_t real = 0;
    for (int64_t index = 40; index < 50; ++index)
      real += CaseCheck(source.generate(index), source.contract).summary().find("512+64") != std::string::npos
                  ? 1
                  : 0;
    EXPECT_GT(real, 0) << op;
  }
}

// The models below are the reference, on a changed call.
Tensors solve(const Case& c) { return operation_named(c.op).reference(c); }

Tensor converted(const Tensor& from, DType dtype) {
  const Tensor flat = from.reshaped({from.numel()});
  std::vector<double> values(flat.numel());
  flat.read_row(flat.data, values.data());
  return tensor(dtype, from.shape, values);
}

double rounded(double value, DType dtype) {
  return decode(format_of(dtype), encode(format_of(dtype), static_cast<float>(value)));
}

KernelFn kernel_computing(const std::function<Tensors(Case)>& model) {
  return [model](Call call) {
    for (auto& [name, input] : call.inputs) input = input.clone();
    CallResult call_result{{}, model(case_of(call))};
    for (auto& [name, output] : call_result.outputs) output = converted(output, call.outputs.at(name).dtype);
    return call_result;
  };
}

// The outcomes of the first 30 cases, or of those up to a failure.
std::vector<Verdict> verdicts(const std::string& op, const Names& settings,
                              const std::function<Tensors(Case)>& model, const std::string& arithmetic = "") {
  const std::string widths =
      op == "sparse_mla" ? R"("topk": {"max": 70})" : R"("lk": {"max": 70}, "lq": {"max": 5})";
  const CaseSource source =
      source_of(op, settings,
                R"({"supports": {"heads": [2], "latent_dim": [32, 128], "calls": "once", )" + widths +
                    R"(}, "arithmetic": {)" + arithmetic + "}}");
  std::vector<Verdict> found;
  for (int64_t index = 0; index < cases(30) && (found.empty() || !found.back().failed()); ++index) {
    found.push_back(CaseCheck(source.generate(index), source.contract).run(kernel_computing(model)));
  }
  return found;
}

void expect_passes(const std::vector<Verdict>& found) {
  EXPECT_FALSE(found.back().failed()) << found.back().detail;
  EXPECT_GT(std::ranges::count(found, Outcome::pass, &Verdict::outcome), cases(27));
}

// As engines do: the entries are descaled and rounded to q's type, and so is their projection. Attention does
// the rest.
Case as_an_engine_projects(const Case& c) {
  const MlaArgs args = MlaArgs::read_prefill(c.inputs, c.params);
  const AttentionArgs& a = args.attention;
  const int64_t width = args.nope_dim() + args.head_dim_v();
  const Tensor k = Tensor::zeros(a.q.dtype, {a.k.shape[0], a.k.shape[1], a.heads(), a.head_dim()});
  const Tensor v = Tensor::zeros(a.q.dtype, {a.k.shape[0], a.k.shape[1], a.heads(), args.head_dim_v()});
  std::vector<double> entry(a.k.shape[3]);
  std::vector<double> row(args.latent_dim());
  for (int64_t n = 0; n < k.numel() / a.head_dim(); ++n) {
    const Shape at = unravel(n, {k.shape[0], k.shape[1], a.heads()});
    a.k.read_row(a.k.at(at[0], at[1]), entry.data());
    for (double& x : entry) x = rounded(x * (a.k_descale ? a.k_descale->real(0, 0) : 1), a.q.dtype);
    std::vector<double> numbers;
    for (int64_t i = 0; i < width; ++i) {
      args.kv_b_proj->read_row(args.kv_b_proj->at(at[2] * width + i), row.data());
      numbers.push_back(std::inner_product(row.begin(), row.end(), entry.begin(), 0.0));
    }
    v.write_row(v.at(at[0], at[1], at[2]), numbers.data() + args.nope_dim());
    numbers.insert(numbers.begin() + args.nope_dim(), entry.begin() + args.latent_dim(), entry.end());
    k.write_row(k.at(at[0], at[1], at[2]), numbers.data());
  }
  Case attention{"attention", {{"scale", a.scale}, {"causal", a.causal}}, c.inputs};
  for (const char* name : {"kv_cache", "kv_descale", "kv_b_proj"}) attention.inputs.erase(name);
  attention.inputs.insert({{"k_cache", k}, {"v_cache", v}});
  return attention;
}

const Names kSmallPrefill{"page_size=4", "latent_dim=32", "nope_dim=8", "head_dim_v=8", "batch=2"};

TEST(Mla, ProjectingAsAnEngineDoesPasses) {
  for (const char* setting : {"descale=true", "descale=false"}) {
    Names settings = kSmallPrefill;
    settings.emplace_back(setting);
    expect_passes(
        verdicts("mla_prefill", settings, [](const Case& c) { return solve(as_an_engine_projects(c)); }));
  }
}

// As engines do: each chunk of the prefix is merged into the new tokens' state, which is kept in the output's
// type.
Tensors merged_by_chunks(const Case& c) {
  Case part = as_an_engine_projects(c);
  const AttentionArgs a = AttentionArgs::read(part.inputs, part.params);
  const DType stored = dtype_named(std::get<std::string>(c.params.at("out_dtype")));
  const auto hint = std::get<int64_t>(c.params.at("chunk_tokens"));
  std::vector<int64_t> passes;  // of each entry of the mask: 0 for a new token, and -1 if it is hidden
  for (const Request& r : requests_of(a)) {
    for (int64_t n = 0; n < r.queries * r.keys; ++n) {
      const int64_t j = n % r.keys;
      const int64_t chunk = hint > 0 ? j / hint : 0;
      passes.push_back(!r.visible(n / r.keys, j) ? -1 : j >= r.keys - r.queries ? 0 : 1 + chunk);
    }
  }
  const Tensor outs = Tensor::zeros(stored, {2, a.tokens(), a.heads(), a.head_dim_v()});
  const Tensor lses = Tensor::full(DType::f32, {2, a.tokens(), a.heads()}, -kInfinity);
  const auto store = [&](int64_t place, const Tensors& state) {
    outs.select(0, place).copy_from(converted(state.at("out"), stored));
    lses.select(0, place).copy_from(converted(state.at("lse"), DType::f32));
  };
  for (const int64_t pass : std::set(passes.begin(), passes.end())) {
    if (pass < 0) continue;
    std::vector<int64_t> mask = passes;
    for (int64_t& entry : mask) entry = entry == pass ? 1 : 0;
    part.inputs["custom_mask"] = Tensor::of(DType::u8, mask);
    store(1, solve(part));
    store(0, solve({"merge_states", {}, {{"outs", outs}, {"lses", lses}}}));
  }
  return {{"out", outs.select(0, 0)}};
}

TEST(Mla, MergingChunksInTheOutputsTypePassesUnlessTheContractSaysFp32) {
  const auto engine = [](const Case& c) { return merged_by_chunks(c); };
  expect_passes(verdicts("mla_prefill", kSmallPrefill, engine));
  Names many = kSmallPrefill;
  many.insert(many.end(), {"chunk_tokens=2", "lk=70", "out_dtype=bf16"});
  EXPECT_FALSE(verdicts("mla_prefill", many, engine).back().failed());
  EXPECT_TRUE(verdicts("mla_prefill", many, engine, R"("states": "f32")").back().failed());
}

void for_indices(const Case& c, const std::function<int64_t(int64_t token, int64_t slot)>& change) {
  const Tensor& indices = c.inputs.at("indices");
  for (int64_t n = 0; n < indices.numel(); ++n) {
    std::byte* index = indices.at(n / indices.shape[1], n % indices.shape[1]);
    indices.write(index, static_cast<double>(change(n / indices.shape[1], indices.read_integer(index))));
  }
}

void count_duplicates_once(Case& c) {
  std::set<std::pair<int64_t, int64_t>> seen;
  for_indices(c, [&](int64_t token, int64_t slot) { return seen.emplace(token, slot).second ? slot : -1; });
}

TEST(Mla, FaultsAreCaught) {
  struct Planted {
    std::string what;
    std::string op;
    Names settings;
    Change change;
  };
  const auto ignoring = [](const char* name) { return [name](Case& c) { c.inputs.erase(name); }; };
  const auto scaled = [](Case& c) { c.params["scale"] = std::get<double>(c.params.at("scale")) * 1.02; };
  const auto drops_last_key = [](Case& c) {
    const Tensor& lengths = c.inputs.at("seq_lens");
    if (lengths.numel() > 0 && lengths.real(0) > 32) lengths.write(lengths.data, lengths.real(0) - 1);
  };
  const std::vector<Planted> table{
      {"the scale is 2% off", "mla_decode", {}, scaled},
      {"the scale is 2% off", "mla_prefill", {}, scaled},
      {"the scale is 2% off", "sparse_mla", {"kv_dtype=packed"}, scaled},
      {"a last key is dropped",
       "mla_decode",
       {"form=block_table", "causal=false", "custom_mask=false"},
       drops_last_key},
      {"a last key is dropped", "mla_prefill", {"form=block_table", "causal=false"}, drops_last_key},
      {"the mask is ignored", "mla_decode", {"custom_mask=true", "poison=stale"}, ignoring("custom_mask")},
      {"v_descale is ignored", "mla_decode", {"descale=true"}, ignoring("v_descale")},
      {"kv_descale is ignored", "mla_prefill", {"descale=true"}, ignoring("kv_descale")},
      {"fnuz is read as fn",
       "mla_decode",
       {"dtype=bf16", "kv_dtype=e4m3fnuz"},
       [](Case& c) { c.inputs.at("kv_cache").dtype = DType::e4m3fn; }},
      {"duplicates count once", "sparse_mla", {}, count_duplicates_once},
      {"topk_length is ignored", "sparse_mla", {"poison=stale"}, ignoring("topk_length")},
      {"sinks are ignored", "sparse_mla", {}, ignoring("sinks")},
      {"-1 becomes slot 0", "sparse_mla", {"poison=stale"}, [](Case& c) {
         for_indices(c, [](int64_t, int64_t slot) { return std::max<int64_t>(slot, 0); });
       }}};
  for (const Planted& fault : table) {
    const auto model = [&](Case c) {
      fault.change(c);
      return solve(c);
    };
    EXPECT_TRUE(verdicts(fault.op, fault.settings, model).back().failed()) << fault.op << ": " << fault.what;
  }
}

TEST(Mla, AFailureAtRealSizesShrinks) {
  const KernelFn faulty = kernel_computing([](const Case& c) {
    Tensors outputs = solve(c);
    outputs.at("out").fill(kNaN);
    return outputs;
  });
  for (const char* op : {"mla_decode", "mla_prefill", "sparse_mla"}) {
    const CaseSource source = source_of(op, {"heads=4", "latent_dim=512", "rope_dim=64"});
    const CaseResult result = run_case(source, 0, faulty, Seconds(600));
    EXPECT_NE(result.smallest_summary.find(" 16+8"), std::string::npos) << result.smallest_summary;
    EXPECT_EQ(result.smallest.inputs.at("q").shape[1], 1) << result.smallest_summary;
  }
}

}  // namespace
}  // namespace attncheck::testing
