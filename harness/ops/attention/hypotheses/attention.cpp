// Hypotheses about masks, heads and merges, for the operations that yield an attention state.
#include <algorithm>
#include <numbers>
#include "core/attention/cascade_attention.h"

#include "core/error.h"
#include "harness/ops/attention/attention.h"
#include "harness/ops/attention/attention_paths.h"
#include "harness/ops/attention/hypotheses/hypotheses.h"
#include "harness/ops/attention/hypotheses/softmax_rows.h"
#include "reference/attention/dcp_attention.h"
#include "reference/attention/merge_states.h"
#include "reference/mla/mla.h"

namespace attncheck {
namespace {

// A key as a kernel's mask meets it.
struct Pair {
  const Request& request;
  int64_t i;
  int64_t j;
  int64_t ahead;  // the key's position less the query's
  int64_t head;

  int64_t entry() const { return request.pair(i, j); }
  int64_t position() const { return j - ahead; }  // the query's, in a case without `positions`
  int64_t kv_head() const { return head / request.args->group(); }
};

// Where a kernel may look for a pair's entry in a mask or a bias.
struct Misreading {
  std::string claim;
  int64_t (*entry)(const Pair&) = [](const Pair& p) { return p.entry(); };
  int64_t (*head)(const Pair&) = [](const Pair& p) { return p.head; };
};

std::vector<Misreading> misreadings(const std::string& name, bool by_head, bool has_stride) {
  std::vector<Misreading> all{
      {"every query gets the first row of " + name, [](const Pair& p) { return p.request.pair(0, p.j); }},
      {"every request reads " + name + " from its start",
       [](const Pair& p) { return p.entry() - p.request.mask_offset; }},
      {name + " is transposed",
       [](const Pair& p) { return p.request.mask_offset + p.j * p.request.queries + p.i; }}};
  if (has_stride) {  // first, since with one key it is the same as a transposed mask
    all.insert(all.begin(),
               {"the rows of " + name + " are stepped by the number of keys, not by mask_stride",
                [](const Pair& p) { return p.request.mask_offset + p.i * p.request.keys + p.j; }});
  }
  if (!by_head) return all;
  all.push_back({.claim = "every head gets the first head's part of " + name,
                 .head = [](const Pair& /*p*/) { return int64_t{0}; }});
  all.push_back({.claim = name + " is indexed by the KV head, not by the query head",
                 .head = [](const Pair& p) { return p.head / p.request.args->group(); }});
  return all;
}

// The mask as a kernel may have it.
struct Rule {
  bool causal;
  std::optional<int64_t> left;
  std::optional<int64_t> right;
  std::function<bool(const Pair&)> mask;
  std::function<double(const Pair&)> bias;
  int64_t causal_shift = 0;
  int64_t query_shift = 0;
  bool other_corner = false;
  int64_t chunk = 0;
  int64_t chunks_back = 0;
  int64_t chunk_shift = 0;  // is added to both positions
  std::function<bool(const Pair&)> in_span;
  std::function<bool(const Pair&)> is_chosen;

  static Rule of(const AttentionArgs& args) {
    Rule rule{args.causal && !args.custom_mask};
    if (args.window_left >= 0) rule.left = args.window_left;
    if (args.window_right >= 0) rule.right = args.window_right;
    if (args.custom_mask) rule.mask = [](const Pair& p) { return mask_entry(p.head, p.entry(), p); };
    if (args.bias) rule.bias = [](const Pair& p) { return bias_entry(p.head, p.entry(), p); };
    rule.chunk = args.chunk;
    rule.chunks_back = args.chunks_back;
    if (args.spans) rule.in_span = [](const Pair& p) { return shares_span(p, p.request.index, 0, 0); };
    if (args.chosen) rule.is_chosen = [](const Pair& p) { return is_listed(p, p.i, p.kv_head(), p.j); };
    return rule;
  }

