// compress_kv: every token is saved first, and then each group that closes is pooled.
#include <algorithm>

#include "faults/models/entry_cache.h"
#include "faults/models/key_cache.h"
#include "faults/models/new_tokens.h"

namespace attncheck::faults {
namespace {

void hadamard_in_place(Floats& y) {
  for (size_t half = 1; half < y.size(); half *= 2) {
    for (size_t i = 0; i < y.size(); ++i) {
      if ((i & half) == 0) std::tie(y[i], y[i + half]) = std::pair{y[i] + y[i + half], y[i] - y[i + half]};
    }
  }
  multiply(y, 1 / std::sqrt(static_cast<float>(y.size())));
}

class Compressor {
 public:
  explicit Compressor(const Call& call)
      : call_(call),
        states_(call.outputs.at("state_cache")),
        ratio_(call.param<int64_t>("ratio", 1)),
        overlap_(call.param("overlap", false)),
        width_(call.inputs.at("x").shape[1]),
        dim_(overlap_ ? width_ / 2 : width_),
        between_steps_(Rounder::of(call.options, "partials", call.options.partials, DType::bf16)) {}

  void save(const NewToken& token) const {
    Floats row = row_at(call_.inputs.at("x"), token.row);
    Floats scores =
        call_.input("scores") != nullptr ? row_at(*call_.input("scores"), token.row) : Floats(width_);
    if (const Tensor* bias = call_.input("score_bias")) {
      const Floats added =
          row_at(*bias, (call_.has(Fault::bias_by_row) ? token.index : token.position) % ratio_);
      std::ranges::transform(scores, added, scores.begin(), std::plus<>());
    }
    row.insert(row.end(), scores.begin(), scores.end());
    store_row(states_, state_of(token.request, token.position), row);
  }

  void compress(const NewToken& token) const {
    if ((token.position + 1) % ratio_ != 0) return;
    const int64_t first = token.position + 1 - ratio_;
    Floats y = pool(token.request, first);
    between_steps_.apply(y);
    if (const Tensor* weight = call_.input("norm_weight")) normalize(y, row_at(*weight));
    between_steps_.apply(y);
    if (const Tensor* table = call_.input("cos_sin")) rotate(y, row_at(*table, first));
    between_steps_.apply(y);
    if (call_.param("hadamard", false)) hadamard_in_place(y);
    between_steps_.apply(y);
    if (const auto out = call_.outputs.find("out"); out != call_.outputs.end())
      store_row(out->second, out->second.at(token.row), y);
    if (call_.inputs.contains("cache") && call_.slot_of(token.row) >= 0) store(y, call_.slot_of(token.row));
  }

 private:
  std::byte* state_of(int64_t request, int64_t position) const {
    const Slot slot = slot_in(call_.inputs.at("block_table"), request, position, states_.shape[1]);
    return states_.at(slot.page, slot.offset);
  }

  Floats pool(int64_t request, int64_t first) const {
    std::vector<Floats> rows;  // each token's d numbers, and then their scores
    Floats state(2 * width_);
    for (int64_t position = overlap_ ? first - ratio_ : first; position < first + ratio_; ++position) {
      if (position < 0 && !call_.has(Fault::zeros_before_first_group)) continue;
      if (position >= 0) load_row(states_, state_of(request, position), state);
      const auto x = state.begin() + (position < first ? 0 : width_ - dim_);
      Floats& row = rows.emplace_back(x, x + dim_);
      row.insert(row.end(), x + width_, x + width_ + dim_);
    }
    if (call_.options.backwards) std::ranges::reverse(rows);
    Floats y(dim_);
    for (int64_t c = 0; c < dim_; ++c) {
      float top = kNothing;
      for (const Floats& row : rows) top = std::max(top, row[dim_ + c]);
      float total = 0;
      for (const Floats& row : rows) total += exp_below(call_.options, row[dim_ + c], top);
      for (const Floats& row : rows)
        y[c] += call_.divide(exp_below(call_.options, row[dim_ + c], top), total) * row[c];
    }
    return y;
  }

  void normalize(Floats& y, const Floats& weight) const {
    float squares = 0;
    for (const float value : y) squares += value * value;
    const float mean = call_.divide(squares, static_cast<float>(dim_));
    const auto eps = static_cast<float>(call_.param("eps", 1e-6));
    const float root = call_.has(Fault::eps_outside_root) ? std::sqrt(mean) + eps : std::sqrt(mean + eps);
    for (int64_t c = 0; c < dim_; ++c) y[c] = call_.divide(y[c], root) * weight[c];
  }

  static void rotate(Floats& y, const Floats& cos_sin) {
    const size_t pairs = cos_sin.size() / 2;
    for (size_t i = 0; i < pairs; ++i) {
      float* pair = &y[y.size() - 2 * (pairs - i)];
      const float cos = cos_sin[i];
      const float sin = cos_sin[pairs + i];
      std::tie(pair[0], pair[1]) = std::pair{pair[0] * cos - pair[1] * sin, pair[1] * cos + pair[0] * sin};
    }
  }

  void store(const Floats& y, int64_t slot) const {
    const Tensor& cache = call_.outputs.at("cache");
    const std::string format = call_.text("cache_format");
    if (cache.dtype != DType::u8) {
      store_row(cache, cache.at(slot / cache.shape[1], slot % cache.shape[1]), y);
    } else if (format.starts_with("v4")) {
      EntryCache(call_, cache, format).store(slot, y);
    } else {
      KeyCache(call_, cache, format, dim_).store(slot, y);
    }
  }

  const Call& call_;
  Tensor states_;
  int64_t ratio_;
  bool overlap_;
  int64_t width_;  // of x
  int64_t dim_;    // of an entry
  Rounder between_steps_;
};

}  // namespace

void compress_kv(const Call& call) {
  const Compressor compressor(call);
  const std::vector<NewToken> tokens = new_tokens(call);
  for (const NewToken& token : tokens) compressor.save(token);
  for (const NewToken& token : tokens) compressor.compress(token);
}

}  // namespace attncheck::faults
