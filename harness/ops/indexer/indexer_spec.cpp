#include "harness/ops/indexer/indexer_spec.h"

#include <algorithm>
#include <cmath>

#include "core/limits.h"
#include "harness/generate/schedule.h"
#include "harness/ops/cache/reserved_slot.h"
#include "reference/indexer/indexer.h"

namespace attncheck {
namespace {

const Names kCachedKeysNames{"normal", "needle", "clustered", "ties"};

// The direction that a token's heads favour, with an RMS of 1: their sum, each times its gate.
std::vector<double> favourite(const reference::Projections& p, int64_t token) {
  std::vector<double> sum(p.q.value.shape[2]);
  double squares = 1e-30;
  for (int64_t i = 0; i < std::ssize(sum); ++i) {
    for (int64_t h = 0; h < p.q.value.shape[1]; ++h)
      sum[i] += p.gate.value.real(token, h) * p.q.value.real(token, h, i);
    squares += sum[i] * sum[i] / static_cast<double>(sum.size());
  }
  for (double& value : sum) value /= std::sqrt(squares);
  return sum;
}

template <class Field>
std::optional<Field> if_quantized(const IndexerArgs& a, Field value) {
  return a.is_quantized() ? std::optional(value) : std::nullopt;
}

}  // namespace

SettingRows<IndexerSpec, IndexerArgs> IndexerSpec::settings() {
  using S = IndexerSpec;
  using A = IndexerArgs;
  SettingRows<S, A> rows;
  rows.add_part(ProjectionSpec::settings(), &S::layer, &A::project);
  rows.add_part(IndexBatch::settings(), &S::batch, [](const A& a) { return batch_of(a); });
  rows.add(Setting::choice("form", kIndexerFormNames))
      .member(&S::form)
      .read(&A::form)
      .parameter()
      .shrinks_to("paged");
  rows.add(Setting::integer("k", 1, limits::kRequests))
      .classes(size_classes::kTopK)
      .member(&S::k)
      .read(&A::k)
      .parameter();
  rows.add(Setting::integer("chunk_rows", 0, limits::kTokens, 0))
      .member(&S::chunk_rows)
      .read(&A::chunk_rows)
      .parameter()
      .shown();
  rows.add(Setting::integer("ranks", 1, A::kMostRanks))
      .classes({2, 3, 5})
      .member(&S::ranks)
      .read([](const A& a) { return has_ranks(a.form) ? std::optional(a.ranks) : std::nullopt; })
      .parameter();
  rows.add(Setting::choice("format", {"e4m3fn", "e4m3fnuz"}))
      .member(&S::format)
      .read([](const A& a) { return if_quantized(a, a.scaling.format); })
      .parameter()
      .shrinks_to("e4m3fn");
  rows.add(Setting::flag("pow2_scale"))
      .member(&S::pow2_scale)
      .read([](const A& a) { return if_quantized(a, a.scaling.pow2); })
      .parameter()
      .shown();
  rows.add(reserved_slot_setting())
      .member(&S::reserved_slot)
      .read([](const A& a) { return a.mapping.reserved; })
      .shown();
  rows.add(Setting::flag("keys_only")).read(&A::is_keys_only);
  rows.add(Setting::flag("long_context")).read([](const A& a) {
    return most_keys(batch_of(a).requests()) > kLongIndexContext;
  });
  rows.add(Setting::choice("cached_keys", kCachedKeysNames)).member(&S::cached_keys).shrinks_to("normal");
  return rows;
}

IndexerSpec IndexerSpec::draw(Draw& d, const DrawContext& context) {
  const bool full = context.size == Size::full;
  IndexerSpec s;
  s.draw_form(d);
  const bool keys_only = d.flag("keys_only", is_due(context, 5, 4) ? 0 : 0.1);
  int64_t long_keys =
      keys_only && d.allowed().allows("long_context", false) ? 0 : IndexBatch::propose_long_keys(d, context);
  if (!d.allowed().allows("long_positions", true)) long_keys = std::min(long_keys, kLongPosition);
  s.draw_layer(d, context, long_keys);
  s.k = d.integer(
      "k", [&] { return long_keys > 0 || d.chance(full ? 0.6 : 0.05) ? 2048 : d.log_between(1, 200); });
  const int64_t per_token = (s.layer.heads + 1) * s.layer.head_dim;
  s.batch = IndexBatch::draw(
      d, context,
      {.pairs = (full ? 4'000'000'000 : 20'000'000) / (round_up(s.layer.heads, 16) * (s.layer.head_dim + 32)),
       .tokens = full                        ? 3 + 2'000'000 / per_token
                 : s.layer.hidden_dim > 1024 ? 4
                                             : 3 + 8000 / per_token,
       .edge = s.k,
       .most_keys = keys_only ? s.k : INT64_MAX,
       .long_keys = long_keys,
       .least_queries =
           s.propose_least_queries(d, long_keys > 0 || per_token > 2048 || s.layer.hidden_dim > 1024)});
  const auto& requests = s.batch.requests;
  d.require("keys_only",
            std::ranges::all_of(requests, [&](const auto& r) { return r.queries == 0 || r.keys <= s.k; }));
  if (d.flag("long_positions", 0.3)) s.first_position = d.between(kLongPosition + 1, 160'000);
  if (s.batch.longest() > kLongPosition) d.require("long_positions", true);
  // Keys that are alike are all undecided unless the kernel gives its codes.
  const double alike = contains(context.contract.omits, "q_codes") ? 0.1 : 1;
  s.cached_keys = enum_named<CachedKeys>(
      "cached_keys",
      d.choice("cached_keys", {{"normal", 3}, {"needle", 3}, {"clustered", alike}, {"ties", alike}}),
      kCachedKeysNames);
  s.reserved_slot = draw_reserved_slot(d);
  if (s.reserved_slot * s.layer.head_dim > 300'000'000) d.rule_out("at most 3e8 numbers in a case");
  s.placement = PlacementSpec::draw(d, context);
  return s;
}

// Often enough for uneven blocks on every rank, and for a second chunk.
int64_t IndexerSpec::propose_least_queries(Draw& d, bool costly) const {
  if (costly || d.chance(0.3)) return 1;
  return chunk_rows + d.between(1, has_ranks(form) ? 5 * ranks : 3);
}

void IndexerSpec::draw_form(Draw& d) {
  form = enum_named<IndexerForm>(
      "form",
      d.choice("form", {{"paged", 3}, {"ragged", 2}, {"zigzag", 2}, {"round_robin", 2}, {"unquantized", 2}}),
      kIndexerFormNames);
  chunk_rows = std::get<int64_t>(d.optional("chunk_rows", 0.3, [&] { return d.log_between(1, 20); }));
  if (has_ranks(form)) {
    ranks = d.integer("ranks", [&] { return d.one_of({1, 2, 2, 3, 4, 8}); });
  } else {
    d.leave_out("ranks");
  }
  if (form == IndexerForm::unquantized) {
    for (const char* name : {"format", "pow2_scale"}) d.leave_out(name);
  } else {
    format = dtype_named(d.choice("format", {{"e4m3fn", 3}, {"e4m3fnuz", 2}}));
    pow2_scale = d.flag("pow2_scale", 0.4);
  }
}

// The projections' own runs have the real layer often. Here, at the quick size, it is rarer, and the real
// heads come with narrow inputs too.
void IndexerSpec::draw_layer(Draw& d, DrawContext context, int64_t long_keys) {
  const bool quick = context.size == Size::quick;
  const bool real_heads = is_due(context, 25, 12);
  if (quick && !is_due(context, 100, 3) && !is_due(context, 50, 31)) context.index = 0;
  layer = ProjectionSpec::draw(d, context);
  const auto resize = [&](int64_t heads, int64_t head_dim) {
    layer.heads = d.integer("heads", [&] { return heads; });
    layer.head_dim = d.integer("head_dim", [&] { return head_dim; });
    layer.rope_dim = d.integer("rope_dim", [&] { return std::min<int64_t>(64, layer.head_dim / 2 * 2); });
    d.require("heads", layer.heads);
    d.require("head_dim", layer.head_dim);
    d.require("rope_dim", layer.rope_dim);
    if (layer.rope_dim > layer.head_dim || layer.rope_dim % 2 != 0) d.rule_out("rope_dim");
    if (layer.hadamard && !is_power_of_two(layer.head_dim)) d.rule_out("head_dim");
  };
  if (quick && long_keys >= kLongPosition) resize(d.between(1, 4), 16);
  if (real_heads) resize(64, 128);
  if (form == IndexerForm::unquantized) d.require("hadamard", layer.hadamard = false);
}

std::vector<IndexerSpec> IndexerSpec::shrinks() const {
  using S = IndexerSpec;
  Shrinks<S> shrinks(*this);
  shrinks.part(&S::layer);
  shrinks.part(&S::batch);
  shrinks.lower(&S::k, 1);
  settings_of<S>().shrink(shrinks);
  shrinks.lower(&S::ranks, 1);
  shrinks.set(&S::first_position, 0);
  shrinks.part(&S::placement);
  return shrinks.take();
}

// The requests' pages move up by one from there on.
void IndexerSpec::free_reserved_page(Paging& paging) const {
  const int64_t reserved = reserved_slot / paging.page_size;
  const Tensor entries = paging.table.reshaped({paging.table.numel()});
  for (int64_t i = 0; i < entries.numel(); ++i) {
    const int64_t page = entries.integer(i);
    if (page >= reserved && page < paging.pages) entries.write(entries.at(i), static_cast<double>(page + 1));
  }
  paging.pages = std::max(paging.pages, reserved) + 1;
}

// A row with no key of its own is padding: it is stored nowhere.
void IndexerSpec::add_tokens(Case& c, const Paging& paging) const {
  std::vector<int64_t> positions, slots;
  for (int64_t b = 0; b < paging.batch; ++b) {
    const RequestSpec& request = batch.requests[b];
    for (int64_t p = request.keys - request.queries; p < request.keys; ++p) {
      const Slot slot = p < 0 ? Slot{0, reserved_slot} : paging.locate(b, p);
      positions.push_back(first_position + std::max<int64_t>(p, 0));
      slots.push_back(slot.page * paging.page_size + slot.offset);
    }
  }
  positions.resize(batch.tokens(), 0);
  slots.resize(batch.tokens(), reserved_slot);
  c.inputs["slot_mapping"] = Tensor::of(batch.index_dtype, slots);
  layer.add_to(c, Tensor::of(batch.index_dtype, positions));
  if (layer.family == Activations::tiny && batch.tokens() > 2) c.inputs["q_latent"].select(0, 2).fill(0);
}

// Needles stand so far above the other keys that they must be chosen, even on the widest intervals.
void IndexerSpec::add_cached_keys(const IndexerArgs& a) const {
  const KeyPages keys = a.keys_in(a.cache);
  const double unit = a.is_quantized() ? a.scaling.top / 3.5 : 1;
  const bool alike = cached_keys == CachedKeys::clustered || cached_keys == CachedKeys::ties;
  const reference::Projections projected =
      cached_keys == CachedKeys::needle ? reference::index_project(a.project) : reference::Projections{};
  std::vector<double> codes(layer.head_dim);
  for (int64_t b = 0; b < a.requests.paging.batch; ++b) {
    const RequestSpec& request = batch.requests[b];
    const KeyedRandom own = KeyedRandom(layer.seed)("cached")[request.id];
    const double needles = std::min(0.3, static_cast<double>(k) / 2 / static_cast<double>(request.keys + 1));
    for (int64_t j = 0; request.queries > 0 && j < request.cached(); ++j) {
      const KeyedRandom random = own[j];
      const KeyedRandom shape =
          alike ? own[-1 - (cached_keys == CachedKeys::ties ? random.below(2) : 0)] : random;
      const bool edge = j == 0 || j + 1 == request.cached();
      double size = alike ? 1 : std::exp2(random[-1].uniform(-1, 1));
      for (int64_t i = 0; i < layer.head_dim; ++i)
        codes[i] = shape[i].normal() + (cached_keys == CachedKeys::clustered ? random[i].normal() / 32 : 0);
      if (cached_keys == CachedKeys::needle && random[-2].chance(edge ? 0.5 : needles)) {
        codes = favourite(projected, a.requests.cu_seqlens_q.integer(b + 1) - 1 -
                                         random.below(std::min<int64_t>(request.queries, 2)));
        size *= 16;
      }
      const bool zeros = !alike && random[-3].chance(0.02);
      for (double& code : codes) code = zeros ? 0 : unit * std::clamp(code, -3.5, 3.5);
      store_key(keys, a.requests.paging.locate(b, j), codes,
                pow2_scale ? std::ldexp(1.0, std::ilogb(size / unit)) : size / unit);
    }
  }
}

// Their positions stay valid, since kernels look every row's up in a table of sines.
void IndexerSpec::poison_unused_tokens(const IndexerArgs& a, const Contract& contract) const {
  for (const int64_t t : a.unused_tokens()) {
    for (const Tensor* rows : {&a.project.hidden, &a.project.q_latent})
      rows->select(0, t).fill(poison_value(rows->dtype, placement.poison_for(rows->name, contract)));
  }
}

Case IndexerSpec::build(const Contract& contract) const {
  Case c;
  settings_of<IndexerSpec>().add_params(*this, c.params);
  Paging paging = batch
                      .add_tables(c.inputs, KeyedRandom(layer.seed)("pages"),
                                  placement.poison_for("block_table", contract))
                      .paging;
  if (reserved_slot >= 0) {
    c.params["reserved_slot"] = reserved_slot;
    free_reserved_page(paging);
  }
  const Poison poison = placement.poison_for("cache", contract);
  c.inputs["cache"] = form == IndexerForm::unquantized
                          ? Tensor::full(DType::bf16, {paging.pages, paging.page_size, layer.head_dim},
                                         poison_value(DType::bf16, poison))
                          : unused_cache(paging, layer.head_dim, format, poison).bytes;
  add_tokens(c, paging);
  const IndexerArgs args = IndexerArgs::read(c.inputs, c.params);
  add_cached_keys(args);
  if (reserved_slot >= 0) {  // numbers, so that a store of poison shows
    std::vector<double> ones(layer.head_dim, 1);
    store_key(args.keys_in(args.cache), {reserved_slot / paging.page_size, reserved_slot % paging.page_size},
              ones, 1);
  }
  poison_unused_tokens(args, contract);
  return c;
}

}  // namespace attncheck
