// An entry of the catalogue: one of the simple kernels in models/, its switches, and its contract.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "core/text.h"
#include "faults/fault.h"

namespace attncheck::faults {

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
  bool reciprocals = false;     // multiplies by 1/x where the formula divides by x
  bool halves_to_even = false;  // in a store to i8
  bool late_scales = false;     // a cache's own scales multiply the products, and not the codes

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
