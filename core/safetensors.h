// The safetensors container: an 8-byte header length, a JSON header, then the tensors' bytes.
#pragma once

#include <map>
#include <string>

#include "core/files.h"
#include "core/tensor.h"

namespace attncheck {

using Metadata = std::map<std::string, std::string, std::less<>>;

struct Safetensors {
  Tensors tensors;
  Metadata metadata;
};

// The tensors are views of `bytes`. Nothing is allocated on the header's word.
Safetensors parse_safetensors(const Bytes& bytes);
void write_safetensors(const Safetensors& file, const ByteSink& sink);

}  // namespace attncheck
