// The folder that is imported. Nothing outside it is read, whatever its files and links say.
#pragma once

#include <filesystem>

#include "core/tensor.h"

namespace attncheck::importing {

class SourceFolder {
 public:
  explicit SourceFolder(const std::filesystem::path& root);

  const std::filesystem::path& root() const { return root_; }

  // The regular file at a path from the root. Rejects any other, and a pointer of Git LFS.
  std::filesystem::path file(const std::filesystem::path& relative) const;

  // Views of a mapped safetensors file, which cost no memory until they are read.
  Tensors tensors(const std::filesystem::path& relative) const;

 private:
  std::filesystem::path root_;
};

}  // namespace attncheck::importing
