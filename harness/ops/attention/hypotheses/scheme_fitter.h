// The ways in which kernels make each rounding, and the order in which a search tries them.
#pragma once

#include "harness/diagnose/contracts.h"
#include "harness/ops/attention/hypotheses/scheme_search.h"

namespace attncheck {

inline Rounder rounder_of(const reference::Rounding& rounding) {
  const double units = rounding.biased ? 1 : 2;
  const Rounder rounder{units * rounding.relative, units * rounding.absolute, rounding.biased};
  return rounder.is_narrow() ? rounder : Rounder{};
}

inline Schemes joined(Schemes some, const Schemes& more) {
  some.insert(some.end(), more.begin(), more.end());
  return some;
}

// Fits the choices that no contract speaks of, one group after another. `base` is the best that the declared
// arithmetic can do.
class SchemeFitter {
 public:
  SchemeFitter(SchemeSearch search, const SoftmaxRows& rows, const RoundingContext& context)
      : search_(std::move(search)), context_(context), keys_(search_.worst().keys()) {
    fit_declared(rows);
  }

  const SchemeSearch& search() const { return search_; }
  const Scheme& base() const { return base_; }

  // The base, without what was fitted to an error that it cannot explain.
  Scheme start() {
    search_.forget_trials();
    Scheme scheme;
    static_cast<OperandScheme&>(scheme) = base_;
    scheme.weight_scale = base_.weight_scale;
    scheme.truncates_out = base_.truncates_out;
    return scheme;
  }

  double evidence(const Scheme& with, bool by_key, const Schemes& parts = {}) {
    return search_.evidence(with, joined({base_}, parts), by_key);
  }

  Scheme best_of(const Schemes& schemes) { return search_.best_of(schemes); }

  Scheme with_query(Scheme scheme, const Rounder& query) {
    using enum QueryFactor;
    scheme.query = query;
    const Schemes scaled = varied({scheme}, &Scheme::query_factor, {scale, scale_and_k_descale});
    return best_of(joined(varied(scaled, &Scheme::in_base_2, {false, true}),
                          varied({scheme}, &Scheme::query_factor, {one, root})));
  }

  Scheme with_keys_and_values(Scheme scheme, const Rounder& kv) {
    scheme.keys = scheme.values = kv;
    return best_of(varied({scheme}, &Scheme::descales_first, {true, false}));
  }

  // With the weights as the contract allows them, if not as `formats` says.
  Scheme with_weights(const Scheme& scheme, const std::vector<Rounder>& formats = {}) {
    const Schemes rounded = varied({scheme}, &Scheme::weights, formats.empty() ? weight_formats_ : formats);
    Scheme best = best_of(joined(in_tiles(rounded), varied(rounded, &Scheme::normalizes_first, {true})));
    if (best.weights.step == 0) return best;
    if (best.partials.step == 0) best = best_of(in_usual_splits(best));
    return best_of(varied({best}, &Scheme::sums_rounded_weights, {false, true}));
  }

  Scheme with_partials(Scheme scheme, const Rounder& partials) {
    scheme.partials = partials;
    const Schemes unsplit = varied({scheme}, &Scheme::descales_last, {false, true});
    const Schemes split = joined(in_usual_splits(scheme), search_.likeliest_splits(scheme));
    return best_of(in_usual_splits(with_weights(best_of(joined(unsplit, split)))));
  }

  Scheme with_states(Scheme scheme, const Rounder& states) {
    scheme.partials = states;
    scheme.split = std::max<int64_t>(context_.first_pass(search_.worst()), 1);
    scheme.splits_once = true;
    return with_weights(scheme);
  }

  // A running sum's roundings depend on all that comes before them, so the choices are tried together.
  Scheme with_value_accumulator(const Scheme& scheme, const Rounder& sums) {
    Schemes all = in_tiles(varied({scheme}, &Scheme::weights, weight_formats_), /*even_if_exact=*/true);
    all = varied(all, &Scheme::accumulator, {{sums, 1}, {sums, 16}, {sums, kAllKeys}});
    for (Scheme& one : all) one.accumulator.block = std::min(one.accumulator.block, one.tile);
    const Scheme best = best_of(varied(all, &Scheme::rounds_rescaled, {true, false}));
    return best_of(in_usual_splits(best));
  }

