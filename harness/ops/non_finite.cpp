#include "harness/ops/non_finite.h"

#include <array>

#include "core/error.h"
#include "harness/generate/draw.h"
#include "harness/generate/schedule.h"
#include "harness/judge/element_verdict.h"

namespace attncheck {
namespace {

AnySpec spoiled(const AnySpec& spec, void (*spoil)(const Case&, KeyedRandom), KeyedRandom random) {
  const auto build = [=](const Contract& contract) {
    Case c = spec.build(contract);
    spoil(c, random);
    return c;
  };
  const auto shrinks = [=] {
    std::vector<AnySpec> simpler{spec};
    for (const AnySpec& smaller : spec.shrinks()) simpler.push_back(spoiled(smaller, spoil, random));
    return simpler;
  };
  AnySpec wrapped = spec;
  wrapped.build = build;
  wrapped.shrinks = shrinks;
  return wrapped;
}

}  // namespace

// The period shares no factor with those of other rare cases, which are then mostly judged in full.
AnySpec draw_non_finite(AnySpec spec, Draw& draw, const DrawContext& context,
                        void (*spoil)(const Case&, KeyedRandom)) {
  const std::string& once = name_of(Calls::once);
  if (!draw.allowed().allows("non_finite", true) ||
      !draw.flag_if(draw.allowed().allows("calls", once), "non_finite", is_due(context, 7, 2) ? 1 : 0))
    return spec;
  draw.require("calls", once);  // NaN promises no bits for another call to repeat
  return spoiled(spec, spoil, KeyedRandom(draw.bits()));
}

void for_some_rows(const std::vector<int64_t>& rows, KeyedRandom random,
                   const std::function<void(int64_t, KeyedRandom)>& spoil) {
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (i == random("sure").below(std::ssize(rows))) {
      spoil(rows[i], random);
    } else if (random[i]("also").chance(0.25)) {
      spoil(rows[i], random[i]);
    }
  }
}

// NaN has both signs, since a radix select sorts one above every number and the other below.
void spoil_values(const Tensor& row, int64_t favourite, bool with_infinities, KeyedRandom random) {
  constexpr std::array kShares{0.0, 0.05, 0.5, 1.0, 1.0};
  const std::array values{kNaN, -kNaN, kNaN, kInfinity, -kInfinity};
  const int64_t kinds = with_infinities ? std::ssize(values) : 2;
  const bool mixed = random("mixed").chance(0.2);
  const auto value_at = [&](int64_t j) {
    return values.at((mixed && j != favourite ? random[j]("value") : random("value")).below(kinds));
  };
  // -inf is an ordinary score, unless a row has nothing else.
  const double share =
      value_at(favourite) == -kInfinity ? 1 : kShares.at(random("share").below(std::ssize(kShares)));
  for (int64_t j = 0; j < row.shape[0]; ++j) {
    if (j == favourite || random[j].chance(share)) row.write(row.at(j), value_at(j));
  }
}

bool may_be_non_finite(const Case& c, const Contract& contract) {
  if (contract.indices_in_range) return true;
  return contract.operation != nullptr && !c.contract.empty() &&
         contract.operation->contract(c.contract).indices_in_range;
}

Tensors cloned(Tensors tensors) {
  for (auto& entry : tensors) entry.second = entry.second.clone();
  return tensors;
}

Verdict out_of_range(std::string_view name, const Tensor& actual, const Shape& index,
                     std::string_view wanted) {
  Verdict verdict = wrong_element(name, actual, index, 0, 0, wanted);
  if (verdict.kind != FailureKind::unwritten) verdict.kind = FailureKind::out_of_range;
  verdict.detail += "; its values are not all finite, but the contract promises indices in range";
  return verdict;
}

}  // namespace attncheck
