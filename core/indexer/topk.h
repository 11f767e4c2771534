// The arguments of `topk`; docs/operations/indexer.md defines it.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "core/arguments.h"

namespace attncheck {

// Reads the parameter `k`, which has no default.
int64_t read_k(Arguments& arguments);

// Some tokens of a row, from `begin` up to `end`.
struct TokenRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

struct TopkArgs {
  static constexpr int64_t kMostExpansion = 1024;

  Tensor logits;                       // [T,N]
  Tensor lengths;                      // [T]
  std::optional<Tensor> starts;        // [T]
  std::optional<Tensor> offsets;       // [T]
  std::optional<Tensor> page_table;    // [B,context]
  std::optional<Tensor> cu_seqlens_q;  // [B+1], with page_table
  int64_t k = 1;
  Params params;
  int64_t expand = 1;               // tokens to a place
  std::optional<Tensor> positions;  // [T]

  static TopkArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const { return {{"indices", DType::i32, {tokens(), width()}}}; }

  int64_t tokens() const { return logits.shape[0]; }
  int64_t width() const { return k * expand + expand - 1; }

  // These read elements.
  int64_t start(int64_t row) const { return starts ? starts->integer(row) : 0; }
  int64_t chosen(int64_t row) const { return std::min(k, lengths.integer(row)); }
  TokenRange open_group(int64_t row) const;  // the tokens that do not yet make up a place
  std::vector<double> window(int64_t row) const;
  bool is_finite(int64_t row) const;      // in all of that window
  int64_t request_of(int64_t row) const;  // B for a row past the last request
};

}  // namespace attncheck
