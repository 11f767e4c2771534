#include "harness/ops/chunks.h"

#include <algorithm>
#include <set>

#include "core/keyed_random.h"
#include "harness/generate/requests.h"

namespace attncheck {

// The last row is a piece, as in decode. Another begins at the edge of a tile, and one anywhere; each of
// those is often as short as a decode step or a draft.
std::vector<RowRange> cut_rows(int64_t rows, int64_t first_position, int64_t seed) {
  if (rows < 2) return {};
  const KeyedRandom random = KeyedRandom(seed)("cuts");
  const int64_t anywhere = 1 + random("anywhere").below(rows - 1);
  const int64_t near = first_position + 1 + random("near").below(rows - 1);
  int64_t tile = int64_t{16} << random("tile").below(5);
  while (tile > 16 && near / tile * tile <= first_position) tile /= 2;
  const int64_t edge = near / tile * tile - first_position;

  std::set<int64_t> cuts{rows - 1, edge, anywhere};
  if (random("before").chance(0.3)) cuts.insert(edge - 1);
  if (random("after").chance(0.5)) cuts.insert(edge + 1);
  if (random("short").chance(0.7))
    cuts.insert(anywhere + (random("draft").chance(0.5) ? 2 + random("size").below(7) : 1));
  std::erase_if(cuts, [&](int64_t cut) { return cut <= 0 || cut >= rows; });
  cuts.insert(rows);

  std::vector<RowRange> pieces;
  for (const int64_t cut : cuts) pieces.push_back({pieces.empty() ? 0 : pieces.back().end, cut});
  return pieces;
}

Chunks row_chunks(const Case& c, int64_t rows, const Names& inputs, int64_t seed) {
  Chunks chunks;
  for (const auto [begin, end] : cut_rows(rows, 0, seed)) {
    Case piece{c.op, c.params, c.inputs};
    for (auto& [name, tensor] : piece.inputs) {
      if (contains(inputs, name)) tensor = tensor.slice(0, begin, end).clone();
      if (name != "cu_seqlens_q") continue;
      std::vector<int64_t> offsets = integers_of(tensor);
      for (int64_t& offset : offsets) offset = std::clamp(offset, begin, end) - begin;
      tensor = Tensor::of(tensor.dtype, offsets);
    }
    chunks.pieces.push_back({std::move(piece), begin});
  }
  return chunks;
}

Tensor seq_lens_before_row(const Case& c, int64_t row) {
  const std::vector<int64_t> offsets = integers_of(c.inputs.at("cu_seqlens_q"));
  std::vector<int64_t> lengths = integers_of(c.inputs.at("seq_lens"));
  for (size_t b = 0; b < lengths.size(); ++b) {
    const int64_t later = offsets[b + 1] - std::clamp(row, offsets[b], offsets[b + 1]);
    lengths[b] = std::max<int64_t>(lengths[b] - later, 0);
  }
  return Tensor::of(c.inputs.at("seq_lens").dtype, lengths);
}

}  // namespace attncheck
