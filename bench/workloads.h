// Cases of given sizes, for benchmarks and counts. Values are normal, and pages are shuffled.
#pragma once

#include <vector>

#include "core/cache/packed_entry.h"
#include "core/case_file.h"

namespace attncheck::bench {

struct Request {
  int64_t queries;
  int64_t keys;
};

using Requests = std::vector<Request>;

// The (query, key) pairs that a causal mask leaves.
int64_t causal_pairs(const Requests& requests);

// Causal, through a block table, with bf16 queries.
struct AttentionShape {
  Requests requests;
  int64_t heads = 32;
  int64_t kv_heads = 8;
  int64_t head_dim = 128;
  int64_t page_size = 16;
  DType cache = DType::bf16;
};

struct MlaShape {
  Requests requests;
  int64_t heads = 16;
  int64_t latent_dim = 512;
  int64_t rope_dim = 64;
  int64_t page_size = 64;
  DType cache = DType::bf16;
  int64_t window_left = -1;
};

// One packed cache or two, with bf16 queries. No two tokens list the same slot.
struct SparseShape {
  struct List {
    CacheFormat format;
    int64_t topk;

    PackedEntry entry() const { return {512, format == CacheFormat::v32 ? 64 : 0, format}; }
  };

  int64_t tokens;
  std::vector<List> lists;
  int64_t heads = 16;
  int64_t page_size = 64;

  int64_t head_dim() const { return lists[0].entry().latent_dim + lists[0].entry().rope_dim; }
  int64_t keys() const { return lists[0].topk + (lists.size() > 1 ? lists[1].topk : 0); }  // of a token
};

// In e4m3fn, and paged unless the case says ragged. The last three sizes are for the whole layer alone.
struct IndexShape {
  Requests requests;
  int64_t heads = 64;
  int64_t head_dim = 128;
  int64_t page_size = 64;
  int64_t hidden_dim = 7168;
  int64_t q_latent_dim = 1536;
  int64_t k = 2048;
};

struct TopkShape {
  int64_t rows;
  int64_t length;
  int64_t k = 2048;
  bool clustered = false;  // inside [1, 1.245)
};

Case attention_case(const AttentionShape& shape);
Case mla_decode_case(const MlaShape& shape);
Case sparse_mla_case(const SparseShape& shape);
Case index_logits_case(const IndexShape& shape);
Case ragged_index_logits_case(const IndexShape& shape);
Case indexer_case(const IndexShape& shape);
Case topk_case(const TopkShape& shape);

}  // namespace attncheck::bench
