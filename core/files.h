#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "core/limits.h"

namespace attncheck {

struct Bytes {
  std::shared_ptr<std::byte> data;
  int64_t size = 0;
};

using ByteSink = std::function<void(const void* data, int64_t bytes)>;

// Maps a regular file privately, so that its size costs nothing until it is read.
Bytes map_file(const std::filesystem::path& path);
std::string read_text_file(const std::filesystem::path& path, int64_t most_bytes = limits::kHeaderBytes);

// Writes beside `path` and renames, so the file appears whole or not at all. Makes missing folders.
void write_file(const std::filesystem::path& path, const std::function<void(const ByteSink&)>& produce);
void write_text_file(const std::filesystem::path& path, std::string_view text);

// Rejects a path that write_file could not write, for use before long work.
void expect_writable(const std::filesystem::path& path);

class FileDescriptor {
 public:
  explicit FileDescriptor(int fd = -1) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept { std::swap(fd_, other.fd_); }
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor();
  int get() const { return fd_; }

 private:
  int fd_ = -1;
};

}  // namespace attncheck
