#include "reference/speculative/engine_rules.h"

#include <algorithm>
#include <cmath>

#include "core/indices.h"
#include "core/speculative/tree_limits.h"

namespace attncheck::reference {
namespace {

Tensor named(const char* name, Tensor tensor) {
  tensor.name = name;
  return tensor;
}

}  // namespace

SlotPool::SlotPool(int64_t pages, int64_t page_size) : pages_(pages), page_size_(page_size) {
  expect_size("the page size", page_size, 1, limits::kTokens);
  expect_size("the number of pages", pages, 0, INT32_MAX / page_size);
}

// With none returned, the pages in use are the first ones.
int64_t SlotPool::take_page() {
  const int64_t page = returned_.empty() ? std::ssize(used_) : returned_.back();
  if (!returned_.empty()) returned_.pop_back();
  used_.insert(page);
  return page;
}

std::vector<int64_t> SlotPool::allocate(const std::vector<int64_t>& seq_lens,
                                        const std::vector<int64_t>& last_slots, int64_t count) {
  if (last_slots.size() != seq_lens.size())
    reject("there are {} last slots for {} requests", last_slots.size(), seq_lens.size());
  expect_size("the number of slots for each request", count, 0, limits::kTokens);
  int64_t needed = 0;
  std::set<int64_t> continued;
  for (size_t b = 0; b < seq_lens.size(); ++b) {
    const int64_t length = seq_lens[b];
    expect_size(fmt::format("seq_lens[{}]", b), length, 0, limits::kTokens);
    needed += ceil_div(length + count, page_size_) - ceil_div(length, page_size_);
    if (length % page_size_ == 0) continue;
    if (!is_used(last_slots[b]) || last_slots[b] % page_size_ != (length - 1) % page_size_) {
      reject("last_slots[{}] is {}, but must be at offset {} of a page in use", b, last_slots[b],
             (length - 1) % page_size_);
    }
    if (!continued.insert(last_slots[b] / page_size_).second)
      reject("last_slots[{}] is {}, in a page that another request continues", b, last_slots[b]);
  }
  if (needed > free_pages())
    reject("the batch needs {}, but the cache has {} free", count_of(needed, "page"), free_pages());

  std::vector<int64_t> slots;
  for (size_t b = 0; b < seq_lens.size(); ++b) {
    int64_t slot = last_slots[b];
    for (int64_t position = seq_lens[b]; position < seq_lens[b] + count; ++position) {
      slot = position % page_size_ == 0 ? take_page() * page_size_ : slot + 1;
      slots.push_back(slot);
    }
  }
  return slots;
}

void SlotPool::release(const std::vector<int64_t>& slots) {
  std::set<int64_t> seen;
  for (const int64_t slot : slots) {
    if (!is_used(slot) || !seen.insert(slot).second)
      reject("slot {} is freed twice, or was never allocated", slot);
  }
  for (const int64_t slot : slots) {
    if (!seen.contains(slot - slot % page_size_))
      reject("slot {} is freed, but the first slot of its page is not", slot);
  }
  for (const int64_t slot : slots) {
    if (used_.erase(slot / page_size_) > 0) returned_.push_back(slot / page_size_);
  }
}

DraftInput DraftInput::after_prefill(int64_t id, const std::vector<int64_t>& prompt, int64_t sampled,
                                     const Tensor& hidden) {
  expect_size("the length of the prompt", std::ssize(prompt), 1, limits::kTokens);
  expect_shape(named("hidden", hidden), {{"prompt", std::ssize(prompt)}, {"E"}});
  std::vector<int64_t> tokens(prompt.begin() + 1, prompt.end());
  tokens.push_back(sampled);
  return {{{id, 0, tokens, hidden}}};
}

DraftInput DraftInput::after_commit(const std::vector<int64_t>& ids, const Tensor& accept_index,
                                    const Tensors& committed, const Tensor& hidden) {
  const Tensor& tokens = committed.at("tokens");
  const int64_t nodes = committed.at("free_mask").numel();
  expect_size("the number of ids", std::ssize(ids), tokens.shape[0], tokens.shape[0]);
  expect_shape(named("accept_index", accept_index), {{"B", tokens.shape[0]}, {"S+1", tokens.shape[1]}});
  expect_shape(named("hidden", hidden), {{"B*n", nodes}, {"E"}});
  DraftInput input;
  for (int64_t b = 0; b < std::ssize(ids); ++b) {
    if (committed.at("finished").integer(b) != 0) continue;
    const int64_t emitted = 1 + committed.at("accept_length").integer(b);
    Request request{ids[b],
                    committed.at("new_seq_lens").integer(b) - emitted,
                    {},
                    Tensor::zeros(hidden.dtype, {emitted, hidden.shape[1]})};
    for (int64_t i = 0; i < emitted; ++i) {
      const int64_t node = checked_entry(named("accept_index", accept_index), "a node", 0, nodes - 1, b, i);
      request.tokens.push_back(tokens.integer(b, i));
      request.hidden.select(0, i).copy_from(hidden.select(0, node));
    }
    input.requests.push_back(request);
  }
  return DraftInput{}.merged(input);  // which rejects a repeated id
}

DraftInput DraftInput::filtered(const std::vector<int64_t>& ids) const {
  DraftInput kept;
  for (const int64_t id : ids) {
    const auto found = std::find_if(requests.begin(), requests.end(),
                                    [id](const Request& request) { return request.id == id; });
    if (found == requests.end()) reject("the draft input has no request {}", id);
    kept.requests.push_back(*found);
  }
  return DraftInput{}.merged(kept);
}

DraftInput DraftInput::merged(const DraftInput& later) const {
  DraftInput all = *this;
  all.requests.insert(all.requests.end(), later.requests.begin(), later.requests.end());
  std::set<int64_t> ids;
  for (const Request& request : all.requests) {
    if (!ids.insert(request.id).second) reject("request {} is in the draft input twice", request.id);
    const Tensor& first = all.requests[0].hidden;
    if (request.hidden.dtype != first.dtype || request.hidden.shape[1] != first.shape[1])
      reject("the hidden states of request {} differ from the others in type or size", request.id);
  }
  return all;
}

int64_t simulated_length(Simulation method, double mean, int64_t steps, std::mt19937_64& random) {
  expect_size("the number of steps", steps, 0, limits::kTreeSteps);
  if (!std::isfinite(mean)) reject("the mean length is {}, but must be finite", mean);
  const auto clamped = [&](double length) { return std::clamp(length, 1.0, static_cast<double>(steps + 1)); };
  if (method == Simulation::normal) return std::llround(clamped(std::normal_distribution(mean)(random)));
  const double whole = std::floor(clamped(mean));
  return static_cast<int64_t>(whole) + (std::bernoulli_distribution(clamped(mean) - whole)(random) ? 1 : 0);
}

}  // namespace attncheck::reference
