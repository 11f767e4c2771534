// Right kernels for quantized caches, compression, sparse attention and the other forms that a contract must
// name.
#include <algorithm>

#include "faults/catalogue.h"

namespace attncheck::faults {
namespace {

// `supports` and `arithmetic` are the fields of those sections of the contract.
Model right(const char* op, const char* name, const ModelOptions& options, const std::string& supports,
            const std::string& arithmetic = "") {
  const std::string contract = R"({"supports": {)" + supports + R"(}, "arithmetic": {)" + arithmetic + "}}";
  return {.name = name, .op = op, .options = options, .contract = contract};
}

const std::string kReciprocal = R"("scaling": "reciprocal")";
const std::string kPartialsInBf16 = R"("partials": "bf16")";
const std::string k16Bits = R"("dtype": ["f16", "bf16"], )";

// clang-format off
std::vector<Model> right_in_mla() {
  const std::string formats = R"("kv_dtype": "packed", "cache_format": ["v4", "v41", "v41_fp4"])";
  const std::string extra = R"("extra_cache": true, "extra_topk": "any", "extra_page_size": "any", "extra_length": "any")";
  return {
      right("sparse_mla", "v4-entries", {}, formats),
      right("sparse_mla", "v4-two-caches-narrowed", {.splits = 3, .kv = "auto", .partials = "bf16"},
            formats + R"(, "extra_format": "any", )" + extra, kPartialsInBf16),
      right("sparse_mla", "two-caches-descaled", {.exponential = Exponential::base_2}, R"("descale": "any", )" + extra),
      right("write_mla_cache", "v4-write", {}, formats),
      right("write_mla_cache", "v4-write-reciprocals", {.reciprocals = true}, formats, kReciprocal),
      right("mla_decode", "mla-window", {.splits = 3}, R"("window_left": true, "lq": {"max": 8})"),
  };
}

std::vector<Model> right_in_compression() {
  const std::string fused = R"("cache_format": ["bf16", "v4", "v41", "v41_fp4", "e4m3fn", "e4m3fnuz", "mxfp4"])";
  return {
      right("compress_kv", "compress-plain", {}, ""),
      right("compress_kv", "compress-in-fp32", {.reciprocals = true}, R"("cache_format": "none")", R"("activations": "f32")"),
      right("compress_kv", "compress-bf16-steps", {.backwards = true, .partials = "bf16"}, ""),
      right("compress_kv", "compress-fused-reciprocals", {.partials = "bf16", .reciprocals = true},
            fused + R"(, "omits": ["out"])", kReciprocal),
      right("block_scores", "block-scores-late-scale", {.late_scales = true}, ""),
      right("block_scores", "block-scores-scaled-query", {}, ""),
  };
}

std::vector<Model> right_in_indexer() {
  const std::string mxfp4 = R"("mxfp4": true)";
  const std::string narrow = R"("ratio": "any", "weights_dtype": "any", "out_dtype": "any")";
  return {
      right("quantize", "quantize-mxfp4-or-fp8", {}, R"("mxfp4": "any")"),
      right("quantize", "quantize-reciprocals", {.reciprocals = true}, R"("mxfp4": "any")", kReciprocal),
      right("write_index_cache", "index-write-mxfp4", {}, mxfp4),
      right("write_index_cache", "index-write-shuffled", {}, R"("layout": "shuffled")"),
      right("index_logits", "logits-mxfp4", {}, mxfp4 + ", " + narrow),
      right("index_logits", "logits-mxfp4-bf16-products", {.backwards = true, .partials = "bf16"}, mxfp4, kPartialsInBf16),
      right("index_logits", "logits-other-caches", {}, R"("form": "paged", "plain_cache": "any", "layout": "any", )" + narrow),
      right("topk", "topk-expanded", {.ties = Ties::by_arrival, .order = Order::by_arrival},
            R"("dtype": "any", "expand": "any", "short_windows": "any")"),
  };
}

std::vector<Model> right_in_kv_caches() {
  const std::string scaled =
      R"("kv_format": ["token", "q8_0", "nvfp4"], "swizzle_v": "any", "token_dtype": "any", "scale_dtype": "any")";
  const std::string fp8_out = R"("fp8_out": ["e4m3fn", "e4m3fnuz", "e5m2"])";
  return {
      right("write_kv_cache", "scaled-write", {}, scaled),
      right("write_kv_cache", "scaled-write-reciprocals", {.reciprocals = true, .halves_to_even = true}, scaled),
      right("write_kv_cache", "striped-write", {}, R"("cache_layout": "any")"),
      right("attention", "scaled-caches", {}, scaled),
      right("attention", "scaled-caches-narrowed", {.splits = 3, .kv = "auto"}, k16Bits + scaled, R"("kv": "input")"),
      right("attention", "token-scales-on-weights", {.late_scales = true}, k16Bits + R"("kv_format": "token", "token_dtype": "any")",
            R"("v_scale_on_weights": true)"),
      right("attention", "striped-caches", {}, R"("cache_layout": ["striped", "shuffled"])"),
      right("attention", "fp8-out-divided", {}, fp8_out),
      right("attention", "fp8-out-reciprocal", {.splits = 2, .reciprocals = true}, fp8_out),
  };
}

std::vector<Model> right_in_masks() {
  const std::string chosen = R"("chosen_block": "any", "chosen_heads": "any", "chosen_padding": "any")";
  const std::string rules = R"("chunk": "any", "chunks_back": "any", "spans": "any")";
  const std::string bias = R"("bias": "any", "head_bias": "any", "head_mask": "any")";
  return {
      right("attention", "chosen-keys", {.splits = 2}, R"("chosen": true, )" + chosen),
      right("attention", "chunks-and-spans", {.tile = 32, .backwards = true}, rules),
      right("attention", "bias-and-head-masks", {}, bias),
      right("attention", "every-key-rule", {.splits = 4}, R"("chosen": "any", )" + chosen + ", " + rules + ", " + bias),
  };
}

std::vector<Model> right_in_sampling() {
  const std::string ragged =
      R"("draft_lens": "any", "cut_drafts": "any", "greedy": "any", "noise": "any", "bonus_tokens": "any")";
  return {
      right("verify_chain", "chain-ragged", {}, ragged),
      right("verify_chain", "chain-ragged-reciprocals", {.tile = 1, .reciprocals = true}, R"("rule": "any", )" + ragged),
      right("verify_chain", "chain-block", {}, R"("rule": "block", "impossible_drafts": "any")"),
      right("verify_chain", "chain-block-backwards", {.tile = 1024, .backwards = true}, R"("rule": "block")"),
      {.name = "chain-block-own-coins", .op = "verify_chain",
       .contract = R"({"supports": {"rule": "block"}, "conventions": {"coins": "own"}})"},
      right("target_probs", "probs-min-p", {}, R"("min_p": true)"),
      right("target_probs", "probs-min-p-exp2", {.exponential = Exponential::base_2, .splits_ties = true}, R"("min_p": true)"),
  };
}
// clang-format on

}  // namespace

std::vector<Model> correct_in_forms() {
  std::vector<Model> models;
  for (const auto group : {right_in_mla, right_in_compression, right_in_indexer, right_in_kv_caches,
                           right_in_masks, right_in_sampling})
    std::ranges::move(group(), std::back_inserter(models));
  return models;
}

}  // namespace attncheck::faults
