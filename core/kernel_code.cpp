#include "core/kernel_code.h"

#include <algorithm>
#include <functional>

namespace attncheck {

std::string KernelListing::chain_of(int32_t place) const {
  std::string chain;
  for (; place != 0; place = places[place].caller) {
    const std::string& file = file_of(place);
    if (!chain.empty()) chain += " < ";
    chain += file.substr(file.rfind('/') + 1) + ":" + std::to_string(places[place].line);
  }
  return chain;
}

void add_coverage(std::vector<KernelCoverage>& total, const KernelCoverage& more) {
  const auto same =
      std::ranges::find(total, more.listing->id, [](const KernelCoverage& old) { return old.listing->id; });
  if (same == total.end()) {
    total.push_back(more);
  } else {
    std::ranges::transform(same->reached, more.reached, same->reached.begin(), std::bit_or<uint8_t>());
  }
}

}  // namespace attncheck
