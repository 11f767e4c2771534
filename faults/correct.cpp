// Right kernels, each with its honest contract. None may ever fail.
#include "faults/catalogue.h"

namespace attncheck::faults {
namespace {

using enum Exponential;

struct Entry {
  const char* name;
  ModelOptions options;
  const char* contract = "{}";
};
using Entries = std::vector<Entry>;

constexpr const char* kBf16Partials = R"({"arithmetic": {"partials": "bf16"}})";
constexpr const char* kTruncated = R"({"arithmetic": {"truncated": ["weights", "out"]}})";
constexpr const char* kBase2 = R"({"conventions": {"lse_base": "2"}})";
constexpr const char* kFlushes = R"({"arithmetic": {"flushes_subnormals": true}})";
constexpr const char* kFp8Weights = R"({"arithmetic": {"weights": "e4m3fn", "weight_scale": 256}})";
constexpr const char* kScaledQuery =
    R"({"supports": {"dtype": ["f16", "bf16"]}, "arithmetic": {"query": "input"}})";
constexpr const char* kFlashMla =
    R"({"conventions": {"empty_lse": "+inf", "lse_layout": "HT", "sink_in_lse": false}})";

// clang-format off
Entries attention() {
  return {
      {"plain", {}},
      {"tile-1", {.tile = 1}, R"({"supports": {"lq": {"max": 8}}})"},
      {"tile-16", {.tile = 16}},
      {"tile-176-backwards", {.tile = 176, .backwards = true}},
      {"one-tile", {.tile = 1 << 20}},
      {"2-splits", {.splits = 2}},
      {"16-splits", {.tile = 16, .splits = 16}},
      {"splits-merged-in-pairs", {.tile = 32, .splits = 7, .merges_in_pairs = true}, R"({"arithmetic": {"merges": 16}})"},
      {"bf16-partials", {.splits = 3, .partials = "bf16"}, kBf16Partials},
      {"f16-partials", {.tile = 32, .splits = 8, .partials = "f16"}, R"({"arithmetic": {"partials": "f16"}})"},
      {"truncated-partials", {.splits = 4, .merges_in_pairs = true, .partials = "bf16", .truncated = {"partials"}},
       R"({"arithmetic": {"partials": "bf16", "truncated": ["partials"], "merges": 16}})"},
      {"scaled-query", {.query = "auto"}, kScaledQuery},
      {"dequantized-keys", {.kv = "auto"}, R"({"supports": {"dtype": ["f16", "bf16"]}, "arithmetic": {"kv": "input"}})"},
      {"exp2", {.exponential = base_2}},
      {"exp2-in-splits", {.tile = 128, .splits = 5, .backwards = true, .exponential = base_2}},
      {"cubic-exp2", {.exponential = cubic}, R"({"supports": {"dtype": ["f16", "bf16"]}})"},
      {"lagging-maximum", {.tile = 32, .lagging_maximum = true}},
      {"lagging-cubic", {.tile = 128, .backwards = true, .exponential = cubic, .lagging_maximum = true},
       R"({"arithmetic": {"exp_error": 0.00025}})"},
      {"rounded-denominator", {.sums_rounded_weights = true}},
      {"fp32-weights", {.weights = "f32"}, R"({"arithmetic": {"weights": "f32", "alibi": "distance"}})"},
      {"fp8-weights", {.weights = "e4m3fn", .weight_scale = 256}, kFp8Weights},
      {"unscaled-fp8-weights", {.weights = "input"}, R"({"supports": {"dtype": ["e4m3fn", "e4m3fnuz", "e5m2"]}})"},
      {"hopper-fp8", {.tile = 128, .weights = "e4m3fn", .weight_scale = 256, .accumulator_bits = 14, .accumulator_block = 32},
       R"({"supports": {"dtype": "e4m3fn", "lq": {"max": 8}},
           "arithmetic": {"weight_scale": 256, "accumulator_bits": 14, "accumulator_block": 32}})"},
      {"fp8-tensor-cores", {.tile = 128, .weights = "e4m3fn", .weight_scale = 256, .accumulator_bits = 14},
       R"({"supports": {"dtype": "e4m3fn"},
           "arithmetic": {"weights": "e4m3fn", "weight_scale": 256, "accumulator_bits": 14, "accumulator_span": 128}})"},
      {"narrow-accumulator", {.tile = 32, .accumulator_bits = 14},
       R"({"arithmetic": {"accumulator_bits": 14, "accumulator_span": 32}})"},
      {"f16-accumulator", {.tile = 1, .weights = "f32", .sums = "f16"},
       R"({"supports": {"lq": {"max": 8}}, "arithmetic": {"value_accumulator": "f16"}})"},
      {"bf16-accumulator", {.tile = 16, .sums = "bf16"}, R"({"arithmetic": {"value_accumulator": "bf16"}})"},
      {"truncation", {.truncated = {"weights", "out"}}, kTruncated},
      {"truncated-tf32", {.query = "tf32", .kv = "tf32", .weights = "tf32", .truncated = {"query", "kv", "weights"}},
       R"({"supports": {"dtype": "f32"},
           "arithmetic": {"query": "tf32", "kv": "tf32", "weights": "tf32", "truncated": ["query", "kv", "weights"]}})"},
      {"flushed-subnormals", {.flushes_subnormals = true}, kFlushes},
      {"base-2-lse", {.exponential = base_2, .lse_in_base_2 = true, .empty_lse = -5e4F},
       R"({"conventions": {"lse_base": "2", "empty_lse": "very_negative"}})"},
      {"sink-outside-lse", {.splits = 2, .lse_heads_first = true, .empty_lse = INFINITY, .sink_in_lse = false}, kFlashMla},
      {"alibi-by-key-position", {.backwards = true, .alibi_by_key_position = true},
       R"({"supports": {"sinks": false}, "conventions": {"alibi_lse": "key_position"}})"},
      {"window-as-count", {.empty_lse = 0, .window_as_count = true},
       R"({"conventions": {"window": "count", "empty_lse": "0"}})"},
      {"batch-invariant", {.splits = 4}, R"({"promises": {"repeatable": true, "batch_invariant": true}})"},
      {"strided-mask", {.tile = 32}, kMaskStride},
      {"chunk-invariant", {.exponential = cubic}, kChunkInvariant},
      {"rare-inputs", {.splits = 2},
       R"({"supports": {"sink_dtype": "any", "alibi_dtype": "any", "mixed_indices": "any", "wide_descale": "any",
                        "negative_scale": "any"}})"},
  };
}

