#include "harness/ops/cache/slot_spec.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/limits.h"
#include "harness/generate/batch_spec.h"
#include "harness/generate/schedule.h"
#include "harness/generate/shuffle.h"
#include "harness/ops/cache/reserved_slot.h"

namespace attncheck {

bool SlotArgs::has_padding() const {
  for (int64_t token = 0; token < mapping.slots.shape[0]; ++token) {
    if (mapping.slots.integer(token) < 0) return true;
  }
  return false;
}

CaseInfo SlotArgs::describe(const Names& caches, const Names& rows) const {
  return {.summary = fmt::format("{}; page {}{}{}", count_of(tokens, "token"), page_size,
                                 has_padding() ? "; padding" : "",
                                 extra_rows() > 0 ? "; " + count_of(extra_rows(), "extra row") : ""),
          .caches = caches,
          .slots = {"slot_mapping"},
          .page_size = page_size,
          .fixed_pages = mapping.pages_to_reserved(page_size),
          .far = {caches, rows}};
}

SettingRows<SlotSpec, SlotArgs> SlotSpec::settings() {
  using S = SlotSpec;
  using A = SlotArgs;
  SettingRows<S, A> table;
  table.add(Setting::integer("tokens", 0, limits::kTokens)).classes(size_classes::kTokens).read(&A::tokens);
  table.add(Setting::integer("page_size", 1, limits::kTokens))
      .classes(size_classes::kPageSize)
      .tile(size_classes::kPageTile)
      .read(&A::page_size);
  table.add(Setting::flag("extra_rows")).member(&S::extra_rows).read([](const A& a) {
    return a.extra_rows() > 0;
  });
  table.add(Setting::flag("padding")).member(&S::padding).read(&A::has_padding);
  table.add(reserved_slot_setting())
      .member(&S::reserved_slot)
      .read([](const A& a) { return a.mapping.reserved; })
      .shown();
  table.add_index_dtype().member(&S::index_dtype).shrinks_to("i64");
  return table;
}

SlotSpec SlotSpec::draw(Draw& d, const DrawContext& context, int64_t width, int64_t page_unit) {
  const int64_t most = 2 + (context.size == Size::full ? 4'000'000 : 40'000) / width;
  SlotSpec s;
  s.seed = d.bits();
  s.tokens = d.integer("tokens", [&] {
    return is_empty_case(context)
               ? 0
               : d.log_between(1, std::min<int64_t>(most, context.size == Size::full ? 8192 : 140));
  });
  s.page_size = d.integer("page_size", [&] {
    return round_up(d.chance(0.3) ? d.between(2, 70) : d.one_of({1, 1, 16, 32, 64, 64}), page_unit);
  });
  if (s.page_size % page_unit != 0) d.rule_out("page_size");
  s.index_dtype = dtype_named(d.choice("index_dtype", {{"i64", 2}, {"i32", 1}}));
  s.padding = d.flag("padding", s.tokens > 1 ? 0.55 : 0);
  s.extra_rows = d.flag("extra_rows", s.tokens > 2 ? 0.3 : 0);
  if (s.tokens < (s.padding ? 1 : 0) + (s.extra_rows ? 1 : 0)) d.rule_out("tokens");
  s.reserved_slot = draw_reserved_slot(d);
  if (s.pages() * s.page_size * width > 300'000'000) d.rule_out("at most 3e8 numbers in a case");
  s.scattered = d.chance(0.5);
  return s;
}

std::vector<SlotSpec> SlotSpec::shrinks() const {
  Shrinks<SlotSpec> shrinks(*this);
  shrinks.lower(&SlotSpec::tokens, 1);
  shrinks.lower_to(&SlotSpec::page_size, {1, 2, 16});
  settings_of<SlotSpec>().shrink(shrinks);
  shrinks.lower_to(&SlotSpec::reserved_slot, {0});
  shrinks.set(&SlotSpec::scattered, false);
  return shrinks.take();
}

int64_t SlotSpec::mapped() const {
  return extra_rows ? std::max<int64_t>(0, tokens - 1 - KeyedRandom(seed)("extra").below(1 + tokens / 4))
                    : tokens;
}

// With padding, the last entry is always negative and the first is not, unless they are the same.
bool SlotSpec::is_negative(int64_t token) const {
  return padding &&
         (token + 1 == mapped() || (token > 0 && !KeyedRandom(seed)("stored")[token].chance(0.75)));
}

bool SlotSpec::is_stored(int64_t token) const {
  return token < mapped() && !is_negative(token) &&
         (reserved_slot < 0 || KeyedRandom(seed)("unreserved")[token].chance(0.7));
}

Case SlotSpec::start_case(Params params) const {
  if (reserved_slot >= 0) params["reserved_slot"] = reserved_slot;
  return {.params = std::move(params), .inputs = {{"slot_mapping", slot_mapping()}}};
}

Tensor SlotSpec::slot_mapping() const {
  const KeyedRandom random(seed);
  const int64_t run = scattered ? 1 : page_size;
  std::vector<int64_t> order = random_order(pages() * page_size / run, random("order"));
  if (reserved_slot >= 0) std::erase(order, reserved_slot / run);
  if (random("edge").chance(0.5)) {  // the cache's first or last free slot, or page
    const auto [first, last] = std::ranges::minmax_element(order);
    std::swap(order[0], random("last").below(2) == 0 ? *first : *last);
  }
  const int64_t start = random("start").below(run);
  std::vector<int64_t> slots(mapped());
  for (int64_t token = 0; token < mapped(); ++token) {
    const int64_t at = start + token;
    const KeyedRandom negative = random("negative")[token];
    const int64_t nowhere = negative("usual").chance(0.8) ? -1 : -2 - negative.below(2 * page_size);
    slots[token] = is_stored(token)     ? order[at / run] * run + at % run
                   : is_negative(token) ? nowhere
                                        : reserved_slot;
  }
  return Tensor::of(index_dtype, slots);
}

Tensor SlotSpec::rows(DType dtype, const Shape& token_shape, Poison poison,
                      const std::function<void(std::span<double>, int64_t, int64_t)>& fill) const {
  Shape shape{tokens};
  shape.insert(shape.end(), token_shape.begin(), token_shape.end());
  Tensor all = Tensor::full(dtype, shape, poison_value(dtype, poison));
  const Tensor by_head = all.rank() == 2 ? all.unsqueezed(1) : all;
  std::vector<double> row(shape.back());
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t head = 0; head < by_head.shape[1] && is_stored(token); ++head) {
      fill(row, token, head);
      by_head.write_row(by_head.at(token, head), row.data());
    }
  }
  return all;
}

void SlotSpec::fill_cache(const Tensor& cache, Poison poison) const {
  if (is_real(cache.dtype)) {
    cache.fill(poison_value(cache.dtype, poison));
  } else {
    std::memset(cache.data, poison == Poison::nan ? 0xff : 0x7b, cache.bytes());
  }
  const int64_t row_bytes = cache.shape.back() * size_of(cache.dtype);
  for (int64_t first = 0; first < cache.bytes(); first += row_bytes) {
    const KeyedRandom row = KeyedRandom(seed)("cache")[first / row_bytes];
    const bool is_reserved =
        reserved_slot >= 0 && first / (cache.bytes() / pages()) == reserved_slot / page_size;
    if (poison != Poison::stale && !is_reserved && row.chance(0.5)) continue;
    for (int64_t at = 0; at < row_bytes; at += 8) {
      const uint64_t bits =
          (row[at].bits() & 0x0f0f0f0f0f0f0f0f) | 0x3030303030303030;  // ordinary in every type
      std::memcpy(cache.data + first + at, &bits, std::min<int64_t>(8, row_bytes - at));
    }
  }
}

}  // namespace attncheck
