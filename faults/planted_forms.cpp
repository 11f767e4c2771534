// Faults in quantized caches, compression, sparse attention and the other forms that a contract must name.
// Each contract turns on only the form that the kernel was built for.
#include "faults/catalogue.h"
#include "harness/types/causes.h"

namespace attncheck::faults {

// clang-format off
std::vector<Model> shipped_in_forms() {
  using namespace cause;
  using enum Fault;
  return {
      {"fp4-row-offset-in-slot", "write_index_cache", row_offset_in_slot, {kMisplacedOutput, kStrayWrite, kOverrun}, {},
       R"({"supports": {"mxfp4": true}})"},
      {"nvfp4-page-size-from-heads", "write_kv_cache", page_size_from_axis_1, {kMisplacedOutput, kOverrun, kIgnoredArgument}, {},
       R"({"supports": {"kv_format": "nvfp4", "swizzle_v": true}})"},
      {"nvfp4-scales-by-code-strides", "attention", scales_by_code_strides, {kStrides}, {}, R"({"supports": {"kv_format": "nvfp4"}})"},
      {"token-scales-in-dense-pages", "attention", dense_scale_pages, {kStrides}, {}, R"({"supports": {"kv_format": "token"}})"},
      {"shuffled-write-as-dense", "write_kv_cache", dense_page_writes, {kStrides}, {}, R"({"supports": {"cache_layout": "shuffled"}})"},
  };
}

std::vector<Model> imprecise_in_forms() {
  using namespace cause;
  using enum Fault;
  return {
      {"fp4-scale-unrounded", "write_mla_cache", unrounded_scale_divides, {}, {},
       R"({"supports": {"kv_dtype": "packed", "cache_format": "v41_fp4"}})"},
      {"fused-codes-truncated", "compress_kv", truncated_codes, {kRoundingMode}, {.partials = "bf16"},
       R"({"supports": {"cache_format": "v4", "omits": ["out"]}})"},
      {"e2m1-ties-toward-zero", "quantize", ties_toward_zero, {kRoundingMode}, {}, R"({"supports": {"mxfp4": true}})"},
      {"q8-scale-rounded-first", "write_kv_cache", rounded_scale_divides, {}, {}, R"({"supports": {"kv_format": "q8_0"}})"},
      {"fp8-out-truncated", "attention", undeclared_options, {kPrecision, kRoundingMode}, {.truncated = {"out"}},
       R"({"supports": {"dtype": ["f16", "bf16"], "fp8_out": "e4m3fn"}})"},
  };
}

std::vector<Model> slips_in_forms() {
  using namespace cause;
  using enum Fault;
  constexpr const char* kSecondCache =
      R"({"supports": {"extra_cache": true, "extra_topk": "any", "extra_page_size": "any", "extra_length": "any"}})";
  constexpr const char* kUnfused = R"({"supports": {"cache_format": "none"}})";
  constexpr const char* kBlockRule = R"({"supports": {"rule": "block"}})";
  constexpr const char* kSpans = R"({"supports": {"spans": true}})";
  constexpr const char* kMlaWindow = R"({"supports": {"window_left": "any", "lq": {"max": 8}}})";
  constexpr const char* kMinP = R"({"supports": {"min_p": "any"}})";
  return {
      {"v4-scales-seven-apart", "sparse_mla", scales_seven_apart, {kWrongIndex, kDescale}, {},
       R"({"supports": {"kv_dtype": "packed", "cache_format": "v4"}})"},
      {"extra-cache-page-size", "sparse_mla", extra_page_size, {kWrongKeys, kWrongIndex, kOverrun}, {}, kSecondCache},
      {"sink-in-both-lists", "sparse_mla", sink_in_both_lists, {kSinkRepeated}, {}, kSecondCache},

      {"score-bias-by-row", "compress_kv", bias_by_row, {kWrongIndex}, {}, kUnfused},
      {"zeros-before-first-group", "compress_kv", zeros_before_first_group, {kExtraKeys}, {}, kUnfused},
      {"eps-outside-root", "compress_kv", eps_outside_root, {kOutputScale}, {}, kUnfused},

      {"closing-key-missed", "index_logits", closing_key_missed, {kUnwritten, kOffByOne}, {},
       R"({"supports": {"form": "paged", "ratio": "any"}})"},
      {"first-block-scales-query", "index_logits", first_block_scales_query, {kWrongIndex, kDescale}, {},
       R"({"supports": {"mxfp4": true}})"},
      {"open-group-one-short", "topk", open_group_short, {kOffByOne, kKeysDropped}, {}, R"({"supports": {"expand": "any"}})"},

      {"list-ends-at-negative", "attention", list_ends_at_negative, {kMask, kKeysDropped}, {},
       R"({"supports": {"chosen": true, "chosen_block": "any", "chosen_padding": "any"}})"},
      {"list-of-first-head", "attention", list_of_first_head, {kWrongIndex, kMask}, {},
       R"({"supports": {"chosen": true, "chosen_block": "any"}})"},
      {"block-score-sees-ahead", "block_scores", block_sees_ahead, {kCausalOffset}},
      {"block-maximum-from-zero", "block_scores", block_maximum_from_zero, {kClamp}},

      {"bonus-after-cut", "verify_chain", bonus_after_cut, {kWrongPosition}, {},
       R"({"supports": {"draft_lens": true, "cut_drafts": "any", "bonus_tokens": true}})"},
      {"greedy-accepts-ties", "verify_chain", greedy_accepts_ties, {}, {}, R"({"supports": {"greedy": "any"}})"},
      {"block-stops-at-failure", "verify_chain", block_stops_at_failure, {}, {}, kBlockRule},
      {"block-residual-unscaled", "verify_chain", block_residual_unscaled, {kResidual}, {}, kBlockRule},

      {"unused-scales-loaded", "attention", unused_scales_loaded, {kUnusedMemory}, {}, R"({"supports": {"kv_format": "token"}})"},

      {"stripes-of-eight", "attention", stripes_of_eight, {kWrongKeys, kWrongIndex}, {}, R"({"supports": {"cache_layout": "striped"}})"},
      {"fp8-out-unsaturated", "attention", unsaturated_output, {kClamp}, {}, R"({"supports": {"fp8_out": "e4m3fn"}})"},

      {"bias-before-softcap", "attention", bias_before_softcap, {kSoftcap, kMask}, {}, R"({"supports": {"bias": "f32", "alibi": "none"}})"},
      {"chunk-by-query-index", "attention", chunk_by_query_index, {kWindow, kTopLeft}, {},
       R"({"supports": {"chunk": "any", "chunks_back": "any"}})"},
      {"span-end-excluded", "attention", span_end_excluded, {kMask, kOffByOne, kKeysDropped}, {}, kSpans},
      {"span-tiles-skipped", "attention", span_tiles_skipped, {kKeysDropped}, {}, kSpans},

      {"mla-window-of-last-query", "mla_decode", window_of_last_query, {kWindow, kKeysDropped}, {}, kMlaWindow},
      {"mla-window-lost-under-mask", "mla_decode", window_lost_under_mask, {kWindow}, {}, kMlaWindow},
      {"min-p-before-top-p", "target_probs", min_p_first, {kSelectionShort}, {}, kMinP},
      {"min-p-before-temperature", "target_probs", min_p_before_temperature, {kScale}, {}, kMinP},
  };
}
// clang-format on

}  // namespace attncheck::faults
