#include "reference/cache/compress_kv.h"

#include "harness/ops/cache/compress_hypotheses.h"
#include "harness/ops/cache/compress_spec.h"
#include "harness/ops/cache/compress_verdict.h"
#include "harness/ops/chunks.h"
#include "harness/ops/define.h"

namespace attncheck {
namespace {

std::string compression_summary(const CompressKvArgs& a) {
  constexpr int64_t kShown = 4;
  const Requests requests = requests_of(a);
  std::string text = count_of(std::ssize(requests), "request");
  for (int64_t b = 0; b < std::min(std::ssize(requests), kShown); ++b)
    text += fmt::format("{} {} new of {}", b == 0 ? ":" : ",", requests[b].queries, requests[b].keys);
  return fmt::format("{}{}; ratio {}; page {}; {} of {}", text, std::ssize(requests) > kShown ? ", ..." : "",
                     a.ratio, a.paging.page_size, count_of(a.head_dim(), "number"), name_of(a.x.dtype));
}

// [T,bytes]: what each closing token's slot holds, and zeros for the other tokens.
Tensor entries_by_token(const CompressKvArgs& a, const Tensor& written) {
  const EntryCache cache = a.cache->in(written.compact());
  Tensor entries = Tensor::zeros(DType::u8, {a.tokens(), cache.defined_bytes()});
  for (const auto [token, slot] : a.closing_slots().stores()) {
    std::byte* to = entries.at(token);
    for (const std::span<std::byte> part : cache.at(slot).defined()) to = std::ranges::copy(part, to).out;
  }
  return entries;
}

}  // namespace

struct CompressKvOp {
  static constexpr auto kName = "compress_kv";
  using Args = CompressKvArgs;
  using Spec = CompressKvSpec;

  static Contract::Schema schema() {
    return {.inputs = {"x", "scores", "cos_sin", "state_cache", "block_table", "cache", "slot_mapping"},
            .optional_outputs = {"out"},
            .fields = kCompressFields};
  }

  static CaseInfo describe(const Args& a, const Contract& contract) {
    const Names rows = a.scores ? Names{"x", "scores"} : Names{"x"};
    CaseInfo info{.summary = compression_summary(a),
                  .row_tensors = rows,
                  .caches = {"state_cache"},
                  .tables = {"block_table"}};
    info.row_tensors.insert(info.row_tensors.end(), {"state_cache", "out"});
    if (a.score_bias) info.row_tensors.emplace_back("score_bias");
    if (a.cache) {
      info.caches.insert(info.caches.begin(), "cache");
      info.slots = {"slot_mapping"};
      info.page_size = a.cache->page_size;
      info.fixed_pages = a.mapping.pages_to_reserved(info.page_size);
      if (a.cache->coded == 0) info.row_tensors.emplace_back("cache");
      if (a.cache->format == "v4") info.whole_pages = {"cache"};
    }
    info.far = {info.caches, rows};
    if (!contains(contract.omits, "out")) info.far.push_back({"out"});
    return info;
  }

  static std::string unsupported(const Args& a, const Contract& contract) {
    return !a.cache && contains(contract.omits, "out") ? "the contract omits out, and the case has no cache"
                                                       : "";
  }

  static constexpr auto solve = reference::compress_kv;

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    return judge_compression(a, contract, actual);
  }

  // The state is exact, so it repeats if it is right.
  static Tensors defined_outputs(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    Tensors defined;
    if (const auto out = actual.find("out"); out != actual.end()) {
      const Tensor kept = defined["out"] = Tensor::zeros(out->second.dtype, out->second.shape);
      for (const Args::Token& token : a.closing_tokens())
        kept.select(0, token.row).copy_from(out->second.select(0, token.row));
    }
    if (a.cache) defined["stored entry"] = entries_by_token(a, actual.at("cache"));
    return defined;
  }

  // A piece finds the tokens of the earlier pieces in the state.
  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    Chunks cut = row_chunks(c, a.tokens(), {"x", "scores"}, seed);
    for (auto& [piece, first] : cut.pieces) {
      const int64_t end = first + piece.inputs.at("x").shape[0];
      piece.inputs["seq_lens"] = seq_lens_before_row(c, end);
      piece.inputs["state_cache"] = reference::with_new_states(a, first).state_cache;
      if (!a.cache) continue;
      const int64_t mapped = a.mapping.slots.shape[0];
      piece.inputs["slot_mapping"] =
          a.mapping.slots.slice(0, std::min(first, mapped), std::min(end, mapped)).clone();
    }
    return cut;
  }

  static constexpr auto hypotheses = compress_kv_hypotheses;
};

template Operation define_operation<CompressKvOp>();

}  // namespace attncheck
