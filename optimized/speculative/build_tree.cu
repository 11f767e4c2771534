// A block finds all the parents of one request's tree, and then writes the links and mask rows of kRows
// nodes. A parent is always an earlier node, so one walk up from a node meets its mask's columns in
// descending order.
#include "core/speculative/build_tree.h"

#include "core/speculative/tree_limits.h"
#include "optimized/common/written_table.h"
#include "optimized/gpu/block.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {
namespace {

struct BuildTree {
  static constexpr const char* kName = "build_tree";
  static constexpr int kThreads = 128;
  static constexpr int kRows = 16;
  static constexpr int kSharedBytes =
      limits::kTreeNodes * sizeof(int16_t) + gpu::kBlockScratchBytes<kThreads>;

  using Parents = gpu::Shared<int16_t>;  // the root's is -1

  Indices parent_list;
  Indices selected_index;
  Indices seq_lens;
  Written<int32_t> positions;
  Written<int32_t> retrieve_index;
  Written<int32_t> next_token;
  Written<int32_t> next_sibling;
  Written<uint8_t> mask;
  MaskFormat format;
  int nodes;
  int topk;
  int misalignment;  // of the mask's first byte, from a multiple of 16

  // A binary search of the nodes before this one only, so even bad input gives a tree.
  GPU_DEVICE int find_parent(int request, int node) const {
    if (node == 0) return -1;
    const int candidate = selected_index(request, node - 1);
    if (candidate < topk) return 0;
    const int wanted = parent_list(request, candidate / topk);
    int low = 0;
    for (int high = node - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (selected_index(request, middle - 1) <= wanted) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  GPU_DEVICE int next_with_parent(Parents parents, int after, int parent) const {
    for (int node = after + 1; node < nodes; ++node) {
      if (parents.load(node) == parent) return node;
    }
    return -1;
  }

  GPU_DEVICE void write_links(Parents parents, int request, int node) const {
    int depth = 0;
    for (int above = node; above > 0; above = parents.load(above)) ++depth;
    positions.put(seq_lens(request) + depth, request * nodes + node);
    retrieve_index.put(request * nodes + node, request, node);
    next_token.put(next_with_parent(parents, node, node), request, node);
    next_sibling.put(next_with_parent(parents, node, parents.load(node)), request, node);
  }

  // Where a request's rows start in a full mask.
  GPU_DEVICE int64_t full_mask_offset(int request, Parents scratch) const {
    int64_t keys = 0;
    for (int b = gpu::thread_id(); b < request; b += kThreads) keys += seq_lens(b) + nodes;
    return gpu::reduce_block<kThreads>(keys, gpu::Sum{}, scratch) * nodes;
  }

  // A warp writes `count` ones: 16 at a time, but for the two ends.
  GPU_DEVICE void write_prefix(int64_t begin, int count) const {
    const int to_boundary = static_cast<int>(-(misalignment + begin) & 15);
    const int head = mask.strides[0] == 1 ? gpu::min(to_boundary, count) : count;
    const int tail = head + (count - head) / 16 * 16;
    constexpr uint32_t kOnes = 0x01010101;
    for (int i = gpu::lane_id(); i < head; i += gpu::kLanes) mask.put(1, begin + i);
    for (int i = head + 16 * gpu::lane_id(); i < tail; i += 16 * gpu::kLanes)
      mask.data.store(begin + i, gpu::Words<4>{{kOnes, kOnes, kOnes, kOnes}});
    for (int i = tail + gpu::lane_id(); i < count; i += gpu::kLanes) mask.put(1, begin + i);
  }

  // A warp writes the bytes that say which nodes `node` sees, `step` apart from offset `begin`.
  GPU_DEVICE void write_ancestors(Parents parents, int node, int64_t begin, int64_t step) const {
    const int per_byte = format == MaskFormat::bits ? 8 : 1;
    int above = node;
    for (int byte = (nodes - 1) / per_byte - gpu::lane_id(); byte >= 0; byte -= gpu::kLanes) {
      unsigned bits = 0;
      for (; above >= byte * per_byte; above = parents.load(above)) {
        if (above / per_byte == byte) bits |= 1U << above % per_byte;
      }
      mask.data.store(begin + byte * step, static_cast<uint8_t>(bits));
    }
  }

  GPU_DEVICE void operator()() const {
    const int request = gpu::block_x();
    const int first = gpu::block_y() * kRows;
    const int end = gpu::min(first + kRows, nodes);
    const Parents parents = gpu::shared_memory<int16_t>();
    for (int node = gpu::thread_id(); node < nodes; node += kThreads)
      parents.store(node, static_cast<int16_t>(find_parent(request, node)));
    gpu::barrier();

    if (first + gpu::thread_id() < end) write_links(parents, request, first + gpu::thread_id());
    const bool full = format == MaskFormat::full;
    const int64_t offset = full ? full_mask_offset(request, parents + limits::kTreeNodes) : 0;
    const int length = seq_lens(request);
    for (int node = first + gpu::warp_id(); node < end; node += kThreads / gpu::kLanes) {
      const int64_t row = offset + int64_t{node} * (length + nodes);
      if (full) write_prefix(row, length);
      write_ancestors(parents, node, full ? mask.offset(row + length) : mask.offset(request, node),
                      full ? mask.strides[0] : mask.strides[2]);
    }
  }
};

void run_build_tree(const Call& call) {
  const auto args = BuildTreeArgs::read(call.inputs, call.params);
  const BuildTree kernel{
      Indices(args.parent_list),
      Indices(args.selected_index),
      Indices(args.seq_lens),
      {call, "positions"},
      {call, "retrieve_index"},
      {call, "next_token"},
      {call, "next_sibling"},
      {call, "tree_mask"},
      args.mask_format,
      static_cast<int>(args.nodes()),
      static_cast<int>(args.topk),
      static_cast<int>(reinterpret_cast<uintptr_t>(call.outputs.at("tree_mask").data) % 16)};
  gpu::launch(kernel, {args.batch(), ceil_div(args.nodes(), BuildTree::kRows)}, call.stream);
}

}  // namespace

Launcher build_tree_launcher() {
  return {"build_tree", R"({"supports": {"mixed_indices": "any"}})", run_build_tree};
}

}  // namespace attncheck::optimized
