// What a kernel says of itself; docs/guide/contracts.md is the reference.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/dtype.h"
#include "harness/types/settings.h"
#include "reference/arithmetic.h"

namespace attncheck {

struct Operation;

// The values of a contract's fields. contract.cpp has their names in JSON, in the same order.
enum class Precision : uint8_t { none, automatic, input, f32, tf32, f16, bf16, e4m3fn, e4m3fnuz, e5m2, q8_0 };
enum class OpenGroup : uint8_t { next, fixed };
enum class Scaling : uint8_t { divide, reciprocal };
enum class LseBase : uint8_t { e, two };
enum class LseLayout : uint8_t { tokens_first, heads_first };
enum class EmptyLse : uint8_t { minus_infinity, plus_infinity, zero, very_negative, any };
enum class NoKeysLse : uint8_t { empty, plus_infinity };
enum class AlibiLse : uint8_t { distance, key_position, index_difference };
enum class WindowSize : uint8_t { radius, count };
enum class CausalCorner : uint8_t { bottom_right, top_left };
enum class CoinSource : uint8_t { given, own };
enum class PoisonedKeys : uint8_t { none, freed, masked };

Precision precision_of(DType dtype);
const std::string& name_of(EmptyLse convention);

struct Contract {
  struct Arithmetic {
    Precision query = Precision::none;
    Precision kv = Precision::none;
    Precision weights = Precision::automatic;  // `automatic` depends on the case
    Precision partials = Precision::f32;
    Precision states = Precision::automatic;
    Precision value_accumulator = Precision::f32;
    Precision activations = Precision::automatic;
    reference::AlibiFactor alibi = reference::AlibiFactor::position;
    Names truncated;
    double weight_scale = 1;
    int64_t merges = 1;
    std::optional<double> exp_error;
    std::optional<double> tanh_error;
    int64_t accumulator_bits = 24;
    int64_t accumulator_span = 0;
    int64_t accumulator_block = 1;
    bool flushes_subnormals = false;
    bool v_scale_on_weights = false;
    Scaling scaling = Scaling::divide;
  };

  struct Conventions {
    LseBase lse_base = LseBase::e;
    LseLayout lse_layout = LseLayout::tokens_first;
    EmptyLse empty_lse = EmptyLse::minus_infinity;
    NoKeysLse no_keys_lse = NoKeysLse::empty;
    bool sink_in_lse = true;
    AlibiLse alibi_lse = AlibiLse::distance;
    WindowSize window = WindowSize::radius;
    CausalCorner causal = CausalCorner::bottom_right;
    CoinSource coins = CoinSource::given;
    bool scale_floor = true;
    OpenGroup open_group = OpenGroup::next;
  };

  // What an operation's contracts can speak of.
  struct Schema {
    Settings settings;
    Names inputs;
    Names optional_outputs;
    // Of `arithmetic` and `conventions`, and `poisoned_keys`. Other operations' fields are accepted and
    // passed over.
    Names fields;
    std::string operation;  // its own name, and those of all; the registry fills both in
    Names operations;
  };

  // From a type's name to the fields of `arithmetic` that hold for it alone, as a JSON object.
  using FieldsByType = std::map<std::string, std::string, std::less<>>;

  const Operation* operation = nullptr;  // the one that it is for; see Operation::contract
  Names fields;                          // the schema's
  AllowedSettings supports;
  int64_t alignment = 1;  // in elements, of the rows of the large tensors
  Names finite_unused;    // inputs whose unused entries must be finite, or valid indices
  Names omits;            // optional outputs that the kernel does not write
  PoisonedKeys poisoned_keys = PoisonedKeys::freed;  // of those that no query sees
  Arithmetic arithmetic;                             // after for_case(), all that holds for the case
  FieldsByType by_dtype;
  FieldsByType by_kv_dtype;
  Conventions conventions;
  bool repeatable = false;
  bool batch_invariant = false;
  bool chunk_invariant = false;   // always false in an operation that cannot be cut into chunks
  bool indices_in_range = false;  // and this, in one whose values choose no index

  // Empty text is the default contract.
  static Contract parse(std::string_view text, const Schema& schema);

  // With every default filled in.
  std::string to_json() const;

  // With the fields for a case's `dtype` and `kv_dtype` moved into `arithmetic`. Verdicts and hypotheses are
  // given such a contract, and a case's file holds it.
  Contract for_case(const SettingValues& setting_values) const;
  bool varies_by_type() const { return !by_dtype.empty() || !by_kv_dtype.empty(); }

  // For a kernel that multiplies operands of type `input` and writes `output`.
  reference::Arithmetic arithmetic_for(DType input, DType output) const;
};

}  // namespace attncheck
