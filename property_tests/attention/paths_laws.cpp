// Every path to attention gives the same result, however the keys, the queries or the batch are cut up.
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/attention/dcp_attention.h"
#include "harness/ops/attention/attention_paths.h"
#include "property_tests/attention/graph_session.h"

namespace attncheck::testing {
namespace {

AttentionArgs args_of(const Case& c) { return AttentionArgs::read(c.inputs, c.params); }

// Settings under which a case of attention is one of causal attention over a block table.
Names causal_paged(Names settings) {
  settings.insert(settings.end(), {"form=block_table", "causal=true", "custom_mask=false", "positions=false",
                                   "window_right=false", "lq_above_lk=false", "long_context=false"});
  return settings;
}

// The verdict allows for exactly what a path adds: fp32 partials and further merges.
void expect_within_bound(const KernelUnderTest& attention, const Case& plain, const Tensors& state) {
  Contract contract = attention.source().contract;
  contract.arithmetic.merges = 2;
  if (attention.is_reference()) contract.arithmetic.weights = Precision::f32;
  const Verdict verdict = operation_named("attention").judge(plain, contract, state);
  EXPECT_FALSE(verdict.failed()) << verdict.detail;
}

void expect_same_as_attention(KernelUnderTest& attention, const Case& plain, const Tensors& state) {
  if (attention.is_reference()) {
    EXPECT_TRUE(close(attention.outputs(plain), state));
  } else {
    expect_within_bound(attention, plain, state);
  }
}

// Masks share each row's visible keys among the parts, and only the first part has the sink.
void expect_parts_to_merge(KernelUnderTest& attention, KernelUnderTest& merger, Case c, int64_t parts,
                           const std::function<int64_t(const Request&, int64_t i, int64_t j)>& part_of) {
  c.params["out_dtype"] = "f32";
  const AttentionArgs args = args_of(c);
  const int64_t tokens = args.cu_seqlens_q.integer(args.batch());
  const Tensor outs = Tensor::zeros(DType::f32, {parts, tokens, args.heads(), args.head_dim_v()});
  const Tensor lses = Tensor::zeros(DType::f32, {parts, tokens, args.heads()});
  std::vector<int64_t> owners;
  for (const Request& request : requests_of(args)) {
    for (int64_t i = 0; i < request.queries; ++i) {
      for (int64_t j = 0; j < request.keys; ++j)
        owners.push_back(request.visible(i, j) ? part_of(request, i, j) : -1);
    }
  }
  for (int64_t part = 0; part < parts; ++part) {
    std::vector<int64_t> mask = owners;
    for (int64_t& entry : mask) entry = entry == part ? 1 : 0;
    Case piece = c;
    piece.inputs["custom_mask"] = Tensor::of(DType::u8, mask);
    piece.params.erase("mask_stride");
    if (part > 0) piece.inputs.erase("sinks");
    const Tensors state = attention.outputs(piece);
    for (const auto& [name, all] : {std::pair{"out", outs}, {"lse", lses}}) {
      const Tensor from = state.at(name).reshaped({state.at(name).numel()});
      std::vector<double> values(from.numel());
      from.read_row(from.data, values.data());
      all.select(0, part).copy_from(tensor(DType::f32, state.at(name).shape, values));
    }
  }
  expect_within_bound(attention, c,
                      merger.outputs({.op = "merge_states", .inputs = {{"outs", outs}, {"lses", lses}}}));
}

TEST(Laws, MergingASplitGivesTheWhole) {
  KernelUnderTest attention("attention");
  KernelUnderTest merger("merge_states");
  for_cases(attention.source({"long_context=false"}), 20, [&](const Case& c) {
    expect_parts_to_merge(attention, merger, c, 2, [](const Request& request, int64_t /*i*/, int64_t j) {
      return 3 * j < request.keys ? 0 : 1;
    });
  });
}

TEST(Laws, MergingThePartsOfAPlanGivesTheWhole) {
  constexpr int64_t kMostSplits = 3;
  KernelUnderTest attention("attention");
  KernelUnderTest merger("merge_states");
  KernelUnderTest planner("split_plan");
  const Names settings{"form=block_table", "custom_mask=false", "positions=false", "long_context=false",
                       "sinks=true",       "kv_heads=1",        "head_dim=16"};
  for_cases(attention.source(settings), 10, [&](const Case& c, int64_t index) {
    const AttentionArgs args = args_of(c);
    const Tensor work =
        planner
            .outputs({.op = "split_plan",
                      .params = {{"workers", 5 + 20 * (index % 3)},
                                 {"q_tile", int64_t{4} << index % 4},
                                 {"kv_granularity", 1 + 5 * (index % 4)},
                                 {"max_splits", kMostSplits},
                                 {"causal", args.causal}},
                      .inputs = {{"cu_seqlens_q", args.cu_seqlens_q}, {"seq_lens", args.paging.lengths}}})
            .at("work");
    std::map<std::pair<int64_t, int64_t>, std::vector<KeyRange>> parts;  // by request and query
    for (int64_t row = 0; row < work.shape[0]; ++row) {
      for (int64_t i = work.integer(row, 1); i < work.integer(row, 2); ++i)
        parts[{work.integer(row, 0), i}].push_back({work.integer(row, 3), work.integer(row, 4)});
    }
    expect_parts_to_merge(
        attention, merger, c, kMostSplits, [&](const Request& request, int64_t i, int64_t j) {
          const std::vector<KeyRange>& own = parts[{request.index, i}];
          const auto found =
              std::ranges::find_if(own, [j](KeyRange part) { return part.begin <= j && j < part.end; });
          return found == own.end() ? -1 : found - own.begin();
        });
  });
}

// Without splits, the longest request alone would be over a hundred times the mean.
TEST(Laws, APlanSpreadsAnUnevenBatchOverItsWorkers) {
  const Case c{.op = "split_plan",
               .params = {{"workers", int64_t{132}},
                          {"q_tile", int64_t{1}},
                          {"kv_granularity", int64_t{64}},
                          {"max_splits", int64_t{128}}},
               .inputs = {{"cu_seqlens_q", Tensor::of(DType::i32, {0, 1, 2, 3, 4, 5})},
                          {"seq_lens", Tensor::of(DType::i32, {700, 131072, 1, 9000, 20000})}}};
  const Verdict verdict = operation_named(c.op).judge(c, {}, KernelUnderTest(c.op).outputs(c));
  ASSERT_TRUE(verdict.detail.starts_with("balance ")) << verdict.detail;
  EXPECT_LT(std::stod(verdict.detail.substr(std::strlen("balance "))), 1.25);
}

TEST(Laws, CascadeIsCausalAttentionAndTheMergeOfItsTwoPasses) {
  KernelUnderTest cascade("cascade_attention");
  KernelUnderTest attention("attention");
  KernelUnderTest merger("merge_states");
  for_cases(cascade.source({"sinks=true", "long_context=false", "kv_heads=1"}), 10, [&](const Case& c) {
    Case plain = c;
    plain.op = "attention";
    plain.params["causal"] = true;
    const auto prefix = std::get<int64_t>(plain.params.extract("common_prefix_len").mapped());
    expect_same_as_attention(attention, plain, cascade.outputs(c));
    expect_parts_to_merge(
        attention, merger, plain, 2,
        [prefix](const Request& /*request*/, int64_t /*i*/, int64_t j) { return j < prefix ? 0 : 1; });
  });
}

TEST(Laws, ContextParallelismIsCausalAttentionForAnyRanksAndInterleave) {
  constexpr int64_t kPageKeys = 12;
  KernelUnderTest dcp("dcp_attention");
  KernelUnderTest attention("attention");
  for (const char* feature : {"sinks=true", "window_left=true", "alibi=true"}) {
    const Names settings{feature,      "page_size=12", "layout=NHD", "descale=none", "num_splits=false",
                         "kv_heads=2", "group=3"};
    for_cases(attention.source(causal_paged(settings)), 6, [&](const Case& plain, int64_t index) {
      AttentionSpec spec{.kv_heads = 2, .ranks = 2 + index % 3};
      spec.page_size = kPageKeys / spec.ranks;
      spec.interleave = index % 2 == 0 ? 1 : std::gcd(spec.page_size, 6);
      const AttentionArgs args = args_of(plain);
      for (const Request& request : requests_of(args))
        spec.requests.push_back({0, request.queries, request.keys});
      expect_same_as_attention(attention, plain, dcp.outputs(as_dcp(spec, plain, dcp.source().contract)));
    });
  }
}

// Each chunk of each request becomes a request of its own, so the rows stay where they are.
Case in_chunks(const Case& c, int64_t size) {
  const AttentionArgs args = args_of(c);
  std::vector<int64_t> owners, offsets{0}, lengths;
  for (const Request& request : requests_of(args)) {
    for (int64_t done = 0; done < request.queries;) {
      done = std::min(done + size, request.queries);
      owners.push_back(request.index);
      offsets.push_back(request.first_token + done);
      lengths.push_back(request.keys - request.queries + done);
    }
  }
  Case chunks = select_requests(c, owners);
  chunks.inputs["q"] = args.q;
  chunks.inputs["cu_seqlens_q"] = Tensor::of(DType::i32, offsets);
  chunks.inputs["seq_lens"] = Tensor::of(DType::i32, lengths);
  return chunks;
}

TEST(Laws, ChunkedPrefillAndDecodeByTokenGiveTheWholePrefill) {
  KernelUnderTest attention("attention");
  for_cases(attention.source(causal_paged({"lq=45", "batch=2", "kv_heads=1", "group=2"})), 8,
            [&](const Case& c) {
              for (const int64_t size : {20, 1})
                expect_same_as_attention(attention, c, attention.outputs(in_chunks(c, size)));
            });
}

// The operations whose batch is `q`, `cu_seqlens_q`, a block table and one length for each request.
class LawsOfPagedBatches : public ::testing::TestWithParam<std::string> {
 protected:
  // Unused memory holds ordinary numbers and valid pages, so that any lengths are valid.
  static CaseSource source_for(const KernelUnderTest& kernel, Names settings) {
    const AllowedSettings allowed = kernel.source().allowed;
    settings.insert(settings.end(),
                    {"form=block_table", "custom_mask=false", "positions=false", "long_context=false",
                     "latent_dim=32", "heads=4", "padding=false", "poison=stale"});
    std::erase_if(settings, [&](const std::string& setting) {
      return !allowed.has(setting.substr(0, setting.find('=')));
    });
    return kernel.source(settings);
  }

