#include "core/attention/dcp_attention.h"

#include <algorithm>
#include <set>

#include "core/attention/request.h"
#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

void check_token(const DcpArgs& a, const KeyPlace& place) {
  const int64_t rank = place.k - a.k_shards.data();
  const auto [page, offset] = place.slot;
  for (const Tensor* shard : {place.k, place.v}) {
    for (int64_t head = 0; head < shard->shape[2]; ++head) {
      const int64_t channel = shard->first_non_finite(shard->at(page, offset, head));
      if (channel >= 0) {
        reject_non_finite(shard->name, {rank, page, offset, head, channel},
                          shard->real(page, offset, head, channel));
      }
    }
  }
}

// Finds NaN or infinity in a context token that some query sees. Whole pages are scanned once, however often
// they are shared.
void check_context(const DcpArgs& a) {
  const AttentionArgs whole = a.whole();
  const int64_t span = a.context.page_size;
  std::set<int64_t> clean_pages;
  for (const Request& request : requests_of(whole)) {
    const int64_t end = request.keys - request.queries;
    for (int64_t t = request.queries == 0 ? end : request.range(0).begin; t < end;) {
      const int64_t past = std::min(end, (t / span + 1) * span);
      if (past - t == span && !clean_pages.insert(a.context.page(request.index, t / span)).second) t = past;
      for (; t < past; ++t) check_token(a, a.locate(request.index, t));
    }
  }
}

}  // namespace

DcpArgs DcpArgs::read(const Tensors& inputs, const Params& params) {
  const Names names{"interleave", "scale", "window_left", "softcap", "out_dtype"};
  Arguments in(inputs, params, kDcpInputs, names);
  DcpArgs a;
  a.interleave = in.integer("interleave", 1, 1);
  const int64_t tokens = in.tensor("q", kInputTypes, {{"T"}, {"H"}, {"D"}}).shape[0];
  in.tensor("k", kInputTypes, {{"T", tokens}, {"Hk"}, {"D"}});
  Tensors ragged = inputs;
  for (const char* name : {"k_cache", "v_cache", "block_table", "context_lens"}) ragged.erase(name);
  ragged["cu_seqlens_k"] = in.tensor("cu_seqlens_q", kIndexTypes, {{"B+1"}});
  a.fresh = AttentionArgs::read_causal(ragged, params, in.filled(), names);
  a.fresh.paging.offsets = a.fresh.cu_seqlens_q;

  const Axis heads{"Hk", a.fresh.kv_heads()};
  const Tensor k =
      in.tensor("k_cache", {a.fresh.k.dtype}, {{"N"}, {"pages"}, {"P"}, heads, {"D", a.fresh.head_dim()}});
  const auto [ranks, pages, page_size] = std::tuple(k.shape[0], k.shape[1], k.shape[2]);
  const Tensor v =
      in.tensor("v_cache", {k.dtype},
                {{"N", ranks}, {"pages", pages}, {"P", page_size}, heads, {"Dv", a.fresh.head_dim_v()}});
  expect_size("the number of ranks", ranks, 1, kMostRanks);
  expect_size("the page size", page_size, 1, limits::kTokens);
  expect_size("the number of pages", pages, 0, INT32_MAX);
  if (page_size % a.interleave != 0)
    reject("interleave is {}, but must divide the page size, {}", a.interleave, page_size);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    a.k_shards.push_back(k.select(0, rank));
    a.v_shards.push_back(v.select(0, rank));
  }
  const Axis batch{"B", a.fresh.batch()};
  a.context = {.form = KeyForm::block_table,
               .batch = batch.size,
               .pages = pages,
               .page_size = ranks * page_size,
               .table = in.tensor("block_table", kIndexTypes, {batch, {"W"}}),
               .lengths = in.tensor("context_lens", kIndexTypes, {batch})};
  return a;
}

void DcpArgs::check_values() const {
  fresh.check_values();
  context.check_values("k_cache");
  const AttentionArgs all = whole();
  for (int64_t b = 0; b < all.batch(); ++b)
    expect_size(fmt::format("the number of keys in request {}", b), all.paging.keys(b), 0, limits::kTokens);
  check_context(*this);
}

std::vector<Output> DcpArgs::outputs() const {
  std::vector<Output> all = fresh.outputs();
  all.push_back({"local_lens", DType::i32, {ranks(), fresh.batch()}});
  return all;
}

AttentionArgs DcpArgs::whole() const {
  std::vector<int64_t> lengths(fresh.batch());
  for (int64_t b = 0; b < fresh.batch(); ++b) lengths[b] = context.keys(b) + fresh.paging.keys(b);
  AttentionArgs all = fresh;
  all.paging = {
      .form = KeyForm::block_table, .batch = fresh.batch(), .lengths = Tensor::of(DType::i64, lengths)};
  return all;
}

KeyPlace DcpArgs::locate(int64_t request, int64_t key) const {
  const int64_t cached = context.keys(request);
  if (key >= cached) return {&fresh.k, &fresh.v, fresh.paging.locate(request, key - cached), ranks()};
  const int64_t rank = key / interleave % ranks();
  const int64_t local = key / (ranks() * interleave) * interleave + key % interleave;
  return {&k_shards[rank],
          &v_shards[rank],
          {context.page(request, local / page_size()), local % page_size()},
          rank};
}

}  // namespace attncheck
