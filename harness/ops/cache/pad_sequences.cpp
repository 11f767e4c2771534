#include "harness/ops/cache/pad_sequences.h"

#include "core/limits.h"
#include "harness/generate/batch_spec.h"
#include "reference/cache/pad_sequences.h"

namespace attncheck {
namespace {

struct PadSequencesSpec {
  using Args = PadSequencesArgs;

  BatchSpec batch;
  CopiedRowsSpec rows;
  int64_t spare = 0;    // by which max_len exceeds the longest sequence
  int64_t padding = 0;  // rows of x after the last sequence

  bool operator==(const PadSequencesSpec&) const = default;

  static Tensors solve(const Args& a) { return reference::pad_sequences(a); }

  static CaseInfo describe(const Args& a) {
    std::vector<int64_t> lengths;
    for (int64_t b = 0; b < a.batch(); ++b) lengths.push_back(a.length(b));
    const bool padded = a.cu_seqlens.integer(a.batch()) < a.x.shape[0];
    CaseInfo info = batch_info(Tensor::of(DType::i32, lengths), "lq");
    info.params = {{"max_len", a.max_len}};
    info.setting_values.insert(
        info.setting_values.end(),
        {{"dtype", name_of(a.x.dtype)}, {"width", a.width()}, {"max_len", a.max_len}, {"padding", padded}});
    info.row_tensors = {"x", "padded"};
    info.summary += fmt::format("; max_len {}; width {}; {}{}", a.max_len, a.width(), name_of(a.x.dtype),
                                padded ? "; padding" : "");
    return info;
  }

  static PadSequencesSpec draw(Draw& d, const DrawContext& context) {
    PadSequencesSpec s{BatchSpec::draw(d, context)};
    s.rows = CopiedRowsSpec::draw(d, s.batch.room(context) / 8);
    s.padding = d.flag("padding", 0.3) ? d.between(1, 4) : 0;
    const int64_t allowed = d.integer("max_len", [] { return limits::kTokens; });
    s.batch.draw_lengths(
        d, context, {.setting = "lq", .per_token = std::max<int64_t>(s.rows.width, 16), .longest = allowed});
    const int64_t longest = s.batch.longest();
    const int64_t max_len = d.integer(
        "max_len", [&] { return longest + (longest > 0 && d.chance(0.5) ? 0 : d.log_between(1, 9)); });
    if (max_len < longest) d.rule_out("max_len");
    s.batch.expect_fits(d, max_len * s.rows.width);
    s.spare = max_len - longest;
    return s;
  }

  std::vector<PadSequencesSpec> shrinks() const {
    using S = PadSequencesSpec;
    Shrinks<S> shrinks(*this);
    for (const BatchSpec& simpler : batch.shrinks()) {
      shrinks.set(&S::batch, simpler);
      const int64_t shorter = batch.longest() - simpler.longest();
      if (shorter > 0)  // again with the same max_len, which a contract may fix
        shrinks.change([&](S& s) { s = {simpler, rows, spare + shorter, padding}; });
    }
    for (const CopiedRowsSpec& simpler : rows.shrinks()) shrinks.set(&S::rows, simpler);
    for (const auto size : {&S::spare, &S::padding}) shrinks.lower(size, 0);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    std::vector<int64_t> offsets{0};
    for (const BatchSpec::Member& request : batch.requests)
      offsets.push_back(offsets.back() + request.length);
    const Tensor x = batch.unused("x", rows.dtype, {offsets.back() + padding, rows.width}, contract);
    for (int64_t b = 0; b < batch.size(); ++b) {
      for (int64_t i = 0; i < batch.requests[b].length; ++i) rows.fill(x, offsets[b] + i, batch.random(b)[i]);
    }
    return batch.finish({.op = "pad_sequences",
                         .params = {{"max_len", batch.longest() + spare}},
                         .inputs = {{"x", x}, {"cu_seqlens", Tensor::of(DType::i32, offsets)}}},
                        {{"x"}, {"padded"}}, contract);
  }

  SettingValues setting_values() const { return batch.placement.setting_values(); }
};

}  // namespace

Operation pad_sequences_operation() {
  return exact_operation<PadSequencesSpec>(
      "pad_sequences", batch_schema(CopiedRowsSpec::settings({Setting::integer("lq", 0, limits::kTokens),
                                                              Setting::integer("max_len", 0, limits::kTokens),
                                                              Setting::flag("padding")}),
                                    {"x", "cu_seqlens"}, true));
}

}  // namespace attncheck
