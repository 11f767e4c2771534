// Each tile is cut into equal parts that are small against a worker's mean area, where max_splits allows.
// Then, largest first, each part goes to the worker that has least.
#include "reference/attention/split_plan.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <queue>

namespace attncheck::reference {
namespace {

// The last part that a worker gets is all that can take it past the mean.
constexpr int64_t kPartsPerWorker = 4;

struct Part {
  std::array<int64_t, kWorkColumns> row;
  int64_t worker = 0;

  int64_t area() const { return (row[2] - row[1]) * (row[4] - row[3]); }
};

std::vector<Part> cut(const SplitPlanArgs& args) {
  std::vector<QueryTile> tiles;
  int64_t total = 0;
  for (int64_t b = 0; b < args.batch(); ++b) {
    for (int64_t i = 0; i < args.queries(b); i += args.q_tile) {
      const QueryTile& tile = tiles.emplace_back(query_tile(args, b, i));
      total += (tile.q_end - tile.q_begin) * tile.keys;
    }
  }
  const int64_t small = std::max<int64_t>(1, ceil_div(total, kPartsPerWorker * args.workers));
  std::vector<Part> parts;
  for (const auto [request, q_begin, q_end, keys] : tiles) {
    const int64_t granules = ceil_div(keys, args.kv_granularity);
    const int64_t count = std::max<int64_t>(
        1, std::min({ceil_div((q_end - q_begin) * keys, small), granules, args.max_splits}));
    const auto edge = [&, end = args.seq_lens.integer(request)](int64_t i) {
      return std::min(end, i * granules / count * args.kv_granularity);
    };
    for (int64_t i = 0; i < count; ++i) parts.push_back({{request, q_begin, q_end, edge(i), edge(i + 1)}});
  }
  return parts;
}

}  // namespace

QueryTile query_tile(const SplitPlanArgs& args, int64_t request, int64_t q_begin) {
  const int64_t queries = args.queries(request);
  const int64_t keys = args.seq_lens.integer(request);
  const int64_t q_end = std::min(queries, q_begin + args.q_tile);
  return {request, q_begin, q_end, args.causal ? std::max<int64_t>(0, q_end + keys - queries) : keys};
}

Tensors split_plan(const SplitPlanArgs& args) {
  std::vector<Part> parts = cut(args);
  std::ranges::stable_sort(parts, std::greater<>(), &Part::area);
  using Load = std::pair<int64_t, int64_t>;  // area, worker
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int64_t worker = 0; worker < std::min(args.workers, std::ssize(parts)); ++worker)
    loads.emplace(0, worker);
  std::vector<int64_t> offsets(args.workers + 1);
  for (Part& part : parts) {
    const auto [area, worker] = loads.top();
    loads.pop();
    loads.emplace(area + part.area(), worker);
    part.worker = worker;
    ++offsets[worker + 1];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());

  const Tensor work = Tensor::full(DType::i32, {args.max_splits * args.tiles(), kWorkColumns}, -1);
  std::vector<int64_t> next = offsets;
  for (const Part& part : parts) {
    const int64_t row = next[part.worker]++;
    for (int64_t column = 0; column < kWorkColumns; ++column)
      work.write(work.at(row, column), static_cast<double>(part.row[column]));
  }
  return {{"work_indptr", Tensor::of(DType::i32, offsets)}, {"work", work}};
}

}  // namespace attncheck::reference
