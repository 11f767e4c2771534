// The planted faults. docs/internals/faults.md has the source of each that shipped.
#include "faults/catalogue.h"
#include "harness/types/causes.h"

namespace attncheck::faults {
namespace {

using namespace cause;
using enum Fault;
using Models = std::vector<Model>;

// A fault has the default contract, unless the kernel that had it was built for less, or promised more.
constexpr const char* kDraftDecode = R"({"supports": {"lq": {"max": 8}}})";
constexpr const char* kWideHeadDecode =
    R"({"supports": {"form": "block_table", "lq": {"max": 8}, "head_dim": [512], "unequal_head_dims": false}})";
constexpr const char* kFp8DraftDecode =
    R"({"supports": {"form": "block_table", "lq": {"max": 32}, "kv_dtype": "e4m3fn"}})";
constexpr const char* kFp8TensorCores =
    R"({"supports": {"dtype": "e4m3fn"},
        "arithmetic": {"weights": "e4m3fn", "weight_scale": 256, "accumulator_bits": 14, "accumulator_span": 128}})";
constexpr const char* kNoLse = R"({"supports": {"omits": ["lse"]}})";
constexpr const char* kCausalWithoutLse =
    R"({"supports": {"causal": true, "custom_mask": false, "positions": false, "omits": ["lse"]}})";
constexpr const char* kF16Decode =
    R"({"supports": {"dtype": "f16", "kv_dtype": "f16", "lq": {"max": 8}, "omits": ["lse"]}})";
constexpr const char* kPagedIndexer =
    R"({"supports": {"form": "paged", "far_offsets": false, "omits": ["q_codes", "q_scales", "weights", "logits"]}})";
constexpr const char* kInvariant = R"({"promises": {"repeatable": true, "batch_invariant": true}})";
constexpr const char* kOwnDrafts = R"({"conventions": {"coins": "own"}, "supports": {"own_drafts": true}})";

// clang-format off
Models shipped_in_attention() {
  return {
      {"unmasked-padding-lanes", "attention", unmasked_padding_lanes, {kExtraKeys}},
      {"ggml-softcap-padding", "attention", softcapped_padding, {kExtraKeys}},
      {"finite-first-maximum", "attention", finite_first_maximum, {kUnderflow}},
      {"tanh-from-exponentials", "attention", tanh_from_exponentials, {kOverflow, kSoftcap}},
      {"radius-as-count", "attention", radius_as_count, {kWindow}},
      {"local-alibi-slopes", "attention", local_slopes, {kAlibi}},
      {"sink-in-empty-split", "attention", sink_in_empty_split, {kSinkRepeated}, {.splits = 4}},
      {"stale-value-page", "attention", stale_value_page, {kWrongKeys}},
      {"out-by-query-strides", "attention", out_by_query_strides, {kStrides, kOverrun, kMisplacedOutput}},
      {"empty-lse-positive", "attention", empty_lse_positive, {kEmptyRow}},
      {"masked-query-tile-skipped", "attention", masked_query_tile_skipped, {kUnwritten, kEmptyRow}},
      {"out-offset-in-whole-tiles", "attention", out_offset_in_whole_tiles,
       {kMisplacedOutput, kOverrun, kUnwritten}, {}, kWideHeadDecode},
      {"unemptied-fp8-accumulator", "attention", unemptied_accumulator, {kPrecision},
       {.tile = 128, .weights = "e4m3fn", .weight_scale = 256, .accumulator_bits = 14}, kFp8TensorCores},
      {"fnuz-read-as-fn", "attention", fnuz_as_fn, {kFp8Format}},
      {"v-descale-ignored", "attention", v_descale_ignored, {kDescale}},
      {"cached-scale", "attention", cached_scale, {kStaleState}},
      {"splits-by-batch", "attention", splits_by_batch, {kBatchDependent}, {}, kInvariant},
      {"tile-by-batch", "attention", tile_by_batch, {kBatchDependent}, {}, kInvariant},
      {"exp-differs-by-tile", "attention", exp_by_tile, {kChunkDependent},
       {.exponential = Exponential::cubic}, kChunkInvariant},
      {"small-batch-always-causal", "attention", small_batch_causal, {kMask}, {}, kFp8DraftDecode},
      {"straddling-head-block", "attention", straddling_head_block, {kKvHead}},
      {"maximum-stuck-at-zero", "attention", maximum_stuck_at_zero, {kUnderflow, kMaskedTile}, {.tile = 16}},
      {"masked-first-tile", "attention", masked_first_tile, {kMaskedTile}},
      {"alibi-leaves-sink", "attention", unshifted_sink, {kAlibi}, {}, kCausalWithoutLse},
      {"values-summed-in-f16", "attention", undeclared_options, {kPrecision},
       {.tile = 1, .weights = "f32", .sums = "f16"}, kF16Decode},
      {"mask-rows-by-key-count", "attention", mask_rows_by_keys, {kMask}, {}, kMaskStride},
      {"lse-overwritten-early", "merge_states", lse_overwritten_early, {kAliasing}, {}, kInPlace},
      {"dense-suffix-lses", "merge_states", dense_suffix_lses, {kStrides}},
      {"empty-merge", "merge_states", empty_merge, {kEmptyRow, kMaskedTile}},
  };
}

