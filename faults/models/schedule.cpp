#include <algorithm>

#include "faults/models/batch.h"

namespace attncheck::faults {
namespace {

constexpr int64_t kMostSplits = 16;
constexpr int64_t kBlock = 128;  // of keys, and of query rows
constexpr int64_t kMultiprocessors = 132;
constexpr int64_t kLeastSplitKeys = 2048;

// What the last call left in a graph's buffers, which calls with the same shapes share.
std::vector<int64_t> earlier_lengths(const Call& call, const std::vector<int64_t>& lengths) {
  static std::vector<Shape> last_shapes;
  static std::vector<int64_t> last_lengths;
  std::vector<Shape> shapes;
  for (const auto& input : call.inputs) shapes.push_back(input.second.shape);
  const bool shared = std::exchange(last_shapes, shapes) == shapes;
  const std::vector<int64_t> earlier = std::exchange(last_lengths, lengths);
  return shared ? earlier : lengths;
}

}  // namespace

Schedule::Schedule(const Call& call, const std::vector<Request>& requests)
    : call_(call), tile_(call.options.tile) {
  int64_t most_rows = 0;
  int64_t blocks = 0;
  for (const Request& request : requests) {
    const AttentionArgs& args = *request.args;
    splits_ = args.num_splits > 0 && !call.options.uses_workspace ? std::min(args.num_splits, kMostSplits)
                                                                  : call.options.splits;
    longest_ = std::max(longest_, request.keys);
    most_rows = std::max(most_rows, request.queries * args.group());
    blocks += args.heads() * ceil_div(request.queries, kBlock) * ceil_div(request.keys, kBlock);
    planned_.push_back(request.keys);
  }
  blocks_each_ = std::max<int64_t>(ceil_div(blocks, kMultiprocessors), 1);
  if (call.has(Fault::unused_splits_merged)) splits_ = std::ssize(even_cuts(longest_, splits_, tile_)) - 1;
  if (call.has(Fault::stale_schedule)) planned_ = earlier_lengths(call, planned_);
  if (call.has(Fault::tile_by_batch)) {
    tile_ = most_rows <= 64 ? 192 : 128;
    splits_ = 1;
  }
}

std::vector<int64_t> Schedule::cuts(const Request& request, int64_t keys) const {
  if (call_.has(Fault::stale_schedule)) keys = std::min(keys, planned_[request.index]);
  if (call_.has(Fault::splits_by_batch) && request.args->num_splits == 0 && keys >= kLeastSplitKeys)
    return even_cuts(keys, ceil_div(keys, kBlock * blocks_each_), kBlock);
  return even_cuts(keys, splits_, tile_);
}

}  // namespace attncheck::faults
