#include "optimized/common/contract.h"

#include <nlohmann/json.hpp>

namespace attncheck::optimized {

std::string merge_contracts(std::initializer_list<std::string_view> contracts) {
  auto merged = nlohmann::json::object();
  for (const std::string_view contract : contracts) merged.merge_patch(nlohmann::json::parse(contract));
  return merged.dump();
}

}  // namespace attncheck::optimized