Models shipped_in_mla() {
  return {
      {"page-tail-loaded", "mla_decode", page_tail_loaded, {kUnusedMemory}},
      {"page-offset-wraps", "mla_decode", page_offset_wraps, {kOffsetWrap}},
      {"masked-split-multiplied", "mla_decode", masked_split_multiplied, {kMaskedTile}, {.splits = 4}, kDraftDecode},
      {"unused-splits-merged", "mla_decode", unused_splits_merged, {kUnusedMemory},
       {.splits = 4, .uses_workspace = true}, kDraftDecode},
      {"unshifted-merge", "mla_decode", unshifted_merge, {kOverflow, kUnderflow}, {.splits = 2}},
      {"stale-schedule", "mla_decode", stale_schedule, {kStaleState}},
      {"idle-request-skipped", "mla_decode", idle_request_skipped, {kUnwritten, kEmptyRow}},
      {"chunks-merged-in-base-2", "mla_prefill", merges_base_2, {kLseBase}, {}, kNoLse},
      {"invalid-index-loads-slot-0", "sparse_mla", invalid_index_loads_slot_0, {kUnusedMemory}},
      {"exponent-only-scales", "sparse_mla", exponent_only_scales, {kScaleRounded}},
      {"offsets-by-element-count", "sparse_mla", offsets_by_element_count, {kOffsetWrap}},
      {"reserved-slot-written", "write_mla_cache", reserved_slot_written, {kIgnoredArgument}, {}, kReservedSlot},
  };
}

Models shipped_in_choices() {
  return {
      {"stores-lost-past-2-gib", "index_logits", stores_lost_past_2_gib, {kOffsetWrap, kUnwritten}},
      {"wrong-swizzle", "index_logits", wrong_swizzle, {kWrongKeys}},
      {"unsigned-length", "indexer", unsigned_length, {kOverrun}, {}, kPagedIndexer},
      {"norm-weights-rounded", "indexer", norm_in_bf16, {kPrecision}, {}, kIndexerInFp32},
      {"padding-as-slot-0", "topk", padding_as_slot_0, {kExtraKeys}},
      {"fixed-wave-width", "topk", fixed_wave_width, {}},
      {"bin-buffer-of-4096", "topk", small_bin_buffer, {kCandidatesDropped}},
      {"bin-buffer-of-16384", "topk", large_batch_bin_buffer, {kCandidatesDropped}},
      {"tie-buffer-of-1024", "topk", tie_buffer, {kSelectionShort}},
      {"uncleared-histogram", "topk", uncleared_histogram, {kStaleState}},
      {"ties-by-arrival", "topk", undeclared_options, {kUnrepeatable}, {.ties = Ties::by_arrival}, kRepeatable},
      {"argmax-over-nan", "verify_greedy", argmax_starts_outside, {kNonFiniteValues}, {}, kInRange},
      {"half-wave-total", "verify_sampling", half_wave_total, {}, {.gumbel = false}},
      {"inclusive-acceptance", "verify_sampling", inclusive_test, {kInclusiveTest}},
      {"resampled-at-position-0", "verify_chain", first_position, {kWrongPosition}},
      {"shared-gumbel-noise", "verify_chain", shared_noise, {}, {}, kOwnDrafts},
      {"atomic-normalizer", "target_probs", unordered_sum, {kUnrepeatable}, {}, kRepeatable},
  };
}

