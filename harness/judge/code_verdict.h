// Verdicts on codes, on the scales of their blocks, and on the caches that hold them. A kernel's scale
// may come from either formula, and its codes are held to the scale that it wrote.
#pragma once

#include <functional>
#include <span>

#include "core/block_scaling.h"
#include "core/cache/slots.h"
#include "harness/judge/element_verdict.h"
#include "harness/types/contract.h"
#include "harness/types/verdict.h"

namespace attncheck {

// The operation's rule, without its floor if the contract says that there is none.
BlockScaling declared_scaling(const BlockScaling& rule, const Contract& contract);

// A failure's detail starts with "code 5" or "the scale": `located` says of what.
Verdict judge_codes(std::span<const double> x, float scale, DType format, const std::byte* codes,
                    const Contract& contract);
Verdict judge_block(std::span<const double> x, const BlockScaling& rule, const std::byte* codes,
                    const std::byte* scale_bytes, const Contract& contract);

Verdict in_output(const std::string& name, const Shape& index, Verdict failure);  // "q_codes[1,2]: ..."

// "cache, slot 9 (page 2, offset 1), from k[3]"
std::string place_of(std::string_view cache, int64_t page_size, const SlotMapping::Store& store,
                     std::string_view source);

// A cache whose pages lie along axis 0, and how to find a slot in any tensor of its shape.
struct SlottedCache {
  std::string name;
  int64_t page_size = 1;
  std::function<std::vector<Tensor>(const Tensor& cache, int64_t slot)> views_of;

  static SlottedCache of_rows(std::string_view name, int64_t page_size);  // [pages,P,...]

  void copy_slot(int64_t slot, const Tensor& from, const Tensor& to) const;
};

// The slots that no token goes to must keep their bits. In the second, the tensors are [pages,P,...].
Verdict judge_other_slots(const SlottedCache& cache, const Tensor& before, const Tensor& after,
                          const SlotMapping& mapping);
Verdict judge_other_slots(std::string_view name, const Tensor& before, const Tensor& after,
                          const SlotMapping& mapping);

}  // namespace attncheck
