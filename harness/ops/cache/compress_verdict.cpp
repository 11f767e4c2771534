#include "harness/ops/cache/compress_verdict.h"

#include "core/error.h"
#include "core/parallel.h"
#include "harness/generate/requests.h"
#include "harness/judge/code_verdict.h"
#include "harness/ops/cache/entry_verdict.h"
#include "reference/cache/compress_kv.h"
#include "reference/indexer/hadamard.h"

namespace attncheck {
namespace {

using reference::BoundedEntry;
using ClosingTokens = std::vector<CompressKvArgs::Token>;

// Pooling has no matrix product, so unless the contract says otherwise its weights stay in fp32.
reference::Arithmetic declared_compression(const CompressKvArgs& a, Contract contract, DType output) {
  if (contract.arithmetic.weights == Precision::automatic) contract.arithmetic.weights = Precision::f32;
  return contract.arithmetic_for(a.x.dtype, output);
}

reference::CompressArithmetic compress_arithmetic(const CompressKvArgs& a, const Contract& contract) {
  const reference::Arithmetic declared = declared_compression(a, contract, DType::bf16);
  reference::Rounding step{reference::kAddition, reference::kTiniest};
  reference::Rounding last = step;
  if (contract.arithmetic.activations != Precision::f32) {
    constexpr double kF16Underflow = 0x1p-25;  // a step may round to the type of x instead
    step = {declared.out.relative, a.x.dtype == DType::f16 ? kF16Underflow : reference::kTiniest};
    // The store to bf16 is allowed for elsewhere, and rounding to bf16 twice changes nothing.
    if (a.x.dtype == DType::f16) last = {0x1p-11, kF16Underflow};
    if (a.out_dtype != DType::bf16 || declared.out.biased) last = step;
  }
  return {step, last, declared.weights, declared.exp_error};
}

// Says whose row it is, if the first wrong element is in a new token's.
Verdict judge_states(const CompressKvArgs& stored, const Tensor& actual) {
  Verdict verdict = judge_exact({{"state_cache", stored.state_cache}}, {{"state_cache", actual}});
  if (!verdict.failed()) return verdict;
  const Shape at = unravel(first_difference(stored.state_cache, actual), actual.shape);
  for (const CompressKvArgs::Token& token : stored.new_tokens()) {
    if (stored.state_row(token.request, token.position) != stored.state_cache.at(at[0], at[1])) continue;
    verdict.detail += fmt::format("; it is {} of token {} of request {}",
                                  at[2] < stored.width() ? "x" : "a score", token.position, token.request);
    return verdict;
  }
  verdict.detail += "; no new token has that row";
  return verdict;
}

Verdict judge_entry_rows(const CompressKvArgs& a, const ClosingTokens& closing,
                         const std::vector<BoundedEntry>& entries, const Tensor& out,
                         const reference::Rounding& rounding) {
  const reference::Bounded expected{Tensor::zeros(DType::f64, out.shape),
                                    Tensor::full(DType::f64, out.shape, kNaN)};
  for (size_t i = 0; i < closing.size(); ++i) {
    expected.value.write_row(expected.value.at(closing[i].row), entries[i].value.data());
    expected.bound.write_row(expected.bound.at(closing[i].row), entries[i].bound.data());
  }
  Verdict verdict =
      judge_within("out", out, expected.value, expected.bound, rounding, integers_of(a.cu_seqlens_q));
  for (size_t i = 0; a.hadamard && !verdict.failed() && i < closing.size(); ++i) {
    std::vector<double> excess(a.head_dim());
    for (int64_t c = 0; c < a.head_dim(); ++c) {
      const double given = out.real(closing[i].row, c);
      excess[c] = std::isinf(given) ? 0 : std::abs(given - entries[i].value[c]) - rounding.at(given);
    }
    const Verdict whole = judge_distance(entries[i], excess);
    verdict = both(verdict, whole.failed() ? in_output("out", {closing[i].row}, whole) : whole);
  }
  return verdict;
}

// With the stored entries put back, the cache must be as it was.
Verdict judge_other_entries(const EntryCache& before, const EntryCache& after, const SlotMapping& slots) {
  const EntryCache undone = after.in(after.tensor.clone());
  for (const SlotMapping::Store& store : slots.stores()) {
    const EntryBytes from = before.at(store.slot);
    const EntryBytes to = undone.at(store.slot);
    for (const auto part : {&EntryBytes::codes, &EntryBytes::scales, &EntryBytes::tail, &EntryBytes::spare})
      std::ranges::copy(from.*part, (to.*part).begin());
  }
  const int64_t changed = first_difference(before.tensor, undone.tensor);
  if (changed < 0) return {};
  return in_output("cache", unravel(changed, before.tensor.shape),
                   Verdict::failure(FailureKind::wrong, "it changed, but is in no closing token's slot"));
}

Verdict judge_entry_cache(const CompressKvArgs& a, const ClosingTokens& closing,
                          const std::vector<BoundedEntry>& entries, const Tensor& actual,
                          const reference::Rounding& to_bf16) {
  const EntryCache after = a.cache->in(actual.compact());
  const SlotMapping slots = a.closing_slots();
  Verdict verdict;
  for (size_t i = 0; i < closing.size() && !verdict.failed(); ++i) {
    if (!slots.is_stored(closing[i].row)) continue;
    const SlotMapping::Store store{closing[i].row, slots.slots.integer(closing[i].row)};
    Verdict stored = judge_stored_entry(entries[i], after, store.slot, to_bf16);
    if (stored.outcome != Outcome::pass)
      stored.detail = place_of("cache", after.page_size, store, "x") + ": " + stored.detail;
    if (stored.failed()) stored.output = "cache";
    verdict = both(verdict, stored);
  }
  return both(verdict, judge_other_entries(a.cache->in(a.cache->tensor.compact()), after, slots));
}

}  // namespace

Verdict judge_compression(const CompressKvArgs& a, const Contract& contract, const Tensors& actual) {
  const CompressKvArgs stored = reference::with_new_states(a);
  Verdict verdict = judge_states(stored, actual.at("state_cache"));
  if (verdict.failed()) return verdict;

  const ClosingTokens closing = a.closing_tokens();
  const reference::CompressArithmetic arithmetic = compress_arithmetic(a, contract);
  std::vector<BoundedEntry> entries(closing.size());
  parallel_for(std::ssize(closing),
               [&](int64_t i) { entries[i] = reference::bounded_entry(stored, closing[i], arithmetic); });
  if (const auto out = actual.find("out"); out != actual.end()) {
    verdict = judge_entry_rows(a, closing, entries, out->second,
                               declared_compression(a, contract, a.out_dtype).out);
  }
  if (verdict.failed() || !a.cache) return verdict;
  return both(verdict, judge_entry_cache(a, closing, entries, actual.at("cache"),
                                         declared_compression(a, contract, DType::bf16).out));
}

}  // namespace attncheck
