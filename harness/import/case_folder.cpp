#include "harness/import/case_folder.h"

#include <algorithm>
#include <cctype>

#include "core/files.h"
#include "harness/check/case_check.h"
#include "harness/ops/registry.h"
#include "harness/run/kept_files.h"

namespace attncheck::importing {
namespace fs = std::filesystem;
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

bool is_imported_case(const fs::path& path) {
  std::error_code absent;
  if (!fs::is_regular_file(path, absent)) return false;
  try {
    parse_case(map_file(path));
    expect_nothing_lost(path, Writer::importer, "import");
    return true;
  } catch (const BadInput&) {
    return false;
  }
}

void expect_replaceable(const fs::path& path) {
  expect_nothing_lost(path, Writer::importer, "import");
  if (std::error_code absent; fs::exists(path, absent) && !is_imported_case(path))
    reject("import would overwrite {}, which is not a case; give another path, or remove that file",
           path.string());
}

// `judge FOLDER` would otherwise pass a call by the outputs that an earlier import saved for it.
void remove_if_imported(const fs::path& path) {
  if (!is_imported_case(path)) return;
  std::error_code error;
  fs::remove(path, error);
  if (error) reject("cannot remove {}, which is out of date: {}", path.string(), error.message());
}

}  // namespace

CaseFolder::CaseFolder(fs::path folder, Listener listener)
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
  const auto path_if = [&](bool is_unsure) {
    return folder_ / (as_file_name(name) + (is_unsure ? ".unsure" : ".safetensors"));
  };
  const fs::path path = path_if(unsure);
  expect_replaceable(path);
  save_case(c, path);
  remove_if_imported(path_if(!unsure));
  if (unsure) {
    decline(
        "its output is wrong for the arguments in the dump, but {}. To judge it anyway: attncheck judge {}",
        doubt, path.string());
  }
  ++counts_.written;
}

}  // namespace attncheck::importing
