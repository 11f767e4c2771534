// One row of a flash kernel: an online softmax over tiles of keys, the merge of splits, and the stores.
#pragma once

#include "faults/models/kernels.h"
#include "faults/models/numbers.h"

namespace attncheck::faults {

struct State {
  Floats out;
  float lse = kNothing;
};

// A request's keys and values for one head, as loaded.
struct Keys {
  Keys(int64_t count, int64_t head_dim, int64_t head_dim_v)
      : k(count, head_dim), v(count, head_dim_v), bias(count), unguarded(count) {}

  Matrix k;
  Matrix v;
  Floats bias;  // for the present row: -inf hides a key
  std::vector<bool>
      unguarded;  // such a value meets a weight of 0 when it is hidden, in place of being skipped
  float k_scale = 1;
  float v_scale = 1;
  Floats k_scales;       // if there are any, each key's own scale multiplies its logit
  Floats v_scales;       // and each value's multiplies its weight, before that is rounded
  int64_t unmasked = 0;  // so many leading keys need no mask in the present row's block of queries

  int64_t count() const { return std::ssize(bias); }
};

class Flash {
 public:
  // `input` is q's type.
  Flash(const Call& call, DType input);

  int64_t tile;
  float softcap = 0;
  bool windowed = false;
  bool masked = false;

  // Rounds K and V as the matrix unit takes them.
  void prepare(Keys& keys) const;

  // The same for a query. Returns what is left of `scale`.
  float prepare(std::span<float> query, float scale) const;

  // Over keys `begin` to `end`.
  State attend(std::span<const float> query, float scale, const Keys& keys, int64_t begin, int64_t end) const;

  // The states of a row's splits, which are stored and then merged if there are several.
  State reduce(std::vector<State> splits) const;
  State merge(std::vector<State> states, const Rounder& weights) const;

  // Adds the sink, and writes the row in the style's conventions.
  void finish(State state, float sink, const Tensor& out, int64_t token, int64_t head) const;

 private:
  float capped(float logit) const;
  void scale_for_fp8(Floats& row, DType dtype) const;
  State merge_at_once(std::span<const State> states, const Rounder& weights) const;

  const Call& call_;
  const ModelOptions& options_;
  DType input_;
  Rounder query_, kv_, flush_, logits_, weights_, sums_, partials_, out_;
};

// Where `keys` keys are cut into at most `splits` parts of whole tiles: from 0 to `keys`.
std::vector<int64_t> even_cuts(int64_t keys, int64_t splits, int64_t tile);

void add_sink(State& state, float sink);

}  // namespace attncheck::faults
