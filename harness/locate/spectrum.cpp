#include "harness/locate/spectrum.h"

#include <fmt/core.h>

#include <array>
#include <unordered_set>

namespace attncheck {
namespace {

// With fewer, most of a kernel's lines would be named.
constexpr size_t kLeastPassing = 3;

constexpr uint8_t kAnyDirection = 0;

uint64_t key_of(const Sites& sites, int32_t statement, uint8_t direction) {
  return direction == kAnyDirection ? sites.line_of(statement) : sites.expression_of(statement) + direction;
}

constexpr std::array<std::pair<uint8_t, const char*>, 5> kDirections{
    {{kAnyDirection, "runs"},
     {KernelCoverage::kRan, "its guard is true"},
     {KernelCoverage::kSkipped, "its guard is false"},
     {KernelCoverage::kChoseFirst, "selects its first value"},
     {KernelCoverage::kChoseSecond, "selects its second value"}}};

}  // namespace

Spectrum::Spectrum(CoveredCases& cases) : cases_(cases) {
  for (const CoveredCase& covered : cases.failing) add(covered, &Counts::failing);
  for (const CoveredCase& covered : cases.passing) add(covered, &Counts::passing);
}

void Spectrum::add(const CoveredCase& covered, int64_t Counts::* count) {
  std::unordered_set<uint64_t> keys;
  for (const KernelCoverage& kernel : covered.work.coverage) {
    const Sites& sites = cases_.sites.of(kernel.listing);
    for (int32_t statement = 0; statement < std::ssize(kernel.reached); ++statement) {
      if (kernel.reached[statement] == 0) continue;
      const bool has_guard = sites.listing().text_of(statement).starts_with('@');
      for (const auto& [direction, words] : kDirections) {
        if ((kernel.reached[statement] & direction) == direction &&
            (has_guard || direction != KernelCoverage::kRan))
          keys.insert(key_of(sites, statement, direction));
      }
    }
  }
  for (const uint64_t key : keys) ++(counts_[key].*count);
}

Spectrum::Counts Spectrum::at(uint64_t key) const {
  const auto found = counts_.find(key);
  return found == counts_.end() ? Counts{} : found->second;
}

Spectrum::Counts Spectrum::of_line(const Sites& sites, int32_t statement) const {
  return at(key_of(sites, statement, kAnyDirection));
}

std::vector<SuspectLine> Spectrum::lines_of_failures() const {
  if (cases_.passing.size() < kLeastPassing) return {};
  const int64_t failing = std::ssize(cases_.failing);
  const std::string among =
      fmt::format("in {}, and in none of {} that pass",
                  count_of(failing, "case that fails", "cases that fail"), cases_.passing.size());
  std::vector<SuspectLine> lines;
  for (const KernelCoverage& kernel : cases_.failing.front().work.coverage) {
    const Sites& sites = cases_.sites.of(kernel.listing);
    const KernelListing& listing = sites.listing();
    for (int32_t statement = 0; statement < std::ssize(kernel.reached); ++statement) {
      if (kernel.reached[statement] == 0) continue;
      for (const auto& [direction, words] : kDirections) {
        const Counts counts = at(key_of(sites, statement, direction));
        if (counts.failing < failing || counts.passing > 0) continue;
        lines.push_back(
            {listing.chain_of(listing.statements[statement].place), fmt::format("{} {}", words, among)});
        break;
      }
    }
  }
  return lines;
}

}  // namespace attncheck