  // Among the spans of a request, with their ends moved.
  static bool shares_span(const Pair& p, int64_t request, int64_t first_shift, int64_t last_shift) {
    const Tensor& spans = *p.request.args->spans;
    for (int64_t n = 0; n < spans.shape[1]; ++n) {
      const int64_t first = spans.integer(request, n, 0);
      const int64_t last = spans.integer(request, n, 1);
      if (last > first && std::min(p.j, p.position()) - first_shift >= first &&
          std::max(p.j, p.position()) - last_shift <= last)
        return true;
    }
    return false;
  }

  static bool is_listed(const Pair& p, int64_t i, int64_t kv_head, int64_t key) {
    return p.request.chosen->has(i, kv_head, key / p.request.args->chosen_block);
  }

  bool is_in_chunks(const Pair& p) const {
    if (p.position() < 0) return false;
    const int64_t back = (p.position() + chunk_shift) / chunk - (p.j + chunk_shift) / chunk;
    return back >= 0 && back <= chunks_back;
  }

  static bool mask_entry(int64_t head, int64_t entry, const Pair& p) {
    return p.request.args->mask_at(head, entry);
  }

  // An entry that the case does not use may be NaN. It then hides its key.
  static double bias_entry(int64_t head, int64_t entry, const Pair& p) {
    const double given = p.request.args->bias_at(head, entry);
    return given < kInfinity ? given : -kInfinity;
  }

  bool sees(const Pair& p) const {
    if (is_chosen && !is_chosen(p)) return false;
    if (in_span && in_span(p)) return true;
    return (!causal || p.ahead <= causal_shift) && (!left || p.ahead >= -*left) &&
           (!right || p.ahead <= *right) && (!mask || mask(p)) && (chunk == 0 || is_in_chunks(p));
  }
};

class Attention {
 public:
  using ProblemOf = std::function<reference::Problem(const AttentionArgs&)>;

  Attention(HypothesisTester& tester, const AttentionArgs& args, const reference::Arithmetic& arithmetic,
            const ProblemOf& problem_of)
      : args_(args),
        requests_(requests_of(args)),
        rows_(tester, problem_of(args), problem_of(unmasked(args)), arithmetic) {}

  void propose() const {
    causality();
    windows();
    custom_masks();
    biases();
    chunks();
    spans();
    chosen_keys();
    kv_heads();
    unshifted_sinks();
    softmax_hypotheses(rows_, args_.paging.page_size);
  }

  // `first_pass` is for a kernel that attends in passes: how many of a request's keys the first one takes.
  void roundings(const std::function<int64_t(const Request&)>& first_pass = nullptr) const {
    RoundingContext context{args_.q.dtype};
    if (first_pass) context.first_pass = [&](const Row& row) { return first_pass(request_of(row)); };
    const Precision states = rows_.tester().contract().arithmetic.states;
    context.states = states == Precision::automatic ? args_.out_dtype
                     : states == Precision::bf16    ? DType::bf16
                     : states == Precision::f16     ? DType::f16
                                                    : DType::f32;
    softmax_roundings(rows_, context);
  }

  // For a kernel that attends to chunks apart and merges them. `chunk_of` says which one a key is in.
  void merges(const std::function<int64_t(const Request&, int64_t)>& chunk_of) const {
    for (const double factor : {std::numbers::log2e, std::numbers::ln2}) {
      const char* claim = factor > 1 ? "the merge takes LSEs in base 2 for natural ones"
                                     : "the merge takes natural LSEs for ones in base 2";
      rows_.consider({cause::kLseBase, claim}, [&](const Row& row) {
        const Request& request = request_of(row);
        const RowNumbers n = rows_.numbers(row, /*with_values=*/false);
        const double top = n.top();
        std::map<int64_t, double> masses;
        for (int64_t j = 0; j < n.keys(); ++j)
          masses[chunk_of(request, n.first + j)] += std::max(std::exp(n.logit(j) - top), 1e-300);
        return std::optional(Alteration{.ignores_lse = true, .shift = [=, &request](int64_t j) {
                                          return (factor - 1) * std::log(masses.at(chunk_of(request, j)));
                                        }});
      });
    }
  }

