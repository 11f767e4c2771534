// The rules of a right plan, checked from the offsets inward: workers, then rows, then tiles.
#include <algorithm>
#include <span>
#include <tuple>

#include "core/error.h"
#include "harness/judge/element_verdict.h"
#include "harness/ops/attention/split_plan.h"
#include "reference/attention/split_plan.h"

namespace attncheck {
namespace {

struct Part {
  int64_t row;
  int64_t request;
  int64_t q_begin;
  int64_t q_end;
  int64_t kv_begin;
  int64_t kv_end;

  Part(const Tensor& work, int64_t i)
      : row(i),
        request(work.integer(i, 0)),
        q_begin(work.integer(i, 1)),
        q_end(work.integer(i, 2)),
        kv_begin(work.integer(i, 3)),
        kv_end(work.integer(i, 4)) {}

  auto order() const { return std::tie(request, q_begin, kv_begin, row); }
};

Verdict judge_offsets(const Tensor& offsets, int64_t rows) {
  int64_t least = 0;
  for (int64_t w = 0; w < offsets.shape[0]; ++w) {
    const int64_t offset = offsets.integer(w);
    if (offset < least || offset > (w == 0 ? 0 : rows)) {
      return wrong_element("work_indptr", offsets, {w}, 0, 0,
                           w == 0 ? "0" : fmt::format("from {} to {}, the rows of work", least, rows));
    }
    least = offset;
  }
  return {};
}

Verdict judge_row(const SplitPlanArgs& args, const Tensor& work, const Part& part) {
  const auto wrong = [&](int64_t column, const std::string& wanted) {
    return wrong_element("work", work, {part.row, column}, 0, 0, wanted);
  };
  if (part.request < 0 || part.request >= args.batch())
    return wrong(0, fmt::format("a request, from 0 to {}", args.batch() - 1));
  const int64_t queries = args.queries(part.request);
  if (part.q_begin < 0 || part.q_begin >= queries || part.q_begin % args.q_tile != 0) {
    return wrong(1, fmt::format("a multiple of q_tile, {}, below the {} of request {}", args.q_tile,
                                count_of(queries, "query", "queries"), part.request));
  }
  const int64_t q_end = reference::query_tile(args, part.request, part.q_begin).q_end;
  if (part.q_end != q_end) return wrong(2, fmt::format("{}, where the tile ends", q_end));

  const int64_t keys = args.seq_lens.integer(part.request);
  const auto is_edge = [&](int64_t key) {
    return key == keys || (key >= 0 && key % args.kv_granularity == 0);
  };
  const auto edge = [&] {
    return fmt::format("a multiple of kv_granularity, {}, or the end of request {}, {}", args.kv_granularity,
                       part.request, keys);
  };
  if (!is_edge(part.kv_begin)) return wrong(3, edge());
  if (!is_edge(part.kv_end)) return wrong(4, edge());
  if (part.kv_end < part.kv_begin) return wrong(4, fmt::format("at least kv_begin, {}", part.kv_begin));
  if (part.kv_end > std::max(keys, part.kv_begin))  // an empty part reads nothing, wherever it lies
    return wrong(4, fmt::format("at most {}, the end of request {}", keys, part.request));
  return {};
}

// What is wrong with a tile's parts, which come in the order of their keys; or nothing.
std::string flaw_of(const reference::QueryTile& tile, std::span<const Part> parts, int64_t max_splits) {
  if (parts.empty()) return "no row of work has them";
  if (std::ssize(parts) > max_splits)
    return fmt::format("they have {} parts, but max_splits is {}", parts.size(), max_splits);
  const Part* last = nullptr;
  int64_t covered = 0;
  const auto gap = [&](int64_t end) {
    return fmt::format("no part has keys {} to {}, which they see", covered, std::min(end, tile.keys) - 1);
  };
  for (const Part& part : parts) {
    if (part.kv_begin == part.kv_end) continue;
    if (last != nullptr && part.kv_begin < covered)
      return fmt::format("work[{}] and work[{}] both have key {}", last->row, part.row, part.kv_begin);
    if (part.kv_begin > covered && covered < tile.keys) return gap(part.kv_begin);
    covered = part.kv_end;
    last = &part;
  }
  return covered < tile.keys ? gap(tile.keys) : "";
}

Verdict judge_tiles(const SplitPlanArgs& args, std::vector<Part> parts) {
  std::ranges::sort(parts, {}, &Part::order);
  auto first = parts.begin();
  for (int64_t b = 0; b < args.batch(); ++b) {
    for (int64_t i = 0; i < args.queries(b); i += args.q_tile) {
      const auto past = std::find_if(
          first, parts.end(), [&](const Part& part) { return part.request != b || part.q_begin != i; });
      const reference::QueryTile tile = reference::query_tile(args, b, i);
      const std::string fault = flaw_of(tile, {first, past}, args.max_splits);
      if (!fault.empty()) {
        return Verdict::failure(FailureKind::wrong, fmt::format("queries {} to {} of request {}: {}", i,
                                                                tile.q_end - 1, b, fault));
      }
      first = past;
    }
  }
  return {};
}

// With no area at all, every worker has the same.
double balance_of(const Tensor& offsets, const std::vector<Part>& parts) {
  const int64_t workers = offsets.shape[0] - 1;
  int64_t most = 0;
  int64_t total = 0;
  for (int64_t w = 0; w < workers; ++w) {
    int64_t area = 0;
    for (int64_t i = offsets.integer(w); i < offsets.integer(w + 1); ++i)
      area += (parts[i].q_end - parts[i].q_begin) * (parts[i].kv_end - parts[i].kv_begin);
    most = std::max(most, area);
    total += area;
  }
  return total == 0 ? 1
                    : static_cast<double>(most) * static_cast<double>(workers) / static_cast<double>(total);
}

}  // namespace

Verdict judge_plan(const SplitPlanArgs& args, const Tensor& work_indptr, const Tensor& work) {
  Verdict verdict = judge_offsets(work_indptr, work.shape[0]);
  std::vector<Part> parts;
  for (int64_t row = 0; !verdict.failed() && row < work_indptr.integer(args.workers); ++row)
    verdict = judge_row(args, work, parts.emplace_back(work, row));
  if (!verdict.failed()) verdict = judge_tiles(args, parts);
  if (!verdict.failed()) {
    verdict.detail = fmt::format("balance {:.3f}: the largest worker's area over the mean",
                                 balance_of(work_indptr, parts));
  }
  return verdict;
}

}  // namespace attncheck
