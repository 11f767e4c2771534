// What the generators of all four acceptance operations share: a batch of rows over one vocabulary.
#pragma once

#include <vector>

#include "core/keyed_random.h"
#include "core/speculative/target_probs.h"
#include "harness/generate/generator.h"
#include "harness/generate/placement_spec.h"

namespace attncheck {

// Often the first or last of the vocabulary, or next to the edge of a mask word, a warp or a tile.
int64_t edge_token(KeyedRandom random, int64_t vocab);

// The settings of all four operations, and then `more`.
Settings acceptance_settings(const std::vector<Settings>& more, const Names& calls = {"once", "twice"});
SettingValues acceptance_traits(const Tensor& rows, const std::vector<SettingValues>& more);
std::string acceptance_summary(const Tensor& rows, const std::string& size,
                               const SettingValues& setting_values);

// `index_dtype` for each of these that is present.
SettingValues index_traits(const std::vector<std::optional<Tensor>>& indices);

struct RowsSpec {
  uint64_t seed = 0;
  int64_t batch = 1;
  int64_t vocab = 1;
  DType index_dtype = DType::i32;
  bool trials = false;  // the kernel draws its own coins, and the batch repeats one request
  PlacementSpec placement;

  bool operator==(const RowsSpec&) const = default;

  // All but the batch. Returns how many rows a request can afford.
  int64_t draw_rows(Draw& d, const DrawContext& context);
  void draw_batch(Draw& d, const DrawContext& context, int64_t rows, int64_t most = INT64_MAX);

  template <class Spec>
  void shrink_sizes(Shrinks<Spec>& shrinks) const {
    if (trials) {  // fewer trials would only hide a bias, so keep them all unless a few show the fault
      shrinks.lower_to(&Spec::batch, {1, 2});
    } else {
      shrinks.lower(&Spec::batch, 1);
    }
    shrinks.lower_to(&Spec::vocab, {2, 3, 4, 8, 17, 33, 65, 129, 257, 1025, 4097, 32769});
  }

  template <class Spec>
  void shrink_placement(Shrinks<Spec>& shrinks) const {
    shrinks.template set<DType>(&Spec::index_dtype, DType::i32);
    for (const PlacementSpec& simpler : placement.shrinks())
      shrinks.template set<PlacementSpec>(&Spec::placement, simpler);
  }

  KeyedRandom request_noise(int64_t request) const { return KeyedRandom(seed)[request]; }

  // A tensor that holds what the input `name` is to hold where it is not read.
  Tensor unused(const std::string& name, DType dtype, const Shape& shape, const Contract& contract) const;
};

}  // namespace attncheck