Entries merge_states() {
  return {
      {"merge", {}},
      {"merge-backwards", {.backwards = true, .exponential = base_2}},
      {"merge-in-pairs", {.merges_in_pairs = true, .partials = "input"},
       R"({"arithmetic": {"partials": "input", "merges": 70}})"},
      {"merge-narrow-weights", {.weights = "input"}, R"({"arithmetic": {"weights": "input"}})"},
      {"merge-cubic", {.exponential = cubic}, R"({"arithmetic": {"exp_error": 0.00025}})"},
      {"merge-truncation", {.truncated = {"out"}}, kTruncated},
      {"merge-base-2", {.lse_in_base_2 = true}, kBase2},
      {"merge-in-place", {}, kInPlace},
      {"merge-in-place-heads-first", {.lse_in_base_2 = true, .lse_heads_first = true},
       R"({"supports": {"out_state": true}, "conventions": {"lse_base": "2", "lse_layout": "HT"}})"},
      {"merge-heads-first", {.lse_heads_first = true, .empty_lse = INFINITY}, kFlashMla},
  };
}

Entries cascade_attention() {
  return {
      {"cascade", {}, R"({"arithmetic": {"states": "f32"}})"},
      {"cascade-bf16-states", {.exponential = base_2, .partials = "bf16"}, R"({"arithmetic": {"states": "bf16"}})"},
      {"cascade-truncation", {.tile = 128, .truncated = {"weights", "out"}}, kTruncated},
  };
}

Entries mla_decode() {
  return {
      {"mla", {}},
      {"mla-workspace", {.splits = 4, .uses_workspace = true}, R"({"supports": {"lq": {"max": 8}}})"},
      {"mla-bf16-partials", {.tile = 32, .splits = 16, .partials = "bf16"}, kBf16Partials},
      {"mla-lagging-exp2", {.exponential = base_2, .lagging_maximum = true, .lse_heads_first = true, .empty_lse = INFINITY},
       kFlashMla},
      {"mla-fp8-weights", {.weights = "e4m3fn", .weight_scale = 256}, kFp8Weights},
      {"mla-truncation", {.splits = 2, .truncated = {"weights", "out"}}, kTruncated},
      {"mla-scaled-query", {.query = "auto"}, kScaledQuery},
  };
}

Entries mla_prefill() {
  return {
      {"prefill", {}},
      {"prefill-merged-in-pairs", {.merges_in_pairs = true, .partials = "input"},
       R"({"arithmetic": {"partials": "input", "merges": 9}})"},
      {"prefill-base-2", {.tile = 128, .exponential = base_2, .lse_in_base_2 = true}, kBase2},
  };
}

