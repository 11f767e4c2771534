// An entry of the catalogue: one of the simple kernels in models/, its switches, and its contract.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "core/text.h"

namespace attncheck::faults {

// The switches that make a model wrong. docs/internals/faults.md says what each does.
enum class Fault : uint8_t {
  none,
  undeclared_options,

  // Softmax and merges.
  finite_first_maximum,
  tanh_from_exponentials,
  maximum_stuck_at_zero,
  masked_first_tile,
  softcap_ignored,
  scale_one_percent_off,
  unemptied_accumulator,
  cached_scale,
  empty_merge,
  empty_lse_positive,
  merges_base_2,
  masked_split_multiplied,
  unshifted_merge,
  dense_suffix_lses,
  outs_by_out_strides,
  lse_overwritten_early,

  // Which keys a query sees.
  unmasked_padding_lanes,
  softcapped_padding,
  radius_as_count,
  window_too_wide,
  causal_sees_next,
  top_left,
  small_batch_causal,
  mask_rows_by_keys,
  last_key_dropped,
  last_page_dropped,
  split_edge_twice,
  local_slopes,
  sink_in_empty_split,
  sink_in_every_pass,
  sink_ignored,
  unshifted_sink,

  // Loads and stores.
  page_tail_loaded,
  invalid_index_loads_slot_0,
  stale_value_page,
  page_offset_wraps,
  query_offset_wraps,
  offsets_by_element_count,
  straddling_head_block,
  kv_head_by_modulo,
  fnuz_as_fn,
  fn_as_fnuz,
  k_descale_ignored,
  v_descale_ignored,
  exponent_only_scales,
  out_by_query_strides,
  out_offset_in_whole_tiles,
  whole_query_tile_stored,
  masked_query_tile_skipped,
  idle_request_skipped,
  reserved_slot_written,

  // Schedules.
  unused_splits_merged,
  stale_schedule,
  splits_by_batch,
  tile_by_batch,
  exp_by_tile,

  // The indexer.
  stores_lost_past_2_gib,
  wrong_swizzle,
  unsigned_length,
  padding_as_slot_0,
  fixed_wave_width,
  small_bin_buffer,
  large_batch_bin_buffer,
  tie_buffer,
  uncleared_histogram,
  norm_in_bf16,

  // Sampling.
  half_wave_total,
  first_position,
  shared_noise,
  inclusive_test,
  unordered_sum,
  one_coin,
  keeps_rejected,
  strict_threshold,
  last_among_equals,
  argmax_starts_outside,
  drops_ties,
  short_nucleus,
  vocab_mask_ignored,
  bias_ignored,
};

enum class Exponential : uint8_t { natural, base_2, cubic };
enum class Ties : uint8_t { first, last, by_arrival };
enum class Order : uint8_t { ascending, best_first, by_arrival };

// The choices in which right kernels differ. A contract must declare some of them. Formats are named as
// there.
struct ModelOptions {
  int64_t tile = 64;   // keys between rescalings; in a sampler, the numbers that a scan adds up at once
  int64_t splits = 1;  // unless the case asks for a number
  bool backwards = false;
  Exponential exponential = Exponential::natural;
  bool lagging_maximum = false;
  bool sums_rounded_weights = false;
  bool merges_in_pairs = false;
  bool uses_workspace = false;  // for the splits' states

  std::string query = "none";
  std::string kv = "none";
  std::string logits = "none";
  std::string weights = "auto";
  std::string sums = "none";  // what the output is rounded to after each tile, and when it is rescaled
  std::string partials = "none";
  Names truncated;
  float weight_scale = 1;
  int accumulator_bits = 24;      // a narrower one is emptied into fp32 after each tile
  int64_t accumulator_block = 1;  // above 1, it adds as Hopper does with FP8, and is never emptied
  bool flushes_subnormals = false;

  bool lse_in_base_2 = false;
  bool lse_heads_first = false;
  float empty_lse = -INFINITY;
  bool sink_in_lse = true;
  bool alibi_by_key_position = false;
  bool window_as_count = false;

  Ties ties = Ties::first;
  Order order = Order::ascending;
  bool splits_ties = false;  // top-k and top-p keep just as many tied tokens as they need
  bool gumbel = true;        // how a sampler draws with coins of its own; else by a running sum
};

enum class Kind : uint8_t { shipped, precision, slip, correct };
inline const Names kKindNames{"shipped", "precision", "slip", "correct"};

struct Model {
  std::string name;
  std::string op;
  Fault fault = Fault::none;
  Names causes;  // any of which is a right diagnosis
  ModelOptions options;
  std::string contract = "{}";  // honest, but for the fault
  Kind kind = Kind::correct;
};

}  // namespace attncheck::faults
