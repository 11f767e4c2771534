// Laws of sparse MLA's packed formats, second cache and descales, and of mla_decode's window.
#include "core/mla/mla.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

// The reference's contract names none of the inputs that are off by default.
CaseSource source_with_every_form(const KernelUnderTest& kernel, const std::string& op,
                                  const Names& settings) {
  if (!kernel.is_reference()) return kernel.source(settings);
  return source_of(op, settings,
                   op == "mla_decode" ? R"({"supports": {"window_left": "any"}})" : R"({"supports": {
      "cache_format": "any", "descale": "any", "extra_cache": "any", "extra_format": "any", "extra_topk": "any",
      "extra_page_size": "any", "extra_length": "any"}})");
}

// Whether a kernel's outputs for `c` are also right for `other`, which is the same problem in another form.
::testing::AssertionResult also_solves(KernelUnderTest& kernel, const Case& c, const Case& other) {
  const Tensors outputs = kernel.outputs(c);
  const Operation& operation = operation_named(other.op);
  if (kernel.is_reference()) return close(outputs, operation.reference(other));
  const Verdict verdict =
      operation.judge(other, operation.contract(R"({"arithmetic": {"flushes_subnormals": true}})"), outputs);
  return verdict.failed() ? ::testing::AssertionFailure() << verdict.detail : ::testing::AssertionSuccess();
}

// One plain cache of the listed entries' values, and one list for each token.
Case with_one_plain_cache(const Case& c) {
  const auto a = SparseMlaArgs::read(c.inputs, c.params);
  const int64_t width = a.topk() + (a.extra ? a.extra->topk() : 0);
  const Tensor cache = Tensor::zeros(a.q.dtype, {a.tokens() * width, 1, a.q.shape[2]});
  const Tensor indices = Tensor::full(DType::i32, {a.tokens(), width}, -1);
  std::vector<double> numbers(a.q.shape[2]);
  for (int64_t t = 0; t < a.tokens(); ++t) {
    for (int64_t j = 0; j < a.keys(t); ++j) {
      const auto [list, slot] = a.key(t, j);
      if (slot < 0) continue;
      list->read_entry(slot, numbers.data());
      cache.write_row(cache.at(t * width + j), numbers.data());
      indices.write(indices.at(t, j), static_cast<double>(t * width + j));
    }
  }
  Case plain{c.op, c.params, {{"q", a.q}, {"kv_cache", cache}, {"indices", indices}}};
  if (a.sinks) plain.inputs["sinks"] = *a.sinks;
  for (const char* name : {"cache_format", "extra_format"}) plain.params.erase(name);
  return plain;
}

// In these formats bf16 holds every product of a code and its scale.
TEST(LawsOfMla, PackedCachesEqualOnePlainCacheOfTheirValues) {
  KernelUnderTest kernel("sparse_mla");
  for (Names settings : {Names{"cache_format=v4", "extra_cache=false"},
                         {"cache_format=v4", "extra_format=same", "extra_topk=37"},
                         {"cache_format=v41", "extra_format=v41_fp4", "extra_topk=37"},
                         {"cache_format=v41_fp4", "extra_format=v4", "extra_topk=1"},
                         {"kv_dtype=bf16", "latent_dim=32", "extra_topk=150"}}) {
    settings.insert(settings.end(),
                    {"dtype=bf16", "heads=3", "topk=20", "tokens=3", "descale=none", "page_size=5"});
    for_cases(source_with_every_form(kernel, "sparse_mla", settings), 2,
              [&](const Case& c) { EXPECT_TRUE(also_solves(kernel, c, with_one_plain_cache(c))); });
  }
}

// Powers of two move between the descales and the scale with no rounding.
TEST(LawsOfMla, SparseDescalesMultiplyTheScaleAndTheOutput) {
  KernelUnderTest kernel("sparse_mla");
  const Names settings{"dtype=e4m3fn", "descale=tensor", "latent_dim=32", "topk=20",
                       "extra_topk=9", "heads=2",        "out_dtype=f32"};
  for_cases(source_with_every_form(kernel, "sparse_mla", settings), 3, [&](Case c) {
    c.inputs.at("q_descale").fill(0.5);
    c.inputs.at("kv_descale").fill(0.25);
    Tensors outputs = kernel.outputs(c);
    const Tensor flat = (outputs["out"] = outputs["out"].clone()).reshaped({outputs["out"].numel()});
    for (int64_t i = 0; i < flat.numel(); ++i) flat.write(flat.at(i), 4 * flat.real(i));
    for (const char* name : {"q_descale", "kv_descale"}) c.inputs.erase(name);
    c.params["scale"] = std::get<double>(c.params.at("scale")) / 8;
    EXPECT_TRUE(kernel.same(outputs, kernel.outputs(c)));
  });
}

TEST(LawsOfMla, AWindowEqualsAttentionsOnOneKvHead) {
  KernelUnderTest kernel("mla_decode");
  const Names settings{"window_left=true", "latent_dim=32",      "heads=3", "split_q=false", "descale=none",
                       "padding=false",    "long_context=false", "lq=3"};
  for_cases(source_with_every_form(kernel, "mla_decode", settings), 8, [&](const Case& c) {
    Case attention{"attention", c.params, c.inputs};
    attention.params.erase("latent_dim");
    const Tensor entries = attention.inputs.extract("kv_cache").mapped().unsqueezed(2);
    attention.inputs.insert({{"k_cache", entries}, {"v_cache", entries.slice(3, 0, 32)}});
    EXPECT_TRUE(also_solves(kernel, c, attention));
  });
}

}  // namespace
}  // namespace attncheck::testing
