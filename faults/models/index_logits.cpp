#include "faults/models/key_cache.h"
#include "faults/models/new_tokens.h"

namespace attncheck::faults {
namespace {

// Where a byte of shared memory lies when 16-byte chunks are swizzled over `width` bytes.
int64_t swizzled(int64_t offset, int64_t width) { return offset ^ (offset >> 7 & (width / 16 - 1)) << 4; }

// FP8 keys pass through shared memory, where they are written with the swizzle of their own size.
void read_with_128_byte_swizzle(std::span<float> keys, int64_t head_dim) {
  Floats shared(round_up(std::ssize(keys), 1024));
  for (int64_t i = 0; i < std::ssize(keys); ++i) shared[swizzled(i, head_dim)] = keys[i];
  for (int64_t i = 0; i < std::ssize(keys); ++i) keys[i] = shared[swizzled(i, 128)];
}

// A row of MXFP4, from tensors whose last axes hold its codes and its scales.
template <class... Index>
CodedRow mxfp4_at(const Tensor& codes, const Tensor& scales, Index... index) {
  return {gather_bytes(codes.shape.back(), [&](int64_t i) { return codes.at(index..., i); }),
          gather_bytes(scales.shape.back(), [&](int64_t i) { return scales.at(index..., i); })};
}

class Scorer {
 public:
  explicit Scorer(const Call& call)
      : call_(call),
        q_(call.inputs.at("q")),
        logits_(call.outputs.at("logits")),
        is_fp4_(q_.dtype == DType::u8),
        head_dim_(q_.shape[2] * (is_fp4_ ? 2 : 1)),
        product_(Rounder::of(call.options, "partials", call.options.partials, q_.dtype)) {}

  void score_ragged() {
    const Tensor& k = call_.inputs.at("k");
    const Tensor* k_scale = call_.input("k_scale");
    load_keys(k.shape[0], [&](int64_t j, std::span<float> key) {
      if (is_fp4_) return decoded(mxfp4_at(k, *k_scale, j), key);
      load_row(k, k.at(j), key);
      return k_scale != nullptr ? static_cast<float>(k_scale->real(j)) : 1.0F;
    });
    for (int64_t t = 0; t < q_.shape[0]; ++t)
      score(t, call_.inputs.at("ks").integer(t), call_.inputs.at("ke").integer(t));
  }

  void score_paged() {
    const auto ratio = call_.param<int64_t>("ratio", 1);
    for (const NewToken& token : new_tokens(call_)) {
      if (token.index == 0)
        load_pages(token.request, call_.inputs.at("seq_lens").integer(token.request) / ratio);
      score(token.row, 0,
            (token.position + (call_.has(Fault::closing_key_missed) && ratio > 1 ? 0 : 1)) / ratio);
    }
  }

 private:
  // Returns the scale that is left for the logit.
  float decoded(const CodedRow& row, std::span<float> numbers) const {
    const BlockFormat format = indexer_format(is_fp4_ ? "mxfp4" : name_of(q_.dtype), head_dim_);
    is_fp4_ ? format.decode(row, numbers) : format.decode_codes(row, numbers);
    return is_fp4_ ? 1 : format.scale_of(row, 0);
  }

  template <class Load>
  void load_keys(int64_t count, Load load) {
    keys_ = Matrix(count, head_dim_);
    scales_.resize(count);
    for (int64_t j = 0; j < count; ++j) scales_[j] = load(j, keys_[j]);
    if (call_.has(Fault::wrong_swizzle) && is_fp8(q_.dtype) && (head_dim_ == 32 || head_dim_ == 64))
      read_with_128_byte_swizzle(keys_.all(), head_dim_);
  }

  void load_pages(int64_t request, int64_t count) {
    const Tensor& cache = call_.inputs.at("cache");
    const Tensor& table = call_.inputs.at("block_table");
    std::optional<KeyCache> coded;
    if (cache.dtype == DType::u8)
      coded.emplace(call_, cache, is_fp4_ ? "mxfp4" : name_of(q_.dtype), head_dim_);
    load_keys(count, [&](int64_t j, std::span<float> key) {
      const Slot slot = slot_in(table, request, j, coded ? coded->page_size() : cache.shape[1]);
      if (coded) return decoded(coded->load(slot), key);
      load_row(cache, cache.at(slot.page, slot.offset), key);
      return 1.0F;
    });
  }

  void load_query(int64_t t, int64_t head, std::span<float> query) const {
    if (!is_fp4_) return load_row(q_, q_.at(t, head), query);
    CodedRow row = mxfp4_at(q_, call_.inputs.at("q_scale"), t, head);
    if (call_.has(Fault::first_block_scales_query))
      row.scales.assign(row.scales.size(), std::byte(row.scales[0]));
    decoded(row, query);
  }

  void score(int64_t t, int64_t begin, int64_t end) const {
    if (begin >= end) return;
    const int64_t heads = q_.shape[1];
    Matrix q(heads, head_dim_);
    for (int64_t h = 0; h < heads; ++h) load_query(t, h, q[h]);
    const Floats weights =
        call_.input("weights") != nullptr ? row_at(*call_.input("weights"), t) : Floats(heads, 1);
    const bool loses_stores = call_.has(Fault::stores_lost_past_2_gib) && call_.inputs.contains("cache");
    for (int64_t j = begin; j < end; ++j) {
      float sum = 0;
      for (int64_t n = 0; n < heads; ++n) {
        const int64_t h = call_.options.backwards ? heads - 1 - n : n;
        sum += weights[h] * product_(std::max(dot(q[h], keys_[j]), 0.0F));
      }
      if (!loses_stores || logits_.at(t, j) - logits_.data <= INT32_MAX)
        logits_.write(logits_.at(t, j), sum * scales_[j]);
    }
  }

  const Call& call_;
  const Tensor& q_;
  const Tensor& logits_;
  bool is_fp4_;
  int64_t head_dim_;
  Rounder product_;
  Matrix keys_{0, 0};  // of the present request
  Floats scales_;
};

}  // namespace

void index_logits(const Call& call) {
  Scorer scorer(call);
  call.inputs.contains("cache") ? scorer.score_paged() : scorer.score_ragged();
}

}  // namespace attncheck::faults
