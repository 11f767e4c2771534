// What an engine does on the host between the kernels of speculative decoding; see
// docs/operations/speculative.md. Bad input is rejected, and changes nothing.
#pragma once

#include <random>
#include <set>
#include <vector>

#include "core/tensor.h"

namespace attncheck::reference {

// The pages of a cache, handed out by slot and taken back whole.
class SlotPool {
 public:
  SlotPool(int64_t pages, int64_t page_size);

  // The slots of the next `count` positions of each request, which is `cache_loc` [B·count]. A request first
  // fills its last page: last_slots[b] is the slot of position seq_lens[b] - 1, and is read only if that page
  // has room.
  std::vector<int64_t> allocate(const std::vector<int64_t>& seq_lens, const std::vector<int64_t>& last_slots,
                                int64_t count);

  // Frees the pages of these slots. Each page's first slot must be among them, or part of it is still in use.
  void release(const std::vector<int64_t>& slots);

  int64_t free_pages() const { return pages_ - std::ssize(used_); }

 private:
  bool is_used(int64_t slot) const { return slot >= 0 && used_.contains(slot / page_size_); }
  int64_t take_page();

  int64_t pages_;
  int64_t page_size_;
  std::set<int64_t> used_;
  std::vector<int64_t> returned_;  // free pages that have been used, the latest last
};

// What the draft model is to read next.
struct DraftInput {
  // Token i follows position first_position + i, at which the target had the hidden state hidden[i].
  struct Request {
    int64_t id = 0;
    int64_t first_position = 0;
    std::vector<int64_t> tokens;
    Tensor hidden;  // [tokens,E]
  };

  std::vector<Request> requests;

  // The prompt without its first token, and then the sampled one. `hidden` is [prompt,E].
  static DraftInput after_prefill(int64_t id, const std::vector<int64_t>& prompt, int64_t sampled,
                                  const Tensor& hidden);

  // The emitted tokens of the requests that go on. `committed` holds the outputs of `commit` for this
  // `accept_index`, and `hidden` is [B·n,E].
  static DraftInput after_commit(const std::vector<int64_t>& ids, const Tensor& accept_index,
                                 const Tensors& committed, const Tensor& hidden);

  DraftInput filtered(const std::vector<int64_t>& ids) const;  // these requests, in this order
  DraftInput merged(const DraftInput& later) const;
};

enum class Simulation : uint8_t {
  normal,        // round(clamp(Normal(mean, 1), 1, S + 1))
  matching_mean  // floor(mean), plus one with probability frac(mean); the mean is clamped first
};

// For benchmarks: one emitted length for the whole batch, in place of a verification.
int64_t simulated_length(Simulation method, double mean, int64_t steps, std::mt19937_64& random);

}  // namespace attncheck::reference
