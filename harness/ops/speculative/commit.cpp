#include <algorithm>
#include <unordered_map>

#include "core/limits.h"
#include "core/speculative/tree_limits.h"
#include "harness/generate/batch_spec.h"
#include "harness/generate/shuffle.h"
#include "harness/ops/define.h"
#include "reference/exact.h"
#include "reference/speculative/commit.h"

namespace attncheck {
namespace {

using reference::put;

// From 1 to `longest` ascending nodes, the root first: often all that there is room for, and often a chain.
std::vector<int64_t> accepted_path(int64_t nodes, int64_t longest, KeyedRandom random) {
  std::vector<int64_t> path = random_order(nodes, random("nodes"));
  std::iter_swap(path.begin(), std::min_element(path.begin(), path.end()));
  if (random("chain").chance(0.2)) std::sort(path.begin(), path.end());
  longest = std::min(longest, nodes);
  path.resize(random("whole").chance(0.35) ? longest : 1 + random("length").below(longest));
  std::sort(path.begin(), path.end());
  return path;
}

struct CommitSpec {
  BatchSpec batch;
  int64_t nodes = 1;
  int64_t steps = 0;
  int64_t page_size = 1;
  int64_t stops = -1;  // none are given
  bool tokens_left = false;

  bool operator==(const CommitSpec&) const = default;

  static SettingRows<CommitSpec, CommitArgs> settings() {
    using S = CommitSpec;
    using A = CommitArgs;
    SettingRows<S, A> rows;
    rows.add_part(BatchSpec::settings(), &S::batch, &A::seq_lens);
    rows.add(Setting::integer("nodes", 1, limits::kTreeNodes))
        .classes(size_classes::kNodes)
        .read([](const A& a) { return a.batch() > 0 ? std::optional(a.nodes()) : std::nullopt; });
    rows.add(Setting::integer("steps", 0, limits::kTreeSteps)).classes(size_classes::kSteps).read(&A::steps);
    rows.add(Setting::integer("page_size", 1, limits::kTokens))
        .classes(size_classes::kPageSize)
        .tile(size_classes::kPageTile)
        .read(&A::page_size);
    rows.add(Setting::flag("stop_tokens")).input().shown();
    rows.add(Setting::flag("tokens_left")).input().member(&S::tokens_left).chance(0.55).shown();
    return rows;
  }

  static CommitSpec draw(Draw& d, const DrawContext& context) {
    CommitSpec s{BatchSpec::draw(d, context)};
    const bool large = s.batch.room(context) > 2048 && d.chance(0.12);  // more than a warp has lanes
    s.nodes = d.integer("nodes", [&] {
      return large ? d.one_of({64, 128, 256}) + d.between(-1, 1)
                   : d.log_between(1, 6) + d.between(0, 1) * d.between(2, 27);
    });
    s.steps =
        d.integer("steps", [&] { return large && d.chance(0.5) ? d.between(31, 70) : d.between(0, 8); });
    s.page_size = draw_page_size(d);
    s.stops = d.flag("stop_tokens", 0.55) ? d.one_of({0, 1, 1, 1, 2, 2, 3, 5, 33, 70}) : -1;
    settings_of<CommitSpec>().draw(s, d, context);
    s.batch.draw_lengths(d, context,
                         {.per_token = 0,
                          .per_request = 16 * (s.nodes + s.steps) + 3 * s.page_size,
                          .page_size = s.page_size});
    return s;
  }

  std::vector<CommitSpec> shrinks() const {
    using S = CommitSpec;
    Shrinks<S> shrinks(*this);
    shrinks.part(&S::batch);
    for (const auto size : {&S::nodes, &S::page_size}) shrinks.lower(size, 1);
    shrinks.lower(&S::steps, 0);
    shrinks.lower(&S::stops, -1);
    settings_of<S>().shrink(shrinks);
    return shrinks.take();
  }

  // The first `stops` of these are the stop tokens. Token 0 is sometimes one of them.
  static constexpr int64_t kOtherTokens = 12;
  int64_t token(int64_t index) const {
    const int64_t count = std::max<int64_t>(stops, 0) + kOtherTokens;
    return (index + KeyedRandom(batch.seed)("tokens").below(count)) % count * 3001;
  }

  int64_t draw_token(KeyedRandom random, double stop_chance) const {
    return token(stops > 0 && random("stops").chance(stop_chance)
                     ? random.below(stops)
                     : std::max<int64_t>(stops, 0) + random.below(kOtherTokens));
  }

