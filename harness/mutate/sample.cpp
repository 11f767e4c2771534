#include "harness/mutate/sample.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_set>

#include "core/keyed_random.h"

namespace attncheck {

std::vector<Mutant> all_mutants(const std::vector<KernelCoverage>& launched, SiteCache& cache) {
  std::vector<Mutant> mutants;
  std::unordered_set<uint64_t> seen;
  for (const KernelCoverage& kernel : launched) {
    const Sites& sites = cache.of(kernel.listing);
    for (int32_t statement = 0; statement < std::ssize(kernel.reached); ++statement) {
      const uint64_t site = sites.site_of(statement);
      for (Change& change : changes_of(sites.listing(), statement)) {
        if (seen.insert(KeyedRandom(site)(change.name).bits()).second)
          mutants.push_back({site, std::move(change), &sites, statement});
      }
    }
  }
  return mutants;
}

std::vector<Mutant> sample_of(std::vector<Mutant> mutants, int64_t count, uint64_t seed) {
  const KeyedRandom random(seed);
  std::ranges::sort(mutants, {}, [&](const Mutant& mutant) { return random[mutant.id()].bits(); });

  // By kind, by how many of its kind and line come before it, and by its line's place in a random order.
  std::map<ChangeKind, std::map<std::pair<int64_t, uint64_t>, const Mutant*>> queues;
  std::map<std::pair<ChangeKind, uint64_t>, int64_t> taken;
  for (const Mutant& mutant : mutants) {
    const ChangeKind kind = mutant.change.kind;
    const uint64_t line =
        random(name_of(kind))[static_cast<int64_t>(mutant.sites->line_of(mutant.statement))].bits();
    queues[kind][{taken[{kind, line}]++, line}] = &mutant;
  }
  std::vector<Mutant> sample;
  count = std::min(count, std::ssize(mutants));
  while (std::ssize(sample) < count) {
    for (auto& [kind, queue] : queues) {
      if (!queue.empty() && std::ssize(sample) < count)
        sample.push_back(*queue.extract(queue.begin()).mapped());
    }
  }
  return sample;
}

}  // namespace attncheck
