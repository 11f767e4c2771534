#include "harness/run/coverage_tally.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "harness/run/kernel_branches.h"

namespace attncheck {
namespace {

FileCoverage& file_in(SourceCoverage& total, const std::string& path) {
  return total.files[printable(std::filesystem::path(path).lexically_normal().string())];
}

void add_module(const ModuleOutline& module, SourceCoverage& total) {
  for (const std::string& name : module.kernels) total.kernels.try_emplace(name);
  for (const auto& [path, lines] : module.lines) {
    if (!is_own_source(path)) continue;
    FileCoverage& file = file_in(total, path);
    for (const int32_t line : lines) file.lines.try_emplace(line, LineState::not_launched);
  }
}

}  // namespace

CoverageTally::Instance CoverageTally::add_instance(const KernelListing& listing, SourceCoverage& total) {
  add_module(listing.module, total);
  total.kernels[listing.full_name].insert(listing.id);
  if (std::ranges::all_of(listing.files, [](const std::string& file) {
        return file.empty() || file == KernelListing::kNoSource;
      }))
    total.without_lines.insert(listing.full_name);

  std::vector<bool> has_code(listing.places.size());
  for (const KernelListing::Statement& statement : listing.statements) {
    if (statement.has_no_line) continue;
    for (int32_t place = statement.place; place != 0 && !has_code[place];
         place = listing.places[place].caller)
      has_code[place] = true;
  }
  Instance instance{std::vector<uint8_t>(listing.statements.size()),
                    std::vector<LineState*>(listing.places.size())};
  std::vector<FileCoverage*> files(listing.files.size());
  for (size_t place = 0; place < listing.places.size(); ++place) {
    const auto [file, line, caller] = listing.places[place];
    if (!has_code[place] || line == 0) continue;
    if (files[file] == nullptr && is_own_source(listing.files[file]))
      files[file] = &file_in(total, listing.files[file]);
    if (files[file] == nullptr) continue;
    LineState& state = files[file]->lines[line];
    state = std::max(state, LineState::missed);
    instance.lines[place] = &state;
  }
  for (const auto& [statement, branch] : branches_of(listing)) {
    FileCoverage* file = files[listing.places[listing.statements[statement].place].file];
    instance.branches[statement] = {branch.kind, &file->branches[branch]};
  }
  return instance;
}

// Whether the source has a line or a direction that was not reached before.
bool CoverageTally::reach(const KernelListing& listing, const Instance& instance, int32_t statement) {
  if (listing.statements[statement].has_no_line) return false;
  bool is_new = false;
  for (int32_t place = listing.statements[statement].place; place != 0;
       place = listing.places[place].caller) {
    if (LineState* line = instance.lines[place])
      is_new |= std::exchange(*line, LineState::reached) != LineState::reached;
  }
  if (const auto found = instance.branches.find(statement); found != instance.branches.end()) {
    const auto [kind, directions] = found->second;
    const Directions now = *directions | directions_of(kind, instance.reached[statement]);
    is_new |= std::exchange(*directions, now) != now;
  }
  return is_new;
}

Novelty CoverageTally::add(const KernelCoverage& call, SourceCoverage& total) {
  const KernelListing& listing = *call.listing;
  const auto [entry, is_new] = instances_.try_emplace(listing.id);
  Instance& instance = entry->second;
  if (is_new) instance = add_instance(listing, total);
  Novelty novelty = Novelty::none;
  for (int32_t statement = 0; statement < std::ssize(call.reached); ++statement) {
    if ((call.reached[statement] & ~instance.reached[statement]) == 0) continue;
    instance.reached[statement] |= call.reached[statement];
    novelty = std::max(novelty, reach(listing, instance, statement) ? Novelty::source : Novelty::compiled);
  }
  return novelty;
}

}  // namespace attncheck
