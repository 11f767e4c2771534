#include "reference/speculative/commit.h"

#include <set>

#include "reference/exact.h"

namespace attncheck::reference {

Tensors commit(const CommitArgs& a) {
  Tensors out = blank_outputs(a.outputs());
  std::set<int64_t> stops;
  for (int64_t i = 0; a.stop_tokens && i < a.stop_tokens->shape[0]; ++i)
    stops.insert(a.stop_tokens->integer(i));
  const int64_t n = a.nodes();
  for (int64_t b = 0; b < a.batch(); ++b) {
    std::set<int64_t> emitting;
    int64_t m = 0;
    bool finished = false;
    for (; !finished && m <= a.steps() && a.accept_index.integer(b, m) >= 0; ++m) {
      const int64_t node = a.accept_index.integer(b, m);
      const int64_t token = a.predict.integer(node);
      emitting.insert(node);
      put(out["tokens"], token, b, m);
      put(out["source_slots"], a.cache_loc.integer(node), b, m);
      put(out["kept_slots"], a.cache_loc.integer(a.page_size == 1 ? node : b * n + m), b, m);
      finished = stops.contains(token) || (a.tokens_left && m + 1 == a.tokens_left->integer(b));
    }
    const int64_t length = a.seq_lens.integer(b);
    put(out["accept_length"], m - 1, b);
    put(out["finished"], finished, b);
    put(out["new_seq_lens"], length + m, b);
    for (int64_t i = 0; i < n; ++i) {
      const bool released =
          a.page_size == 1 ? !emitting.contains(b * n + i) : length + i >= round_up(length + m, a.page_size);
      put(out["free_mask"], released, b, i);
    }
  }
  return out;
}

Tensors move_kv(const MoveKvArgs& a) {
  const Tensor after = a.cache.clone();
  for (int64_t b = 0; b < a.source_slots.shape[0]; ++b) {
    for (int64_t i = 0; i < a.source_slots.shape[1]; ++i) {
      if (a.source_slots.integer(b, i) < 0) continue;
      after.select(0, a.kept_slots.integer(b, i)).copy_from(a.cache.select(0, a.source_slots.integer(b, i)));
    }
  }
  return {{"cache", after}};
}

}  // namespace attncheck::reference
