#include "core/cache/kv_indices.h"

#include "core/indices.h"
#include "core/speculative/tree_limits.h"

namespace attncheck {
namespace {

RequestTable read_table(const Arguments& in) {
  RequestTable t;
  t.req_to_token = in.tensor("req_to_token", kIndexTypes, {{"rows"}, {"context"}});
  t.seq_lens = in.tensor("seq_lens", kIndexTypes, {{"B"}});
  t.req_pool_indices = in.tensor("req_pool_indices", kIndexTypes, {{"B", t.batch()}});
  expect_size("the number of requests", t.batch(), 0, limits::kRequests);
  expect_size("the number of rows of req_to_token", t.req_to_token.shape[0], 0, INT32_MAX);
  expect_size("the width of req_to_token", t.context(), 0, limits::kPosition);
  return t;
}

int64_t checked_total(int64_t slots) {
  if (slots > INT32_MAX) reject("kv_indices would list {} slots, but kv_indptr counts in int32", slots);
  return slots;
}

// Request b reads `count` entries of its row, from column `first`.
void check_slots(const RequestTable& t, int64_t b, int64_t first, int64_t count) {
  if (count == 0) return;
  const int64_t row =
      checked_entry(t.req_pool_indices, "a row of req_to_token", 0, t.req_to_token.shape[0] - 1, b);
  if (first + count > t.context()) {
    reject("request {} needs columns {} to {} of req_to_token, which has {}; seq_lens[{}] is {}", b, first,
           first + count - 1, count_of(t.context(), "column"), b, t.seq_lens.integer(b));
  }
  for (int64_t column = first; column < first + count; ++column)
    checked_entry(t.req_to_token, "a slot", 0, INT32_MAX, row, column);
}

}  // namespace

KvIndicesArgs KvIndicesArgs::read(const Tensors& inputs, const Params& params) {
  const Arguments in(inputs, params, {"req_to_token", "req_pool_indices", "seq_lens", "starts"}, {});
  const RequestTable table = read_table(in);
  return {table, in.optional_tensor("starts", kIndexTypes, {{"B", table.batch()}})};
}

void KvIndicesArgs::check_values() const {
  outputs();  // bounds the loops below
  for (int64_t b = 0; b < batch(); ++b) {
    const int64_t start = starts ? checked_entry(*starts, "a column of req_to_token", 0, context(), b) : 0;
    check_slots(*this, b, start, seq_lens.integer(b));
  }
}

std::vector<Output> KvIndicesArgs::outputs() const {
  return {{"kv_indices", DType::i32, {checked_total(total_length(seq_lens))}},
          {"kv_indptr", DType::i32, {batch() + 1}}};
}

DraftKvIndicesArgs DraftKvIndicesArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"req_to_token", "req_pool_indices", "seq_lens"},
               {"steps", "topk", "page_size"});
  return {read_table(in), required_size(in, "steps", 1, limits::kTreeSteps),
          required_size(in, "topk", 1, limits::kTreeBranches),
          required_size(in, "page_size", 1, limits::kTokens)};
}

void DraftKvIndicesArgs::check_values() const {
  outputs();  // bounds the loops below
  for (int64_t b = 0; b < batch(); ++b) {
    const int64_t length = seq_lens.integer(b);
    check_slots(*this, b, 0, length);
    for (int64_t k = 0; k < topk; ++k)
      check_slots(*this, b, length + k * branch_spacing(length, steps, page_size), steps);
  }
}

std::vector<Output> DraftKvIndicesArgs::outputs() const {
  const Shape lists{steps, checked_total(topk * (total_length(seq_lens) + batch() * steps))};
  checked_bytes(DType::i32, lists);
  return {{"kv_indices", DType::i32, lists}, {"kv_indptr", DType::i32, {steps, batch() * topk + 1}}};
}

}  // namespace attncheck