  // `span` is how many keys may pass before the accumulator is emptied, or 0 if it never is.
  Scheme with_matrix_unit(const Scheme& scheme, const Rounder& sums, int64_t span) {
    const Scheme dots =
        best_of(joined({scheme}, varied({scheme}, &Scheme::dot_accumulator, matrix_units(sums))));
    Schemes all = in_tiles(varied({dots}, &Scheme::weights, weight_formats_), /*even_if_exact=*/true);
    for (Scheme& one : all) one.empties = span > 0;
    std::erase_if(all, [&](const Scheme& one) { return span > 0 && std::min(one.tile, keys_) > span; });
    const Scheme best = best_of(varied(all, &Scheme::accumulator, matrix_units(sums)));
    return best_of(joined(in_usual_splits(best),
                          varied({best}, &Scheme::dot_accumulator, {Accumulator{}, best.accumulator})));
  }

 private:
  Schemes in_tiles(const Schemes& schemes, bool even_if_exact = false) const {
    std::vector<int64_t> tiles{16, 32, 64, 128, 256, 1};
    std::erase_if(tiles, [&](int64_t tile) { return tile >= keys_; });
    Schemes tiled = schemes;
    if (!even_if_exact) std::erase_if(tiled, [](const Scheme& scheme) { return scheme.weights.step == 0; });
    return joined(schemes, varied(varied(tiled, &Scheme::tile, tiles), &Scheme::backwards, {false, true}));
  }

  // The scheme as it is; then with a fixed size of split, or a number of splits of whole tiles.
  Schemes in_usual_splits(const Scheme& scheme) const {
    std::vector<int64_t> sizes{128, 256, 512, 1024};
    for (const int64_t count : {2, 3, 4, 5, 6, 7, 8, 16})
      sizes.push_back(round_up(ceil_div(keys_, count), scheme.tile < kAllKeys ? scheme.tile : 1));
    std::erase_if(sizes, [&](int64_t size) { return size >= keys_; });
    return joined({scheme}, varied({scheme}, &Scheme::split, sizes));
  }

  void fit_declared(const SoftmaxRows& rows) {
    const reference::Arithmetic& a = rows.arithmetic();
    const Contract::Arithmetic& declared = rows.tester().contract().arithmetic;
    Scheme scheme;
    scheme.flush_below = a.flush_below;
    scheme.weight_scale = declared.weight_scale;
    scheme.truncates_out = a.out.biased;

    // A kernel may keep its weights finer than it says, as in q's type or in the bf16 that FP8 is widened to.
    const Rounder natural = Rounder::to(format_of(working_type(context_.input)), a.weights.biased);
    Rounder allowed = rounder_of(a.weights);
    allowed.least_step = std::ldexp(1.0, std::ilogb(allowed.least_step * declared.weight_scale * 1.5));
    weight_formats_ = {Rounder{}};
    if (natural.is_narrow() && natural.step <= allowed.step) weight_formats_.push_back(natural);
    if (allowed.is_narrow() && allowed.step != natural.step) weight_formats_.push_back(allowed);

    if (search_.worst().head->inexact) scheme = best_of({scheme, with_keys_and_values(scheme, natural)});
    if (const Rounder kv = rounder_of(a.kv); kv.is_narrow())
      scheme = best_of({scheme, with_keys_and_values(scheme, kv)});
    if (const Rounder query = rounder_of(a.query); query.is_narrow())
      scheme = best_of({scheme, with_query(scheme, query)});

    Schemes all{with_weights(scheme)};
    if (context_.first_pass) {
      const Rounder states = Rounder::to(format_of(context_.states));
      all.insert(all.end(), {with_states(scheme, states), with_partials(scheme, states)});
    } else if (const Rounder partials = rounder_of(a.partials); partials.is_narrow()) {
      all.push_back(with_partials(scheme, partials));
    }
    if (const Rounder sums = rounder_of(a.value_accumulator); sums.is_narrow())
      all.push_back(with_value_accumulator(scheme, sums));
    if (a.narrow_step > 0) all.push_back(with_matrix_unit(scheme, {a.narrow_step, 0, true}, a.narrow_span));
    base_ = best_of(all);
  }

  SchemeSearch search_;
  const RoundingContext& context_;
  int64_t keys_;
  std::vector<Rounder> weight_formats_;
  Scheme base_;
};

}  // namespace attncheck
