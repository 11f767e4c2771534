#include "harness/import/case_folder.h"

#include <algorithm>
#include <cctype>

#include "harness/check/case_check.h"
#include "harness/ops/registry.h"
#include "harness/run/kept_files.h"

namespace attncheck::importing {
namespace {

// The name comes from a file, and must not lead to another folder.
std::string as_file_name(std::string name) {
  constexpr size_t kLongest = 200;  // of the 255 bytes that file systems allow
  if (name.size() > kLongest) reject("its name has {} bytes, and the limit is {}", name.size(), kLongest);
  const auto is_odd = [](unsigned char letter) {
    return std::isalnum(letter) == 0 && letter != '-' && letter != '.';
  };
  std::ranges::replace_if(name, is_odd, '_');
  return name;
}

CaseCheck validated(const Case& c) {
  try {
    CaseCheck check(c, operation_named(c.op).contract(c.contract));
    if (!c.actual.empty()) expect_outputs(c.actual, check.info().outputs);
    return check;
  } catch (const BadInput& error) {
    decline("it is not a valid case of {}: {}", c.op, error.what());
  }
}

}  // namespace

CaseFolder::CaseFolder(std::filesystem::path folder, Listener listener)
    : folder_(std::move(folder)), listener_(std::move(listener)) {
  expect_writable(folder_ / "CASE.safetensors");
}

bool CaseFolder::attempt(const std::string& call, const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const NotConverted& reason) {
    ++counts_.not_converted;
    listener_.not_converted(call, reason.what());
  } catch (const BadInput& error) {
    ++counts_.damaged;
    listener_.damaged(fmt::format("{}: {}", call, error.what()));
  }
  return false;
}

void CaseFolder::write(const std::string& name, Case c, const std::string& doubt) {
  for (auto& [input, tensor] : c.inputs) tensor.name = input;
  const CaseCheck check = validated(c);
  c.params = check.record().params;
  c.contract = check.record().contract;
  mark_as_result_of(Writer::importer, c);

  const bool unsure = !doubt.empty() && check.judge(c.actual).failed();
  const std::filesystem::path path = folder_ / (as_file_name(name) + (unsure ? ".unsure" : ".safetensors"));
  expect_nothing_lost(path, Writer::importer, "import");
  save_case(c, path);
  if (unsure) {
    decline(
        "its output is wrong for the arguments in the dump, but {}. To judge it anyway: attncheck judge {}",
        doubt, path.string());
  }
  ++counts_.written;
}

}  // namespace attncheck::importing
