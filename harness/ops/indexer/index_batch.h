// What the cases of `index_logits` and `indexer` share: their requests, and the pages that hold their keys.
#pragma once

#include <span>

#include "core/indexer/index_logits.h"
#include "core/keyed_random.h"
#include "harness/generate/placement_spec.h"
#include "harness/generate/requests.h"

namespace attncheck {

inline constexpr int64_t kLongIndexContext = 4096;

// The requests of a case, which a ragged one lacks, and the rows that its queries have in all.
struct IndexBatchArgs {
  std::optional<PagedRequests> paged;
  int64_t tokens = 0;

  Requests requests() const;

  // The start of a paged case's description. `cache_width` is the length of the cache's last axis.
  CaseInfo describe(int64_t cache_width, const Contract& contract) const;
};

struct IndexBatch {
  // What to propose. The contract and --set override it.
  struct Sizes {
    int64_t pairs = 0;              // of a query and a key, in all
    int64_t tokens = 0;             // in all
    int64_t edge = 0;               // a length to cluster at, besides those of pages and tiles
    int64_t most_keys = INT64_MAX;  // of a request
    int64_t long_keys = 0;          // of one request, or 0
    int64_t least_queries = 1;      // of one request, whatever the cost
    bool paged = true;
    int64_t page_unit = 1;  // the page size should be a multiple of it
    int64_t ratio = 1;
  };

  Requests requests;
  int64_t page_size = 1;
  int64_t padding = 0;  // rows past the last request
  int64_t spare = 0;    // unused pages, and columns of the table
  int64_t ratio = 1;    // tokens to a key. A request's `keys` counts tokens
  bool shared_pages = false;
  DType index_dtype = DType::i32;

  bool operator==(const IndexBatch&) const = default;

  static SettingRows<IndexBatch, IndexBatchArgs> settings();

  // By index, so that any 50 cases in a row hold five long contexts and one of 256k.
  static int64_t propose_long_keys(Draw& draw, const DrawContext& context);
  static IndexBatch draw(Draw& draw, const DrawContext& context, Sizes sizes);
  std::vector<IndexBatch> shrinks() const;

  int64_t tokens() const;  // with the padding
  int64_t longest() const { return most_keys(requests); }

  // Adds cu_seqlens_q, seq_lens and a shuffled block_table.
  PagedRequests add_tables(Tensors& inputs, KeyedRandom random, Poison poison) const;
};

// A cache whose codes and scales are all poison.
IndexCache unused_cache(const Paging& paging, int64_t head_dim, DType format, Poison poison,
                        IndexForm form = IndexForm::rows);

// The bytes that stand for poison in MXFP4, where only a scale can be NaN.
inline constexpr uint8_t kUnusedFp4Codes = 0x75;
uint8_t unused_e8m0(Poison poison);

// Without scales, the key's numbers are multiplied by `scale`.
void store_key(const KeyPages& keys, Slot slot, std::span<double> codes, double scale);

}  // namespace attncheck
