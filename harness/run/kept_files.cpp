#include "harness/run/kept_files.h"

#include <array>
#include <optional>

#include "core/error.h"
#include "core/json.h"
#include "core/limits.h"
#include "core/partial_file.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWrittenBy = "attncheck_written_by";

bool is_written_by(const Case& c, std::string_view writer) {
  const auto note = c.notes.find(kWrittenBy);
  return note != c.notes.end() && note->second == writer;
}

const char* name_of(Writer writer) {
  return std::array{"report", "gen", "eval", "save", "import"}.at(static_cast<size_t>(writer));
}

template <class Parse>
auto parsed(const Parse& parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const BadInput&) {
    return std::nullopt;
  }
}

std::string kept_json(std::string_view text) {
  if (text.substr(0, 64).find("\"attncheck_baseline\"") != std::string_view::npos) return "a baseline";
  if (std::ssize(text) > limits::kHeaderBytes) return "";
  const std::optional<Json> json = parsed([&] { return parse_json_object(text, "it"); });
  if (!json || json->contains("attncheck")) return "";
  for (const char* section : {"supports", "arithmetic", "conventions", "promises", "operations"}) {
    if (json->contains(section)) return "a contract";
  }
  return json->contains("known_failures") ? "a list of known failures" : "";
}

std::string kept_tensors(const Bytes& bytes, Writer writer) {
  const std::optional<Case> c = parsed([&] { return parse_case(bytes); });
  if (!c) return "tensors that are not a case";
  if (is_reproducer(*c)) return "a reproducer";
  if (writer != Writer::report && is_written_by(*c, name_of(writer))) return "";
  if (!c->actual.empty()) return "a kernel's recorded output";
  return writer == Writer::report ? "a case" : "a case that it did not write";
}

// What the file is, if it must be kept. A kernel reads files that the command does not name, such as the
// modules that it imports and the contract in its decorator, so this goes by what the file holds.
std::string kept_content(const fs::path& path, Writer writer) {
  if (path.extension() == ".py" || fs::canonical(path).extension() == ".py") return "Python source";
  if (contains({".cu", ".cuh", ".h", ".hpp", ".cpp"}, fs::canonical(path).extension().string()))
    return "C++ source";
  const Bytes bytes = map_file(path);
  const std::string_view text(reinterpret_cast<const char*>(bytes.data.get()), bytes.size);
  if (text.starts_with("\177ELF")) return "a program or a library";
  return parsed([&] { return parse_safetensors(bytes); }) ? kept_tensors(bytes, writer) : kept_json(text);
}

}  // namespace

void expect_nothing_lost(const fs::path& path, Writer writer, std::string_view who,
                         const std::vector<InputFile>& inputs) {
  expect_writable(path);
  // write_file makes missing folders, after which a path such as new/../file names a file that it did not.
  std::error_code absent;
  const fs::path target = fs::weakly_canonical(fs::absolute(path), absent);
  if (!fs::is_regular_file(target, absent)) return;
  for (const auto& [what, input] : inputs) {
    if (fs::equivalent(target, input, absent)) reject("{} would overwrite {}, {}", who, what, path.string());
  }
  if (const std::string what = kept_content(fs::exists(path) ? path : target, writer); !what.empty())
    reject("{} would overwrite {}, {}; give another path, or remove that file", who, what, path.string());
}

void mark_as_result_of(Writer writer, Case& c) { c.notes[kWrittenBy] = name_of(writer); }

void remove_mark(Case& c) { c.notes.erase(kWrittenBy); }

void mark_as_reproducer(Case& c) { c.notes[kWrittenBy] = "run"; }

bool is_reproducer(const Case& c) { return is_written_by(c, "run"); }

fs::path first_taken(const fs::path& wanted, const std::function<bool(const fs::path&)>& take) {
  fs::path path = wanted;
  for (int64_t number = 2; !take(path); ++number)
    path.replace_filename(
        fmt::format("{}.{}{}", wanted.stem().string(), number, wanted.extension().string()));
  return path;
}

fs::path save_reproducer(Case c, const fs::path& wanted) {
  mark_as_reproducer(c);
  const PartialFile file(fs::absolute(wanted).parent_path(), wanted);
  write_case(c, file.sink());
  file.sync();
  return first_taken(wanted,
                     [&](const fs::path& path) { return file.add_as(path) || file.has_same_bytes_as(path); });
}

}  // namespace attncheck
