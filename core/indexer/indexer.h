// The arguments of `indexer`; docs/operations/indexer.md defines it.
#pragma once

#include "core/indexer/index_logits.h"
#include "core/indexer/index_project.h"

namespace attncheck {

enum class IndexerForm : uint8_t { paged, ragged, zigzag, round_robin, unquantized };
inline const Names kIndexerFormNames{"paged", "ragged", "zigzag", "round_robin", "unquantized"};

constexpr bool has_ranks(IndexerForm form) {
  return form == IndexerForm::zigzag || form == IndexerForm::round_robin;
}

struct IndexerArgs {
  static constexpr int64_t kMostRanks = 1024;
  static inline const Names kIntermediates{"q_codes", "q_scales", "weights", "logits"};

  IndexProjectArgs project;
  SlotMapping mapping;
  Tensor cache;  // an IndexCache's bytes, or bf16 [pages,P,d]
  PagedRequests requests;
  BlockScaling scaling;
  IndexerForm form = IndexerForm::paged;
  int64_t k = 1;
  int64_t chunk_rows = 0;
  int64_t ranks = 1;
  Params params;  // with defaults filled in

  static IndexerArgs read(const Tensors& inputs, const Params& params);
  void check_values() const;
  std::vector<Output> outputs() const;

  int64_t tokens() const { return project.tokens(); }
  int64_t page_size() const { return requests.paging.page_size; }
  bool is_quantized() const { return form != IndexerForm::unquantized; }
  DType code_type() const { return is_quantized() ? scaling.format : DType::bf16; }

  // The keys in `cache`, or in an output of its shape.
  KeyPages keys_in(const Tensor& some_cache) const;

  // These read elements.
  std::vector<KeyWindow> windows() const { return requests.windows(tokens()); }
  bool is_keys_only() const;  // no query sees more than k keys, so nothing is scored

  // The tokens that are neither stored nor scored. Their rows of the projection's inputs may hold anything.
  std::vector<int64_t> unused_tokens() const;
  IndexProjectArgs used_projection() const;  // with zeros in those rows
};

// The engines' rule for scoring `tokens` rows against `keys` keys a chunk at a time: the rows of a chunk, or
// 0 if the logits are made at once.
int64_t engine_chunk_rows(int64_t tokens, int64_t keys, int64_t free_bytes, int64_t total_bytes);

}  // namespace attncheck
