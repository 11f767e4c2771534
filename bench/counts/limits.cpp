#include "bench/counts/limits.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace attncheck::bench {
namespace {

using emulator::Counters;
using emulator::Counts;
using Field = int64_t Counts::*;

constexpr double kMostMmas = 1.15;
constexpr double kLeastOverlapped = 0.5;  // a prologue cannot overlap, and a short block is much prologue
constexpr double kMostExposed = 0.1;      // room for a persistent block to start its next piece of work
constexpr size_t kSitesShown = 5;

int64_t total(const Counters& counters, Field field) {
  int64_t sum = 0;
  for (const auto& site : counters) sum += site.second.*field;
  return sum;
}

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

// The kernels that have a main loop, whole.
Counters multiplying_kernels(Counters counters) {
  std::set<std::string> kernels;
  for (const auto& [where, counts] : counters) {
    if (counts.mmas > 0) kernels.insert(where.kernel);
  }
  std::erase_if(counters, [&](const auto& site) { return !kernels.contains(site.first.kernel); });
  return counters;
}

std::string largest_sites(const Counters& counters, Field field, std::string_view unit) {
  std::vector<std::pair<int64_t, std::string>> sites;
  for (const auto& [where, counts] : counters) {
    if (counts.*field > 0) sites.emplace_back(counts.*field, where.kernel + " at " + where.site);
  }
  std::ranges::sort(sites, std::greater());
  sites.resize(std::min(sites.size(), kSitesShown));
  std::string text;
  for (const auto& [count, where] : sites) text += fmt::format("\n  {:>12} {} in {}", count, unit, where);
  return text;
}

}  // namespace

std::vector<Figure> figures_of(const Subject& subject, const Measurement& measured) {
  std::vector<Figure> figures;
  const auto add = [&](const char* name, const std::string& value, bool holds, const std::string& miss) {
    figures.push_back({name, value, holds ? "" : miss});
  };
  const Counters& all = measured.counters;
  const Counters loops = multiplying_kernels(all);
  const bool only_reported = subject.bound == Bound::nothing;

  add("outputs", name_of(measured.verdict.outcome), measured.verdict.outcome == Outcome::pass,
      measured.verdict.detail.empty() ? "they must pass" : measured.verdict.detail);

  // Less than the least work would mean that the counters miss something.
  const double bytes = ratio(
      total(all, &Counts::sectors) * measured.vendor.sector_bytes - measured.output_bytes, subject.bytes);
  add("bytes", fmt::format("{:.3f}x", bytes),
      bytes >= 1 && (subject.bound != Bound::bytes || bytes <= subject.most_bytes),
      fmt::format("must be 1 to {} times {} bytes{}", subject.most_bytes, subject.bytes,
                  largest_sites(all, &Counts::sectors, "sectors")));

  Counters loads = all;
  std::erase_if(loads, [](const auto& site) { return site.second.bytes_read == 0; });
  const double reads = ratio(total(loads, &Counts::sectors) * measured.vendor.sector_bytes, subject.bytes);
  add("reads", fmt::format("{:.3f}x", reads),
      reads >= 1 && (subject.bound != Bound::reads || reads <= subject.most_bytes),
      fmt::format("must be 1 to {} times {} bytes{}", subject.most_bytes, subject.bytes,
                  largest_sites(loads, &Counts::sectors, "sectors")));

  const int64_t per_mma = measured.vendor.lanes * 64;  // m16n8k16, or 16x16x16
  const double mmas = ratio(total(all, &Counts::mmas) * per_mma, subject.multiply_adds);
  add("MMAs", fmt::format("{:.3f}x", mmas), mmas >= 1 && (subject.bound != Bound::mmas || mmas <= kMostMmas),
      fmt::format("must be 1 to {} times {}{}", kMostMmas, subject.multiply_adds / per_mma,
                  largest_sites(all, &Counts::mmas, "MMAs")));

  const int64_t conflicts = total(loops, &Counts::bank_conflicts);
  add("conflicts", std::to_string(conflicts), only_reported || conflicts == 0,
      "must be 0" + largest_sites(loops, &Counts::bank_conflicts, "bank conflicts"));

  const int64_t overlapped = total(loops, &Counts::bytes_overlapped);
  const double of_reads = ratio(overlapped, total(loops, &Counts::bytes_read));
  add("overlapped", fmt::format("{:.1f}%", 100 * of_reads), only_reported || of_reads >= kLeastOverlapped,
      fmt::format("must be at least {:g}% of the bytes read{}", 100 * kLeastOverlapped,
                  largest_sites(loops, &Counts::bytes_read, "bytes read")));

  const int64_t exposed = total(loops, &Counts::bytes_exposed);
  const double of_loops = ratio(exposed, exposed + overlapped);
  add("exposed", fmt::format("{:.1f}%", 100 * of_loops), only_reported || of_loops <= kMostExposed,
      fmt::format("must be at most {:g}% of the bytes overlapped or exposed{}", 100 * kMostExposed,
                  largest_sites(loops, &Counts::bytes_exposed, "bytes exposed")));
  return figures;
}

}  // namespace attncheck::bench
