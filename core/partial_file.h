// A file that is written under a hidden name and then takes its own, so that it appears whole or not at all.
#pragma once

#include <filesystem>
#include <functional>

#include "core/files.h"

namespace attncheck {

class PartialFile {
 public:
  // Makes missing folders. Messages call the file `name`.
  PartialFile(const std::filesystem::path& folder, std::filesystem::path name);
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;
  ~PartialFile();

  ByteSink sink() const;
  void sync() const;  // so that the file also outlives a crash of the machine
  bool has_same_bytes_as(const std::filesystem::path& other) const;

  // Both take a path in the file's folder. The first keeps the permissions of a file that it replaces. The
  // second is false if the name is taken, even by another process at the same moment.
  void replace(const std::filesystem::path& target) const;
  bool add_as(const std::filesystem::path& target) const;

 private:
  [[noreturn]] void fail(int code) const;

  std::filesystem::path name_;
  std::filesystem::path hidden_;
  FileDescriptor file_;
};

// For a process that is about to end. Any thread that then starts or finishes a file waits for that end.
void remove_partial_files();

}  // namespace attncheck