 private:
  static AttentionArgs unmasked(AttentionArgs args) {
    args.causal = false;
    args.window_left = args.window_right = -1;
    args.custom_mask.reset();
    args.bias.reset();
    args.chosen.reset();
    args.spans.reset();
    args.chunk = args.chunks_back = 0;
    return args;
  }

  const Request& request_of(const Row& row) const {
    return *std::ranges::find_if(requests_,
                                 [&](const Request& r) { return row.token < r.first_token + r.queries; });
  }

  void consider(const Hypothesis& hypothesis, const std::function<void(Rule&)>& change) const {
    Rule rule = Rule::of(args_);
    change(rule);
    rows_.consider(hypothesis, [&](const Row& row) {
      const Request& request = request_of(row);
      const int64_t i = row.token - request.first_token;
      const int64_t head = row.head_index;
      const double slope = args_.alibi_slopes ? args_.alibi_slopes->real(request.index, row.head_index) : 0;
      return std::optional(Alteration{
          .unmasked = true, .shift = [=, &rule, &request](int64_t j) {
            const int64_t right = request.key_position(j) - request.query_position(i);
            const int64_t other = j - i - (request.args->top_left ? request.keys - request.queries : 0);
            const Pair pair{request, i, j, (rule.other_corner ? other : right) - rule.query_shift, head};
            if (!rule.sees(pair)) return -kInfinity;
            return slope * static_cast<double>(std::abs(right) - std::abs(pair.ahead)) +
                   (rule.bias ? rule.bias(pair) : 0);
          }});
    });
  }

  void causality() const {
    consider(args_.top_left ? Hypothesis{cause::kTopLeft, "queries are aligned bottom-right, not top-left",
                                         "the last query sees the last key"}
                            : Hypothesis{cause::kTopLeft, "queries are aligned top-left, not bottom-right",
                                         "query i is at position i"},
             [](Rule& rule) { rule.other_corner = true; });
    if (!Rule::of(args_).causal) return;
    consider({cause::kCausalOffset, "the causal mask is off by one", "each query sees the next key too"},
             [](Rule& rule) { rule.causal_shift = 1; });
    consider({cause::kCausalOffset, "the causal mask is one short", "no query sees its own key"},
             [](Rule& rule) { rule.causal_shift = -1; });
    consider({cause::kCausalOffset, "the causal mask is not applied"},
             [](Rule& rule) { rule.causal = false; });
    for (const int shift : {1, -1}) {
      consider({cause::kCausalOffset,
                fmt::format("the queries' positions are one too {}", shift > 0 ? "high" : "low"), "",
                Evidence::partial},
               [&](Rule& rule) { rule.query_shift = shift; });
    }
  }

  void windows() const {
    for (const auto side : {&Rule::left, &Rule::right}) {
      const std::optional<int64_t> radius = Rule::of(args_).*side;
      if (!radius) continue;
      const char* name = side == &Rule::left ? "window_left" : "window_right";
      for (const int step : {1, -1}) {
        consider({cause::kWindow, fmt::format("the window is one key too {}", step > 0 ? "wide" : "narrow"),
                  *radius + step < 0 ? fmt::format("with {} 0, a query misses its own key", name)
                                     : fmt::format("the output matches {} {}", name, *radius + step)},
                 [&](Rule& rule) { rule.*side = *radius + step; });
      }
    }
  }