  // Each request goes on in a page of its own, and then in fresh ones.
  Tensor cache_loc() const {
    const int64_t pages_each = ceil_div(nodes, page_size) + 1;
    const std::vector<int64_t> pages =
        random_order(batch.size() * pages_each, KeyedRandom(batch.seed)("pages"));
    std::vector<int64_t> slots;
    for (int64_t b = 0; b < batch.size(); ++b) {
      const int64_t first = batch.length(b) % page_size;
      for (int64_t i = first; i < first + nodes; ++i)
        slots.push_back(pages[b * pages_each + i / page_size] * page_size + i % page_size);
    }
    return Tensor::of(DType::i32, slots);
  }

  Case build(const Contract& contract) const {
    const Tensor accept_index = Tensor::full(DType::i32, {batch.size(), steps + 1}, -1);
    const Tensor predict = batch.placement.poisoned("predict", DType::i32, {batch.size() * nodes}, contract);
    if (batch.placement.poison_for("predict", contract) == Poison::stale)
      predict.fill(static_cast<double>(token(0)));  // a stop token, if there are any
    std::vector<int64_t> left;
    for (int64_t b = 0; b < batch.size(); ++b) {
      const KeyedRandom random = batch.random(b);
      const std::vector<int64_t> path = accepted_path(nodes, steps + 1, random);
      const int64_t length = std::ssize(path);
      for (int64_t i = 0; i < length; ++i) {
        put(accept_index, b * nodes + path[i], b, i);
        put(predict, draw_token(random("token")[i], 0.6 / static_cast<double>(length)), b * nodes + path[i]);
      }
      const std::vector<int64_t> limits{1 + random("left").below(length), length, length + 1, 100000};
      left.push_back(limits[random("limit").below(std::ssize(limits))]);
    }
    Case c{.params = {{"page_size", page_size}},
           .inputs = {{"accept_index", accept_index},
                      {"predict", predict},
                      {"cache_loc", cache_loc()},
                      {"seq_lens", batch.seq_lens()}}};
    std::vector<int64_t> stop_tokens;
    for (int64_t i = 0; i < stops; ++i) stop_tokens.push_back(token(i));
    if (stops >= 0) c.inputs["stop_tokens"] = Tensor::of(DType::i32, stop_tokens);
    if (tokens_left) c.inputs["tokens_left"] = Tensor::of(DType::i32, left);
    return batch.with_index_types(c);
  }

  const PlacementSpec& placement() const { return batch.placement; }
};

struct Hazards {
  bool overlap = false;    // some move reads a slot that another writes
  bool unordered = false;  // that one is earlier in its list, or in another, so copying in order goes wrong
};

Hazards hazards_of(const Tensor& sources, const Tensor& destinations) {
  const int64_t moves = sources.shape[1];
  std::unordered_map<int64_t, int64_t> writers;
  for (int64_t i = 0; i < sources.numel(); ++i) {
    const int64_t slot = destinations.integer(i / moves, i % moves);
    if (slot != sources.integer(i / moves, i % moves)) writers[slot] = i;
  }
  bool overlap = false;
  bool unordered = false;
  for (int64_t i = 0; i < sources.numel(); ++i) {
    const auto writer = writers.find(sources.integer(i / moves, i % moves));
    if (writer == writers.end()) continue;
    overlap = true;
    unordered = unordered || writer->second < i || writer->second / moves != i / moves;
  }
  return {overlap, unordered};
}

struct MoveKvSpec {
  BatchSpec batch;
  CopiedRowsSpec rows;
  int64_t moves = 1;
  bool flat = false;
  bool overlap = false;
  bool unordered = false;

  bool operator==(const MoveKvSpec&) const = default;

  static SettingRows<MoveKvSpec, MoveKvArgs> settings() {
    using S = MoveKvSpec;
    using A = MoveKvArgs;
    SettingRows<S, A> table;
    table.add_part(BatchSpec::settings().only({"batch", "index_dtype", "mixed_indices"}), &S::batch,
                   &A::source_slots);
    table.add_part(CopiedRowsSpec::settings(), &S::rows, &A::cache);
    table.add(Setting::integer("moves", 1, limits::kTokens)).read([](const A& a) {
      return a.source_slots.shape[1];
    });
    table.add(Setting::flag("flat")).member(&S::flat).read(&A::flat).chance(0.2).shown();
    table.add(Setting::flag("unordered"))
        .member(&S::unordered)
        .read([](const A& a) { return hazards_of(a.source_slots, a.kept_slots).unordered; })
        .shown();
    table.add(Setting::flag("overlap"))
        .member(&S::overlap)
        .read([](const A& a) { return hazards_of(a.source_slots, a.kept_slots).overlap; })
        .shown();
    return table;
  }

