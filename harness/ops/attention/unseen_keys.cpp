#include "harness/ops/attention/unseen_keys.h"

#include <algorithm>
#include <cmath>

#include "harness/types/placement.h"

namespace attncheck {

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

std::vector<Tensor> poisoned_live_keys(const AttentionArgs& args, const Contract& contract) {
  const int64_t page_keys = args.paging.form == KeyForm::ragged ? 0 : args.paging.page_size;
  return poisoned_live_keys(args, contract, page_keys, [&](int64_t request, int64_t key) {
    return KeyPlace{&args.k, &args.v, args.paging.locate(request, key)};
  });
}

std::vector<Tensor> poisoned_live_keys(const AttentionArgs& args, const Contract& contract, int64_t page_keys,
                                       const reference::KeyFinder& find_key) {
  std::vector<Tensor> rows;
  for (const Request& request : requests_of(args)) {
    for (int64_t j = poisonable_keys(request, page_keys, contract); j < request.keys; ++j) {
      if (request.is_seen(j)) continue;
      const KeyPlace place = find_key(request.index, j);
      for (const Tensor* cache : {place.k, place.v}) {
        for (int64_t head = 0; head < cache->shape[2]; ++head) {
          if (is_poisoned_row(*cache, cache->at(place.slot.page, place.slot.offset, head)))
            rows.push_back(cache->select(0, place.slot.page).select(0, place.slot.offset).select(0, head));
        }
      }
    }
  }
  return rows;
}

}  // namespace attncheck
