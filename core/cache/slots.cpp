#include "core/cache/slots.h"

#include <unordered_map>

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {

SlotMapping SlotMapping::read(Arguments& in, const Params& params, int64_t tokens) {
  expect_size("the number of tokens", tokens, 0, limits::kTokens);
  const Tensor slots = in.tensor("slot_mapping", kIndexTypes, {{"at most T"}});
  if (slots.shape[0] > tokens) {
    reject("slot_mapping has {}, but the case has only {}", count_of(slots.shape[0], "entry", "entries"),
           count_of(tokens, "token"));
  }
  // It is filled in only if it is given, so that a kernel which never asked for it does not meet it.
  return {slots, params.contains("reserved_slot") ? in.integer("reserved_slot", -1, -1) : -1};
}

bool SlotMapping::is_stored(int64_t token) const {
  return token < slots.shape[0] && slots.integer(token) >= 0 && slots.integer(token) != reserved;
}

std::vector<SlotMapping::Store> SlotMapping::stores() const {
  std::vector<Store> found;
  for (int64_t token = 0; token < slots.shape[0]; ++token) {
    if (is_stored(token)) found.push_back({token, slots.integer(token)});
  }
  return found;
}

void SlotMapping::check(const Tensor& cache, int64_t page_size) const {
  if (reserved >= 0 && reserved / page_size >= cache.shape[0]) {
    reject("parameter 'reserved_slot' is {}, but {} has {}", reserved, cache.name,
           count_of(cache.shape[0] * page_size, "slot"));
  }
  std::unordered_map<int64_t, int64_t> owners;
  for (const auto [token, slot] : stores()) {
    if (slot / page_size >= cache.shape[0]) {
      reject("slot_mapping[{}] is {}, but {} has {} ({} of {})", token, slot, cache.name,
             count_of(cache.shape[0] * page_size, "slot"), count_of(cache.shape[0], "page"), page_size);
    }
    const int64_t owner = owners.emplace(slot, token).first->second;
    if (owner != token)
      reject("slot_mapping[{}] repeats slot {} of slot_mapping[{}], but slots must differ", token, slot,
             owner);
  }
}

void SlotMapping::check_finite(const Tensor& rows) const {
  for (const Store& store : stores()) {
    const Tensor row = rows.select(0, store.token);
    const Tensor flat = row.reshaped({row.numel()});
    const int64_t first = flat.first_non_finite(flat.data);
    if (first >= 0)
      reject_non_finite(rows.name, unravel(store.token * row.numel() + first, rows.shape), flat.real(first));
  }
}

}  // namespace attncheck
