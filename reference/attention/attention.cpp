#include "reference/attention/attention.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

constexpr int64_t kCacheLine = 64;

// One head's keys or values, from some key to the end of its page.
struct StoredRows {
  const Tensor* cache = nullptr;
  const std::byte* row = nullptr;
  int64_t step = 0;
  int64_t after = 0;

  bool advance() {
    if (after == 0) return false;
    --after;
    row += step;
    return true;
  }

  // GCC takes a function that only prefetches to do nothing, and drops the calls.
  [[gnu::always_inline]] void prefetch() const {
    const int64_t bytes = cache->shape[3] * size_of(cache->dtype);
    for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(row + at, 0, 2);
    __builtin_prefetch(row + bytes - 1, 0, 2);
  }
};

// Row i * group + g is query i of the request, in the g-th head that reads this KV head.
class AttentionHead : public Head {
 public:
  AttentionHead(std::shared_ptr<const AttentionArgs> args, const Request& of, int64_t kv_head,
                AlibiFactor factor, KeyFinder find_key, bool v_scale_on_weights)
      : args_(std::move(args)),
        find_key_(std::move(find_key)),
        request_(of),
        kv_head_(kv_head),
        group_(args_->group()),
        factor_(factor) {
    request = of.index;
    interleaves_passes = static_cast<bool>(find_key_);
    has_bias = args_->bias.has_value();
    const KvForm form = args_->kv_form();
    has_codes = form.has_scales();
    scales_weights = v_scale_on_weights && form.format == KvFormat::token;
    rows = of.queries * group_;
    rows_alike = args_->chosen ? group_ : 0;
    head_dim = args_->head_dim();
    head_dim_v = args_->head_dim_v();
    key_scale = descale(args_->k_descale);
    scale = args_->scale * descale(args_->q_descale) * key_scale;
    value_scale = descale(args_->v_descale);
    LogitParams::operator=(*args_);
  }

  void query(int64_t row, double* values) const override {
    args_->q.read_row(args_->q.at(token_of(row), head_of(row)), values);
  }
  void key(int64_t j, double* numbers) const override { read(&KeyPlace::k, {j, j + 1}, numbers); }
  void value(int64_t j, double* numbers) const override { read(&KeyPlace::v, {j, j + 1}, numbers); }
  void keys(KeyRange run, double* numbers) const override { read(&KeyPlace::k, run, numbers); }
  void values(KeyRange run, double* numbers) const override { read(&KeyPlace::v, run, numbers); }

  double key_unit(int64_t j) const override { return largest_scale(args_->caches->k, j); }
  double value_unit(int64_t j) const override { return largest_scale(args_->caches->v, j); }

  int64_t pass_of(int64_t j) const override { return find_key_(request_.index, j).pass; }

  KeyRange range(int64_t row) const override { return request_.range(row / group_); }
  std::vector<KeyRange> runs(int64_t row) const override { return request_.runs(row / group_, kv_head_); }
  bool is_plain() const override { return !has_gaps() && !has_bias && !args_->alibi_slopes; }

  // That of the row's list in `chosen`.
  std::vector<KeyRange> other_order(int64_t row) const override {
    if (!args_->chosen) return {};
    std::vector<KeyRange> listed;
    for (int64_t n = 0; n < args_->chosen->shape[2]; ++n) {
      const int64_t block = args_->chosen->integer(token_of(row), args_->has_head_lists() ? kv_head_ : 0, n);
      if (block >= 0) listed.push_back({block * args_->chosen_block, (block + 1) * args_->chosen_block});
    }
    if (std::ranges::is_sorted(listed, {}, &KeyRange::begin)) return {};
    return listed;
  }

  void bias(int64_t row, int64_t first, std::span<double> biases) const override {
    const int64_t i = row / group_;
    const int64_t position = request_.query_position(i);
    const int64_t head = head_of(row);
    const double slope = slope_of(row);
    const KeyRange own = request_.range(i);
    const KeyRange wanted{std::max(first, own.begin), std::min(first + std::ssize(biases), own.end)};
    const auto fill = [&](int64_t begin, int64_t end) {
      for (int64_t j = std::max(begin, wanted.begin); j < std::min(end, wanted.end); ++j) {
        if (has_gaps() && !request_.passes_masks(i, j, head)) continue;
        const auto distance = static_cast<double>(std::abs(position - request_.key_position(j)));
        biases[j - first] = given_bias(head, i, j) - slope * distance;
      }
    };
    std::ranges::fill(biases, -kInfinity);
    if (!args_->chosen) return fill(wanted.begin, wanted.end);
    const int64_t size = args_->chosen_block;
    const std::span<const int32_t> blocks = request_.chosen->of_query(i, kv_head_);
    for (auto block = std::ranges::lower_bound(blocks, wanted.begin / size);
         block != blocks.end() && *block * size < wanted.end; ++block)
      fill(*block * size, (*block + 1) * size);
  }

