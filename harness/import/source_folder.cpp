#include "harness/import/source_folder.h"

#include <algorithm>
#include <fstream>

#include "core/error.h"
#include "core/foreign_safetensors.h"

namespace attncheck::importing {
namespace fs = std::filesystem;
namespace {

bool is_lfs_pointer(const fs::path& path) {
  constexpr std::string_view kStart = "version https://git-lfs";
  std::string start(kStart.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == kStart;
}

}  // namespace

SourceFolder::SourceFolder(const fs::path& root) {
  std::error_code error;
  root_ = fs::canonical(root, error);
  if (error) reject("cannot read {}: {}", root.string(), error.message());
  if (!fs::is_directory(root_)) reject("{} is not a folder", root.string());
}

fs::path SourceFolder::file(const fs::path& relative) const {
  const std::string name = relative.string().substr(0, 400);
  std::error_code error;
  fs::path path = fs::weakly_canonical(root_ / relative, error);
  if (error) reject("cannot read {}: {}", name, error.message());
  if (std::mismatch(root_.begin(), root_.end(), path.begin(), path.end()).first != root_.end())
    reject("{} leads outside the folder that is imported", name);
  if (!fs::exists(path, error)) reject("{} is missing", name);
  if (!fs::is_regular_file(path, error)) reject("{} is not a regular file", name);
  if (is_lfs_pointer(path)) reject("{} is a Git LFS pointer; `git lfs pull` fetches the file", name);
  return path;
}

Tensors SourceFolder::tensors(const fs::path& relative) const {
  const Bytes bytes = map_file(file(relative));
  return in_context(relative.filename().string(), [&] { return parse_foreign_safetensors(bytes).tensors; });
}

}  // namespace attncheck::importing
