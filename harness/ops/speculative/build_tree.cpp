#include <array>
#include <cmath>

#include "core/limits.h"
#include "core/speculative/tree_limits.h"
#include "harness/generate/batch_spec.h"
#include "harness/ops/define.h"
#include "harness/ops/speculative/draft_beam.h"
#include "reference/exact.h"
#include "reference/speculative/build_tree.h"

namespace attncheck {
namespace {

using reference::put;

struct BuildTreeSpec {
  BatchSpec batch;
  int64_t topk = 1;
  int64_t steps = 1;
  int64_t nodes = 1;
  MaskFormat mask_format = MaskFormat::full;

  bool operator==(const BuildTreeSpec&) const = default;

  static SettingRows<BuildTreeSpec, BuildTreeArgs> settings() {
    using S = BuildTreeSpec;
    using A = BuildTreeArgs;
    SettingRows<S, A> rows;
    rows.add_part(BatchSpec::settings(), &S::batch, &A::seq_lens);
    rows.add(Setting::integer("nodes", 1, limits::kTreeNodes)).classes(size_classes::kNodes).read(&A::nodes);
    rows.add(Setting::integer("steps", 1, limits::kTreeSteps)).classes(size_classes::kSteps).read(&A::steps);
    rows.add(Setting::integer("topk", 1, limits::kTreeBranches)).read(&A::topk);
    rows.add(Setting::choice("mask_format", kMaskFormatNames))
        .member(&S::mask_format)
        .read(&A::mask_format)
        .weights({{"full", 2}, {"tree", 1}, {"bits", 1}})
        .shrinks_to("tree");
    return rows;
  }

  static BuildTreeSpec draw(Draw& d, const DrawContext& context) {
    BuildTreeSpec s{BatchSpec::draw(d, context)};
    const auto most_nodes = static_cast<int64_t>(std::sqrt(s.batch.room(context))) + 1;
    settings_of<BuildTreeSpec>().draw(s, d, context);
    s.topk = d.integer("topk", [&] { return std::min(d.one_of({1, 2, 2, 3, 4, 4, 8, 10, 17}), most_nodes); });
    const int64_t usual_steps = d.log_between(1, 8);
    const int64_t wanted = d.integer("nodes", [&] {
      const int64_t edge = d.one_of({2, 8, 16, 32, 64, 128, 256}) + d.between(-1, 1);
      const int64_t size =
          edge <= most_nodes && d.chance(0.6) ? edge : d.between(2, std::min<int64_t>(most_nodes, 70));
      return d.chance(0.6) ? std::min(size, DraftBeam::capacity(s.topk, usual_steps)) : size;
    });
    const int64_t needed_steps = 1 + ceil_div(std::max<int64_t>(wanted - 1 - s.topk, 0), s.topk * s.topk);
    s.steps = d.integer("steps", [&] { return std::max(usual_steps, needed_steps); });
    s.nodes = std::min(wanted, DraftBeam::capacity(s.topk, s.steps));
    d.require("nodes", s.nodes);
    s.batch.draw_lengths(d, context,
                         {.per_token = s.mask_format == MaskFormat::full ? s.nodes : 0,
                          .per_request = s.nodes * s.nodes + 8 * DraftBeam::capacity(s.topk, s.steps)});
    return s;
  }

  std::vector<BuildTreeSpec> shrinks() const {
    using S = BuildTreeSpec;
    Shrinks<S> shrinks(*this);
    shrinks.part(&S::batch);
    for (const auto size : {&S::nodes, &S::steps, &S::topk}) {
      shrinks.lower(this->*size, 1, [size](S& s, int64_t value) {
        s.*size = value;
        s.nodes = std::min(s.nodes, DraftBeam::capacity(s.topk, s.steps));
      });
    }
    settings_of<S>().shrink(shrinks);
    return shrinks.take();
  }

  // The cheaper a step down is than a step sideways, the deeper the tree.
  DraftBeam draft(KeyedRandom random) const {
    const double down = std::array{0.02, 0.3, 1.0, 5.0}[random("depth").below(4)];
    return {topk, steps, [&](const DraftBeam& /*beam*/, int64_t parent) {
              std::vector<DraftBeam::Candidate> children(topk);
              for (int64_t k = 0; k < topk; ++k) {
                const double cost = random[parent][k].uniform();
                children[k].score = k == 0 ? -down * cost : children[k - 1].score - cost * cost;
              }
              return children;
            }};
  }

  Case build(const Contract& contract) const {
    const int64_t width = steps == 1 && batch.seed % 2 == 0 ? 0 : topk * (steps - 1) + 1;
    const Tensor parent_list =
        batch.placement.poisoned("parent_list", DType::i32, {batch.size(), width}, contract);
    const Tensor selected_index = Tensor::zeros(DType::i32, {batch.size(), nodes - 1});
    const bool keeps_unused = batch.placement.poison_for("parent_list", contract) == Poison::stale;
    for (int64_t b = 0; b < batch.size(); ++b) {
      const DraftBeam beam = draft(batch.random(b));
      for (int64_t i = 1; keeps_unused && i < width; ++i) put(parent_list, beam.parent_list()[i], b, i);
      const std::vector<int64_t> selected = beam.selected_index(nodes);
      for (int64_t i = 0; i < nodes - 1; ++i) {
        put(selected_index, selected[i], b, i);
        if (selected[i] >= topk) put(parent_list, beam[selected[i]].parent, b, selected[i] / topk);
      }
    }
    return batch.with_index_types({.params = {{"topk", topk}, {"mask_format", name_of(mask_format)}},
                                   .inputs = {{"parent_list", parent_list},
                                              {"selected_index", selected_index},
                                              {"seq_lens", batch.seq_lens()}}});
  }

  const PlacementSpec& placement() const { return batch.placement; }
};

}  // namespace

struct BuildTreeOp {
  static constexpr auto kName = "build_tree";
  using Args = BuildTreeArgs;
  using Spec = BuildTreeSpec;

  static Contract::Schema schema() { return {.inputs = {"parent_list", "selected_index", "seq_lens"}}; }

  static CaseInfo describe(const Args& a, const Contract& /*contract*/) {
    CaseInfo info = describe_batch(a.seq_lens, {{"selected_index"}, {"next_token"}});
    info.params = {{"topk", a.topk}, {"mask_format", name_of(a.mask_format)}};
    info.summary += fmt::format("; {}; {}; topk {}; {} mask", count_of(a.nodes(), "node"),
                                count_of(a.steps(), "step"), a.topk, name_of(a.mask_format));
    return info;
  }

  static constexpr auto solve = reference::build_tree;
  static constexpr bool kHasOnlySmallTensors = true;
};

template Operation define_operation<BuildTreeOp>();

}  // namespace attncheck
