#include "harness/report/shards.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "harness/report/text.h"

namespace attncheck {
namespace {

struct Shard {
  std::string file;
  std::vector<SavedReport> reports;
  Lines facts;

  const RunOptions& options() const { return reports[0].run.options; }
};

// All that the shards of one run have in common, as labels and values.
void add_facts(const SavedReport& saved, Lines& facts) {
  const RunReport& run = saved.run;
  const RunOptions& options = run.options;
  Names settings = options.settings;
  std::ranges::sort(settings);
  Names ops;
  Names gates;
  for (const OperationReport& operation : run.operations) {
    ops.push_back(operation.op);
    if (operation.baseline) gates.push_back(kGateNames[static_cast<size_t>(operation.baseline->gate)]);
  }
  Names known;
  for (const KnownFailure& entry : run.known_failures) known.push_back(entry.reason);
  facts.insert(facts.end(), {{"number of shards", std::to_string(options.shards)},
                             {"backend", options.backend},
                             {"old backend", saved.old_backend},
                             {"--emulate", options.emulation.text},
                             {"device", run.device},
                             {"seed", std::to_string(options.seed)},
                             {"size", kSizeNames[static_cast<size_t>(*options.size)]},
                             {"length", options.time ? fmt::format("{} s", options.time->count())
                                                     : count_of(options.cases, "case")},
                             {"--set", join(settings, " ")},
                             {"list of operations", join(ops)},
                             {"list of known failures", join(known)}});
  for (const char* input : {"contract", "model", "shapes", "known failures", "baseline"})
    facts.emplace_back(fmt::format("checksum of the {}", input),
                       run.inputs.contains(input) ? run.inputs.at(input) : "");
  facts.emplace_back("gate", join(gates));
}

// A run that was not cut short has exactly these cases, and any number of varied ones.
void expect_its_cases(const RunOptions& options, const OperationReport& operation) {
  int64_t wanted = options.shard;
  for (const CaseRecord& record : operation.cases) {
    if (record.varied_from) continue;
    if (record.index != wanted) break;
    wanted += options.shards;
  }
  const int64_t count =
      std::ranges::count_if(operation.cases, [](const CaseRecord& c) { return !c.varied_from; });
  if (wanted != options.shard + count * options.shards || (!options.time && wanted < options.cases))
    reject("it lacks case {} of {}", wanted, operation.op);
  if (!options.time && count > 0 && operation.cases.back().index >= options.cases)
    reject("it has more cases of {} than the run", operation.op);
}

Shard read_shard_file(const std::filesystem::path& path) {
  Shard shard{path.string(), read_reports(path), {}};
  shard.facts.emplace_back("number of backends", std::to_string(shard.reports.size()));
  const std::string name = fmt::format("{}, shard {}/{}, is incomplete", shard.file, shard.options().shard,
                                       shard.options().shards);
  for (const SavedReport& saved : shard.reports) {
    in_context(name, [&] {
      if (!saved.run.incomplete.empty()) reject("{}", saved.run.incomplete);
      for (const OperationReport& operation : saved.run.operations)
        expect_its_cases(shard.options(), operation);
    });
    add_facts(saved, shard.facts);
  }
  return shard;
}

// The run is the one that most of the files belong to.
void find_foreign(std::vector<Shard>& shards, Names& problems) {
  std::map<Lines, int64_t> counts;
  for (const Shard& shard : shards) ++counts[shard.facts];
  const Shard& usual =
      *std::ranges::max_element(shards, {}, [&](const Shard& shard) { return counts[shard.facts]; });
  const Lines facts = usual.facts;
  const auto shown = [](const std::string& value) { return value.empty() ? "none" : value.substr(0, 200); };
  for (const Shard& shard : shards) {
    const auto [own, other] = std::ranges::mismatch(shard.facts, facts);
    if (own == shard.facts.end()) continue;
    problems.push_back(fmt::format("{} is of another run: its {} is {}, and that of {} is {}", shard.file,
                                   own->first, shown(own->second), usual.file, shown(other->second)));
  }
  std::erase_if(shards, [&](const Shard& shard) { return shard.facts != facts; });
}

// A file that could not be used is named already, and is taken for one of the missing shards.
void find_missing_and_repeated(const std::vector<Shard>& shards, size_t unused_files, Names& problems) {
  constexpr size_t kNamed = 20;
  const int64_t count = shards[0].options().shards;
  std::map<int64_t, Names> files;
  for (const Shard& shard : shards) files[shard.options().shard].push_back(shard.file);
  for (const auto& [index, names] : files) {
    if (names.size() > 1)
      problems.push_back(fmt::format("shard {}/{} is repeated, in {}", index, count, join(names, " and ")));
  }
  if (count - files.size() <= unused_files) return;
  Names missing;
  for (int64_t index = 0; index < count && missing.size() < kNamed; ++index) {
    if (!files.contains(index)) missing.push_back(fmt::format("{}/{}", index, count));
  }
  const size_t more = count - files.size() - missing.size();
  if (missing.size() == 1) problems.push_back(fmt::format("shard {} is missing", missing[0]));
  if (missing.size() > 1)
    problems.push_back(fmt::format("shards {}{} are missing", join(missing),
                                   more == 0 ? "" : fmt::format(" and {} more", more)));
}

template <class Item>
void move_all(std::vector<Item>& from, std::vector<Item>& to) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

void add_operation(OperationReport& part, OperationReport& whole) {
  if (whole.advice.supports.empty()) whole.advice = part.advice;
  move_all(part.cases, whole.cases);
  whole.time += part.time;
  whole.unlaunched += part.unlaunched;
  for (const auto& [kernel, counts] : part.emulated) whole.emulated[kernel] += counts;
  if (whole.baseline && part.baseline) move_all(part.baseline->cases, whole.baseline->cases);
}

void add_shard(SavedReport& part, SavedReport& whole) {
  whole.run.code.add(part.run.code);
  for (size_t i = 0; i < whole.run.operations.size(); ++i)
    add_operation(part.run.operations.at(i), whole.run.operations[i]);
  for (size_t i = 0; i < whole.compared.size(); ++i) {
    whole.compared[i].old_has_it |= part.compared.at(i).old_has_it;
    move_all(part.compared.at(i).cases, whole.compared[i].cases);
  }
  for (size_t i = 0; i < whole.run.known_failures.size(); ++i) {
    whole.run.known_failures[i].failed += part.run.known_failures.at(i).failed;
    whole.run.known_failures[i].passed += part.run.known_failures.at(i).passed;
  }
}

void put_in_order(SavedReport& whole) {
  whole.run.options.shard = 0;
  whole.run.options.shards = 1;
  for (OperationReport& operation : whole.run.operations) {
    std::ranges::sort(operation.cases, {}, &CaseRecord::order);
    if (operation.baseline)
      std::ranges::sort(operation.baseline->cases, {},
                        [](const BaselineRecord& c) { return c.record.index; });
  }
  for (ComparedOperation& operation : whole.compared)
    std::ranges::sort(operation.cases, {}, &ComparedCase::index);
}

}  // namespace

std::vector<SavedReport> merge_shards(const std::vector<std::filesystem::path>& files) {
  std::vector<Shard> shards;
  Names problems;
  for (const std::filesystem::path& path : files) {
    try {
      shards.push_back(read_shard_file(path));
    } catch (const BadInput& error) {
      problems.emplace_back(error.what());
    }
  }
  if (!shards.empty()) {
    find_foreign(shards, problems);
    find_missing_and_repeated(shards, files.size() - shards.size(), problems);
  }
  if (!problems.empty()) reject("{}", join(problems, "; "));

  std::ranges::sort(shards, {}, [](const Shard& shard) { return shard.options().shard; });
  std::vector<SavedReport> whole = std::move(shards[0].reports);
  for (size_t backend = 0; backend < whole.size(); ++backend) {
    for (size_t i = 1; i < shards.size(); ++i) add_shard(shards[i].reports[backend], whole[backend]);
    put_in_order(whole[backend]);
  }
  return whole;
}

}  // namespace attncheck
