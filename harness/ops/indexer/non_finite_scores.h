// `topk` and `indexer` on values that are not finite. ops/non_finite.h says what each function does.
#pragma once

#include "core/indexer/indexer.h"
#include "core/indexer/topk.h"
#include "harness/ops/non_finite.h"

namespace attncheck {

// Only NaN spoils a row. Infinite scores have an order, and are judged in full.
struct NonFiniteTopk {
  static void spoil(const TopkArgs& a, KeyedRandom random);
  static std::vector<int64_t> rows(const TopkArgs& a);
  static void make_finite(const TopkArgs& a, int64_t row);
  static Verdict judge_range(const TopkArgs& a, int64_t row, const Tensors& actual);
  static bool excuse(const TopkArgs& a, const std::vector<int64_t>& rows, Case& finite,
                     const Tensors& actual);
};

// A row is a request, since its later queries score the keys of its earlier ones.
struct NonFiniteIndexer {
  static void spoil(const IndexerArgs& a, KeyedRandom random);
  static std::vector<int64_t> rows(const IndexerArgs& a);
  static void make_finite(const IndexerArgs& a, int64_t row);
  static Verdict judge_range(const IndexerArgs& a, int64_t row, const Tensors& actual);
  static bool excuse(const IndexerArgs& a, const std::vector<int64_t>& rows, Case& finite,
                     const Tensors& actual);
};

}  // namespace attncheck
