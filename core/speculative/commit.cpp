#include "core/speculative/commit.h"

#include <unordered_map>

#include "core/copied_rows.h"
#include "core/indices.h"
#include "core/speculative/tree_limits.h"

namespace attncheck {
namespace {

// Rejects the second entry of a tensor that holds some value. Negative entries are passed over.
void expect_distinct(const Tensor& tensor, std::string_view what) {
  const Tensor flat = tensor.reshaped({tensor.numel()});
  std::unordered_map<int64_t, int64_t> seen;
  for (int64_t i = 0; i < flat.numel(); ++i) {
    if (flat.integer(i) < 0) continue;
    const auto [first, is_new] = seen.emplace(flat.integer(i), i);
    if (is_new) continue;
    reject("{0}{1} and {0}{2} are both {3}: a repeated {4}", tensor.name,
           to_string(unravel(first->second, tensor.shape)), to_string(unravel(i, tensor.shape)),
           flat.integer(i), what);
  }
}

void check_path(const CommitArgs& a, int64_t b) {
  bool ended = false;
  for (int64_t i = 0; i <= a.steps(); ++i) {
    const int64_t entry = a.accept_index.integer(b, i);
    if (i > 0 && entry == -1) {
      ended = true;
      continue;
    }
    if (ended) reject("accept_index[{},{}] is {}, but its path has ended with -1", b, i, entry);
    checked_entry(a.accept_index, "a node of its request", b * a.nodes(), (b + 1) * a.nodes() - 1, b, i);
    checked_entry(a.predict, "a token", 0, INT32_MAX, entry);
  }
}

}  // namespace

CommitArgs CommitArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params,
               {"accept_index", "predict", "cache_loc", "seq_lens", "stop_tokens", "tokens_left"},
               {"page_size"});
  CommitArgs a;
  a.page_size = required_size(in, "page_size", 1, limits::kTokens);
  a.seq_lens = in.tensor("seq_lens", kIndexTypes, {{"B"}});
  a.accept_index = in.tensor("accept_index", kIndexTypes, {{"B", a.batch()}, {"S+1"}});
  a.predict = in.tensor("predict", kIndexTypes, {{"B*n"}});
  a.cache_loc = in.tensor("cache_loc", kIndexTypes, {{"B*n", a.predict.shape[0]}});
  a.stop_tokens = in.optional_tensor("stop_tokens", kIndexTypes, {{"stops"}});
  a.tokens_left = in.optional_tensor("tokens_left", kIndexTypes, {{"B", a.batch()}});
  if (a.predict.shape[0] != a.batch() * a.nodes()) {
    reject("predict has {}, which {} cannot share equally", count_of(a.predict.shape[0], "entry", "entries"),
           count_of(a.batch(), "request"));
  }
  expect_size("the number of requests", a.batch(), 0, limits::kRequests);
  expect_size("the number of nodes", a.nodes(), a.batch() == 0 ? 0 : 1, limits::kTreeNodes);
  expect_size("the number of nodes in the batch", a.predict.shape[0], 0, limits::kTokens);
  expect_size("the width of accept_index", a.steps() + 1, 1, limits::kTreeSteps + 1);
  if (a.stop_tokens) expect_size("the number of stop tokens", a.stop_tokens->shape[0], 0, limits::kTokens);
  return a;
}

void CommitArgs::check_values() const {
  total_length(seq_lens);
  for (int64_t b = 0; b < batch(); ++b) {
    check_path(*this, b);
    if (tokens_left) checked_entry(*tokens_left, "a number of tokens", 1, INT32_MAX, b);
  }
  expect_distinct(accept_index, "node");
  for (int64_t i = 0; i < cache_loc.shape[0]; ++i) checked_entry(cache_loc, "a slot", 0, INT32_MAX, i);
  expect_distinct(cache_loc, "slot");
  for (int64_t i = 0; stop_tokens && i < stop_tokens->shape[0]; ++i)
    checked_entry(*stop_tokens, "a token", 0, INT32_MAX, i);
}

std::vector<Output> CommitArgs::outputs() const {
  const Shape& path = accept_index.shape;
  return {{"tokens", DType::i32, path},
          {"accept_length", DType::i32, {batch()}},
          {"finished", DType::u8, {batch()}},
          {"new_seq_lens", DType::i32, {batch()}},
          {"source_slots", DType::i32, path},
          {"kept_slots", DType::i32, path},
          {"free_mask", DType::u8, {batch(), nodes()}}};
}

MoveKvArgs MoveKvArgs::read(const Tensors& inputs, const Params& params) {
  const Arguments in(inputs, params, {"cache", "source_slots", "kept_slots"}, {});
  MoveKvArgs a;
  a.cache = read_copied_rows(in, "cache", "slots");
  a.flat = in.has("source_slots") && inputs.at("source_slots").rank() == 1;
  Axes axes = a.flat ? Axes{{"moves"}} : Axes{{"B"}, {"S+1"}};
  a.source_slots = in.tensor("source_slots", kIndexTypes, axes);
  for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis].size = a.source_slots.shape[axis];
  a.kept_slots = in.tensor("kept_slots", kIndexTypes, axes);
  if (a.flat) {
    a.source_slots = a.source_slots.unsqueezed(0);
    a.kept_slots = a.kept_slots.unsqueezed(0);
  }
  expect_size("the number of lists", a.source_slots.shape[0], 0, limits::kRequests);
  expect_size("the number of moves", a.source_slots.numel(), 0, limits::kTokens);
  return a;
}

void MoveKvArgs::check_values() const {
  const Tensor sources = flat ? source_slots.select(0, 0) : source_slots;
  const Tensor destinations = flat ? kept_slots.select(0, 0) : kept_slots;
  const Tensor from = sources.reshaped({sources.numel()});
  const Tensor to = destinations.reshaped({sources.numel()});
  const auto is_slot = [&](int64_t slot) { return slot >= 0 && slot < cache.shape[0]; };
  for (int64_t i = 0; i < from.numel(); ++i) {
    if (from.integer(i) == -1 ? to.integer(i) == -1 : is_slot(from.integer(i)) && is_slot(to.integer(i)))
      continue;
    reject("source_slots{0} is {1} and kept_slots{0} is {2}, but both must be -1, or among the {3} of cache",
           to_string(unravel(i, sources.shape)), from.integer(i), to.integer(i),
           count_of(cache.shape[0], "slot"));
  }
  expect_distinct(destinations, "destination");
}

}  // namespace attncheck
