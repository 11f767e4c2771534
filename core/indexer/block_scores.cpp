#include "core/indexer/block_scores.h"

#include "core/indices.h"

namespace attncheck {

BlockScoresArgs BlockScoresArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"q", "k_cache", "cu_seqlens_q", "block_table", "seq_lens"},
               {"block", "scale", "first_blocks", "local_blocks"});
  BlockScoresArgs a;
  a.q = in.tensor("q", kOutputTypes, {{"T"}, {"Hk"}, {"d"}});
  expect_size("the number of tokens", a.tokens(), 0, limits::kTokens);
  expect_size("the number of heads", a.heads(), 1, limits::kHeads);
  expect_size("the head size", a.head_dim(), 1, limits::kHeadDim);
  a.k_cache = in.tensor("k_cache", {a.q.dtype}, {{"pages"}, {"P"}, {"d", a.head_dim()}});
  a.requests = PagedRequests::read(in, a.k_cache.shape[0], a.k_cache.shape[1]);
  a.block = required_size(in, "block", 1, limits::kTokens);
  a.scale = in.real("scale", 1);
  a.first_blocks = in.integer("first_blocks", 0, 0);
  a.local_blocks = in.integer("local_blocks", 0, 0);
  a.params = in.filled();
  return a;
}

void BlockScoresArgs::check_values() const {
  const Paging& paging = requests.paging;
  expect_offsets(requests.cu_seqlens_q, tokens(), "q");
  paging.check_values("k_cache");
  for (int64_t b = 0; b < paging.batch; ++b) {
    for (int64_t j = 0; requests.queries(b) > 0 && j < paging.keys(b); ++j) {
      const int64_t i = k_cache.first_non_finite(key(b, j));
      if (i < 0) continue;
      const auto [page, offset] = paging.locate(b, j);
      reject_non_finite("k_cache", {page, offset, i}, k_cache.real(page, offset, i));
    }
  }
  const std::vector<KeyWindow> all = windows();
  for (int64_t t = 0; t < tokens(); ++t) {
    for (int64_t h = 0; all[t].end > 0 && h < heads(); ++h) {
      const int64_t i = q.first_non_finite(q.at(t, h));
      if (i >= 0) reject_non_finite("q", {t, h, i}, q.real(t, h, i));
    }
  }
}

}  // namespace attncheck