  void custom_masks() const {
    if (!args_.custom_mask) return;
    consider({cause::kMask, "a causal mask is used in place of custom_mask"}, [](Rule& rule) {
      rule.mask = nullptr;
      rule.causal = true;
    });
    consider({cause::kMask, "custom_mask is ignored"}, [](Rule& rule) { rule.mask = nullptr; });
    consider({cause::kMask, "a causal mask is applied on top of custom_mask"},
             [](Rule& rule) { rule.causal = true; });
    consider({cause::kMask, "custom_mask is inverted"}, [](Rule& rule) {
      rule.mask = [](const Pair& p) { return !Rule::mask_entry(p.head, p.entry(), p); };
    });
    if (!args_.bias) {
      consider({cause::kMask, "custom_mask is added to the logits as 0 and 1, and so hides nothing"},
               [](Rule& rule) {
                 rule.mask = nullptr;
                 rule.bias = [](const Pair& p) { return Rule::mask_entry(p.head, p.entry(), p) ? 1.0 : 0.0; };
               });
    }
    for (const Misreading& way : misreadings("custom_mask", args_.has_head_mask(), args_.mask_stride > 0)) {
      consider({cause::kMask, way.claim}, [&](Rule& rule) {
        rule.mask = [&](const Pair& p) { return Rule::mask_entry(way.head(p), way.entry(p), p); };
      });
    }
  }

  void biases() const {
    if (!args_.bias) return;
    consider({cause::kMask, "bias is ignored", "the output is right without it"},
             [](Rule& rule) { rule.bias = nullptr; });
    for (const auto& [claim, factor] :
         {std::pair{"the bias is added before the scale, and so is scaled too", args_.scale},
          {"the bias is added to logits in base 2, without the factor log2(e)", std::numbers::ln2}}) {
      if (factor <= 0) continue;
      consider({cause::kMask, claim}, [&, by = factor](Rule& rule) {
        rule.bias = [by](const Pair& p) { return by * Rule::bias_entry(p.head, p.entry(), p); };
      });
    }
    for (const Misreading& way : misreadings("the bias", args_.has_head_bias(), args_.mask_stride > 0)) {
      consider({cause::kMask, way.claim}, [&](Rule& rule) {
        rule.bias = [&](const Pair& p) { return Rule::bias_entry(way.head(p), way.entry(p), p); };
      });
    }
  }

  void chunks() const {
    if (args_.chunk == 0) return;
    for (const int step : {1, -1}) {
      if (args_.chunks_back + step >= 0) {
        consider({cause::kMask, fmt::format("a query sees one chunk too {}", step > 0 ? "many" : "few"),
                  fmt::format("the output matches chunks_back {}", args_.chunks_back + step)},
                 [&](Rule& rule) { rule.chunks_back += step; });
      }
      consider({cause::kMask, fmt::format("each chunk starts one key too {}", step > 0 ? "early" : "late")},
               [&](Rule& rule) { rule.chunk_shift = rule.chunk + step; });
    }
    consider({cause::kMask, "chunks are applied as a sliding window"}, [](Rule& rule) {
      rule.left = std::min(rule.left.value_or(INT64_MAX), rule.chunk * (rule.chunks_back + 1) - 1);
      rule.chunk = 0;
    });
  }

  void spans() const {
    if (!args_.spans) return;
    for (const auto& [claim, first, last] : {std::tuple{"a span's first position is left out", 1, 0},
                                             {"a span's last position is left out", 0, -1},
                                             {"a span goes one position past its last", 0, 1}}) {
      consider({cause::kMask, claim}, [shifts = std::pair(first, last)](Rule& rule) {
        rule.in_span = [=](const Pair& p) {
          return Rule::shares_span(p, p.request.index, shifts.first, shifts.second);
        };
      });
    }
    if (args_.window_left >= 0) {
      consider({cause::kWindow, "the window still applies inside a span"}, [&](Rule& rule) {
        rule.in_span = [&](const Pair& p) {
          return -p.ahead <= args_.window_left && Rule::shares_span(p, p.request.index, 0, 0);
        };
      });
    }
    consider({cause::kMask, "every request gets the first one's spans"},
             [](Rule& rule) { rule.in_span = [](const Pair& p) { return Rule::shares_span(p, 0, 0, 0); }; });
  }

