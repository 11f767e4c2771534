// The part of a spec that the cache writes share: which tokens are stored, where, and what the cache held
// before.
#pragma once

#include <span>

#include "core/cache/slots.h"
#include "core/keyed_random.h"
#include "harness/generate/placement_spec.h"
#include "harness/generate/setting_rows.h"

namespace attncheck {

// Where the tokens of a case go.
struct SlotArgs {
  SlotMapping mapping;
  int64_t tokens = 0;
  int64_t page_size = 1;

  bool has_padding() const;
  int64_t extra_rows() const { return tokens - mapping.slots.shape[0]; }

  // The start of a case's description.
  CaseInfo describe(const Names& caches, const Names& rows) const;
};

struct SlotSpec {
  uint64_t seed = 0;
  int64_t tokens = 1;
  int64_t page_size = 1;
  DType index_dtype = DType::i64;
  bool padding = false;        // some slots are negative
  bool extra_rows = false;     // slot_mapping is shorter than the other inputs
  bool scattered = false;      // as in a decode step; otherwise tokens fill one page after another
  int64_t reserved_slot = -1;  // if there is one, some tokens go there

  bool operator==(const SlotSpec&) const = default;

  static SettingRows<SlotSpec, SlotArgs> settings();

  // A token has `width` numbers, and a page a multiple of `page_unit` tokens.
  static SlotSpec draw(Draw& draw, const DrawContext& context, int64_t width, int64_t page_unit = 1);
  std::vector<SlotSpec> shrinks() const;

  int64_t pages() const { return std::max(ceil_div(tokens, page_size) + 2, reserved_slot / page_size + 1); }

  // A case with `params`, slot_mapping, and the parameter reserved_slot if there is one.
  Case start_case(Params params) const;

  // An input [T,...] with poison in the tokens that are not stored. fill(row, token, head) makes the others.
  Tensor rows(DType dtype, const Shape& token_shape, Poison poison,
              const std::function<void(std::span<double>, int64_t, int64_t)>& fill) const;

  // Half the rows of a cache hold other tokens, so that a stray write of poison shows too. So does the
  // whole page of the reserved slot.
  void fill_cache(const Tensor& cache, Poison poison) const;

 private:
  Tensor slot_mapping() const;
  int64_t mapped() const;
  bool is_negative(int64_t token) const;
  bool is_stored(int64_t token) const;
};

}  // namespace attncheck
