// Laws of the cache writes and of the indexer's inputs. They hold for the reference and for every backend.
#include <numeric>

#include "core/cache/write_cache.h"
#include "core/indexer/index_project.h"
#include "core/indexer/quantize.h"
#include "core/keyed_random.h"
#include "property_tests/support/kernel_under_test.h"
#include "reference/codes.h"

namespace attncheck::testing {
namespace {

using reference::row_of;

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double norm(const std::vector<double>& a) { return std::sqrt(dot(a, a)); }

double unit_roundoff(DType dtype) { return std::ldexp(1.0, -1 - format_of(dtype).mantissa_bits); }

Tensor converted(const Tensor& rows, DType dtype) {
  const Tensor flat = rows.reshaped({rows.numel()});
  return tensor(dtype, rows.shape, row_of(flat, flat.data));
}

Tensor normal(DType dtype, const Shape& shape) {
  std::vector<double> values(Tensor::zeros(dtype, shape).numel());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = KeyedRandom(seed())[i].normal();
  return tensor(dtype, shape, values);
}

Tensor stored_rows(const Tensor& rows, const SlotMapping& mapping) {
  Shape shape = rows.shape;
  const std::vector<SlotMapping::Store> stores = mapping.stores();
  shape[0] = std::ssize(stores);
  Tensor kept = Tensor::zeros(rows.dtype, shape);
  for (int64_t i = 0; i < shape[0]; ++i) kept.select(0, i).copy_from(rows.select(0, stores[i].token));
  return kept;
}

// The error of one transform, as a share of the row's norm: an fp32 rounding in each round, and the output's.
double transform_error(const KernelUnderTest& kernel, const Tensor& x) {
  return kernel.is_reference() ? 1e-13 : unit_roundoff(x.dtype) + 0x1p-24 * (std::log2(x.shape[1]) + 2);
}

TEST(Laws, HadamardPreservesDotProducts) {
  KernelUnderTest kernel("hadamard");
  for_cases(kernel.source({"tokens=3"}), 25, [&](const Case& c) {
    const Tensor& x = c.inputs.at("x");
    const Tensor y = kernel.outputs(c).at("y");
    const double error = transform_error(kernel, x);
    for (const auto& [i, j] : {std::pair{0, 0}, {0, 1}, {1, 2}}) {
      const std::vector<double> a = row_of(x, x.at(i)), b = row_of(x, x.at(j));
      EXPECT_NEAR(dot(row_of(y, y.at(i)), row_of(y, y.at(j))), dot(a, b),
                  error * (2 + error) * norm(a) * norm(b));
    }
  });
}

TEST(Laws, HadamardIsItsOwnInverse) {
  KernelUnderTest kernel("hadamard");
  for_cases(kernel.source({"tokens=2"}), 25, [&](Case c) {
    const Tensor x = c.inputs.at("x");
    c.inputs["x"] = converted(kernel.outputs(c).at("y"), x.dtype);
    const Tensor back = kernel.outputs(c).at("y");
    const double error = transform_error(kernel, x) + (kernel.is_reference() ? unit_roundoff(x.dtype) : 0);
    for (int64_t t = 0; t < 2; ++t) {
      std::vector<double> difference = row_of(back, back.at(t));
      for (int64_t j = 0; j < x.shape[1]; ++j) difference[j] -= x.real(t, j);
      EXPECT_LE(norm(difference), error * (2 + error) * norm(row_of(x, x.at(t))));
    }
  });
}

// Both are rotations, so neither changes the product of a query with its own token's key.
TEST(Laws, RopeAndHadamardPreserveATokensOwnScore) {
  KernelUnderTest kernel("index_project");
  for_cases(kernel.source({"hadamard=true", "heads=2", "hidden_dim=72", "latent_dim=40"}), 15, [&](Case c) {
    const Tensors turned = kernel.outputs(c);
    c.params["hadamard"] = false;
    c.params["rope_dim"] = int64_t{0};
    const Tensors plain = kernel.outputs(c);
    const double error =
        kernel.is_reference() ? 1e-12 : 4.1 * unit_roundoff(DType::bf16);  // four rounded vectors
    for (int64_t t = 0; t < plain.at("k").shape[0]; ++t) {
      const auto q = [&](const Tensors& out) { return row_of(out.at("q"), out.at("q").at(t, 1)); };
      const auto k = [&](const Tensors& out) { return row_of(out.at("k"), out.at("k").at(t)); };
      EXPECT_NEAR(dot(q(turned), k(turned)), dot(q(plain), k(plain)),
                  error * norm(q(plain)) * norm(k(plain)));
    }
  });
}

// Takes the parameter out of the case, and returns the mapping as it was.
SlotMapping without_reserved_slot(Case& c) {
  const auto reserved = c.params.extract("reserved_slot");
  return {c.inputs.at("slot_mapping"), reserved ? std::get<int64_t>(reserved.mapped()) : -1};
}

TEST(Laws, PaddingSlotsChangeNothing) {
  for (const auto& [op, inputs] : {std::pair<const char*, Names>{"write_kv_cache", {"k", "v"}},
                                   {"write_mla_cache", {"latent", "k_rope"}},
                                   {"write_index_cache", {"k"}}}) {
    KernelUnderTest kernel(op);
    for_cases(kernel.source({"padding=true"}), 20, [&, &names = inputs](const Case& padded) {
      Case bare = padded;
      const SlotMapping mapping = without_reserved_slot(bare);
      for (const std::string& name : names) bare.inputs[name] = stored_rows(padded.inputs.at(name), mapping);
      bare.inputs["slot_mapping"] = stored_rows(mapping.slots, mapping);
      EXPECT_TRUE(kernel.same(kernel.outputs(padded), kernel.outputs(bare)));
    });
  }
}

TEST(Laws, TheIndexCacheHoldsWhatQuantizeGives) {
  KernelUnderTest writer("write_index_cache");
  KernelUnderTest quantizer("quantize");
  for_cases(writer.source({"mxfp4=false", "layout=plain"}), 20, [&](const Case& c) {
    const auto a = WriteIndexCacheArgs::read(c.inputs, c.params);
    const IndexCache cache = a.cache.in(writer.outputs(c).at("cache"));
    Case keys{"quantize", c.params, {{"x", stored_rows(a.k, a.mapping)}}};
    keys.params.erase("reserved_slot");
    keys.params["block"] = cache.head_dim;
    const Tensors quantized = quantizer.outputs(keys);
    int64_t row = 0;
    for (const SlotMapping::Store& store : a.mapping.stores()) {
      EXPECT_EQ(std::memcmp(cache.codes_at(store.slot), quantized.at("codes").at(row), cache.head_dim), 0);
      EXPECT_EQ(std::memcmp(cache.scale_at(store.slot), quantized.at("scales").at(row++), sizeof(float)), 0);
    }
  });
}

// Moves a case's stored tokens to the positions of one request, on pages in falling order, and returns its
// table.
Tensors as_one_request(Case& c, int64_t pages, int64_t page_size) {
  const SlotMapping drawn = without_reserved_slot(c);
  const Tensor slots = c.inputs["slot_mapping"] = Tensor::full(drawn.slots.dtype, drawn.slots.shape, -1);
  int64_t length = 0;
  for (const SlotMapping::Store& store : drawn.stores()) {
    const int64_t page = pages - 1 - length / page_size;
    slots.write(slots.at(store.token), static_cast<double>(page * page_size + length++ % page_size));
  }
  std::vector<int64_t> table(pages);
  std::iota(table.rbegin(), table.rend(), 0);
  return {{"block_table", Tensor::of(DType::i32, table).unsqueezed(0).compact()},
          {"seq_lens", Tensor::of(DType::i32, {length})}};
}

// What a cache should hold, worked out apart from both the reference and the kernels.
Tensor stored_values(const CachePart& part, const SlotMapping& mapping) {
  const Tensor rows = stored_rows(part.rows, mapping);
  std::vector<double> values;
  for (int64_t n = 0; n < rows.shape[0] * part.heads(); ++n) {
    const auto scale = static_cast<float>(part.scale ? part.scale->real(n % part.heads()) : 1);
    for (const double x : row_of(rows, rows.at(n / part.heads(), n % part.heads())))
      values.push_back(static_cast<float>(x) / scale);
  }
  return tensor(part.code_type(), rows.shape, values);
}

TEST(Laws, WriteThenAttendIsRaggedAttentionOnTheStoredValues) {
  KernelUnderTest writer("write_kv_cache");
  KernelUnderTest attention("attention");
  for_cases(writer.source({"dtype=bf16", "family=normal", "kv_format=plain", "cache_layout=none"}), 20,
            [&](Case c) {
              const auto drawn = WriteKvCacheArgs::read(c.inputs, c.params);
              const Tensors table = as_one_request(c, drawn.k.cache.pages(), drawn.k.page_size());
              const auto a = WriteKvCacheArgs::read(c.inputs, c.params);
              Case ragged{"attention",
                          {{"causal", true}},
                          {{"q", normal(DType::bf16, {3, 2 * a.k.heads(), a.k.width()})},
                           {"cu_seqlens_q", Tensor::of(DType::i32, {0, 3})}}};
              if (a.k.scale)
                ragged.inputs.insert(
                    {{"k_descale", c.inputs.at("k_scale")}, {"v_descale", c.inputs.at("v_scale")}});
              Case paged = ragged;
              paged.params["layout"] = c.params.at("layout");
              paged.inputs.merge(writer.outputs(c));
              paged.inputs.insert(table.begin(), table.end());
              ragged.inputs.insert(
                  {{"k", stored_values(a.k, a.mapping)},
                   {"v", stored_values(a.v, a.mapping)},
                   {"cu_seqlens_k", Tensor::of(DType::i32, {0, table.at("seq_lens").integer(0)})}});
              EXPECT_TRUE(attention.same(attention.outputs(paged), attention.outputs(ragged)));
            });
}

TEST(Laws, WriteThenMlaDecodeIsRaggedAttentionOnTheStoredValues) {
  KernelUnderTest writer("write_mla_cache");
  KernelUnderTest reader("mla_decode");
  const CaseSource attention = KernelUnderTest("attention").source();
  for_cases(writer.source({"dtype=bf16", "family=normal", "latent_dim=32", "rope_dim=8"}), 10, [&](Case c) {
    const Shape cache = c.inputs.at("kv_cache").shape;
    Case paged{
        "mla_decode", {{"scale", 0.125}, {"latent_dim", int64_t{32}}}, as_one_request(c, cache[0], cache[1])};
    const auto a = WriteMlaCacheArgs::read(c.inputs, c.params);
    const Tensor v = stored_values(a.parts()[0], a.mapping);
    const Tensor k = Tensor::zeros(v.dtype, {v.shape[0], 1, 40});
    k.slice(2, 0, 32).copy_from(v);
    k.slice(2, 32, 40).copy_from(stored_values(a.parts()[1], a.mapping));
    Case ragged{"attention",
                {{"scale", 0.125}, {"causal", true}},
                {{"k", k}, {"v", v}, {"cu_seqlens_k", Tensor::of(DType::i32, {0, v.shape[0]})}}};
    for (Case* call : {&paged, &ragged})
      call->inputs.insert(
          {{"q", normal(DType::bf16, {3, 2, 40})}, {"cu_seqlens_q", Tensor::of(DType::i32, {0, 3})}});
    if (a.kv_scale)
      paged.inputs["kv_descale"] = ragged.inputs["k_descale"] = ragged.inputs["v_descale"] =
          c.inputs.at("kv_scale");
    paged.inputs.merge(writer.outputs(c));
    const Tensors state = reader.outputs(paged);
    if (reader.is_reference()) {
      EXPECT_TRUE(close(attention.operation->reference(ragged), state));
    } else {
      const Verdict verdict = attention.operation->judge(ragged, attention.contract, state);
      EXPECT_FALSE(verdict.failed()) << verdict.detail;
    }
  });
}

// The entries [N,1,C+R] that a cache with no scale, or a packed one with scales that are powers of two,
// should hold. fp32 has all of them exactly.
Tensor stored_entries(const WriteMlaCacheArgs& a) {
  const auto rounded = [](DType dtype, double x) {
    return decode(format_of(dtype), encode(format_of(dtype), x));
  };
  std::vector<double> values;
  for (const SlotMapping::Store& store : a.mapping.stores()) {
    const std::vector<double> latent = row_of(a.latent, a.latent.at(store.token));
    double scale = 1;
    for (size_t i = 0; i < latent.size(); ++i) {
      if (a.packed() && i % 128 == 0)
        scale = std::exp2(std::ceil(std::log2(reference::amax_of({&latent[i], 128}) / 448.0)));
      values.push_back(scale * rounded(a.packed() ? DType::e4m3fn : a.kv_cache.dtype, latent[i] / scale));
    }
    for (const double x : row_of(a.k_rope, a.k_rope.at(store.token)))
      values.push_back(rounded(a.packed() ? DType::bf16 : a.kv_cache.dtype, x));
  }
  return tensor(DType::f32, {std::ssize(a.mapping.stores()), 1, a.latent.shape[1] + a.k_rope.shape[1]},
                values);
}

// A backend's sparse_mla is held to the reference on the cache that it wrote, and that to the stored values.
// With three scales, packed entries are aligned to only 4 bytes.
TEST(Laws, WriteThenSparseMlaIsRaggedAttentionOnTheStoredValues) {
  KernelUnderTest writer("write_mla_cache");
  KernelUnderTest reader("sparse_mla");
  for (const char* kind : {"kv_dtype=bf16", "kv_dtype=e4m3fnuz", "pow2_scale=true"}) {
    for_cases(
        writer.source({kind, "dtype=bf16", "family=normal", "kv_scale=false", "latent_dim=384", "rope_dim=64",
                       "tokens=9", "reserved_slot=-1"}),
        3, [&](const Case& c) {
          const auto a = WriteMlaCacheArgs::read(c.inputs, c.params);
          const Tensor q = normal(DType::bf16, {1, 4, 448});
          const Case sparse{
              "sparse_mla",
              {{"scale", 0.0625}, {"latent_dim", int64_t{384}}},
              {{"q", q},
               {"kv_cache", writer.outputs(c).at("kv_cache")},
               {"indices", converted(a.mapping.slots, DType::i32).reshaped({1, a.mapping.slots.numel()})}}};
          reader.outputs(sparse);
          const Tensor k = stored_entries(a);
          const Case ragged{"attention",
                            {{"scale", 0.0625}},
                            {{"q", converted(q, DType::f32)},
                             {"k", k},
                             {"v", k.slice(2, 0, 384).compact()},
                             {"cu_seqlens_q", Tensor::of(DType::i32, {0, 1})},
                             {"cu_seqlens_k", Tensor::of(DType::i32, {0, k.shape[0]})}}};
          EXPECT_TRUE(close(operation_named(sparse.op).reference(sparse),
                            operation_named(ragged.op).reference(ragged)));
        });
  }
}

// Every finite 16-bit number: so every tie, every subnormal code, both zeros and all that saturates.
TEST(Laws, EverySixteenBitNumberGetsItsNearestCode) {
  KernelUnderTest writer("write_kv_cache");
  for (const DType dtype : {DType::f16, DType::bf16}) {
    std::vector<double> all(1 << 16);
    for (uint32_t code = 0; code < all.size(); ++code)
      all[code] = format_of(dtype).is_finite(code) ? decode(format_of(dtype), code) : 0;
    for (const DType format : {DType::e4m3fn, DType::e4m3fnuz, DType::e5m2}) {
      const Tensor rows = tensor(dtype, {2, 1, 128, 256}, all);
      const Tensor cache = Tensor::zeros(format, {1, 1, 128, 256});
      const Tensors out = writer.outputs({"write_kv_cache",
                                          {},
                                          {{"k", rows.select(0, 0)},
                                           {"v", rows.select(0, 1)},
                                           {"k_cache", cache},
                                           {"v_cache", cache},
                                           {"slot_mapping", Tensor::of(DType::i32, {0})}}});
      const Tensor expected = tensor(format, {2, 1, 1, 128, 256}, all);
      EXPECT_TRUE(writer.same(out, {{"k_cache", expected.select(0, 0)}, {"v_cache", expected.select(0, 1)}}));
    }
  }
}

TEST(Laws, ANegativeSlotWhoseLowHalfIsZeroWritesNothing) {
  KernelUnderTest writer("write_index_cache");
  const Tensor cache = Tensor::full(DType::u8, {2, 12}, 7);
  const Case c{"write_index_cache",
               {},
               {{"k", normal(DType::bf16, {1, 8})},
                {"cache", cache},
                {"slot_mapping", Tensor::of(DType::i64, {-(int64_t{1} << 32)})}}};
  EXPECT_TRUE(writer.same(writer.outputs(c), {{"cache", cache}}));
}

}  // namespace
}  // namespace attncheck::testing
