// A case of `indexer` before it has tensors.
#pragma once

#include "core/indexer/indexer.h"
#include "harness/ops/indexer/index_batch.h"
#include "harness/ops/indexer/projection_spec.h"

namespace attncheck {

// What the cache holds before the call.
enum class CachedKeys : uint8_t { normal, needle, clustered, ties };

inline IndexBatchArgs batch_of(const IndexerArgs& a) { return {a.requests, a.tokens()}; }

struct IndexerSpec {
  ProjectionSpec layer;
  IndexBatch batch;
  IndexerForm form = IndexerForm::paged;
  DType format = DType::e4m3fn;
  bool pow2_scale = false;
  int64_t k = 1;
  int64_t chunk_rows = 0;
  int64_t ranks = 1;
  int64_t first_position = 0;  // of each request's first key
  int64_t reserved_slot = -1;  // if there is one, the padding rows go there
  CachedKeys cached_keys = CachedKeys::normal;
  PlacementSpec placement;

  bool operator==(const IndexerSpec&) const = default;

  static SettingRows<IndexerSpec, IndexerArgs> settings();
  static IndexerSpec draw(Draw& d, const DrawContext& context);
  std::vector<IndexerSpec> shrinks() const;
  Case build(const Contract& contract) const;

 private:
  int64_t propose_least_queries(Draw& d, bool costly) const;
  void draw_form(Draw& d);
  void draw_layer(Draw& d, DrawContext context, int64_t long_keys);
  void free_reserved_page(Paging& paging) const;
  void add_tokens(Case& c, const Paging& paging) const;
  void add_cached_keys(const IndexerArgs& a) const;
  void poison_unused_tokens(const IndexerArgs& a, const Contract& contract) const;
};

}  // namespace attncheck
