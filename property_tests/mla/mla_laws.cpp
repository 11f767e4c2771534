// Laws of latent attention. They hold for the reference and for every backend.
#include <cmath>

#include "core/attention/request.h"
#include "core/keyed_random.h"
#include "harness/ops/mla/mla.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

// Whether `outputs`, reached by another way, are those of `c`: to rounding, or within the backend's bound.
::testing::AssertionResult solves(KernelUnderTest& kernel, const Case& c, const Tensors& outputs) {
  if (kernel.is_reference()) return close(kernel.outputs(c), outputs);
  const Verdict verdict = operation_named(c.op).judge(c, kernel.source().contract, outputs);
  return verdict.failed() ? ::testing::AssertionFailure() << verdict.detail : ::testing::AssertionSuccess();
}

Tensors token_range(Tensors outputs, int64_t begin, int64_t end) {
  for (auto& [name, tensor] : outputs) tensor = tensor.slice(0, begin, end);
  return outputs;
}

// `tensor` with `count` more entries of `value` along an axis.
Tensor extended(const Tensor& tensor, int axis, int64_t count, double value) {
  Shape shape = tensor.shape;
  shape[axis] += count;
  Tensor longer = Tensor::full(tensor.dtype, shape, value);
  longer.slice(axis, 0, tensor.shape[axis]).copy_from(tensor);
  return longer;
}

void fill_with_steps(const Tensor& tensor, double step, KeyedRandom random) {
  const Tensor flat = tensor.reshaped({tensor.numel()});
  for (int64_t i = 0; i < flat.numel(); ++i)
    flat.write(flat.at(i), step * static_cast<double>(random[i].below(3) - 1));
}

// The same call of mla_decode, with the keys' projection absorbed into q.
Case absorbed(const Case& c) {
  const MlaArgs args = MlaArgs::read_prefill(c.inputs, c.params);
  const Tensor& q = args.attention.q;
  const int64_t nope = args.nope_dim();
  Case decode{"mla_decode", c.params, c.inputs};
  decode.params.erase("chunk_tokens");
  for (const char* name : {"q", "kv_b_proj"}) decode.inputs.erase(name);
  decode.inputs["q_rope"] = q.slice(2, nope, q.shape[2]).clone();
  const Tensor q_nope = decode.inputs["q_nope"] =
      Tensor::zeros(q.dtype, {q.shape[0], q.shape[1], args.latent_dim()});
  for (int64_t n = 0; n < q_nope.numel(); ++n) {
    const Shape at = unravel(n, q_nope.shape);
    double sum = 0;
    for (int64_t i = 0; i < nope; ++i)
      sum += q.real(at[0], at[1], i) * args.kv_b_proj->real(at[1] * (nope + args.head_dim_v()) + i, at[2]);
    q_nope.write(q_nope.at(at[0], at[1], at[2]), sum);
  }
  return decode;
}

// Applies the values' projection to an output of mla_decode.
Tensor projected(const Tensor& latents, const MlaArgs& args) {
  Tensor out = Tensor::zeros(latents.dtype, {latents.shape[0], latents.shape[1], args.head_dim_v()});
  for (int64_t n = 0; n < out.numel(); ++n) {
    const Shape at = unravel(n, out.shape);
    const int64_t row = (at[1] + 1) * args.nope_dim() + at[1] * args.head_dim_v() + at[2];
    double sum = 0;
    for (int64_t i = 0; i < args.latent_dim(); ++i)
      sum += latents.real(at[0], at[1], i) * args.kv_b_proj->real(row, i);
    out.write(out.at(at[0], at[1], at[2]), sum);
  }
  return out;
}

// q and the projection hold -1, 0 and 1 times a power of two, so absorbing one into the other rounds nothing.
// On a backend each value takes one latent channel, so that the errors of its output carry over as they are.
TEST(LawsOfMla, AbsorbedEqualsPrefill) {
  KernelUnderTest prefill("mla_prefill");
  KernelUnderTest decode("mla_decode");
  for_cases(prefill.source({"latent_dim=32", "lq=3", "long_context=false", "family=normal"}), 12,
            [&](Case c) {
              c.params["out_dtype"] = "f32";
              const MlaArgs args = MlaArgs::read_prefill(c.inputs, c.params);
              const Tensor& projection = *args.kv_b_proj;
              fill_with_steps(args.attention.q, 1, KeyedRandom(1));
              fill_with_steps(projection, 0.25, KeyedRandom(2));
              for (int64_t row = 0; !prefill.is_reference() && row < projection.shape[0]; ++row) {
                if (row % (args.nope_dim() + args.head_dim_v()) < args.nope_dim()) continue;
                projection.select(0, row).fill(0);
                projection.write(projection.at(row, KeyedRandom(3)[row].below(args.latent_dim())),
                                 row % 2 == 0 ? 1 : -1);
              }
              prefill.outputs(c);
              Tensors outputs = decode.outputs(absorbed(c));
              outputs["out"] = projected(outputs["out"], args);
              EXPECT_TRUE(solves(prefill, c, outputs));
            });
}