Models precision_faults() {
  return {
      {"logits-in-16-bits", "attention", undeclared_options, {kPrecision}, {.logits = "auto"}},
      {"accumulator-in-16-bits", "attention", undeclared_options, {kPrecision}, {.tile = 16, .sums = "auto"}},
      {"scale-1-percent-off", "attention", scale_one_percent_off, {kScale}},
      {"undeclared-truncation", "attention", undeclared_options, {kPrecision}, {.truncated = {"weights", "out"}}},
      {"undeclared-scaled-query", "attention", undeclared_options, {kPrecision}, {.query = "auto"}},
      {"undeclared-bf16-partials", "attention", undeclared_options, {kPrecision}, {.splits = 3, .partials = "bf16"}},
      {"undeclared-fp8-weights", "attention", undeclared_options, {kPrecision}, {.weights = "e4m3fn", .weight_scale = 256}},
      {"undeclared-tf32", "attention", undeclared_options, {kPrecision}, {.query = "tf32", .kv = "tf32", .weights = "tf32"},
       R"({"supports": {"dtype": "f32"}})"},
      {"undeclared-merge-truncation", "merge_states", undeclared_options, {kPrecision}, {.truncated = {"out"}}},
      {"mla-scale-1-percent-off", "mla_decode", scale_one_percent_off, {kScale}},
      {"index-products-in-16-bits", "index_logits", undeclared_options, {kPrecision}, {.partials = "bf16"}},
      {"scores-compared-in-16-bits", "topk", undeclared_options, {kPrecision}, {.logits = "f16"}},
  };
}

Models slips() {
  return {
      {"window-too-wide", "attention", window_too_wide, {kWindow}},
      {"causal-sees-next", "attention", causal_sees_next, {kCausalOffset}},
      {"top-left-causality", "attention", top_left, {kTopLeft}},
      {"last-key-dropped", "attention", last_key_dropped, {kKeysDropped}},
      {"last-page-dropped", "attention", last_page_dropped, {kKeysDropped}},
      {"split-edge-twice", "attention", split_edge_twice, {kKeysRepeated}, {.splits = 3}},
      {"kv-head-by-modulo", "attention", kv_head_by_modulo, {kKvHead}},
      {"softcap-ignored", "attention", softcap_ignored, {kSoftcap}},
      {"sink-ignored", "attention", sink_ignored, {kSinkMissing}},
      {"k-descale-ignored", "attention", k_descale_ignored, {kDescale}},
      {"fn-read-as-fnuz", "attention", fn_as_fnuz, {kFp8Format}},
      {"lse-in-base-2", "attention", undeclared_options, {kLseBase}, {.lse_in_base_2 = true}},
      {"query-offset-wraps", "attention", query_offset_wraps, {kOffsetWrap}},
      {"whole-query-tile-stored", "attention", whole_query_tile_stored, {kOverrun}},
      {"outs-by-out-strides", "merge_states", outs_by_out_strides, {kStrides}},
      {"sink-in-every-pass", "cascade_attention", sink_in_every_pass, {kSinkRepeated}},
      {"top-k-drops-ties", "target_probs", drops_ties, {kCandidatesDropped, kSelectionShort}},
      {"nucleus-one-short", "target_probs", short_nucleus, {kOffByOne, kSelectionShort}},
      {"vocab-mask-ignored", "target_probs", vocab_mask_ignored, {kIgnoredArgument, kMask}},
      {"bias-ignored", "verify_greedy", bias_ignored, {kIgnoredArgument}},
      {"argmax-takes-last", "verify_greedy", last_among_equals, {}},
      {"strict-threshold", "verify_sampling", strict_threshold, {kInclusiveTest}},
      {"one-own-coin", "verify_sampling", one_coin, {kWrongPosition}, {}, kOwnCoins},
      {"one-coin", "verify_chain", one_coin, {kWrongPosition}},
      {"rejected-token-kept", "verify_chain", keeps_rejected, {kResidual}},
  };
}
// clang-format on

}  // namespace

const std::vector<Model>& planted_faults() {
  static const Models all = [] {
    Models models;
    const auto add = [&](Kind kind, const Models& group) {
      for (const Model& model : group) models.emplace_back(model).kind = kind;
    };
    for (const auto group : {shipped_in_attention, shipped_in_mla, shipped_in_choices, shipped_in_forms})
      add(Kind::shipped, group());
    for (const auto group : {precision_faults, imprecise_in_forms}) add(Kind::precision, group());
    for (const auto group : {slips, slips_in_forms}) add(Kind::slip, group());
    return models;
  }();
  return all;
}

const std::vector<Unmodelled>& unmodelled_faults() {
  static const std::vector<Unmodelled> all{
      {"sinks-read-past-end", "the loaded bytes are never used, so only a checker of loads can see it"},
      {"mask-offset-wraps", "it needs a mask of over 2^32 entries, which no generated case has"},
      {"suffix-by-prefix-strides",
       "merge_states takes all states in one tensor, so they have the same strides"},
      {"parent-search-overruns", "it needs a node whose parent was not selected, which is invalid input"}};
  return all;
}

}  // namespace attncheck::faults
