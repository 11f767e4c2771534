#include "harness/ops/indexer/index_logits.h"

#include <cmath>

#include "core/limits.h"
#include "harness/ops/chunks.h"
#include "harness/ops/define.h"
#include "harness/ops/indexer/index_batch.h"
#include "harness/ops/indexer/logits_hypotheses.h"
#include "reference/indexer/index_logits.h"

namespace attncheck {
namespace {

// The keys of a request with no queries are live, so they are poisoned only if the contract asks.
bool is_written(const RequestSpec& request, const Contract& contract) {
  return request.queries > 0 || contract.poisoned_keys != PoisonedKeys::masked;
}

IndexBatchArgs batch_of(const IndexLogitsArgs& a) { return {a.paged, a.tokens()}; }

// The most keys that a request has; or, in a ragged case, that a row sees.
int64_t longest_context(const IndexLogitsArgs& a) {
  if (a.paged) return most_keys(batch_of(a).requests());
  int64_t longest = 0;
  for (const KeyWindow& window : a.windows()) longest = std::max(longest, window.end - window.begin);
  return longest;
}

std::optional<bool> has_unordered_windows(const IndexLogitsArgs& a) {
  if (a.paged) return std::nullopt;
  const std::vector<KeyWindow> windows = a.windows();
  return !std::ranges::is_sorted(windows, {}, &KeyWindow::begin) ||
         !std::ranges::is_sorted(windows, {}, &KeyWindow::end);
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

enum class Values : uint8_t { normal, offset, wide };
const Names kValuesNames{"normal", "offset", "wide"};

struct IndexLogitsSpec {
  uint64_t seed = 0;
  IndexBatch batch;
  DType dtype = DType::e4m3fn;
  int64_t heads = 1;
  int64_t head_dim = 32;
  bool paged = false;
  bool k_scale = true;
  bool unordered_windows = false;
  Values family = Values::normal;
  PlacementSpec placement;

  bool operator==(const IndexLogitsSpec&) const = default;

  static SettingRows<IndexLogitsSpec, IndexLogitsArgs> settings() {
    using S = IndexLogitsSpec;
    using A = IndexLogitsArgs;
    SettingRows<S, A> rows;
    rows.add(Setting::choice("form", {"paged", "ragged"})).read([](const A& a) {
      return a.paged ? "paged" : "ragged";
    });
    rows.add(Setting::choice("dtype", {"e4m3fn", "e4m3fnuz", "bf16", "f16"})).read([](const A& a) {
      return a.q.dtype;
    });
    rows.add(Setting::integer("heads", 1, limits::kHeads)).classes(size_classes::kHeads).read(&A::heads);
    rows.add(Setting::integer("head_dim", 1, limits::kHeadDim))
        .classes(size_classes::kHeadDim)
        .tile(size_classes::kChannelTile)
        .read(&A::head_dim);
    rows.add(Setting::flag("k_scale")).read([](const A& a) {
      return a.paged ? std::nullopt : std::optional(a.keys.scale_bytes.has_value());
    });
    rows.add(Setting::flag("unordered_windows")).member(&S::unordered_windows).read(has_unordered_windows);
    rows.add(Setting::flag("long_context")).read([](const A& a) {
      return longest_context(a) > kLongIndexContext;
    });
    rows.add(Setting::choice("family", kValuesNames))
        .member(&S::family)
        .weights({{"normal", 2}, {"offset", 1}, {"wide", 1}})
        .shrinks_to("normal");
    rows.add_part(IndexBatch::settings(), &S::batch, batch_of);
    return rows;
  }

  static IndexLogitsSpec draw(Draw& d, const DrawContext& context) {
    const bool full = context.size == Size::full;
    IndexLogitsSpec s;
    s.seed = d.bits();
    s.paged = d.choice("form", {{"paged", 3}, {"ragged", 2}}) == "paged";
    s.dtype = dtype_named(d.choice("dtype", {{"e4m3fn", 3}, {"e4m3fnuz", 2}, {"bf16", 2}, {"f16", 1}}));
    if (s.paged && !is_fp8(s.dtype)) d.rule_out("dtype");
    const int64_t long_keys = IndexBatch::propose_long_keys(d, context);
    const bool narrow = !full && long_keys > 100000;
    s.heads = d.integer("heads", [&] {
      return narrow                       ? d.between(1, 8)
             : d.chance(full ? 0.7 : 0.3) ? d.one_of({64, 64, 32})
                                          : d.log_between(1, 128);
    });
    s.head_dim = d.integer("head_dim", [&]() -> int64_t {
      return narrow ? 16 : d.chance(0.2) ? 8 * d.between(1, 32) : d.one_of({32, 64, 128, 128});
    });
    if (s.paged) {
      for (const char* name : {"k_scale", "unordered_windows"}) d.leave_out(name);
    } else {
      s.k_scale = d.flag("k_scale", is_fp8(s.dtype) ? 0.85 : 0.15);
      s.unordered_windows = d.flag("unordered_windows", 0.3);
    }
    const int64_t products = round_up(s.heads, 16) * (s.head_dim + 32);
    s.batch = IndexBatch::draw(d, context,
                               {.pairs = (full ? 8'000'000'000 : 60'000'000) / products,
                                .tokens = full ? 2048 : 150,
                                .long_keys = long_keys,
                                .paged = s.paged});
    settings_of<IndexLogitsSpec>().draw(s, d, context);
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<IndexLogitsSpec> shrinks() const {
    using S = IndexLogitsSpec;
    Shrinks<S> shrinks(*this);
    shrinks.part(&S::batch);
    shrinks.lower(&S::heads, 1);
    shrinks.lower_to(&S::head_dim, {8, 32, 64, 128});
    settings_of<S>().shrink(shrinks);
    if (!paged) shrinks.set(&S::k_scale, false);
    shrinks.part(&S::placement);
    return shrinks.take();
  }

  // FP8 codes fill their range, as they do after `quantize`; `unit` is what stands for 1.
  double unit() const { return is_fp8(dtype) ? 64 : 1; }

  void fill(std::span<double> row, KeyedRandom random) const {
    const bool zeros = family == Values::wide && random("zeros").chance(0.05);
    for (int64_t i = 0; i < std::ssize(row); ++i) {
      const double x = unit() * random[i].normal();
      row[i] = zeros                      ? 0
               : family == Values::offset ? 2 * unit() + x / 2
               : family == Values::wide   ? std::ldexp(x, 3 - static_cast<int>(random[i][0].below(20)))
                                          : x;
    }
  }

  void add_key(const KeyPages& keys, Slot slot, const RequestSpec& request, int64_t j) const {
    const KeyedRandom random = KeyedRandom(seed)[-1 - request.id][j];
    std::vector<double> codes(head_dim);
    fill(codes, random);
    store_key(keys, slot, codes, k_scale ? std::exp2(random[-1].uniform(-3, 3)) / unit() : 1);
  }

  Tensor add_unused(Case& c, const std::string& name, DType type, const Shape& shape,
                    const Contract& contract) const {
    return c.inputs[name] = placement.poisoned(name, type, shape, contract);
  }

  void add_paged_keys(Case& c, const Contract& contract) const {
    const Paging paging =
        batch.add_tables(c.inputs, KeyedRandom(seed)("pages"), placement.poison_for("block_table", contract))
            .paging;
    const IndexCache cache = unused_cache(paging, head_dim, dtype, placement.poison_for("cache", contract));
    const KeyPages keys = KeyPages::of(cache, dtype);
    for (int64_t b = 0; b < paging.batch; ++b) {
      const RequestSpec& request = batch.requests[b];
      for (int64_t j = 0; is_written(request, contract) && j < request.keys; ++j)
        add_key(keys, paging.locate(b, j), request, j);
    }
    c.inputs["cache"] = cache.bytes;
  }

  // Spare keys lie before each request, so that no window starts on a tile by design.
  void add_ragged_keys(Case& c, const Contract& contract) const {
    std::vector<int64_t> firsts, ks, ke;
    int64_t total = batch.spare;
    for (const RequestSpec& request : batch.requests) {
      firsts.push_back(total);
      for (int64_t i = 0; i < request.queries; ++i) {
        const KeyedRandom random = KeyedRandom(seed)("window")[request.id][i];
        const bool any = unordered_windows && i > 0;
        const int64_t causal = std::max<int64_t>(request.keys - request.queries + i + 1, 0);
        const int64_t end = !unordered_windows ? causal : any ? random.below(request.keys + 1) : request.keys;
        ks.push_back(total + (any ? random("begin").below(end + 1) : 0));
        ke.push_back(total + end);
      }
      total += request.keys + batch.spare;
    }
    const Tensor k = add_unused(c, "k", dtype, {total, head_dim}, contract);
    const KeyPages keys = KeyPages::ragged(
        k, k_scale ? std::optional(add_unused(c, "k_scale", DType::f32, {total}, contract)) : std::nullopt);
    for (size_t b = 0; b < firsts.size(); ++b) {
      const RequestSpec& request = batch.requests[b];
      for (int64_t j = 0; is_written(request, contract) && j < request.keys; ++j)
        add_key(keys, {firsts[b] + j, 0}, request, j);
    }
    c.inputs["ks"] = Tensor::of(batch.index_dtype, ks);
    c.inputs["ke"] = Tensor::of(batch.index_dtype, ke);
  }

  void add_queries(Case& c, const Contract& contract) const {
    const Tensor q = add_unused(c, "q", dtype, {batch.tokens(), heads, head_dim}, contract);
    const Tensor weights = add_unused(c, "weights", DType::f32, {batch.tokens(), heads}, contract);
    std::vector<double> row(head_dim);
    int64_t first = 0;
    for (const RequestSpec& request : batch.requests) {
      for (int64_t n = 0; n < request.queries * heads; ++n) {
        const KeyedRandom random = KeyedRandom(seed)[request.id][n / heads][n % heads];
        fill(row, random);
        q.write_row(q.at(first + n / heads, n % heads), row.data());
        const double gate = random[-1].normal();
        weights.write(weights.at(first + n / heads, n % heads),
                      (family == Values::offset ? std::abs(gate) : gate) / (11 * unit()));
      }
      first += request.queries;
    }
  }

  Case build(const Contract& contract) const {
    Case c;
    add_queries(c, contract);
    if (paged) {
      add_paged_keys(c, contract);
    } else {
      add_ragged_keys(c, contract);
    }
    return c;
  }
};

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
    return {.inputs = {"q", "weights", "k", "k_scale", "cache", "block_table"}, .fields = fields};
  }

  static CaseInfo describe(const Args& a, const Contract& contract) {
    CaseInfo info = a.paged
                        ? batch_of(a).describe(
                              a.paged->paging.page_size * (a.head_dim() + IndexCache::kScaleBytes), contract)
                        : CaseInfo{.summary = fmt::format("{}, with up to {} of {}; ragged",
                                                          count_of(a.tokens(), "query", "queries"),
                                                          longest_context(a), count_of(a.columns(), "key")),
                                   .row_tensors = {"k"}};
    info.summary +=
        fmt::format("; {} of {}; {}", count_of(a.heads(), "head"), a.head_dim(), name_of(a.q.dtype));
    info.row_tensors.emplace_back("q");
    info.far = {{"logits"}, {a.paged ? "cache" : "q"}, {"logits"}, {"q"}};
    return info;
  }

  static Tensors solve(const Args& a) { return {{"logits", reference::index_logits(a)}}; }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    const reference::Arithmetic arithmetic = contract.arithmetic_for(a.q.dtype, DType::f32);
    const reference::Bounded logits = reference::index_logits(a, arithmetic);
    return judge_within("logits", actual.at("logits"), logits.value, logits.bound, arithmetic.out,
                        request_rows(a));
  }

  static Tensors defined_outputs(const Args& a, const Contract& /*contract*/, const Tensors& actual) {
    return {{"logits", inside_windows(actual.at("logits"), a.windows())}};
  }

  // A paged request ends with its last query in the piece.
  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    Chunks cut = row_chunks(c, a.tokens(), {"q", "weights", "ks", "ke"}, seed);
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
