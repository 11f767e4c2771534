// What a kernel says of itself; docs/guide/contracts.md is the reference.
#pragma once

#include <optional>
#include <string>

#include "core/dtype.h"
#include "harness/types/settings.h"
#include "reference/arithmetic.h"

namespace attncheck {

struct Operation;

struct Contract {
  // Formats are named as in JSON; "auto" depends on the case.
  struct Arithmetic {
    std::string query = "none";
    std::string kv = "none";
    std::string weights = "auto";
    std::string partials = "f32";
    std::string states = "auto";
    std::string alibi = "position";
    Names truncated;
    double weight_scale = 1;
    int64_t merges = 1;
    std::optional<double> exp_error;
    std::optional<double> tanh_error;
    int64_t accumulator_bits = 24;
    int64_t accumulator_span = 0;
    bool flushes_subnormals = false;
    std::string scaling = "divide";
  };

  struct Conventions {
    std::string lse_base = "e";
    std::string lse_layout = "TH";
    std::string empty_lse = "-inf";
    bool sink_in_lse = true;
    std::string alibi_lse = "distance";
    std::string window = "radius";
    std::string causal = "bottom_right";
    std::string coins = "given";
  };

  // What an operation's contracts can speak of.
  struct Schema {
    Settings settings;
    Names inputs;
    Names optional_outputs;
    Names fields;  // of `arithmetic` and `conventions`. Other operations' fields are accepted and passed over
  };

  const Operation* operation = nullptr;  // the one that it is for; see Operation::contract
  Names fields;                          // the schema's
  AllowedSettings supports;
  int64_t alignment = 1;  // in elements, of the rows of the large tensors
  Names finite_unused;    // inputs whose unused entries must be finite, or valid indices
  Names omits;            // optional outputs that the kernel does not write
  Arithmetic arithmetic;
  Conventions conventions;
  bool repeatable = false;
  bool batch_invariant = false;

  // Empty text is the default contract.
  static Contract parse(std::string_view text, const Schema& schema);

  // With every default filled in.
  std::string to_json() const;

  // For a kernel that multiplies operands of type `input` and writes `output`.
  reference::Arithmetic arithmetic_for(DType input, DType output) const;
};

}  // namespace attncheck
