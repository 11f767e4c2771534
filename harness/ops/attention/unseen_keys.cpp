#include "harness/ops/attention/unseen_keys.h"

#include <algorithm>
#include <cmath>

#include "harness/types/placement.h"

namespace attncheck {
namespace {

bool is_poison(DType dtype, const std::vector<double>& numbers) {
  const double huge = poison_value(dtype, Poison::huge);
  return !std::ranges::all_of(numbers, [](double x) { return std::isfinite(x); }) ||
         (!numbers.empty() && std::ranges::all_of(numbers, [&](double x) { return x == huge; }));
}

// One head of a stored key or value. `cache` is null if `view` is all there is to it.
struct StoredRow {
  const Tensor* view;
  const KvCache* cache;
  Slot slot;
  int64_t head;

  bool holds_poison() const {
    if (cache == nullptr) return is_poisoned_row(*view, view->at(slot.page, slot.offset, head));
    if (cache->codes.first_non_finite(slot, head) >= 0) return true;
    const KvTensor& telling = cache->scales ? *cache->scales : cache->codes;
    std::vector<double> numbers(telling.column.size);
    telling.read(slot, head, numbers.data());
    return is_poison(telling.given.dtype, numbers);
  }

  // Views of its codes, and of its scales if it has any.
  std::vector<Tensor> parts() const {
    if (cache == nullptr) return {view->select(0, slot.page).select(0, slot.offset).select(0, head)};
    const auto runs_of = [&](const KvTensor& tensor) {
      const SplitAxis& axis = tensor.column;
      return Tensor{tensor.given.dtype,
                    {axis.size / axis.run, axis.run},
                    {axis.run_stride, axis.stride},
                    tensor.at(slot, head),
                    tensor.given.owner,
                    {}};
    };
    std::vector<Tensor> all{runs_of(cache->codes)};
    if (cache->scales) all.push_back(runs_of(*cache->scales));
    return all;
  }
};

// Gives every code of the row one value, and every scale another.
void fill_row(std::vector<ExcessPoison>& rows, const StoredRow& row, double code, double scale) {
  const std::vector<Tensor> parts = row.parts();
  for (size_t n = 0; n < parts.size(); ++n)
    rows.push_back({parts[n], Tensor::full(parts[n].dtype, parts[n].shape, n == 0 ? code : scale)});
}

// Beside a scale of 8, these are large and yet fit in fp16.
double large_code(DType dtype) {
  constexpr double kTwoSixes = 0x77;  // in e2m1
  return dtype == DType::u8 || dtype == DType::i8 ? kTwoSixes : is_fp8(dtype) ? 224 : 2048;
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
  int64_t first_key = std::max<int64_t>(first_position - window, 0);
  if (request.args->spans) first_key = std::min(first_key, request.range(0).begin);
  return first_key / page_keys * page_keys;
}

bool is_poisoned_row(const Tensor& tensor, const std::byte* row) {
  std::vector<double> numbers(tensor.shape.back());
  tensor.read_row(row, numbers.data());
  return is_poison(tensor.dtype, numbers);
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
  const auto key_at = [&](const KeyPlace& place, int64_t head) {
    return StoredRow{place.k, args.caches ? &args.caches->k : nullptr, place.slot, head};
  };
  std::vector<ExcessPoison> rows;
  for (const Request& request : requests_of(args)) {
    // For each KV head, the first key that it sees, once that is needed.
    std::vector<int64_t> first_seen(args.heads_see_alike() ? 1 : args.kv_heads(), -1);
    for (int64_t j = poisonable_keys(request, page_keys, contract); j < request.keys; ++j) {
      if (args.heads_see_alike() && request.is_seen(j)) continue;
      const KeyPlace place = find_key(request.index, j);
      for (int64_t head = 0; head < place.k->shape[2]; ++head) {
        if (!args.heads_see_alike() && request.is_seen(j, head)) continue;
        if (const StoredRow key = key_at(place, head); key.holds_poison()) {
          int64_t& seen = first_seen[args.heads_see_alike() ? 0 : head];
          while (seen < request.keys && (seen < 0 || !request.is_seen(seen, head))) ++seen;
          if (seen == request.keys) {
            fill_row(rows, key, 0, 1);
          } else {
            const std::vector<Tensor> like = key_at(find_key(request.index, seen), head).parts();
            for (size_t n = 0; n < like.size(); ++n) rows.push_back({key.parts()[n], like[n]});
          }
        }
        const bool is_part_of_key = place.v->data == place.k->data;  // as in MLA
        const StoredRow value{place.v, args.caches ? &args.caches->v : nullptr, place.slot, head};
        if (!is_part_of_key && value.holds_poison()) fill_row(rows, value, large_code(args.v.dtype), 8);
      }
    }
  }
  return rows;
}

}  // namespace attncheck