  void chosen_keys() const {
    if (!args_.chosen) return;
    const auto misread = [&](const char* claim, bool (*is_chosen)(const Pair&)) {
      consider({cause::kMask, claim}, [&](Rule& rule) { rule.is_chosen = is_chosen; });
    };
    misread("every KV head gets the first one's list in chosen",
            [](const Pair& p) { return Rule::is_listed(p, p.i, 0, p.j); });
    misread("every query gets its request's first list in chosen",
            [](const Pair& p) { return Rule::is_listed(p, 0, p.kv_head(), p.j); });
    misread("a list in chosen is read only up to its first negative entry", [](const Pair& p) {
      const AttentionArgs& args = *p.request.args;
      for (int64_t n = 0; n < args.chosen->shape[2]; ++n) {
        const int64_t block =
            args.chosen->integer(p.request.first_token + p.i, args.has_head_lists() ? p.kv_head() : 0, n);
        if (block < 0 || block == p.j / args.chosen_block) return block >= 0;
      }
      return false;
    });
  }

  // Under a causal mask, ALiBi may count from any origin that a row's keys share. Its sink must move with
  // them.
  void unshifted_sinks() const {
    if (!args_.alibi_slopes || !args_.sinks) return;
    for (const bool from_key_0 : {false, true}) {
      rows_.consider(
          {cause::kAlibi, "ALiBi shifts a row's keys, but not its sink",
           fmt::format("the bias counts from {}, not from the query",
                       from_key_0 ? "key 0" : "the request's first query")},
          [&](const Row& row) {
            const Request& request = request_of(row);
            const int64_t origin = from_key_0 ? 0 : request.query_position(0);
            const double shift =
                args_.alibi_slopes->real(request.index, row.head_index) *
                static_cast<double>(request.query_position(row.token - request.first_token) - origin);
            return std::optional(Alteration{.sinks = std::exp(-shift), .ignores_lse = true});
          });
    }
  }

  void kv_heads() const {
    constexpr int64_t kMostTried = 64;
    const Hypothesis hypothesis{cause::kKvHead, "a query head reads the wrong KV head", "",
                                Evidence::partial};
    rows_.consider(hypothesis, [&](const Row& row) -> std::optional<Alteration> {
      for (int64_t kv_head = 0; kv_head < std::min(args_.kv_heads(), kMostTried); ++kv_head) {
        const reference::Head* other = rows_.row_at(row.token, kv_head * args_.group()).head;
        if (kv_head == row.head_index / args_.group()) continue;
        const int64_t first = rows_.axes().first_head();
        Alteration alteration{.source = other,
                              .particulars = fmt::format(
                                  "head {} matches KV head {}, not {}", first + row.head_index,
                                  first / args_.group() + kv_head, (first + row.head_index) / args_.group())};
        if (!rows_.judge(row, alteration).failed()) return alteration;
        if (other->scale == row.head->scale && other->value_scale == row.head->value_scale) continue;
        alteration.scale = other->scale / row.head->scale;  // with that head's descales
        alteration.value_scale = other->value_scale / row.head->value_scale;
        if (!rows_.judge(row, alteration).failed()) return alteration;
      }
      return std::nullopt;
    });
  }