  // A DCP request's length leaves out its new tokens.
  static bool is_dcp() { return GetParam() == "dcp_attention"; }
  static const char* lengths_name() { return is_dcp() ? "context_lens" : "seq_lens"; }
  static int64_t prefix_of(const Case& c) {
    return c.params.contains("common_prefix_len") ? std::get<int64_t>(c.params.at("common_prefix_len")) : 0;
  }

  // Rows like the first are added to an input, if there is one.
  static void lengthen(Case& c, const std::string& name, int64_t rows) {
    if (!c.inputs.contains(name)) return;
    const Tensor old = c.inputs.at(name);
    Shape shape = old.shape;
    shape[0] += rows;
    const Tensor longer = c.inputs[name] = Tensor::zeros(old.dtype, shape);
    for (int64_t i = 0; i < shape[0]; ++i)
      longer.select(0, i).copy_from(old.select(0, i < old.shape[0] ? i : 0));
  }

  // Three requests of 0 or 1 queries and keys (after any prefix), and then rows that belong to none.
  static Case padded(Case c) {
    const int64_t batch = c.inputs.at("block_table").shape[0];
    for (const char* name : {"q", "q_nope", "q_rope", "k", "v"}) lengthen(c, name, 5);
    for (const char* name : {"cu_seqlens_q", "block_table", lengths_name()}) lengthen(c, name, 3);
    for (const char* name : {"q_descale", "k_descale", "v_descale", "alibi_slopes"}) {
      if (c.inputs.contains(name) && c.inputs.at(name).rank() == 2) lengthen(c, name, 3);
    }
    const Tensor& offsets = c.inputs.at("cu_seqlens_q");
    const Tensor& lengths = c.inputs.at(lengths_name());
    int64_t b = batch;
    for (const auto& [queries, keys] : {std::pair{1, 1}, {0, 0}, {1, prefix_of(c) > 0 ? 1 : 0}}) {
      offsets.write(offsets.at(b + 1), offsets.real(b) + queries);
      lengths.write(lengths.at(b++), static_cast<double>(prefix_of(c) + keys));
    }
    return c;
  }

