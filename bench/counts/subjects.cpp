#include "bench/counts/subjects.h"

namespace attncheck::bench {

Totals totals_of(const Requests& requests, int64_t page_size) {
  Totals t;
  for (const auto [queries, keys] : requests) {
    t.queries += queries;
    t.keys += keys;
    t.table_bytes += 4 * ceil_div(keys, page_size);
  }
  return t;
}

std::vector<Subject> subjects() {
  std::vector<Subject> all;
  for (const auto group : {attention_subjects, mla_subjects, indexer_subjects, block_scores_subjects}) {
    const std::vector<Subject> some = group();
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

}  // namespace attncheck::bench
