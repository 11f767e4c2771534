// The value families. A value depends on a request's id and its logical coordinates, never on where it is
// stored.
#pragma once

#include <map>
#include <span>

#include "core/keyed_random.h"
#include "harness/ops/attention/attention_spec.h"

namespace attncheck {

// Channel 0 steers the logits: every query holds the same number there, so a key's entry sets its height.
class AttentionValues {
 public:
  explicit AttentionValues(const AttentionSpec& spec);

  void query(const RequestSpec& request, int64_t i, int64_t head, std::span<double> row) const;
  void key(const RequestSpec& request, int64_t j, int64_t kv_head, std::span<double> row) const;
  void value(const RequestSpec& request, int64_t j, int64_t kv_head, std::span<double> row) const;

  // For a key that a mask hides: so large that a leak shows, and so small that a weight of 0 removes it.
  void masked_value(const RequestSpec& request, int64_t j, int64_t kv_head, std::span<double> row) const;

  // Stored values are divided by this, and descales lie around it.
  double descale(DType dtype) const;
  double kv_descale() const;
  double out_scale() const;
  double sink(int64_t head) const;

  // In the draft tree of a request's queries; -1 for a root.
  int64_t parent(const RequestSpec& request, int64_t i) const;

 private:
  void spread_block_scales(int64_t kv_head, std::span<double> row) const;
  bool is_shared(const RequestSpec& request, int64_t j) const;
  KeyedRandom key_random(const char* label, const RequestSpec& request, int64_t j, int64_t kv_head) const;
  std::vector<int64_t> find_needles(const RequestSpec& request) const;

  const AttentionSpec& spec_;
  KeyedRandom random_;
  double spread_ = 1;    // the standard deviation of a logit
  double height_ = 0;    // where the logits that matter lie
  double steering_ = 0;  // channel 0 of every query; 0 if it is a channel like any other
  double mass_ = 0;      // roughly the LSE of a row, before the softcap
  std::map<int64_t, std::vector<int64_t>> needles_;  // by request id, sorted
};

}  // namespace attncheck
