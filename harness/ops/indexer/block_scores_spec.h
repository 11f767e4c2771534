// The generated cases of `block_scores`.
#pragma once

#include "core/indexer/block_scores.h"
#include "harness/ops/indexer/index_batch.h"

namespace attncheck {

inline IndexBatchArgs index_batch_of(const BlockScoresArgs& a) { return {a.requests, a.tokens()}; }

struct BlockScoresSpec {
  enum class Family : uint8_t {
    normal,
    edges,     // the keys at the ends of blocks and pages, and the newest ones, are large
    negative,  // every score is, so a maximum that takes in a zero is wrong
    wide,      // magnitudes over 20 binades, and some rows of zeros
  };

  uint64_t seed = 0;
  IndexBatch batch;
  DType dtype = DType::bf16;
  int64_t heads = 1;
  int64_t head_dim = 32;
  int64_t block = 1;
  double scale = 1;
  int64_t first_blocks = 0;
  int64_t local_blocks = 0;
  Family family = Family::normal;
  PlacementSpec placement;

  bool operator==(const BlockScoresSpec&) const = default;

  static SettingRows<BlockScoresSpec, BlockScoresArgs> settings();
  static BlockScoresSpec draw(Draw& d, const DrawContext& context);
  std::vector<BlockScoresSpec> shrinks() const;
  Case build(const Contract& contract) const;

 private:
  void fill(const Tensor& tensor, std::byte* row, double size, double mean, KeyedRandom random) const;
  bool is_at_an_edge(const RequestSpec& request, int64_t key) const;
};

}  // namespace attncheck
