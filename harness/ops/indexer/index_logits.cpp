#include "harness/ops/indexer/index_logits.h"

#include "harness/ops/chunks.h"
#include "harness/ops/define.h"
#include "harness/ops/indexer/logits_hypotheses.h"
#include "harness/ops/indexer/logits_spec.h"
#include "reference/indexer/index_logits.h"

namespace attncheck {
namespace {

// The rows of a plain cache are padded to the contract's alignment. A page of bytes is not.
int64_t cache_width(const IndexLogitsArgs& a, const Contract& contract) {
  if (!a.keys.scale_bytes) return round_up(a.head_dim(), contract.alignment);
  const int64_t page_size = a.keys.page_size();
  return page_size * IndexCache{{}, a.head_dim(), page_size, a.keys.form}.key_bytes();
}

// Each request's first row, and then their end. Ragged rows are of one request while their `ks` stays the
// same.
std::vector<int64_t> request_rows(const IndexLogitsArgs& a) {
  if (a.paged) return integers_of(a.paged->cu_seqlens_q);
  std::vector<int64_t> firsts;
  for (int64_t t = 0; t <= a.tokens(); ++t) {
    if (t == 0 || t == a.tokens() || a.ks.integer(t) != a.ks.integer(t - 1)) firsts.push_back(t);
  }
  return firsts;
}

}  // namespace

Tensor inside_windows(const Tensor& logits, const std::vector<KeyWindow>& windows) {
  Tensor kept = Tensor::zeros(logits.dtype, logits.shape);
  for (int64_t t = 0; t < std::ssize(windows); ++t) {
    const auto window = [&](const Tensor& all) {
      return all.select(0, t).slice(0, windows[t].begin, windows[t].end);
    };
    window(kept).copy_from(window(logits));
  }
  return kept;
}

struct IndexLogitsOp {
  static constexpr auto kName = "index_logits";
  using Args = IndexLogitsArgs;
  using Spec = IndexLogitsSpec;

  static Contract::Schema schema() {
    Names fields = kLogitsFields;
    fields.emplace_back("poisoned_keys");
    return {.inputs = {"q", "q_scale", "weights", "k", "k_scale", "cache", "block_table"}, .fields = fields};
  }

  static CaseInfo describe(const Args& a, const Contract& contract) {
    CaseInfo info = a.paged
                        ? requests_of_logits(a).describe(cache_width(a, contract), contract)
                        : CaseInfo{.summary = fmt::format("{}, with up to {} of {}; ragged",
                                                          count_of(a.tokens(), "query", "queries"),
                                                          longest_context(a), count_of(a.columns(), "key")),
                                   .row_tensors = {"k"}};
    info.summary += fmt::format("; {} of {}; {}", count_of(a.heads(), "head"), a.head_dim(),
                                a.is_mxfp4() ? "mxfp4" : name_of(a.q.dtype));
    info.row_tensors.emplace_back("q");
    info.far = {{"logits"}, {a.paged ? "cache" : "q"}, {"logits"}, {"q"}};
    return info;
  }

  static Tensors solve(const Args& a) { return {{"logits", reference::index_logits(a)}}; }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    const reference::Arithmetic arithmetic = contract.arithmetic_for(number_type(a), a.out_dtype);
    const reference::Bounded logits = reference::index_logits(a, arithmetic);
    return judge_within("logits", actual.at("logits"), logits.value, logits.bound, arithmetic.out,
                        request_rows(a));
  }

  static Tensors defined_outputs(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    return {{"logits", inside_windows(actual.at("logits"), a.windows())}};
  }

  // A paged request ends with its last query in the piece.
  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    Chunks cut = row_chunks(c, a.tokens(), {"q", "q_scale", "weights", "ks", "ke"}, seed);
    if (!a.paged) return cut;
    for (auto& [piece, first_row] : cut.pieces) {
      const int64_t end = first_row + piece.inputs.at("q").shape[0];
      std::vector<int64_t> lengths = integers_of(a.paged->paging.lengths);
      for (int64_t b = 0; b < std::ssize(lengths); ++b) {
        const int64_t later =
            std::clamp<int64_t>(a.paged->cu_seqlens_q.integer(b + 1) - end, 0, a.paged->queries(b));
        lengths[b] = std::max<int64_t>(lengths[b] - later, 0);
      }
      piece.inputs["seq_lens"] = Tensor::of(a.paged->paging.lengths.dtype, lengths);
    }
    return cut;
  }

  static constexpr auto hypotheses = index_logits_hypotheses;
  static constexpr auto probes = index_logits_probes;
};

template Operation define_operation<IndexLogitsOp>();

}  // namespace attncheck
