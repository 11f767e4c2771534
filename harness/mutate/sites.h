// Finds the same instruction in each compiled instance of a kernel.
//
// A template or a Triton kernel is compiled many times, and a bug in its source is in all of them. So an
// instruction is known by its *site*: the kernel's name, its call chain and column, its opcode, and how many
// such came before it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/kernel_code.h"

namespace attncheck {

class Sites {
 public:
  explicit Sites(std::shared_ptr<const KernelListing> listing);

  const KernelListing& listing() const { return *listing_; }

  // These three are hashes. An expression is a site with all its copies, as in an unrolled loop.
  uint64_t line_of(int32_t statement) const { return lines_[listing_->statements[statement].place]; }
  uint64_t expression_of(int32_t statement) const { return expressions_[statement]; }
  uint64_t site_of(int32_t statement) const { return sites_[statement]; }

  // Those of a site, or of an expression.
  std::vector<int32_t> statements_of(uint64_t hash) const;

 private:
  std::shared_ptr<const KernelListing> listing_;
  std::vector<uint64_t> lines_;  // by place
  std::vector<uint64_t> expressions_;
  std::vector<uint64_t> sites_;
  std::unordered_multimap<uint64_t, int32_t> statements_;
};

// The sites of each kernel that has been seen.
class SiteCache {
 public:
  const Sites& of(const std::shared_ptr<const KernelListing>& listing) {
    return by_kernel_.try_emplace(listing->id, listing).first->second;
  }

 private:
  std::map<uint64_t, Sites> by_kernel_;
};

}  // namespace attncheck
