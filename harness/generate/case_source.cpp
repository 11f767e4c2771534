#include "harness/generate/case_source.h"

#include <rapidcheck.h>

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/keyed_random.h"
#include "harness/generate/batch_order.h"
#include "harness/generate/draw.h"

namespace attncheck {
namespace {

Contract narrowed_contract(const CaseSource& source) {
  Contract contract = source.contract;
  contract.supports = source.allowed;
  return contract;
}

constexpr int kAttempts = 2000;
constexpr int kAttemptsAtABatch = 100;  // a file may have many that do not fit

struct Drawn {
  AnySpec spec;
  std::string conflict;  // the commonest, if every attempt had one
};

Drawn try_to_draw(const Operation& operation, const DrawContext& context, const Given& given,
                  rc::Random random, int attempts) {
  std::map<std::string, int> conflicts;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    Draw choices(random.split(), context.contract.supports, given);
    AnySpec spec = operation.generator(choices, context);
    if (choices.conflict().empty()) return {std::move(spec), ""};
    ++conflicts[choices.conflict()];
  }
  return {{}, std::ranges::max_element(conflicts, {}, [](const auto& entry) { return entry.second; })->first};
}

AnySpec draw_spec(const Operation& operation, DrawContext context, const Given& given,
                  const rc::Random& random) {
  Drawn drawn = try_to_draw(operation, context, given, random, kAttempts);
  if (!drawn.conflict.empty() && given.batch != nullptr) {
    context.index = 0;  // the batch is known to fit that case, if not the rare kind that is due at this one
    drawn = try_to_draw(operation, context, given, random, kAttempts);
  }
  if (!drawn.conflict.empty())
    reject("no case fits the contract and --set together: '{}' conflicts with the rest", drawn.conflict);
  return std::move(drawn.spec);
}

DrawContext context_of(const CaseSource& source, const CaseKind& kind, int64_t index) {
  DrawContext context{narrowed_contract(source), source.size, index, source.most_trials};
  for (const std::string& pin : kind.pins) context.contract.supports.pin(pin);
  return context;
}

CaseKind kind_of(const CaseSource& source, int64_t index) {
  return source.kinds.empty() ? CaseKind{} : source.kinds[in_turn(index, std::ssize(source.kinds), "kind")];
}

rc::Seq<AnySpec> shrinks_of(const AnySpec& spec) { return rc::seq::fromContainer(spec.shrinks()); }

}  // namespace

// RapidCheck's size is ignored: it would tie a case's sizes to how many cases came before it.
rc::Gen<AnySpec> CaseSource::specs(int64_t index) const {
  CaseKind kind = kind_of(*this, index);
  kind.given.batch = batch_of(index);
  return [op = operation, context = context_of(*this, kind, index), kind](const rc::Random& random,
                                                                          int /*size*/) {
    return rc::shrinkable::shrinkRecur(draw_spec(*op, context, kind.given, random), &shrinks_of);
  };
}

rc::Shrinkable<AnySpec> CaseSource::draw(int64_t index) const {
  return specs(index)(rc::Random(KeyedRandom(seed)(operation->name)[index].bits()));
}

Case CaseSource::build(const AnySpec& spec) const { return spec.build(narrowed_contract(*this)); }

Case CaseSource::generate(int64_t index) const { return build(draw(index).value()); }

std::string CaseSource::file_name(int64_t index) const {
  return fmt::format("{}-{}-{}.safetensors", operation->name, seed, index);
}

void CaseSource::expect_cases() const { draw(0).value(); }

const GivenBatch* CaseSource::batch_of(int64_t index) const {
  const std::shared_ptr<BatchOrder> batches = kind_of(*this, index).batches;
  return batches ? batches->for_case(index) : nullptr;
}

std::string CaseSource::conflict(const CaseKind& kind, const GivenBatch* batch) const {
  return try_to_draw(*operation, context_of(*this, kind, 0), {kind.given.scale, kind.given.window, batch},
                     rc::Random(seed), batch == nullptr ? kAttempts : kAttemptsAtABatch)
      .conflict;
}

}  // namespace attncheck
