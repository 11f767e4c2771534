// What the generators of the index builders and of the bookkeeping of draft trees share: a batch of requests
// that each have one length.
#pragma once

#include "core/keyed_random.h"
#include "harness/generate/placement_spec.h"
#include "harness/generate/requests.h"

namespace attncheck {

struct BatchSpec {
  // What a request costs, in numbers, and where its length has edges.
  struct Lengths {
    const char* setting = "lk";
    int64_t per_token = 1;
    int64_t per_request = 0;
    int64_t page_size = 1;
    int64_t longest = INT64_MAX;
  };

  uint64_t seed = 0;
  Requests requests;  // their lengths are in `keys`
  DType index_dtype = DType::i32;
  bool mixed_indices = false;
  PlacementSpec placement;

  bool operator==(const BatchSpec&) const = default;

  static SettingRows<BatchSpec, Tensor> settings();  // read from the lengths
  static BatchSpec draw(Draw& d, const DrawContext& context);
  void draw_lengths(Draw& d, const DrawContext& context, const Lengths& lengths);
  int64_t room(const DrawContext& context) const;        // the numbers that one request can afford
  void expect_fits(Draw& d, int64_t per_request) const;  // rules out a case that no machine should build
  std::vector<BatchSpec> shrinks() const;

  int64_t size() const { return std::ssize(requests); }
  int64_t length(int64_t b) const { return requests[b].keys; }
  int64_t longest() const { return most_keys(requests); }
  KeyedRandom random(int64_t b) const { return KeyedRandom(seed)[requests[b].id]; }
  Tensor seq_lens() const;

  // Takes a case whose indices are all i32, and gives them their types.
  Case with_index_types(Case c) const;
};

int64_t draw_page_size(Draw& d);

// The rows that an operation only copies.
struct CopiedRowsSpec {
  DType dtype = DType::bf16;
  int64_t width = 1;

  bool operator==(const CopiedRowsSpec&) const = default;

  static SettingRows<CopiedRowsSpec, Tensor> settings();  // read from the rows
  static CopiedRowsSpec draw(Draw& d, int64_t widest);
  std::vector<CopiedRowsSpec> shrinks() const;
  void fill(const Tensor& rows, int64_t row, KeyedRandom random) const;
};

// The start of a case's description: a summary that gives the lengths, and the tensors that may lie far.
CaseInfo describe_batch(const Tensor& lengths, std::vector<Names> far);

}  // namespace attncheck
