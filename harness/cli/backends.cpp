// `list` and `selftest`: the commands about backends.
#include "core/error.h"
#include "core/json.h"
#include "harness/backend/selftest.h"
#include "harness/cli/commands.h"
#include "harness/ops/registry.h"
#include "harness/report/text.h"

namespace attncheck::cli {
namespace {

std::string describe(const Contract& contract) {
  Names lines = contract.supports.describe_limits();
  if (contract.alignment > 1) lines.push_back(fmt::format("rows aligned to {} elements", contract.alignment));
  if (!contract.finite_unused.empty())
    lines.push_back("needs ordinary values in the unused parts of " + join(contract.finite_unused));
  if (contract.repeatable) lines.emplace_back("promises to be repeatable");
  if (contract.batch_invariant) lines.emplace_back("promises to be batch-invariant");
  if (contract.chunk_invariant) lines.emplace_back("promises to be chunk-invariant");
  if (contract.indices_in_range) lines.emplace_back("promises to keep its indices in range");
  std::string text;
  for (const std::string& line : lines) text += fmt::format("  {}\n", printable(line));
  return lines.empty() ? "  everything\n" : text;
}

void print_contract(const std::string& backend, const Operation& operation, const Emulation& emulation) {
  const std::optional<std::string> own =
      backend.empty() ? "{}" : Backend(backend, emulation).contract(operation.name);
  if (!own) reject("backend {} does not have {}", backend, operation.name);
  fmt::print("{}\n", to_text(Json::parse(operation.contract(*own).to_json()), 2));
}

}  // namespace

int list(const std::string& backend, const std::string& op, const Emulation& emulation) {
  if (!op.empty()) {
    print_contract(backend, operation_named(op), emulation);
    return kRight;
  }
  std::map<std::string, Names> cells;                                  // by operation
  std::map<std::pair<std::string, std::string>, Names> backends_with;  // by operation and description
  const Names names = backend.empty() ? kOwnBackends : Names{backend};
  std::string header = fmt::format("{:<20}", "");
  for (const std::string& name : names) {
    std::optional<Backend> opened;
    try {
      opened.emplace(name, emulation);
      fmt::print("{:<10}{}\n", printable(name) + " ", printable(opened->description()));
    } catch (const MissingDevice& missing) {
      if (!backend.empty()) throw;
      fmt::print("{:<10}unavailable: {}\n", name, printable(missing.what()));
    }
    header += fmt::format("{:<12}", printable(name));
    for (const Operation& operation : operations()) {
      const std::optional<std::string> contract = opened ? opened->contract(operation.name) : std::nullopt;
      cells[operation.name].push_back(fmt::format("{:<12}", contract ? "yes" : opened ? "no" : "-"));
      if (contract)
        backends_with[{operation.name, describe(operation.contract(*contract))}].push_back(printable(name));
    }
  }
  fmt::print("\n{}\n", header);
  for (const Operation& operation : operations())
    fmt::print("{:<20}{}\n", operation.name, join(cells[operation.name], ""));
  for (const auto& [key, backends] : backends_with)
    fmt::print("\n{} on {}\n{}", key.first, join(backends), key.second);
  return kRight;
}

int selftest(const std::string& given, const Emulation& emulation) {
  const std::string backend = given.empty() ? Backend::best_available(emulation) : given;
  Backend device(backend, emulation);
  if (given.empty() && device.device() == ATTNCHECK_CPU)
    throw MissingDevice(
        "selftest needs a GPU, and none is here; an emulator would only be compared with itself");
  if (!device.contract("primitives"))
    reject("backend {} is not built on attncheck's portability layer", backend);
  Backend emulator(emulator_of(device.description()));
  fmt::print("{}: {}, against {}\n", printable(backend), printable(device.description()), emulator.name());

  const Call call = primitives_call(1);
  const CallResult got = device.execute(call);
  const CallResult wanted = emulator.execute(call);
  for (const CallResult* result : {&got, &wanted}) {
    if (result->verdict.outcome == Outcome::pass) continue;
    if (result->verdict.cannot_emulate) throw CannotEmulate(result->verdict.detail);
    fmt::print("FAIL  {}\n", printable(result->verdict.detail));
    return kWrong;
  }
  int64_t failed = 0;
  const std::vector<PrimitiveResult> results = compare_primitives(got.outputs, wanted.outputs);
  for (const auto& [name, difference] : results) {
    fmt::print("{}\n", difference.empty() ? "pass  " + name : fmt::format("FAIL  {}: {}", name, difference));
    failed += difference.empty() ? 0 : 1;
  }
  return exit_status(failed);
}

}  // namespace attncheck::cli
