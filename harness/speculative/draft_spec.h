// The parts that the generators of the acceptance operations share: sizes, draft trees and logits.
#pragma once

#include <vector>

#include "core/speculative/draft_tree.h"
#include "harness/generator.h"
#include "harness/noise.h"
#include "harness/placement_spec.h"

namespace attncheck {

// Often the first or last of the vocabulary, or next to the edge of a mask word, a warp or a tile.
int64_t edge_token(Noise noise, int64_t vocab);

// The settings of all four operations, and then `more`.
Knobs acceptance_knobs(const std::vector<Knobs>& more, const Names& calls = {"once", "twice"});
Traits acceptance_traits(const Tensor& rows, const std::vector<Traits>& more);
std::string acceptance_summary(const Tensor& rows, const std::string& size, const Traits& traits);

// `index_dtype` for each of these that is present.
Traits index_traits(const std::vector<std::optional<Tensor>>& indices);

// A batch of rows over one vocabulary.
struct RowsSpec {
  uint64_t seed = 0;
  int64_t batch = 1;
  int64_t vocab = 1;
  DType index_dtype = DType::i32;
  bool trials = false;  // the kernel draws its own coins, and the batch repeats one request
  PlacementSpec placement;

  bool operator==(const RowsSpec&) const = default;

  // All but the batch. Returns how many rows a request can afford.
  int64_t draw_rows(Draw& d, const GeneratorSettings& settings);
  void draw_batch(Draw& d, const GeneratorSettings& settings, int64_t rows, int64_t most = INT64_MAX);

  template <class Spec>
  void shrink_sizes(Shrinks<Spec>& shrinks) const {
    shrinks.lower(&Spec::batch, 1);
    shrinks.lower_to(&Spec::vocab, {2, 3, 4, 8, 17, 33, 65, 129, 257, 1025, 4097, 32769});
  }

  template <class Spec>
  void shrink_placement(Shrinks<Spec>& shrinks) const {
    shrinks.template set<DType>(&Spec::index_dtype, DType::i32);
    for (const PlacementSpec& simpler : placement.shrinks())
      shrinks.template set<PlacementSpec>(&Spec::placement, simpler);
  }

  Noise request_noise(int64_t request) const { return Noise(seed)[request]; }

  // A tensor that holds what the input `name` is to hold where it is not read.
  Tensor unused(const std::string& name, DType dtype, const Shape& shape, const Contract& contract) const;
};

struct TreeSpec {
  int64_t nodes = 1;
  int64_t steps = 1;
  bool branching = false;
  bool duplicate_siblings = false;
  bool unordered_links = false;
  bool shuffled_index = false;
  bool padding = false;

  bool operator==(const TreeSpec&) const = default;

  static Knobs knobs();
  static Traits traits_of(const DraftTree& tree, int64_t requests);  // by the first so many
  static std::string describe(const DraftTree& tree);

  static TreeSpec draw(Draw& d, int64_t most_nodes, int64_t vocab);
  std::vector<TreeSpec> shrinks() const;

  // Adds the four tables and `steps` to the case, for rows.batch requests.
  DraftTree build(Case& c, const RowsSpec& rows, const Contract& contract) const;
  Tensor retrieve_index(const RowsSpec& rows) const;
};

// The tokens of a node's children.
std::vector<int64_t> drafted_tokens(const DraftTree& tree, int64_t request, int64_t node);

struct LogitsSpec {
  enum class Family : uint8_t { normal, tied, sharp, shifted, banned };

  DType dtype = DType::f32;
  bool bias = false;
  DType bias_dtype = DType::f32;
  bool vocab_mask = false;
  Family family = Family::normal;

  bool operator==(const LogitsSpec&) const = default;

  static Knobs knobs();
  static Traits traits_of(const TargetLogits& target);

  static LogitsSpec draw(Draw& d);
  std::vector<LogitsSpec> shrinks() const;
  Traits traits(const RowsSpec& rows) const;

  // Adds `logits`, `bias` and `vocab_mask` to the case, with every row unused until it is filled.
  TargetLogits build(Case& c, const RowsSpec& rows, int64_t nodes, const Contract& contract) const;
  void fill_row(const TargetLogits& target, int64_t request, int64_t node, Noise noise,
                int64_t favourite) const;
};

}  // namespace attncheck