// Each query lists the keys that it sees, last first.
Case listing_all_keys(const Case& c) {
  const AttentionArgs a = MlaArgs::read_decode(c.inputs, c.params).attention;
  const std::vector<Request> requests = requests_of(a);
  int64_t longest = 0;
  for (const Request& request : requests) longest = std::max(longest, request.keys);
  const Tensor indices = Tensor::full(DType::i32, {a.tokens(), longest}, -1);
  for (const Request& request : requests) {
    for (int64_t n = 0; n < request.queries * request.keys; ++n) {
      const int64_t i = n / request.keys;
      const int64_t j = n % request.keys;
      const Slot slot = a.paging.locate(request.index, j);
      if (request.visible(i, j)) {
        indices.write(indices.at(request.first_token + i, request.keys - 1 - j),
                      static_cast<double>(slot.page * a.paging.page_size + slot.offset));
      }
    }
  }
  Case sparse{
      "sparse_mla", c.params, {{"q", a.q}, {"kv_cache", c.inputs.at("kv_cache")}, {"indices", indices}}};
  for (const char* name : {"causal", "num_splits"}) sparse.params.erase(name);
  return sparse;
}

TEST(LawsOfMla, SparseOverAllKeysEqualsDense) {
  KernelUnderTest dense("mla_decode");
  KernelUnderTest sparse("sparse_mla");
  const Names settings{"lq=2",
                       "batch=2",
                       "descale=false",
                       "split_q=false",
                       "padding=false",
                       "long_context=false",
                       "window_left=false"};
  for_cases(dense.source(settings), 12,
            [&](const Case& c) { EXPECT_TRUE(solves(dense, c, sparse.outputs(listing_all_keys(c)))); });
}

// Four nodes follow 62 tokens, so they cross the end of a page. Node 3 is a child of node 1.
TEST(LawsOfMla, AtRealSizesATreeEqualsTheListsOfItsPaths) {
  KernelUnderTest dense("mla_decode");
  KernelUnderTest sparse("sparse_mla");
  std::vector<int64_t> mask;
  for (const std::vector<int64_t>& nodes :
       {std::vector<int64_t>{1, 0, 0, 0}, {1, 1, 0, 0}, {1, 0, 1, 0}, {1, 1, 0, 1}}) {
    mask.insert(mask.end(), 62, 1);
    mask.insert(mask.end(), nodes.begin(), nodes.end());
  }
  for (Names settings : {Names{"page_size=1", "dtype=bf16", "kv_dtype=e4m3fnuz"},
                         {"page_size=32", "dtype=f16", "kv_dtype=f16"},
                         {"page_size=64", "dtype=e4m3fn"}}) {
    settings.insert(settings.end(), {"latent_dim=512", "rope_dim=64", "heads=128", "batch=1", "lq=4", "lk=66",
                                     "custom_mask=false", "descale=false", "split_q=false", "padding=false",
                                     "window_left=false"});
    for_cases(dense.source(settings), 1, [&](Case c) {
      c.inputs["custom_mask"] = Tensor::of(DType::u8, mask);
      dense.outputs(c);
      EXPECT_TRUE(solves(dense, c, sparse.outputs(listing_all_keys(c))));
    });
  }
}

// With scales that are powers of two, bf16 holds every dequantized number.
TEST(LawsOfMla, APackedCacheEqualsItsValues) {
  KernelUnderTest kernel("sparse_mla");
  const Names settings{"dtype=bf16", "pow2_scale=true", "latent_dim=512", "rope_dim=64",
                       "heads=4",    "topk=40",         "tokens=2",       "extra_cache=false"};
  for_cases(kernel.source(settings), 4, [&](const Case& c) {
    const SparseMlaArgs a = SparseMlaArgs::read(c.inputs, c.params);
    Case plain = c;
    const Tensor cache = plain.inputs["kv_cache"] =
        Tensor::zeros(DType::bf16, {a.kv_cache.shape[0], a.page_size(), 576});
    for (int64_t slot = 0; slot < cache.numel() / 576; ++slot) {
      const PackedParts parts(a.layout(), a.entry(slot));
      for (int64_t i = 0; i < 576; ++i) {
        cache.write(cache.at(slot / a.page_size(), slot % a.page_size(), i),
                    i < 512 ? parts.codes.real(i) * parts.scales.real(i / 128) : parts.rope.real(i - 512));
      }
    }
    EXPECT_TRUE(kernel.same(kernel.outputs(c), kernel.outputs(plain)));
  });
}

