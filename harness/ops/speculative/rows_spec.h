// What the generators of all four acceptance operations share: a batch of rows over one vocabulary.
#pragma once

#include <vector>

#include "core/keyed_random.h"
#include "core/speculative/target_probs.h"
#include "harness/generate/placement_spec.h"
#include "harness/generate/setting_rows.h"

namespace attncheck {

// Often the first or last of the vocabulary, or next to the edge of a mask word, a warp or a tile.
int64_t edge_token(KeyedRandom random, int64_t vocab);

// "3 requests of SIZE; vocabulary 17; f32", of logits or probabilities [B,n,V].
std::string acceptance_summary(const Tensor& rows, const std::string& size);

struct RowsSpec {
  uint64_t seed = 0;
  int64_t batch = 1;
  int64_t vocab = 1;
  DType index_dtype = DType::i32;
  bool trials = false;        // the kernel draws its own coins, and the batch repeats one request
  bool extra_trials = false;  // many rules are right, so fewer counts can be tested
  PlacementSpec placement;

  bool operator==(const RowsSpec&) const = default;

  static SettingRows<RowsSpec, Tensor> settings();  // read from the logits or probabilities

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
    shrinks.set(&RowsSpec::index_dtype, DType::i32);
    shrinks.part(&RowsSpec::placement);
  }

  KeyedRandom request_random(int64_t request) const { return KeyedRandom(seed)[request]; }

  // A tensor that holds what the input `name` is to hold where it is not read.
  Tensor unused(const std::string& name, DType dtype, const Shape& shape, const Contract& contract) const;
};

}  // namespace attncheck
