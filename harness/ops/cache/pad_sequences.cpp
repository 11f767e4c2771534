#include "reference/cache/pad_sequences.h"
#include "core/limits.h"
#include "harness/generate/batch_spec.h"
#include "harness/ops/define.h"

namespace attncheck {
namespace {

Tensor sequence_lengths(const PadSequencesArgs& a) {
  std::vector<int64_t> lengths;
  for (int64_t b = 0; b < a.batch(); ++b) lengths.push_back(a.length(b));
  return Tensor::of(DType::i32, lengths);
}

struct PadSequencesSpec {
  BatchSpec batch;
  CopiedRowsSpec rows;
  int64_t spare = 0;    // by which max_len exceeds the longest sequence
  int64_t padding = 0;  // rows of x after the last sequence

  bool operator==(const PadSequencesSpec&) const = default;

  static SettingRows<PadSequencesSpec, PadSequencesArgs> settings() {
    using S = PadSequencesSpec;
    using A = PadSequencesArgs;
    SettingRows<S, A> table;
    table.add_part(BatchSpec::settings().only({"batch", "index_dtype"}), &S::batch, sequence_lengths);
    table.add_part(CopiedRowsSpec::settings(), &S::rows, &A::x);
    table.add(Setting::integer("lq", 0, limits::kTokens))
        .classes(size_classes::kQueries)
        .read([](const A& a) { return integers_of(sequence_lengths(a)); });
    table.add(Setting::integer("max_len", 0, limits::kTokens)).read(&A::max_len);
    table.add(Setting::flag("padding"))
        .read([](const A& a) { return a.cu_seqlens.integer(a.batch()) < a.x.shape[0]; })
        .shown();
    return table;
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
    d.require("max_len", max_len);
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
    shrinks.part(&S::rows);
    for (const auto size : {&S::spare, &S::padding}) shrinks.lower(size, 0);
    return shrinks.take();
  }

  Case build(const Contract& contract) const {
    const std::vector<int64_t> offsets = offsets_of(batch.requests, &RequestSpec::keys);
    const Tensor x =
        batch.placement.poisoned("x", rows.dtype, {offsets.back() + padding, rows.width}, contract);
    for (int64_t b = 0; b < batch.size(); ++b) {
      for (int64_t i = 0; i < batch.length(b); ++i) rows.fill(x, offsets[b] + i, batch.random(b)[i]);
    }
    return batch.with_index_types({.params = {{"max_len", batch.longest() + spare}},
                                   .inputs = {{"x", x}, {"cu_seqlens", Tensor::of(DType::i32, offsets)}}});
  }

  const PlacementSpec& placement() const { return batch.placement; }
};

}  // namespace

struct PadSequencesOp {
  static constexpr auto kName = "pad_sequences";
  using Args = PadSequencesArgs;
  using Spec = PadSequencesSpec;

  static Contract::Schema schema() { return {.inputs = {"x", "cu_seqlens"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info = describe_batch(sequence_lengths(a), {{"x"}, {"padded"}});
    info.params = {{"max_len", a.max_len}};
    info.summary += fmt::format("; max_len {}; width {}; {}", a.max_len, a.width(), name_of(a.x.dtype));
    info.row_tensors = {"x", "padded"};
    return info;
  }

  static constexpr auto solve = reference::pad_sequences;
};

template Operation define_operation<PadSequencesOp>();

}  // namespace attncheck
