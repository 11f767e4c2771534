// Where the queries of a case are cut into calls, under the promise `chunk_invariant`.
#pragma once

#include <vector>

#include "harness/types/operation.h"

namespace attncheck {

struct RowRange {
  int64_t begin;
  int64_t end;
};

// Up to seven pieces that cover the rows, or none if there are fewer than two. Row 0 is at position
// `first_position` among the keys, whose tiles the cuts are aimed at.
std::vector<RowRange> cut_rows(int64_t rows, int64_t first_position, int64_t seed);

// For an operation whose rows do not depend on each other. Each piece has its rows of the named inputs, and
// a `cu_seqlens_q` that leaves out the others.
Chunks row_chunks(const Case& c, int64_t rows, const Names& inputs, int64_t seed);

// The case's `seq_lens` as they are before the token in `row` and all later ones come.
Tensor seq_lens_before_row(const Case& c, int64_t row);

}  // namespace attncheck
