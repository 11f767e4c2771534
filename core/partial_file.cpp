#include "core/partial_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace attncheck {
namespace fs = std::filesystem;
namespace {

struct OpenFiles {
  std::mutex mutex;
  std::set<fs::path> paths;
  int64_t serial = 0;
};

// Never destroyed, since a signal's thread may need it while the process exits.
OpenFiles& open_files() {
  static auto* const files = new OpenFiles;
  return *files;
}

int create_new(const fs::path& path) {
  return open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

}  // namespace

// A process in another container may have the same id, and so may have the name already. A check that shares
// the folder removes it if it is empty.
PartialFile::PartialFile(const fs::path& folder, fs::path name) : name_(std::move(name)) {
  constexpr int kAttempts = 1000;
  const std::lock_guard lock(open_files().mutex);
  for (int attempt = 1; file_.get() < 0; ++attempt) {
    std::error_code error;
    fs::create_directories(folder, error);
    hidden_ = folder / fmt::format(".attncheck-{}-{}.partial", getpid(), open_files().serial++);
    const int descriptor = create_new(hidden_);
    const int code = errno;
    file_ = FileDescriptor(descriptor);
    if (descriptor < 0 && (attempt == kAttempts || (code != EEXIST && code != ENOENT)))
      fail(error ? error.value() : code);
  }
  open_files().paths.insert(hidden_);
}

// After a rename, the hidden name may be another process's.
PartialFile::~PartialFile() {
  const std::lock_guard lock(open_files().mutex);
  if (open_files().paths.erase(hidden_) > 0) unlink(hidden_.c_str());
}

void PartialFile::fail(int code) const {
  reject("cannot write {}: {}", name_.string(), std::generic_category().message(code));
}

ByteSink PartialFile::sink() const {
  return [this](const void* data, int64_t bytes) {
    for (int64_t done = 0; done < bytes;) {
      const ssize_t written = write(file_.get(), static_cast<const char*>(data) + done, bytes - done);
      if (written < 0 && errno != EINTR) fail(errno);
      done += std::max<ssize_t>(written, 0);
    }
  };
}

void PartialFile::sync() const {
  if (fsync(file_.get()) != 0) fail(errno);
}

bool PartialFile::has_same_bytes_as(const fs::path& other) const {
  try {
    const Bytes ours = map_file(hidden_);
    const Bytes theirs = map_file(other);
    return ours.size == theirs.size &&
           (ours.size == 0 || std::memcmp(ours.data.get(), theirs.data.get(), ours.size) == 0);
  } catch (const BadInput&) {
    return false;
  }
}

void PartialFile::replace(const fs::path& target) const {
  struct stat old{};
  if (stat(target.c_str(), &old) == 0 && fchmod(file_.get(), old.st_mode & 0777U) != 0) fail(errno);
  const std::lock_guard lock(open_files().mutex);
  if (rename(hidden_.c_str(), target.c_str()) != 0) fail(errno);
  open_files().paths.erase(hidden_);
}

bool PartialFile::add_as(const fs::path& target) const {
  if (link(hidden_.c_str(), target.c_str()) == 0) return true;
  // A file system may have no hard links. An empty file then holds the name for a moment.
  const int descriptor = create_new(target);
  if (descriptor < 0 && errno == EEXIST) return false;
  if (descriptor < 0) fail(errno);
  close(descriptor);
  replace(target);
  return true;
}

void remove_partial_files() {
  open_files().mutex.lock();  // for good
  for (const fs::path& path : open_files().paths) unlink(path.c_str());
}

}  // namespace attncheck
