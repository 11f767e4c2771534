#include "core/attention/seen_keys.h"

#include <algorithm>

#include "core/parallel.h"

namespace attncheck {
namespace {

// Runs of keys that hold all that the request's queries see.
std::vector<KeyRange> candidate_keys(const Request& request) {
  if (request.queries == 0) return {};
  if (!request.chosen) return {{request.range(0).begin, request.keys}};
  std::vector<KeyRange> runs;
  for (int64_t list = 0; list < request.args->chosen->shape[1]; ++list) {
    const std::vector<KeyRange> more = request.keys_of(request.chosen->of_any_query(list), {0, request.keys});
    runs.insert(runs.end(), more.begin(), more.end());
  }
  return runs;
}

// The quick way through most of a cache, on all threads. Gives the page size for each page that a request
// fills and that is finite throughout, and 0 for the others.
std::vector<int32_t> scan_full_pages(const AttentionArgs& a, const Tensor& cache,
                                     const std::vector<Request>& requests) {
  constexpr int64_t kTaskBytes = 4 << 20;
  const int64_t pages = a.paging.pages;
  std::vector<int32_t> slots(pages, 0);
  if (pages == 0) return slots;
  Tensor run = cache.select(0, 0);
  // Whatever the order of its axes, a page then lies within one run of its own size.
  if (run.span() != run.numel() || std::ranges::min(run.strides) < 0) return slots;
  run.shape = {run.numel()};
  run.strides = {1};
  const auto page_size = static_cast<int32_t>(a.paging.page_size);
  for (const Request& request : requests) {
    for (const auto [begin, end] : candidate_keys(request)) {
      for (int64_t index = begin / page_size; index < end / page_size; ++index)
        slots[a.paging.page(request.index, index)] = page_size;
    }
  }
  const int64_t per_task = ceil_div(kTaskBytes, run.bytes());
  parallel_for(ceil_div(pages, per_task), [&](int64_t task) {
    for (int64_t page = task * per_task; page < std::min(pages, (task + 1) * per_task); ++page) {
      if (slots[page] > 0 && run.first_non_finite(cache.at(page)) >= 0) slots[page] = 0;
    }
  });
  return slots;
}

// As the caller indexes the tensor. A simple cache is known here only by its view [pages,P,Hk,width].
Shape given_index(const AttentionArgs& a, const KvTensor& cache, Slot slot, int64_t head, int64_t column) {
  Shape index = cache.index_in_given(slot, head, column);
  if (a.caches) return index;
  if (a.paging.form == KeyForm::ragged) {
    index.erase(index.begin() + 1);
  } else if (a.headless) {
    index.erase(index.begin() + 2);
  } else if (a.heads_first) {
    std::swap(index[1], index[2]);
  }
  return index;
}

// A clean page is scanned once, however often it is shared.
void check_cache(const AttentionArgs& a, const KvTensor& cache, const std::vector<Request>& requests) {
  if (!is_real(cache.given.dtype)) return;
  const int64_t page_size = a.paging.page_size;
  std::vector<int32_t> clean_slots =
      scan_full_pages(a, cache.given, requests);  // of each page, from its start
  const auto check_slot = [&](const Request& request, int64_t key, Slot slot) {
    bool is_clean = true;
    for (int64_t head = 0; head < a.kv_heads(); ++head) {
      const int64_t column = cache.first_non_finite(slot, head);
      if (column < 0) continue;
      is_clean = false;
      if (request.is_seen(key, head)) {
        reject_non_finite(cache.given.name, given_index(a, cache, slot, head, column),
                          cache.given.read_real(cache.at(slot, head, column)));
      }
      if (a.heads_see_alike()) break;
    }
    return is_clean;
  };
  for (const Request& request : requests) {
    for (const KeyRange run : candidate_keys(request)) {
      for (int64_t index = run.begin / page_size; index * page_size < run.end; ++index) {
        const int64_t page = a.paging.page(request.index, index);
        int32_t& clean = clean_slots[page];
        const int64_t first = request.chosen ? run.begin - index * page_size : 0;
        const int64_t end = std::min(page_size, run.end - index * page_size);
        for (int64_t offset = std::max<int64_t>(clean, first); offset < end; ++offset) {
          if (check_slot(request, index * page_size + offset, {page, offset}) && offset == clean) ++clean;
        }
      }
    }
  }
}

}  // namespace

void expect_finite_keys(const AttentionArgs& args, const std::vector<Request>& requests) {
  const auto check = [&](const KvCache& cache) {
    check_cache(args, cache.codes, requests);
    if (cache.scales) check_cache(args, *cache.scales, requests);
  };
  check(args.key_cache());
  const bool inside_keys = !args.caches && args.v.data == args.k.data && args.v.strides == args.k.strides &&
                           args.v.shape[3] <= args.k.shape[3];  // as in MLA
  if (!inside_keys) check(args.value_cache());
}

}  // namespace attncheck
