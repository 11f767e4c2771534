// `slot_mapping`, which sends token i to a slot of a paged cache, or nowhere if its entry is negative.
#pragma once

#include "core/arguments.h"

namespace attncheck {

struct SlotMapping {
  Tensor slots;  // [≤T]

  struct Store {
    int64_t token;
    int64_t slot;  // page * P + offset
  };

  static SlotMapping read(const Arguments& in, int64_t tokens);

  // The rest read elements.
  std::vector<Store> stores() const;

  // Rejects a slot that repeats, or lies past the pages on the first axis of `cache`.
  void check(const Tensor& cache, int64_t page_size) const;

  // Rejects NaN and infinity in the tokens of `rows` [T,...] that are stored.
  void check_finite(const Tensor& rows) const;
};

}  // namespace attncheck