  static MoveKvSpec draw(Draw& d, const DrawContext& context) {
    MoveKvSpec s{BatchSpec::draw(d, context)};
    settings_of<MoveKvSpec>().draw(s, d, context);
    if (s.flat) s.batch.requests.resize(1);
    d.require("batch", s.batch.size());
    s.moves = d.integer("moves", [&] { return s.flat ? d.log_between(1, 300) : d.between(1, 9); });
    s.rows = CopiedRowsSpec::draw(d, s.batch.room(context) / s.moves);
    s.overlap = d.flag("overlap", 0.85);
    s.unordered = s.overlap && d.flag("unordered", 0.5);
    s.batch.expect_fits(d, s.region() * std::max<int64_t>(s.rows.width, 16));
    if (!d.conflict().empty()) return s;
    const auto [sources, destinations] = s.lists();
    const Hazards hazards = hazards_of(sources, destinations);
    d.require("overlap", hazards.overlap);
    d.require("unordered", hazards.unordered);
    return s;
  }

  std::vector<MoveKvSpec> shrinks() const {
    using S = MoveKvSpec;
    Shrinks<S> shrinks(*this);
    shrinks.part(&S::batch);
    shrinks.lower(&S::moves, 1);
    shrinks.part(&S::rows);
    settings_of<S>().shrink(shrinks);
    return shrinks.take();
  }

  int64_t region() const { return 2 * moves; }  // the slots that a list has to itself
  int64_t slots() const { return batch.size() * region() + 1; }

  // Move i of a list writes slot i of its region. With `overlap`, it reads that of the i-th node of a path,
  // as after `commit`.
  std::pair<Tensor, Tensor> lists() const {
    const std::vector<int64_t> slot = random_order(slots(), KeyedRandom(batch.seed)("slots"));
    const Tensor sources = Tensor::full(DType::i32, {batch.size(), moves}, -1);
    const Tensor destinations = sources.clone();
    for (int64_t b = 0; b < batch.size(); ++b) {
      const KeyedRandom random = batch.random(b);
      const int64_t first = b * region();
      const std::vector<int64_t> path = accepted_path(moves + 1 + random("tree").below(moves), moves, random);
      for (int64_t i = 0; i < (unordered ? moves : std::ssize(path)); ++i) {
        const KeyedRandom move = random("move")[i];
        if (unordered && move("skipped").chance(0.15)) continue;
        const int64_t list = move("across").chance(0.3) ? move("list").below(batch.size()) : b;
        const int64_t from = unordered ? list * region() + move.below(moves + 1)
                             : overlap ? first + path[i]
                                       : first + i + (move("stays").chance(0.2) ? 0 : moves);
        put(sources, slot[from], b, i);
        put(destinations, slot[first + i], b, i);
      }
    }
    return {sources, destinations};
  }

  Case build(const Contract& contract) const {
    const auto [sources, destinations] = lists();
    const Tensor cache = batch.placement.poisoned("cache", rows.dtype, {slots(), rows.width}, contract);
    const Tensor read = sources.reshaped({sources.numel()});
    for (int64_t i = 0; i < read.numel(); ++i) {
      if (read.integer(i) >= 0) rows.fill(cache, read.integer(i), batch.random(i / moves)("row")[i % moves]);
    }
    const Shape& shape = flat ? read.shape : sources.shape;
    return batch.with_index_types({.inputs = {{"cache", cache},
                                              {"source_slots", sources.reshaped(shape)},
                                              {"kept_slots", destinations.reshaped(shape)}}});
  }

  const PlacementSpec& placement() const { return batch.placement; }
};

}  // namespace

struct CommitOp {
  static constexpr auto kName = "commit";
  using Args = CommitArgs;
  using Spec = CommitSpec;

  static Contract::Schema schema() {
    return {.inputs = {"accept_index", "predict", "cache_loc", "seq_lens", "stop_tokens", "tokens_left"}};
  }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info = describe_batch(a.seq_lens, {{"accept_index"}, {"free_mask"}});
    info.params = {{"page_size", a.page_size}};
    info.summary += fmt::format("; {}; {}; page {}", count_of(a.nodes(), "node"), count_of(a.steps(), "step"),
                                a.page_size);
    return info;
  }

  static constexpr auto solve = reference::commit;
  static constexpr bool kHasOnlySmallTensors = true;
};

template Operation define_operation<CommitOp>();

struct MoveKvOp {
  static constexpr auto kName = "move_kv";
  using Args = MoveKvArgs;
  using Spec = MoveKvSpec;

  static Contract::Schema schema() { return {.inputs = {"cache", "source_slots", "kept_slots"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    const Shape& lists = a.source_slots.shape;
    return {.summary = fmt::format("{} of {}; width {}; {}", count_of(lists[0], "list"),
                                   count_of(lists[1], "move"), a.cache.shape[1], name_of(a.cache.dtype)),
            .row_tensors = {"cache"},
            .caches = {"cache"},
            .slots = {"source_slots", "kept_slots"},
            .far = {{"cache"}}};
  }

  static constexpr auto solve = reference::move_kv;
};

template Operation define_operation<MoveKvOp>();

}  // namespace attncheck