TEST(LawsOfMla, AnyNegativeIndexIsSkipped) {
  KernelUnderTest kernel("sparse_mla");
  for_cases(kernel.source({"index_dtype=i64", "negative_indices=true", "latent_dim=32"}), 4, [&](Case c) {
    const Tensors expected = kernel.outputs(c);
    const Tensor flat = c.inputs.at("indices").reshaped({c.inputs.at("indices").numel()});
    for (int64_t i = 0; i < flat.numel(); ++i) {
      if (flat.integer(i) < 0) flat.write(flat.at(i), i % 2 == 0 ? -0x1p32 : -7);
    }
    EXPECT_TRUE(kernel.same(expected, kernel.outputs(c)));
  });
}

TEST(LawsOfMla, AnyCountOfSplitsOrChunksGivesTheSame) {
  for (const auto& [op, hint] : {std::pair{"mla_decode", "num_splits"}, {"mla_prefill", "chunk_tokens"}}) {
    KernelUnderTest kernel(op);
    for_cases(kernel.source({"lq=5", "lk=133", "batch=2", "heads=3", "latent_dim=48"}), 4,
              [&, name = hint](const Case& c) {
                for (const int64_t count : {0, 1, 2, 7, 64, 1000}) {
                  Case hinted = c;
                  hinted.params[name] = count;
                  EXPECT_TRUE(solves(kernel, c, kernel.outputs(hinted))) << name << " " << count;
                }
              });
  }
}

// Two more requests, of no key and of one, a wider table, and rows of NaN after the last request.
Case padded_for_a_graph(Case c) {
  Tensors& in = c.inputs;
  const int64_t batch = in.at("seq_lens").shape[0];
  const int64_t tokens = in.at("q").shape[0];
  in["q"] = extended(extended(in.at("q"), 0, 2, 1), 0, 3, kNaN);
  in["cu_seqlens_q"] = extended(extended(in.at("cu_seqlens_q"), 0, 1, static_cast<double>(tokens + 1)), 0, 1,
                                static_cast<double>(tokens + 2));
  in["seq_lens"] = extended(extended(in.at("seq_lens"), 0, 1, 0), 0, 1, 1);
  const Tensor table = in["block_table"] = extended(extended(in.at("block_table"), 0, 2, -1), 1, 300, -1);
  table.write(table.at(batch + 1, 0), table.real(0, 0));
  return c;
}

TEST(LawsOfMla, PaddingForAGraphLeavesTheRealRows) {
  for (const std::string op : {"mla_decode", "mla_prefill"}) {
    KernelUnderTest usual(op);
    KernelUnderTest invariant(op, "batch-invariant");
    Names settings{"form=block_table", "padding=false", "lq=2",          "lk=300",
                   "batch=2",          "heads=4",       "latent_dim=32", "page_size=4"};
    if (op == "mla_decode") settings.insert(settings.end(), {"split_q=false", "custom_mask=false"});
    for_cases(usual.source(settings), 4, [&](const Case& c) {
      const Case padded = padded_for_a_graph(c);
      EXPECT_TRUE(solves(usual, c, token_range(usual.outputs(padded), 0, 4)));
      EXPECT_TRUE(invariant.same(invariant.outputs(c), token_range(invariant.outputs(padded), 0, 4)));
    });
  }
}

// The lists are long enough, and the crowd large enough, that the usual mode would split them differently.
TEST(LawsOfMla, InTheBatchInvariantModeOtherListsChangeNothing) {
  KernelUnderTest kernel("sparse_mla", "batch-invariant");
  for_cases(kernel.source({"tokens=2", "topk=600", "heads=2", "latent_dim=16", "topk_length=false"}), 2,
            [&](const Case& c) {
              Case padded = c;
              padded.inputs["q"] = extended(c.inputs.at("q"), 0, 100, 1);
              padded.inputs["indices"] = extended(c.inputs.at("indices"), 0, 100, -1);
              EXPECT_TRUE(kernel.same(kernel.outputs(c), token_range(kernel.outputs(padded), 0, 2)));
            });
}

TEST(LawsOfMla, InTheBatchInvariantModeNeighboursChangeNothing) {
  for (const auto& [op, hint] :
       {std::pair{"mla_decode", "num_splits=false"}, {"mla_prefill", "chunk_tokens=100"}}) {
    KernelUnderTest kernel(op, "batch-invariant");
    for_cases(kernel.source({"batch=12", "lq=2", "lk=900", "heads=2", "latent_dim=16", hint}), 2,
              [&](const Case& c) {
                EXPECT_TRUE(kernel.same(token_range(kernel.outputs(c), 10, 12),
                                        kernel.outputs(select_mla_requests(c, {5}))));
              });
  }
}

}  // namespace
}  // namespace attncheck::testing