Entries sparse_mla() {
  return {
      {"sparse", {}},
      {"sparse-splits", {.tile = 32, .splits = 8, .partials = "bf16"}, kBf16Partials},
      {"sparse-lagging", {.lagging_maximum = true, .lse_heads_first = true, .empty_lse = INFINITY, .sink_in_lse = false},
       kFlashMla},
      {"sparse-rounded-denominator", {.tile = 16, .backwards = true, .sums_rounded_weights = true}},
      {"sparse-flushed", {.flushes_subnormals = true}, kFlushes},
  };
}

Entries write_mla_cache() { return {{"reserved-slot-kept", {}, kReservedSlot}}; }

Entries index_logits() {
  return {
      {"logits", {}, kRepeatable},
      {"logits-backwards", {.backwards = true}},
      {"logits-bf16-products", {.partials = "bf16"}, kBf16Partials},
  };
}

Entries indexer() {
  return {{"indexer-last-ties", {.ties = Ties::last, .order = Order::best_first},
           R"({"supports": {"far_offsets": false, "omits": ["q_codes", "q_scales", "weights", "logits"]}})"},
          {"indexer-in-fp32", {}, kIndexerInFp32}};
}

Entries topk() {
  return {
      {"topk-first-ties", {}, R"({"promises": {"repeatable": true, "batch_invariant": true}})"},
      {"topk-last-ties", {.ties = Ties::last}, kRepeatable},
      {"topk-best-first", {.order = Order::best_first}, kRepeatable},
      {"topk-last-ties-best-first", {.ties = Ties::last, .order = Order::best_first}},
      {"topk-any-ties", {.ties = Ties::by_arrival}},
      {"topk-any-order", {.ties = Ties::by_arrival, .order = Order::by_arrival}},
  };
}

Entries target_probs() {
  return {
      {"probs", {}, kRepeatable},
      {"probs-cubic", {.exponential = cubic}, R"({"arithmetic": {"exp_error": 0.00025}})"},
      {"probs-sequential", {.tile = 1, .splits_ties = true}},
      {"probs-backwards-exp2", {.tile = 1024, .backwards = true, .exponential = base_2}},
  };
}

Entries verify_greedy() { return {{"greedy", {}, kRepeatable}, {"greedy-in-range", {}, kInRange}}; }

Entries verify_sampling() {
  return {
      {"tree", {}, kRepeatable},
      {"tree-in-range", {}, kInRange},
      {"tree-sequential", {.tile = 1}},
      {"tree-backwards", {.tile = 1024, .backwards = true}},
      {"tree-gumbel", {}, kOwnCoins},
      {"tree-own-coins", {.gumbel = false}, kOwnCoins},
  };
}

Entries verify_chain() {
  return {
      {"chain", {}, kRepeatable},
      {"chain-in-range", {.gumbel = false},
       R"({"conventions": {"coins": "own"}, "promises": {"indices_in_range": true}})"},
      {"chain-sequential", {.tile = 1}},
      {"chain-backwards", {.tile = 1024, .backwards = true}},
      {"chain-impossible-drafts", {.tile = 32}, R"({"supports": {"impossible_drafts": "any"}})"},
      {"chain-own-coins", {.gumbel = false}, kOwnCoins},
      {"chain-own-drafts", {}, R"({"conventions": {"coins": "own"}, "supports": {"own_drafts": true}})"},
  };
}
// clang-format on

}  // namespace

const std::vector<Model>& correct_kernels() {
  static const std::vector<Model> all = [] {
    const std::vector<std::pair<const char*, Entries>> groups{{"attention", attention()},
                                                              {"merge_states", merge_states()},
                                                              {"cascade_attention", cascade_attention()},
                                                              {"mla_decode", mla_decode()},
                                                              {"mla_prefill", mla_prefill()},
                                                              {"sparse_mla", sparse_mla()},
                                                              {"write_mla_cache", write_mla_cache()},
                                                              {"index_logits", index_logits()},
                                                              {"indexer", indexer()},
                                                              {"topk", topk()},
                                                              {"target_probs", target_probs()},
                                                              {"verify_greedy", verify_greedy()},
                                                              {"verify_sampling", verify_sampling()},
                                                              {"verify_chain", verify_chain()}};
    std::vector<Model> models;
    for (const auto& [op, entries] : groups) {
      for (const Entry& entry : entries)
        models.push_back(
            {.name = entry.name, .op = op, .options = entry.options, .contract = entry.contract});
    }
    for (const Model& model : correct_in_forms()) models.push_back(model);
    return models;
  }();
  return all;
}

}  // namespace attncheck::faults
