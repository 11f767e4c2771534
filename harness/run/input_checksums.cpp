#include "harness/run/input_checksums.h"

#include "core/error.h"
#include "core/json.h"
#include "harness/baseline/filler.h"

namespace attncheck {

std::map<std::string, std::string> input_checksums(const RunOptions& options, const Selection& selection) {
  std::map<std::string, uint64_t> hashes;
  const auto add = [&](const char* input, std::string_view text) {
    hashes[input] = baseline::hash_of(text, hashes[input]);
  };
  for (const CaseSource& source : selection.sources) {
    add("contract", source.contract.to_json());
    for (const CaseKind& kind : source.kinds) {
      if (!options.model.empty())
        add("model", fmt::format("{} {} {}", join(kind.pins), kind.given.scale, kind.given.window));
    }
  }
  if (!options.shapes.empty()) {
    const Bytes bytes = map_file(options.shapes);
    add("shapes", {reinterpret_cast<const char*>(bytes.data.get()), static_cast<size_t>(bytes.size)});
  }
  if (!options.known_failures_file.empty())
    add("known failures", to_text(parse_json(read_text_file(options.known_failures_file), "the list")));

  std::map<std::string, std::string> checksums;
  for (const auto& [input, hash] : hashes) checksums[input] = fmt::format("{:016x}", hash);
  return checksums;
}

}  // namespace attncheck
