// Which keys the queries of one request see, and with what bias.
#pragma once

#include "core/attention/request.h"
#include "faults/models/flash.h"
#include "faults/models/key_rules.h"

namespace attncheck::faults {

class Visibility {
 public:
  // `lanes` is the number of keys as loaded.
  Visibility(const Call& call, const Request& request, int64_t lanes)
      : call_(call), request_(request), args_(*request.args), rules_(call, request), causal_(args_.causal) {
    for (int64_t j = 0; j < lanes; ++j) positions_.push_back(j < request.keys ? request.key_position(j) : j);
    if (args_.custom_mask) mask_ = &*args_.custom_mask;
    if (mask_ != nullptr && call.has(Fault::small_batch_causal) && request.queries * args_.group() <= 32) {
      mask_ = nullptr;
      causal_ = true;
    }
    causal_ = causal_ && mask_ == nullptr;
    if (args_.window_left >= 0) {
      const bool as_count =
          call.options.window_as_count || (call.has(Fault::radius_as_count) && request.queries == 1);
      least_ahead_ = -args_.window_left + (as_count ? 1 : 0) - (call.has(Fault::window_too_wide) ? 1 : 0);
      if (mask_ != nullptr && call.has(Fault::window_lost_under_mask)) least_ahead_ = INT64_MIN;
    }
    if (args_.window_right >= 0) most_ahead_ = args_.window_right;
    if (causal_) most_ahead_ = std::min<int64_t>(most_ahead_, call.has(Fault::causal_sees_next) ? 1 : 0);
    end_ = call.has(Fault::unmasked_padding_lanes) ? lanes : request.keys;
    if (call.has(Fault::last_key_dropped) && end_ > call.options.tile) --end_;
    if (call.has(Fault::last_page_dropped)) end_ -= end_ % args_.paging.page_size;
  }

  void set_bias(int64_t i, int64_t head, Floats& bias) const {
    const bool top_left = call_.has(Fault::top_left) && !args_.positions;
    const int64_t position = top_left ? i : request_.query_position(i);
    const float slope = slope_of(head);
    const int64_t mask_row =
        call_.has(Fault::mask_rows_by_keys) ? request_.mask_offset + i * request_.keys : request_.pair(i, 0);
    const bool by_key = call_.options.alibi_by_key_position && causal_;
    const int64_t lag = call_.has(Fault::window_of_last_query) ? request_.queries - 1 - i : 0;
    const KeyRules::Row rules = rules_.row(i, head, position);
    for (int64_t j = 0; j < std::ssize(bias); ++j) {
      const int64_t ahead = positions_[j] - position;
      const bool seen =
          j < end_ &&
          rules.admits(j, ahead - lag >= least_ahead_ && ahead <= most_ahead_ &&
                              (mask_ == nullptr || *entry_of(*mask_, head, mask_row + j) != std::byte{0}));
      bias[j] = seen ? slope * static_cast<float>(by_key ? positions_[j] : -std::abs(ahead)) : kNothing;
      if (seen && args_.bias)
        bias[j] += static_cast<float>(args_.bias->read_real(entry_of(*args_.bias, head, mask_row + j)));
      if (j >= request_.keys && call_.has(Fault::softcapped_padding))
        bias[j] = -static_cast<float>(args_.softcap);
    }
  }

  bool differs_by_head() const { return args_.alibi_slopes || !args_.heads_see_alike(); }

 private:
  // Of a mask or a bias, which may have a row for each head.
  static const std::byte* entry_of(const Tensor& pairs, int64_t head, int64_t pair) {
    return pairs.rank() == 1 ? pairs.at(pair) : pairs.at(pairs.shape[0] > 1 ? head : 0, pair);
  }

  float slope_of(int64_t head) const {
    if (!args_.alibi_slopes) return 0;
    if (call_.has(Fault::local_slopes))
      return std::exp2(-8 * static_cast<float>(head + 1) / static_cast<float>(args_.heads()));
    return static_cast<float>(args_.alibi_slopes->real(request_.index, head));
  }

  const Call& call_;
  const Request& request_;
  const AttentionArgs& args_;
  KeyRules rules_;
  std::vector<int64_t> positions_;  // of the keys
  const Tensor* mask_ = nullptr;
  bool causal_;
  int64_t least_ahead_ = INT64_MIN;
  int64_t most_ahead_ = INT64_MAX;
  int64_t end_ = 0;
};

}  // namespace attncheck::faults
