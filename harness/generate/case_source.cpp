#include "harness/generate/case_source.h"

#include <rapidcheck.h>

#include "core/error.h"
#include "core/keyed_random.h"
#include "harness/generate/batch_order.h"
#include "harness/generate/case_drawer.h"
#include "harness/generate/planned_case.h"
#include "harness/generate/variation.h"

namespace attncheck {
namespace {

constexpr int kAttemptsAtABatch = 100;  // a file may have many that do not fit

rc::Seq<AnySpec> shrinks_of(const AnySpec& spec) {
  std::vector<AnySpec> simpler = spec.shrinks();
  for (AnySpec& each : simpler) each.origin = spec.origin;
  return rc::seq::fromContainer(std::move(simpler));
}

rc::Shrinkable<AnySpec> with_shrinks(AnySpec spec) {
  return rc::shrinkable::shrinkRecur(std::move(spec), &shrinks_of);
}

}  // namespace

rc::Shrinkable<AnySpec> CaseSource::draw(int64_t index) const {
  return with_shrinks(planned_case(*this, index));
}

rc::Shrinkable<AnySpec> CaseSource::draw_unplanned(int64_t index) const {
  return with_shrinks(CaseDrawer(*this, index).at_random(random()[index]));
}

rc::Shrinkable<AnySpec> CaseSource::vary(const AnySpec& parent, int64_t index) const {
  return with_shrinks(variation_of(parent, *this, random()("vary")[index]));
}

Case CaseSource::build(const AnySpec& spec) const { return spec.build(narrowed_contract()); }

Case CaseSource::generate(int64_t index) const { return build(draw(index).value()); }

std::string CaseSource::file_name(int64_t index) const {
  return fmt::format("{}-{}-{}.safetensors", operation->name, seed, index);
}

void CaseSource::expect_cases() const { draw_unplanned(0); }

KeyedRandom CaseSource::random() const { return KeyedRandom(seed)(operation->name); }

Contract CaseSource::narrowed_contract() const {
  Contract narrowed = contract;
  narrowed.supports = allowed;
  return narrowed;
}

CaseKind CaseSource::kind_of(int64_t index) const {
  return kinds.empty() ? CaseKind{} : kinds[in_turn(index, std::ssize(kinds), "kind")];
}

const GivenBatch* CaseSource::batch_of(int64_t index) const {
  const std::shared_ptr<BatchOrder> batches = kind_of(index).batches;
  return batches ? batches->for_case(index) : nullptr;
}

std::string CaseSource::conflict(const CaseKind& kind, const GivenBatch* batch) const {
  return CaseDrawer(*this, kind, batch)
      .conflict(KeyedRandom(seed), batch == nullptr ? CaseDrawer::kAttempts : kAttemptsAtABatch);
}

}  // namespace attncheck
