// The files that no command may lose: reproducers, a kernel's recorded outputs, and the command's own inputs.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/case_file.h"

namespace attncheck {

// A file that a command reads.
struct InputFile {
  std::string what;            // "the contract"
  std::filesystem::path path;  // may name no file
};

// Who writes a file. Each may replace what it wrote before.
enum class Writer : uint8_t { report, gen, eval, save, importer };

// Rejects a path that cannot be written, or whose file must be kept. `who` starts the message.
void expect_nothing_lost(const std::filesystem::path& path, Writer writer, std::string_view who,
                         const std::vector<InputFile>& inputs = {});

// A note in the metadata says who wrote a case. One without it may be a reproducer too.
void mark_as_result_of(Writer writer, Case& c);
void remove_mark(Case& c);
void mark_as_reproducer(Case& c);
bool is_reproducer(const Case& c);

// The first of NAME.EXT, NAME.2.EXT, NAME.3.EXT... that `take` accepts.
std::filesystem::path first_taken(const std::filesystem::path& wanted,
                                  const std::function<bool(const std::filesystem::path&)>& take);

// Never replaces a file. Returns the first such name that was free, or that already holds the same bytes.
std::filesystem::path save_reproducer(Case c, const std::filesystem::path& wanted);

}  // namespace attncheck
