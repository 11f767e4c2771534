#include "reference/indexer/index_project.h"
#include "core/keyed_random.h"
#include "harness/generate/schedule.h"
#include "harness/ops/chunks.h"
#include "harness/ops/define.h"
#include "harness/ops/indexer/projection_arithmetic.h"
#include "harness/ops/indexer/projection_hypotheses.h"
#include "harness/ops/indexer/projection_spec.h"

namespace attncheck {
namespace {

struct IndexProjectSpec {
  ProjectionSpec layer;
  int64_t tokens = 1;
  int64_t farthest = 0;  // the first token's position; the others lie below it
  DType index_dtype = DType::i32;
  PlacementSpec placement;

  bool operator==(const IndexProjectSpec&) const = default;

  static SettingRows<IndexProjectSpec, IndexProjectArgs> settings() {
    using S = IndexProjectSpec;
    SettingRows<S, IndexProjectArgs> rows;
    rows.add_part(ProjectionSpec::settings(), &S::layer, std::identity{});
    rows.add(Setting::integer("tokens", 0, limits::kTokens))
        .classes(size_classes::kTokens)
        .read(&IndexProjectArgs::tokens);
    rows.add_index_dtype().member(&S::index_dtype).weights({{"i64", 1}, {"i32", 1}});
    return rows;
  }

  static IndexProjectSpec draw(Draw& d, const DrawContext& context) {
    const bool full = context.size == Size::full;
    IndexProjectSpec s{ProjectionSpec::draw(d, context)};
    const int64_t outputs = (s.layer.heads + 1) * s.layer.head_dim;
    const int64_t most = std::min<int64_t>(full                        ? 2048
                                           : s.layer.hidden_dim > 1024 ? 5
                                                                       : 140,
                                           3 + (full ? 2'000'000 : 12'000) / outputs);
    s.tokens = d.integer("tokens", [&] { return is_empty_case(context) ? 0 : d.log_between(1, most); });
    if (d.flag("long_positions", s.tokens > 0 ? 0.35 : 0)) {
      s.farthest = d.chance(0.8) ? d.between(kLongPosition + 1, 163'839) : d.log_between(163'840, 1 << 20);
    } else {
      s.farthest = d.log_between(1, kLongPosition);
    }
    if (s.tokens == 0) d.require("long_positions", false);
    settings_of<IndexProjectSpec>().draw(s, d, context);
    s.placement = PlacementSpec::draw(d, context);
    return s;
  }

  std::vector<IndexProjectSpec> shrinks() const {
    using S = IndexProjectSpec;
    Shrinks<S> shrinks(*this);
    shrinks.lower(&S::tokens, 1);
    shrinks.part(&S::layer);
    shrinks.lower_to(&S::farthest, {0, 1, 257, 2049, 32769, 65537});  // past what each narrow type holds
    settings_of<S>().shrink(shrinks);
    shrinks.part(&S::placement);
    return shrinks.take();
  }

  Case build(const Contract& /*contract*/) const {
    std::vector<int64_t> positions(tokens, farthest);
    for (int64_t t = 1; t < tokens; ++t) {
      const KeyedRandom random = KeyedRandom(layer.seed)("position")[t];
      positions[t] =
          random.below(1 + (random("near").chance(0.3) ? std::min<int64_t>(farthest, 3) : farthest));
    }
    Case c;
    layer.add_to(c, Tensor::of(index_dtype, positions));
    return c;
  }
};

}  // namespace

struct IndexProjectOp {
  static constexpr auto kName = "index_project";
  using Args = IndexProjectArgs;
  using Spec = IndexProjectSpec;

  static Contract::Schema schema() { return {.inputs = Args::kInputs, .fields = kProjectionFields}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    return {.summary = fmt::format("{} up to position {}; {}", count_of(a.tokens(), "token"),
                                   farthest_position(a), ProjectionSpec::summary_of(a)),
            .row_tensors = {"hidden", "q_latent", "wq", "wk", "w_gate", "q", "k"},
            .far = {{"hidden", "q_latent"}, {"q", "k", "gate"}}};
  }

  static Tensors solve(const Args& a) {
    const reference::Projections p = reference::index_project(a);
    return {{"q", p.q.value}, {"k", p.k.value}, {"gate", p.gate.value}};
  }

  static Verdict judge(const Args& a, const Contract& contract, const Tensors& actual) {
    const reference::Arithmetic narrow = contract.arithmetic_for(a.wq.dtype, DType::bf16);
    const reference::Projections p = reference::index_project(a, projection_arithmetic(a, contract));
    const auto within = [&](const char* name, const reference::Bounded& expected,
                            const reference::Rounding& rounding, std::span<const int64_t> requests = {}) {
      return judge_within(name, actual.at(name), expected.value, expected.bound, rounding, requests);
    };
    const std::array<int64_t, 2> as_one{0, a.tokens()};  // a token's few gates may all be near 0 by chance
    return both(both(within("k", p.k, narrow.out), within("q", p.q, narrow.out)),
                within("gate", p.gate, {reference::kEps, reference::kTiniest}, as_one));
  }

  // A table of angles that is cached under too small a key shows in the call after this one.
  static Case warm_up_case(Case c, const Args& a) {
    c.params["rope_theta"] = std::sqrt(a.rope.theta) + 1;
    return c;
  }

  static std::optional<SingleRequest> single_request(const Case& c, const Args& a, int64_t pick) {
    if (a.tokens() < 2) return std::nullopt;
    return one_row(c, pick % a.tokens(), {"hidden", "hidden_scale", "q_latent", "positions"});
  }

  static Chunks chunks(const Case& c, const Args& a, int64_t seed) {
    return row_chunks(c, a.tokens(), {"hidden", "hidden_scale", "q_latent", "positions"}, seed);
  }

  static constexpr auto hypotheses = projection_hypotheses;
};

template Operation define_operation<IndexProjectOp>();

}  // namespace attncheck