  const AttentionArgs& args_;
  std::vector<Request> requests_;
  SoftmaxRows rows_;
};

reference::Problem plain_problem(const AttentionArgs& args) { return reference::attention_problem(args); }

int64_t context_keys(const Request& request) { return request.keys - request.queries; }

int64_t context_or_new(const Request& request, int64_t key) { return key < context_keys(request) ? 0 : 1; }

}  // namespace

void attention_hypotheses(HypothesisTester& tester) {
  const auto args = AttentionArgs::read(tester.c().inputs, tester.c().params);
  const Attention attention(
      tester, args, attention_arithmetic(args, tester.contract()), [&](const AttentionArgs& a) {
        return reference::attention_problem(a, {}, {}, tester.contract().arithmetic.v_scale_on_weights);
      });
  attention.propose();
  if (args.kv_form().has_scales()) scaled_cache_hypotheses(tester);
  if (!is_fp8(args.out_dtype))
    attention.roundings();  // an FP8 output hides the pattern of any other rounding
}

void cascade_attention_hypotheses(HypothesisTester& tester) {
  const auto args = CascadeArgs::read(tester.c().inputs, tester.c().params);
  const Attention attention(tester, args.whole,
                            path_arithmetic(args.whole, tester.contract(), /*merges=*/1, /*stores=*/1),
                            plain_problem);
  attention.propose();
  attention.merges(
      [&](const Request& /*request*/, int64_t key) { return key < args.common_prefix_len ? 0 : 1; });
  attention.roundings([&](const Request& /*request*/) { return args.common_prefix_len; });
}

void dcp_attention_hypotheses(HypothesisTester& tester) {
  const auto args = DcpArgs::read(tester.c().inputs, tester.c().params);
  const AttentionArgs whole = args.whole();
  const Attention attention(
      tester, whole,
      path_arithmetic(args.fresh, tester.contract(), /*merges=*/2, /*stores=*/args.ranks() + 1),
      [&](const AttentionArgs& a) {
        return reference::attention_problem(a, {}, reference::key_finder(args));
      });
  attention.propose();
  attention.merges(context_or_new);
  attention.merges([&](const Request& request, int64_t key) {
    return context_or_new(request, key) == 0 ? key / args.interleave % args.ranks() : -1;
  });
  attention.roundings(context_keys);
}

void mla_hypotheses(HypothesisTester& tester) {
  const Case& c = tester.c();
  const bool prefill = c.op == "mla_prefill";
  const MlaArgs args =
      prefill ? MlaArgs::read_prefill(c.inputs, c.params) : MlaArgs::read_decode(c.inputs, c.params);
  const auto arithmetic = tester.contract().arithmetic_for(args.attention.q.dtype, args.attention.out_dtype);
  const Attention attention(tester, args.attention, arithmetic, [&](const AttentionArgs& a) {
    MlaArgs other = args;
    other.attention = a;
    return prefill ? reference::mla_prefill_problem(other, arithmetic) : reference::mla_decode_problem(other);
  });
  attention.propose();
  if (!prefill) {
    attention.roundings();
    return;
  }
  attention.merges(context_or_new);
  const std::vector<int64_t> usual{16, 32, 64, 128, 256, 512, 1024, 2048};
  for (const int64_t chunk : args.chunk_tokens > 0 ? std::vector{args.chunk_tokens} : usual) {
    attention.merges([&](const Request& /*request*/, int64_t key) { return key / chunk; });
    attention.merges([&](const Request& request, int64_t key) {
      return context_or_new(request, key) == 0 ? key / chunk : -1;
    });
  }
  attention.roundings(context_keys);
}

void merge_states_hypotheses(HypothesisTester& tester) {
  const auto args = MergeStatesArgs::read(tester.c().inputs, tester.c().params);
  const reference::Problem problem = reference::merge_states_problem(args);
  Contract contract = tester.contract();
  if (contract.arithmetic.weights == Precision::automatic)
    contract.arithmetic.weights = Precision::f32;  // as in its verdict
  const SoftmaxRows rows(tester, problem, problem, contract.arithmetic_for(args.outs.dtype, args.outs.dtype));
  softmax_hypotheses(rows, 1);
  rows.consider({cause::kLseBase, "the merge takes LSEs in base 2 for natural ones"},
                Alteration{.bias = std::numbers::log2e, .ignores_lse = true});
  rows.consider({cause::kLseBase, "the merge takes natural LSEs for ones in base 2"},
                Alteration{.bias = std::numbers::ln2, .ignores_lse = true});
  softmax_roundings(rows, {args.outs.dtype});
}

}  // namespace attncheck
