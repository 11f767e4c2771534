#include "harness/baseline/file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <bit>

#include "core/error.h"
#include "core/files.h"
#include "core/json.h"
#include "harness/baseline/filler.h"

namespace attncheck::baseline {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFormat = 1;
constexpr int64_t kFileBytes = int64_t{256} << 20;  // 200 cases take under 1 MiB

// Of the values and not of the text, so that a formatter may rewrite the file. It may write 2.0 as 2.
uint64_t checksum_of(const Json& json, uint64_t hash = 0) {
  if (json.is_number()) return mix(hash, std::bit_cast<uint64_t>(json.get<double>() + 0.0));
  if (json.is_string()) return hash_of(json.get_ref<const std::string&>(), hash);
  if (!json.is_structured()) return hash_of(json.dump(), hash);
  hash = mix(hash, json.size());
  for (const auto& item : json.items()) hash = checksum_of(item.value(), hash_of(item.key(), hash));
  return hash;
}

std::string checksum_text(const Json& json) { return fmt::format("{:016x}", checksum_of(json)); }

// Enough digits for the gate, and few enough that the last bits of a reference do not show.
double rounded(double value) { return Json::parse(fmt::format("{:.4g}", value)).get<double>(); }

Json result_json(const StoredCase& stored) {
  Json json = {{"share", rounded(stored.result.share)}, {"repeatable", stored.repeatable}};
  for (size_t i = 0; i < kMeasures.size(); ++i)
    json["errors"][kMeasureNames[i]] = rounded(stored.result.errors[i]);
  for (const auto& [name, output] : stored.result.outputs)
    json["outputs"][name] = {{"hash", output.hash}, {"bands", output.bands}, {"sample", output.sample}};
  return json;
}

// Three lines, of which only the last changes with the kernel.
std::string case_text(const StoredCase& stored) {
  const Json result = result_json(stored);
  const std::string checksum = checksum_text(Json::array({stored.index, Json::parse(stored.recipe), result}));
  return fmt::format(
      "   {{\"index\": {}, \"case\": {},\n    \"recipe\": {},\n    \"result\": {}, \"checksum\": \"{}\"}}",
      stored.index, to_text(stored.summary), stored.recipe, to_text(result), checksum);
}

std::string file_text(const Baseline& baseline) {
  Names operations;
  for (const auto& [op, cases] : baseline.operations) {
    Names each;
    for (const StoredCase& stored : cases) each.push_back(case_text(stored));
    operations.push_back(fmt::format("  {}: {{\"count\": {}, \"cases\": [\n{}\n  ]}}", to_text(op),
                                     cases.size(), join(each, ",\n")));
  }
  return fmt::format("{{\"attncheck_baseline\": {},\n \"device\": {},\n \"operations\": {{\n{}\n }}\n}}\n",
                     kFormat, to_text(baseline.device), join(operations, ",\n"));
}

StoredCase case_from(const Json& json) {
  const Json& index = field(json, "index", "it");
  const Json& recipe = field(json, "recipe", "it");
  const Json& result = field(json, "result", "it");
  if (field(json, "checksum", "it") != checksum_text(Json::array({index, recipe, result})))
    reject(
        "it does not match its checksum, so the file is damaged; restore it, or remove it and store it "
        "again");
  StoredCase stored{json_integer(index, "index", 0, INT64_MAX),
                    json_text(field(json, "case", "it"), "case"),
                    to_text(recipe),
                    json_flag(field(result, "repeatable", "result"), "repeatable"),
                    {{}, json_real(field(result, "share", "result"), "share", 0, kInfinity)}};
  for (size_t i = 0; i < kMeasures.size(); ++i)
    stored.result.errors[i] =
        json_real(field(field(result, "errors", "result"), kMeasureNames[i], "errors"), "an error", 0, 1);
  for (const auto& item : field(result, "outputs", "result").items()) {
    StoredOutput& output = stored.result.outputs[item.key()];
    output.hash = json_text(field(item.value(), "hash", "an output"), "hash");
    output.bands = json_text(field(item.value(), "bands", "an output"), "bands");
    for (const Json& bits : field(item.value(), "sample", "an output"))
      output.sample.push_back(json_integer(bits, "a sample", INT64_MIN, INT64_MAX));
  }
  return stored;
}

std::vector<StoredCase> cases_from(const Json& json) {
  std::vector<StoredCase> cases;
  for (const Json& entry : field(json, "cases", "it"))
    cases.push_back(in_context(fmt::format("cases[{}]", cases.size()), [&] { return case_from(entry); }));
  const int64_t count = json_integer(field(json, "count", "it"), "count", 1, INT64_MAX);
  if (count != std::ssize(cases)) reject("it has {} of its {}", cases.size(), count_of(count, "case"));
  return cases;
}

Baseline baseline_from(std::string_view text) {
  if (text.starts_with("version https://git-lfs")) reject("it is a Git LFS pointer; fetch the file itself");
  if (text.find("\n<<<<<<< ") != std::string_view::npos)
    reject("it has a merge conflict; take either side whole, and update it");
  const bool may_be_one =
      std::ssize(text) <= limits::kHeaderBytes || text.find("attncheck_baseline") != std::string_view::npos;
  const Json json = may_be_one ? parse_json_object(text, "the baseline") : Json();  // parsing is slow
  if (!json.contains("attncheck_baseline")) reject("it is not a baseline: it lacks 'attncheck_baseline'");
  if (json_integer(json["attncheck_baseline"], "attncheck_baseline", 1, INT64_MAX) > kFormat)
    reject("its format is {}, which needs a newer attncheck", to_text(json["attncheck_baseline"]));
  expect_fields(json, "top-level", {"attncheck_baseline", "device", "operations"});
  Baseline baseline{json_text(field(json, "device", "the baseline"), "device"), {}, checksum_text(json)};
  const Json& operations = field(json, "operations", "the baseline");
  expect_object(operations, "operations");
  for (const auto& item : operations.items())
    baseline.operations[item.key()] = in_context(item.key(), [&] { return cases_from(item.value()); });
  return baseline;
}

}  // namespace

Baseline read_baseline(const fs::path& path) {
  const std::string text = read_text_file(path, kFileBytes);
  return in_context(path.string(), [&] { return baseline_from(text); });
}

void expect_same_device(const Baseline& stored, const std::string& device, const fs::path& path) {
  if (stored.device == device) return;
  reject(
      "{} holds the results of '{}', and this is '{}'; keep a baseline for each device, or remove that file",
      path.string(), stored.device, device);
}

bool update_baseline(const fs::path& path, const Baseline& fresh) {
  const fs::path folder = weakly_canonical(absolute(path)).parent_path();
  create_directories(folder);
  const FileDescriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  flock(lock.get(), LOCK_EX);  // not every file system has locks, and one writer needs none
  Baseline merged = exists(path) ? read_baseline(path) : Baseline{fresh.device, {}, {}};
  expect_same_device(merged, fresh.device, path);
  const std::string before = file_text(merged);
  for (const auto& [op, cases] : fresh.operations) merged.operations[op] = cases;
  const std::string text = file_text(merged);
  if (std::ssize(text) > kFileBytes)
    reject("{} would pass the limit of {} MiB; store fewer cases", path.string(), kFileBytes >> 20);
  if (text != before) write_text_file(path, text);
  return text != before;
}

}  // namespace attncheck::baseline
