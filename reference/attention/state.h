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

// The largest errors that the declared arithmetic can make in one row, before the output is rounded.
struct RowBound {
  std::vector<double> out;
  double lse = 0;
};

struct Expectation {
  State exact;
  State least;       // a cheap allowance, never above the bound: what is within it needs no second look
  int64_t rows = 0;  // the leading rows that are judged; the rest are padding
  std::function<RowBound(int64_t row)> bound;  // costly; safe to call from several threads
};

State attend(const Problem& problem);
Expectation expect(const Problem& problem, const Arithmetic& arithmetic);

// Takes the LSE and its bound from `source`.
void replace_lse(Expectation& expectation, const Expectation& source);

}  // namespace attncheck::reference
