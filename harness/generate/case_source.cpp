#include "harness/generate/case_source.h"

#include <rapidcheck.h>

#include "core/error.h"
#include "core/keyed_random.h"
#include "harness/generate/draw.h"

namespace attncheck {
namespace {

Contract narrowed_contract(const CaseSource& source) {
  Contract contract = source.contract;
  contract.supports = source.allowed;
  return contract;
}

}  // namespace

// The generator is called directly: rc::check would tie a case's size to how many came before it.
rc::Shrinkable<AnySpec> CaseSource::draw(int64_t index) const {
  constexpr int kAttempts = 2000;
  const DrawContext context{narrowed_contract(*this), size, index};
  rc::Random random(KeyedRandom(seed)(operation->name)[index].bits());
  for (int attempt = 1;; ++attempt) {
    Draw choices(random.split(), allowed);
    AnySpec spec = operation->generator(choices, context);
    if (choices.conflict().empty()) {
      return rc::shrinkable::shrinkRecur(
          std::move(spec), [](const AnySpec& larger) { return rc::seq::fromContainer(larger.shrinks()); });
    }
    if (attempt == kAttempts)
      reject("no case fits the contract and --set together: '{}' conflicts with the rest",
             choices.conflict());
  }
}

Case CaseSource::build(const AnySpec& spec) const { return spec.build(narrowed_contract(*this)); }

Case CaseSource::generate(int64_t index) const { return build(draw(index).value()); }

std::string CaseSource::file_name(int64_t index) const {
  return fmt::format("{}-{}-{}.safetensors", operation->name, seed, index);
}

void CaseSource::expect_cases() const { draw(0); }

}  // namespace attncheck
