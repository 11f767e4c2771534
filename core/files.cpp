#include "core/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/partial_file.h"

namespace attncheck {
namespace fs = std::filesystem;
namespace {

[[noreturn]] void reject_errno(std::string_view action, const fs::path& path, int code = errno) {
  reject("cannot {} {}: {}", action, path.string(), std::generic_category().message(code));
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (fd_ >= 0) close(fd_);
}

Bytes map_file(const fs::path& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) reject_errno("read", path);
  if (!S_ISREG(status.st_mode)) reject("cannot read {}: it is not a regular file", path.string());
  const int64_t size = status.st_size;
  if (size == 0) return {};
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  if (data == MAP_FAILED) reject_errno("map", path);
  return {{static_cast<std::byte*>(data), [size](std::byte* mapped) { munmap(mapped, size); }}, size};
}

std::string read_text_file(const fs::path& path, int64_t most_bytes) {
  const Bytes bytes = map_file(path);
  if (bytes.size > most_bytes)
    reject("{} is past the limit of {} MiB for such a file", path.string(), most_bytes >> 20);
  return bytes.size == 0 ? "" : std::string(reinterpret_cast<const char*>(bytes.data.get()), bytes.size);
}

void expect_writable(const fs::path& path) {
  std::error_code ignored;
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored)) {
    reject("cannot write {}: it is not a regular file", path.string());
  }
  if (!path.has_filename()) reject("cannot write '{}': it names no file", path.string());
  // The nearest folder that exists. Each gets one question, since another process may remove it between two.
  for (fs::path folder = fs::absolute(path).parent_path();; folder = folder.parent_path()) {
    const fs::path inside = folder / ".";
    if (access(inside.c_str(), W_OK | X_OK) == 0) return;
    if (errno != ENOENT) reject_errno("write", path);
  }
}

void write_file(const fs::path& path, const std::function<void(const ByteSink&)>& produce) {
  expect_writable(path);
  std::error_code error;
  const fs::path target =
      fs::weakly_canonical(fs::absolute(path), error);  // a link keeps pointing at the file
  if (error) reject_errno("write", path, error.value());
  const PartialFile file(target.parent_path(), path);
  produce(file.sink());
  file.sync();
  file.replace(target);
}

void write_text_file(const fs::path& path, std::string_view text) {
  write_file(path, [text](const ByteSink& sink) { sink(text.data(), std::ssize(text)); });
}

}  // namespace attncheck
