#include "harness/ops/indexer/block_scores_spec.h"

#include <cmath>

#include "core/limits.h"

namespace attncheck {

SettingRows<BlockScoresSpec, BlockScoresArgs> BlockScoresSpec::settings() {
  using S = BlockScoresSpec;
  using A = BlockScoresArgs;
  SettingRows<S, A> rows;
  rows.add(Setting::choice("dtype", names_of(kOutputTypes)))
      .member(&S::dtype)
      .read([](const A& a) { return a.q.dtype; })
      .weights({{"bf16", 3}, {"f16", 2}, {"f32", 1}});
  rows.add(Setting::integer("heads", 1, limits::kHeads)).classes({2, 5, 17}).read(&A::heads);
  rows.add(Setting::integer("head_dim", 1, limits::kHeadDim))
      .classes(size_classes::kHeadDim)
      .tile(size_classes::kChannelTile)
      .read(&A::head_dim);
  rows.add(Setting::integer("block", 1, limits::kTokens)).classes({2, 17, 129}).tile(16).read(&A::block);
  rows.add(Setting::real("scale", -1000, 1000, 1))
      .member(&S::scale)
      .read(&A::scale)
      .parameter()
      .chance(0.4, [](Draw& d) -> Value { return std::exp2(d.real(-4, 1)); })
      .shown();
  const auto add_forced = [&](const char* name, int64_t S::* member, int64_t A::* argument) {
    rows.add(Setting::integer(name, 0, limits::kTokens, 0))
        .member(member)
        .read(argument)
        .parameter()
        .chance(0.35, [](Draw& d) -> Value { return d.log_between(1, 4); })
        .shown();
  };
  add_forced("first_blocks", &S::first_blocks, &A::first_blocks);
  add_forced("local_blocks", &S::local_blocks, &A::local_blocks);
  rows.add(Setting::flag("long_context")).read([](const A& a) {
    return most_keys(index_batch_of(a).requests()) > kLongIndexContext;
  });
  rows.add(Setting::choice("family", {"normal", "edges", "negative", "wide"}))
      .member(&S::family)
      .weights({{"normal", 2}, {"edges", 3}, {"negative", 2}, {"wide", 1}})
      .shrinks_to("normal");
  rows.add_part(IndexBatch::settings(), &S::batch, index_batch_of);
  return rows;
}

BlockScoresSpec BlockScoresSpec::draw(Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  BlockScoresSpec s;
  s.seed = d.bits();
  const int64_t long_keys = IndexBatch::propose_long_keys(d, context);
  const bool narrow = !full && long_keys > 100000;
  s.heads = d.integer("heads", [&] { return d.chance(0.5) ? 4 : d.log_between(1, narrow ? 4 : 40); });
  s.head_dim = d.integer("head_dim", [&]() -> int64_t {
    return narrow ? 8 : d.chance(0.2) ? 8 * d.between(1, 32) : d.one_of({32, 64, 128, 128});
  });
  s.block = d.integer("block", [&] {
    return d.chance(0.6) ? d.one_of({128, 128, 64, 32, 16, 1}) : d.log_between(long_keys > 0 ? 16 : 2, 300);
  });
  const int64_t products = (s.heads + 4) * (s.head_dim + 32 + 512 / s.block);
  s.batch = IndexBatch::draw(d, context,
                             {.pairs = (full ? 4'000'000'000 : 20'000'000) / products,
                              .tokens = full ? 2048 : 150,
                              .edge = d.chance(0.5) ? std::min<int64_t>(s.block, 512) * d.between(1, 4) : 0,
                              .long_keys = long_keys});
  if (s.batch.tokens() * s.heads > 300'000'000 / (s.batch.longest() / s.block + 1))
    d.rule_out("at most 3e8 scores in a case");
  settings_of<BlockScoresSpec>().draw(s, d, context);
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

std::vector<BlockScoresSpec> BlockScoresSpec::shrinks() const {
  using S = BlockScoresSpec;
  Shrinks<S> shrinks(*this);
  shrinks.part(&S::batch);
  shrinks.lower(&S::heads, 1);
  shrinks.lower_to(&S::head_dim, {8, 32, 64, 128});
  shrinks.lower_to(&S::block, {1, 2, 16, 128});
  settings_of<S>().shrink(shrinks);
  for (const auto forced : {&S::first_blocks, &S::local_blocks}) shrinks.lower_to(forced, {1});
  shrinks.part(&S::placement);
  return shrinks.take();
}

void BlockScoresSpec::fill(const Tensor& tensor, std::byte* row, double size, double mean,
                           KeyedRandom random) const {
  std::vector<double> values(head_dim);
  const bool zeros = family == Family::wide && random("zeros").chance(0.05);
  for (int64_t i = 0; i < head_dim && !zeros; ++i) {
    const int binades = family == Family::wide ? static_cast<int>(random[i][0].below(20)) - 3 : 0;
    values[i] = mean + std::ldexp(size * random[i].normal(), -binades);
  }
  tensor.write_row(row, values.data());
}

bool BlockScoresSpec::is_at_an_edge(const RequestSpec& request, int64_t key) const {
  const auto ends = [&](int64_t size) { return size > 2 && (key + 1) % size < 2; };
  return ends(block) || ends(batch.page_size) || key + 1 >= request.cached();
}

Case BlockScoresSpec::build(const Contract& contract) const {
  Case c{.params = {{"block", block}}};
  settings_of<BlockScoresSpec>().add_params(*this, c.params);
  const KeyedRandom random(seed);
  const Paging paging =
      batch.add_tables(c.inputs, random("pages"), placement.poison_for("block_table", contract)).paging;
  const Tensor q = c.inputs["q"] =
      placement.poisoned("q", dtype, {batch.tokens(), heads, head_dim}, contract);
  const Tensor k_cache = c.inputs["k_cache"] =
      placement.poisoned("k_cache", dtype, {paging.pages, paging.page_size, head_dim}, contract);
  const double mean = family == Family::negative ? 3 : 0;
  int64_t first = 0;
  for (int64_t b = 0; b < paging.batch; ++b) {
    const RequestSpec& request = batch.requests[b];
    for (int64_t n = 0; n < request.queries * heads; ++n)
      fill(q, q.at(first + n / heads, n % heads), 1, mean, random("q")[request.id][n / heads][n % heads]);
    first += request.queries;
    // The keys of a request with no queries are live, so they are poisoned only if the contract asks.
    if (request.queries == 0 && contract.poisoned_keys == PoisonedKeys::masked) continue;
    for (int64_t j = 0; j < request.keys; ++j) {
      const Slot slot = paging.locate(b, j);
      const double size = family == Family::edges && is_at_an_edge(request, j) ? 16 : 1;
      fill(k_cache, k_cache.at(slot.page, slot.offset), size, -mean, random("k")[request.id][j]);
    }
  }
  return c;
}

}  // namespace attncheck
