// `slot_mapping`, which sends token i to a slot of a paged cache, or nowhere if its entry is negative or is
// the reserved slot.
#pragma once

#include "core/arguments.h"

namespace attncheck {

struct SlotMapping {
  Tensor slots;           // [≤T]
  int64_t reserved = -1;  // the parameter `reserved_slot`

  struct Store {
    int64_t token;
    int64_t slot;  // page * P + offset
  };

  static SlotMapping read(Arguments& in, const Params& params, int64_t tokens);

  // The pages up to and including the reserved slot's.
  int64_t pages_to_reserved(int64_t page_size) const { return reserved < 0 ? 0 : reserved / page_size + 1; }

  // The rest read elements.
  bool is_stored(int64_t token) const;
  std::vector<Store> stores() const;

  // Rejects a slot that repeats, or lies past the pages on the first axis of `cache`.
  void check(const Tensor& cache, int64_t page_size) const;

  // Rejects NaN and infinity in the tokens of `rows` [T,...] that are stored.
  void check_finite(const Tensor& rows) const;
};

}  // namespace attncheck