  double bias_magnitude(int64_t row, int64_t j) const override {
    const int64_t p = request_.query_position(row / group_);
    const int64_t r = request_.key_position(j);
    const int64_t reach = factor_ == AlibiFactor::distance ? std::abs(p - r) : std::abs(p) + std::abs(r);
    return std::abs(slope_of(row)) * static_cast<double>(reach) +
           std::abs(given_bias(head_of(row), row / group_, j));
  }

  double sink(int64_t row) const override {
    return args_->sinks ? args_->sinks->real(head_of(row)) : -kInfinity;
  }

  int64_t output_row(int64_t row) const override { return token_of(row) * args_->heads() + head_of(row); }

 private:
  int64_t token_of(int64_t row) const { return request_.first_token + row / group_; }
  int64_t head_of(int64_t row) const { return kv_head_ * group_ + row % group_; }

  // Whether a rule can hide keys inside a row's runs.
  bool has_gaps() const { return args_->custom_mask || args_->positions; }

  double largest_scale(const KvCache& cache, int64_t j) const {
    const Slot slot = args_->paging.locate(request_.index, j);
    double most = 0;
    for (int64_t c = 0; c < cache.scales->column.size; ++c)
      most = std::max(most, std::abs(cache.scales->given.read_real(cache.scales->at(slot, kv_head_, c))));
    return most;
  }

  double given_bias(int64_t head, int64_t i, int64_t j) const {
    return has_bias ? args_->bias_at(head, request_.pair(i, j)) : 0;
  }

  double slope_of(int64_t row) const {
    return args_->alibi_slopes ? args_->alibi_slopes->real(request_.index, head_of(row)) : 0;
  }

  double descale(const std::optional<Tensor>& scales) const {
    return scales ? scales->real(request_.index, kv_head_) : 1;
  }

  StoredRows locate(const Tensor* KeyPlace::* which, int64_t j) const {
    const KeyPlace place = find_key_
                               ? find_key_(request_.index, j)
                               : KeyPlace{&args_->k, &args_->v, args_->paging.locate(request_.index, j)};
    const Tensor* cache = place.*which;
    return {cache, cache->at(place.slot.page, place.slot.offset, kv_head_),
            cache->strides[1] * size_of(cache->dtype),
            find_key_ ? 0 : cache->shape[1] - place.slot.offset - 1};
  }

  void decode(const KvCache& cache, KeyRange run, double* numbers) const {
    Slot slot{0, cache.page_size()};
    for (int64_t j = run.begin; j < run.end; ++j, ++slot.offset, numbers += cache.width()) {
      if (slot.offset == cache.page_size()) slot = args_->paging.locate(request_.index, j);
      cache.decode(slot, kv_head_, numbers);
    }
  }

  // One head's keys lie too far apart for the processor to foresee, so the next run is asked for meanwhile.
  void read(const Tensor* KeyPlace::* which, KeyRange run, double* numbers) const {
    if (args_->caches)
      return decode(which == &KeyPlace::k ? args_->caches->k : args_->caches->v, run, numbers);
    const int64_t ahead = run.end - run.begin;
    StoredRows current, coming;
    for (int64_t j = run.begin; j < run.end; ++j) {
      if (!find_key_ && ahead > 1 && j + ahead < request_.keys) {
        if (!coming.advance()) coming = locate(which, j + ahead);
        coming.prefetch();
      }
      if (!current.advance()) current = locate(which, j);
      current.cache->read_row(current.row, numbers);
      numbers += current.cache->shape[3];
    }
  }

  std::shared_ptr<const AttentionArgs> args_;
  KeyFinder find_key_;
  Request request_;
  int64_t kv_head_;
  int64_t group_;
  AlibiFactor factor_;
};

}  // namespace

Problem attention_problem(const AttentionArgs& args, AlibiFactor factor, const KeyFinder& find_key,
                          bool v_scale_on_weights) {
  const auto shared = std::make_shared<const AttentionArgs>(args);
  Problem problem{args.tokens(), args.heads(), args.head_dim_v(), {}};
  problem.axes = args.axes;
  if (is_fp8(args.out_dtype))
    problem.scaled_output = {args.out_scale ? args.out_scale->real(0) : 1,
                             largest(format_of(args.out_dtype))};
  for (const Request& request : requests_of(*shared)) {
    for (int64_t kv_head = 0; request.queries > 0 && kv_head < args.kv_heads(); ++kv_head) {
      problem.parts.push_back(
          std::make_shared<AttentionHead>(shared, request, kv_head, factor, find_key, v_scale_on_weights));
    }
  }
  return problem;
}

}  // namespace attncheck::reference
