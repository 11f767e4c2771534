// Cases whose values are NaN or infinite, under the promise `indices_in_range`.
//
// An operation in which values choose an index names a struct `NonFinite`. A *row* is what one such value can
// spoil: a row of scores, or a request. The struct has
//
//   spoil(args, random)                 writes NaN or infinities into some rows of a generated case
//   rows(args)                          the rows that read any. The case has not been validated yet
//   make_finite(args, row)              writes ordinary numbers in their place
//   judge_range(args, row, actual)      whether the row's indices are in range
//   excuse(args, rows, finite, actual)  changes the finite case or the outputs so that those rows are right.
//                                       Returns false if that leaves nothing to judge
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/keyed_random.h"
#include "harness/types/operation.h"

namespace attncheck {

// Wraps a spec so that `spoil` changes its case, if the contract makes the promise and the draw says so.
AnySpec draw_non_finite(AnySpec spec, Draw& draw, const DrawContext& context,
                        void (*spoil)(const Case&, KeyedRandom));

// Calls spoil(row, its own stream) for one of the rows, and for a quarter of the others. That one row's
// stream does not depend on their number, so a case that shrinks keeps it.
void for_some_rows(const std::vector<int64_t>& rows, KeyedRandom random,
                   const std::function<void(int64_t, KeyedRandom)>& spoil);

// Overwrites one entry of a row, or a part of them, or all. `favourite` is always among them.
void spoil_values(const Tensor& row, int64_t favourite, bool with_infinities, KeyedRandom random);

// Whether the contract, or the one that the case was saved with, makes the promise. Otherwise NaN is bad
// input.
bool may_be_non_finite(const Case& c, const Contract& contract);

Tensors cloned(Tensors tensors);

// The failure "indices[1,2] is 9, expected `wanted` ...".
Verdict out_of_range(std::string_view name, const Tensor& actual, const Shape& index,
                     std::string_view wanted);

}  // namespace attncheck
