#include "harness/ops/attention/unseen_keys.h"

#include <algorithm>
#include <cmath>

#include "harness/types/placement.h"

namespace attncheck {
namespace {

bool holds_poison(const Tensor& cache, Slot slot, int64_t head) {
  return is_poisoned_row(cache, cache.at(slot.page, slot.offset, head));
}

Tensor cache_row(const Tensor& cache, Slot slot, int64_t head) {
  return cache.select(0, slot.page).select(0, slot.offset).select(0, head);
}

}  // namespace

// An engine frees a page once it lies wholly behind the window of every query.
int64_t poisonable_keys(const Request& request, int64_t page_keys, const Contract& contract) {
  if (contract.poisoned_keys == PoisonedKeys::masked) return request.keys;
  const int64_t window = request.args->window_left;
  if (contract.poisoned_keys == PoisonedKeys::none || page_keys == 0 || window < 0 || request.queries == 0)
    return 0;
  int64_t first_position = request.keys - request.queries;
  for (int64_t i = 0; i < request.queries; ++i)
    first_position = std::min(first_position, request.query_position(i));
  return first_position > window ? (first_position - window) / page_keys * page_keys : 0;
}

bool is_poisoned_row(const Tensor& tensor, const std::byte* row) {
  std::vector<double> numbers(tensor.shape.back());
  tensor.read_row(row, numbers.data());
  const double huge = poison_value(tensor.dtype, Poison::huge);
  return !std::ranges::all_of(numbers, [](double x) { return std::isfinite(x); }) ||
         (!numbers.empty() && std::ranges::all_of(numbers, [&](double x) { return x == huge; }));
}

std::vector<ExcessPoison> poisoned_live_keys(const AttentionArgs& args, const Contract& contract) {
  const int64_t page_keys = args.paging.form == KeyForm::ragged ? 0 : args.paging.page_size;
  return poisoned_live_keys(args, contract, page_keys, [&](int64_t request, int64_t key) {
    return KeyPlace{&args.k, &args.v, args.paging.locate(request, key)};
  });
}

std::vector<ExcessPoison> poisoned_live_keys(const AttentionArgs& args, const Contract& contract,
                                             int64_t page_keys, const reference::KeyFinder& find_key) {
  // A key that leaks then has a weight like that of a seen one, and a value that stands out.
  const Tensor large = Tensor::full(args.v.dtype, {args.v.shape.back()}, is_fp8(args.v.dtype) ? 224 : 2048);
  const Tensor zeros = Tensor::zeros(args.k.dtype, {args.k.shape.back()});
  std::vector<ExcessPoison> rows;
  for (const Request& request : requests_of(args)) {
    // For each KV head, the first key that it sees, once that is needed.
    std::vector<int64_t> first_seen(args.heads_see_alike() ? 1 : args.kv_heads(), -1);
    for (int64_t j = poisonable_keys(request, page_keys, contract); j < request.keys; ++j) {
      if (args.heads_see_alike() && request.is_seen(j)) continue;
      const KeyPlace place = find_key(request.index, j);
      for (int64_t head = 0; head < place.k->shape[2]; ++head) {
        if (!args.heads_see_alike() && request.is_seen(j, head)) continue;
        if (holds_poison(*place.k, place.slot, head)) {
          int64_t& seen = first_seen[args.heads_see_alike() ? 0 : head];
          while (seen < request.keys && (seen < 0 || !request.is_seen(seen, head))) ++seen;
          const KeyPlace like = seen < request.keys ? find_key(request.index, seen) : place;
          rows.push_back({cache_row(*place.k, place.slot, head),
                          seen < request.keys ? cache_row(*like.k, like.slot, head) : zeros});
        }
        const bool is_part_of_key = place.v->data == place.k->data;  // as in MLA
        if (!is_part_of_key && holds_poison(*place.v, place.slot, head))
          rows.push_back({cache_row(*place.v, place.slot, head), large});
      }
    }
  }
  return rows;
}

}  // namespace attncheck
