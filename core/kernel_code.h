// A compiled kernel's code as the emulator reports it, what a call reached of it, and edits to it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace attncheck {

// All that was compiled into one module of PTX, whether or not it is launched.
struct ModuleOutline {
  std::vector<std::string> kernels;                   // their full names
  std::map<std::string, std::vector<int32_t>> lines;  // that have code, for each file
};

// The statements of PTX in one compiled kernel, with its calls inlined.
struct KernelListing {
  // The file of a place that has no line information. The line is then the PTX's.
  static constexpr std::string_view kNoSource = "PTX";

  // A line of the source, as reached through one chain of calls.
  struct Place {
    int32_t file = 0;  // in `files`
    int32_t line = 0;
    int32_t caller = 0;  // a place, or 0 in the kernel itself
  };

  struct Statement {
    int32_t offset = 0, length = 0;  // in `text`
    int32_t place = 0;
    int32_t column = 0;
    bool has_no_line = false;  // the compiler gave it none, so its place is that of an earlier statement
  };

  uint64_t id = 0;   // a hash of the rest, so it is the same in every process
  std::string name;  // without namespaces or template arguments, so a template's instances share it
  std::vector<std::string> files;  // as the compiler gave them
  std::vector<Place> places;       // the first stands for none
  std::vector<Statement> statements;
  std::string text;
  std::string full_name;  // demangled
  ModuleOutline module;   // empty if the kernel is alone in it

  // With its guard, and without its semicolon: "@%p1 add.s32 %r1, %r2, 1".
  std::string_view text_of(int32_t statement) const {
    return std::string_view(text).substr(statements[statement].offset, statements[statement].length);
  }
  const std::string& file_of(int32_t place) const { return files[places[place].file]; }

  // "tiles.h:12 < flash.cu:76": without folders, so that it is the same on every machine.
  std::string chain_of(int32_t place) const;
};

// What a call did in one kernel, over all its launches.
struct KernelCoverage {
  static constexpr uint8_t kRan = 1;          // in some thread. A branch was taken
  static constexpr uint8_t kSkipped = 2;      // in some thread, its guard was false
  static constexpr uint8_t kChoseFirst = 4;   // in some thread, the condition of this selp was true
  static constexpr uint8_t kChoseSecond = 8;  // or false

  std::shared_ptr<const KernelListing> listing;  // as compiled, whatever was edited
  std::vector<uint8_t> reached;                  // for each statement
};

// Adds to the entry for the same kernel, if there is one.
void add_coverage(std::vector<KernelCoverage>& total, const KernelCoverage& more);

struct CodeSpot {
  uint64_t kernel = 0;  // a listing's id, or 0 for nowhere
  int32_t place = 0;
  int32_t statement = -1;  // if it is known
};

struct CodeEdit {
  uint64_t kernel = 0;
  int32_t statement = 0;
  std::string text;  // no statement, or several with semicolons between them
};

// A call in which the kernel's code may be edited. That can spoil what a launcher keeps between calls, so a
// worker that has made a trial is replaced before it makes an ordinary call.
struct Trial {
  std::vector<CodeEdit> edits;  // of two for one statement, the later counts
  int64_t steps = 0;            // if not 0, a call that needs more has a fault
};

// An instruction at which a value went wrong, as a traced call shows it.
struct TracedEvent {
  CodeSpot spot;
  std::string what;  // in words
};

}  // namespace attncheck