  // The same shapes, with about this share of each request's queries and of its other keys.
  static Case shortened(Case c, double share) {
    const Tensor old = c.inputs.at("cu_seqlens_q");
    const Tensor offsets = c.inputs["cu_seqlens_q"] = old.clone();
    const Tensor lengths = c.inputs[lengths_name()] = c.inputs.at(lengths_name()).clone();
    for (int64_t b = 0; b < lengths.shape[0]; ++b) {
      const double queries = old.real(b + 1) - old.real(b);
      const double kept = std::ceil(share * queries);
      const double fixed =
          static_cast<double>(prefix_of(c)) + (is_dcp() ? 0 : std::min(queries, lengths.real(b)));
      offsets.write(offsets.at(b + 1), offsets.real(b) + kept);
      lengths.write(lengths.at(b), fixed + std::floor(share * (lengths.real(b) - fixed)));
    }
    return c;
  }
};

TEST_P(LawsOfPagedBatches, PaddingForAGraphLeavesTheRealRows) {
  KernelUnderTest kernel(GetParam(), "batch-invariant");
  for_cases(source_for(kernel, {"batch=3", "lq=2"}), 6, [&](const Case& c) {
    const Tensors real = kernel.outputs(c);
    Tensors rows = kernel.outputs(padded(c));
    for (auto& [name, tensor] : rows) tensor = tensor.slice(0, 0, real.at(name).shape[0]);
    EXPECT_TRUE(kernel.same(real, rows));
  });
}

void expect_one_capture(const Contract& contract, const std::vector<Case>& cases) {
  GraphSession session;
  const char* expected = "captured";
  for (Case c : cases) {
    c.placement.clear();
    CaseCheck check(c, contract);
    const Verdict& verdict = check.run([&](const Call& call) { return session.execute(call); });
    EXPECT_TRUE(verdict.outcome == Outcome::pass || verdict.outcome == Outcome::weak)
        << check.summary() << ": " << verdict.detail;
    EXPECT_EQ(session.how(), std::exchange(expected, "replayed"));
  }
}

TEST_P(LawsOfPagedBatches, AGraphCapturedOnceIsReplayedWithNewLengths) {
  if (subject() == "reference") GTEST_SKIP() << "the reference launches nothing";
  const CaseSource source = source_for(KernelUnderTest(GetParam()), {"batch=3"});
  for_cases(source, 4, [&](const Case& c) {
    expect_one_capture(source.contract, {shortened(c, 0.01), c, shortened(c, 0.6)});
  });
}

INSTANTIATE_TEST_SUITE_P(Laws, LawsOfPagedBatches,
                         ::testing::Values("attention", "cascade_attention", "dcp_attention", "mla_decode",
                                           "mla_prefill"),
                         [](const auto& test) { return test.param; });

// Requests change places, in every form of keys and with their masks.
TEST(Laws, AGraphCapturedOnceIsReplayedOnAnotherBatch) {
  if (subject() == "reference") GTEST_SKIP() << "the reference launches nothing";
  const CaseSource source = KernelUnderTest("attention").source({"batch=3", "long_context=false"});
  for_cases(source, 8, [&](const Case& c) {
    expect_one_capture(source.contract, {select_requests(c, {0, 1, 2}), select_requests(c, {2, 0, 1})});
  });
  const CaseSource plans = KernelUnderTest("split_plan").source();
  for_cases(plans, 8, [&](const Case& c) {
    expect_one_capture(plans.contract, {c, plans.operation->warm_up_case(c)});
  });
}

// The graph is captured on a batch that does nothing, as engines capture theirs.
TEST(Laws, AGraphCapturedOnceIsReplayedWithNewSlots) {
  if (subject() == "reference") GTEST_SKIP() << "the reference launches nothing";
  for (const auto& [op, name, idle] : {std::tuple{"sparse_mla", "indices", -1},
                                       {"write_kv_cache", "slot_mapping", -1},
                                       {"write_mla_cache", "slot_mapping", -1},
                                       {"pad_sequences", "cu_seqlens", 0}}) {
    const CaseSource source = KernelUnderTest(op).source();
    for_cases(source, 2, [&, input = name, value = idle](const Case& c) {
      Case first = c;
      first.inputs[input] = Tensor::full(c.inputs.at(input).dtype, c.inputs.at(input).shape, value);
      expect_one_capture(source.contract, {first, c, first});
    });
  }
}

// The outputs' shapes follow from the sum of the lengths, so requests change places.
TEST(Laws, AGraphCapturedOnceListsAnotherBatchsSlots) {
  if (subject() == "reference") GTEST_SKIP() << "the reference launches nothing";
  for (const char* op : {"kv_indices", "draft_kv_indices"}) {
    const CaseSource source = KernelUnderTest(op).source({"batch=3"});
    for_cases(source, 3, [&](const Case& c) {
      Case turned = c;
      for (auto& [name, tensor] : turned.inputs) {
        if (name == "req_to_token") continue;
        tensor = Tensor::of(tensor.dtype, {tensor.integer(2), tensor.integer(0), tensor.integer(1)});
      }
      expect_one_capture(source.contract, {c, turned});
    });
  }
}

// With this many KV heads and keys, the usual mode would cut a lone request's keys differently.
TEST(Laws, OnEveryPathNeighboursChangeNothingInTheBatchInvariantMode) {
  for (const auto& [op, setting] :
       {std::pair{"cascade_attention", "common_prefix_len=1024"}, {"dcp_attention", "ranks=2"}}) {
    KernelUnderTest kernel(op, "batch-invariant");
    const CaseSource source = kernel.source({setting, "batch=12", "kv_heads=16", "group=3", "head_dim=8",
                                             "unequal_head_dims=false", "lq=1", "lk=1600"});
    for_cases(source, 1, [&](const Case& c) {
      const SingleRequest single = source.operation->single_request(c, 5).value();
      Tensors rows = kernel.outputs(c);
      for (auto& [name, tensor] : rows) tensor = tensor.slice(0, single.first_row, single.first_row + 1);
      EXPECT_TRUE(kernel.same(rows, kernel.outputs(single.alone))) << op;
    });
  }
}

}  // namespace
}  // namespace attncheck::testing
