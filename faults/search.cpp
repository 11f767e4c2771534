#include "faults/search.h"

#include "core/error.h"
#include "core/keyed_random.h"
#include "harness/ops/registry.h"

namespace attncheck::faults {

std::string backend_name(const Model& model, std::optional<Variant> variant) {
  return fmt::format("{}:{}{}", (installation() / "lib" / "libattncheck-models.so").string(), model.name,
                     variant ? "+" + kVariantNames[static_cast<size_t>(*variant)] : "");
}

CaseSource source_of(const Model& model, uint64_t seed) {
  const Operation& operation = operation_named(model.op);
  const Contract contract = in_context(model.name, [&] { return operation.contract(model.contract); });
  return {&operation, contract, contract.supports, Size::quick, seed};
}

uint64_t own_seed(const Model& model, uint64_t seed) { return KeyedRandom(seed)(model.name).bits() >> 32U; }

}  // namespace attncheck::faults
