#include "reference/cache/kv_indices.h"

#include "reference/exact.h"

namespace attncheck::reference {
namespace {

// Lists of slots, one after another, and where each ends.
class Lists {
 public:
  Lists(const RequestTable& table, Tensor indptr, Tensor indices)
      : table_(table), indptr_(std::move(indptr)), indices_(std::move(indices)) {
    end_list();
  }

  // R_b[first ... first + count)
  void append(int64_t b, int64_t first, int64_t count) {
    for (int64_t column = first; column < first + count; ++column)
      put(indices_, table_.req_to_token.integer(table_.req_pool_indices.integer(b), column), slots_++);
  }

  void end_list() { put(indptr_, slots_, lists_++); }

 private:
  const RequestTable& table_;
  Tensor indptr_;
  Tensor indices_;
  int64_t lists_ = 0;
  int64_t slots_ = 0;
};

}  // namespace

Tensors kv_indices(const KvIndicesArgs& a) {
  Tensors out = blank_outputs(a.outputs());
  Lists lists(a, out["kv_indptr"], out["kv_indices"]);
  for (int64_t b = 0; b < a.batch(); ++b) {
    lists.append(b, a.starts ? a.starts->integer(b) : 0, a.seq_lens.integer(b));
    lists.end_list();
  }
  return out;
}

Tensors draft_kv_indices(const DraftKvIndicesArgs& a) {
  Tensors out = blank_outputs(a.outputs());
  for (int64_t s = 0; s < a.steps; ++s) {
    Lists lists(a, out["kv_indptr"].select(0, s), out["kv_indices"].select(0, s));
    for (int64_t b = 0; b < a.batch(); ++b) {
      const int64_t length = a.seq_lens.integer(b);
      for (int64_t k = 0; k < a.topk; ++k) {
        lists.append(b, 0, length);
        lists.append(b, length + k * branch_spacing(length, a.steps, a.page_size), s + 1);
        lists.end_list();
      }
    }
  }
  return out;
}

}  // namespace attncheck::reference
