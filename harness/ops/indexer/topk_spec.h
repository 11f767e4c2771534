// A case of `topk` before it has tensors.
#pragma once

#include "core/indexer/topk.h"
#include "core/keyed_random.h"
#include "harness/generate/placement_spec.h"
#include "harness/generate/requests.h"

namespace attncheck {

// The largest buffer of candidates that a shipped radix select has had.
inline constexpr int64_t kLongRow = 16384;

enum class Transform : uint8_t { none, offsets, page_table };
enum class Scores : uint8_t { normal, clustered, ties, zeros, extreme, sorted };

struct TopkSpec {
  enum class Theme : uint8_t { any, crowded_bin, crowded_batch, many_ties, longest_row };

  uint64_t seed = 0;
  int64_t k = 1;
  int64_t expand = 1;
  bool short_windows = false;
  DType dtype = DType::f32;
  Requests rows;  // `keys` is a row's length
  int64_t spare_columns = 0;
  bool starts = false;
  bool infinite_scores = false;
  Transform transform = Transform::none;
  Scores family = Scores::normal;
  DType index_dtype = DType::i32;
  PlacementSpec placement;

  bool operator==(const TopkSpec&) const = default;

  static SettingRows<TopkSpec, TopkArgs> settings();
  static TopkSpec draw(Draw& d, const DrawContext& context);
  std::vector<TopkSpec> shrinks() const;
  Case build(const Contract& contract) const;

 private:
  void draw_rows(Draw& d, const DrawContext& context, Theme theme);
  void draw_values(Draw& d, const DrawContext& context, Theme theme);
  KeyedRandom random_of(const RequestSpec& row) const;
  int64_t start_of(const RequestSpec& row) const;
  int64_t position_of(const RequestSpec& row) const;
  double score(int64_t style, double share, double along, KeyedRandom n) const;
  std::vector<double> scores_of(const RequestSpec& row) const;
  void add_page_table(Tensors& inputs, const Contract& contract) const;
};

}  // namespace attncheck
