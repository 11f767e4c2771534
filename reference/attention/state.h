// An attention state (out and lse) in float64, and how far from it a right kernel may be.
#pragma once

#include <functional>
#include <vector>

#include "core/tensor.h"
#include "reference/arithmetic.h"
#include "reference/attention/head.h"

namespace attncheck::reference {

struct State {
  Tensor out;  // [T,H,Dv]
  Tensor lse;  // [T,H]

  // All rows empty: out = 0 and lse = -inf.
  static State empty(int64_t tokens, int64_t heads, int64_t head_dim_v);
  Tensors named() const { return {{"out", out}, {"lse", lse}}; }

  // By row, which is token * H + head.
  double* out_row(int64_t row) const { return reinterpret_cast<double*>(out.data) + row * out.shape[2]; }
  double& lse_row(int64_t row) const { return reinterpret_cast<double*>(lse.data)[row]; }
};

// How far below and above its exact value the declared arithmetic can take an element, before it is rounded.
// The two differ only where the range of the values is what limits them.
struct ElementBound {
  double below = 0;
  double above = 0;

  double toward(double error) const { return error < 0 ? below : above; }
};

enum class ErrorSource : uint8_t {
  logits,
  weights,
  values,
  additions,
  narrow_additions,
  value_accumulator,
  partials,
  states
};

struct RowBound {
  std::vector<ElementBound> out;  // of the channels that were asked for
  double lse = 0;
  int64_t keys = 0;
  ErrorSource largest = ErrorSource::weights;  // in the first of those channels
};

// A bound costs the same for the LSE alone as for the LSE and this many channels.
inline constexpr int64_t kChannelsForFree = 7;

struct Expectation {
  State exact;
  State least;       // a cheap allowance, never above the bound: what is within it needs no second look
  int64_t rows = 0;  // the leading rows that are judged; the rest are padding
  std::vector<int64_t> requests;  // of each row
  const char* unit = "";          // what those count
  DenseAxes axes;
  std::vector<uint8_t> hidden;  // of each row: it has keys, but each has a hiding bias
  std::function<RowBound(int64_t row, std::span<const int64_t> channels)> bound;  // costly; safe in threads
};

State attend(const Problem& problem);
Expectation expect(const Problem& problem, const Arithmetic& arithmetic);

// Takes the LSE and its bound from `source`.
void replace_lse(Expectation& expectation, const Expectation& source);

}  // namespace attncheck::reference
