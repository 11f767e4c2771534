// Golden files, reproducers and users' dumps are all this one format; see docs/guide/case-files.md.
#pragma once

#include <filesystem>
#include <string>

#include "core/safetensors.h"
#include "core/tensor.h"
#include "core/value.h"

namespace attncheck {

struct Case {
  std::string op;
  Params params;
  Tensors inputs;
  Tensors expected;       // the reference's outputs
  Tensors actual;         // a kernel's outputs
  std::string contract;   // JSON, or empty
  std::string placement;  // JSON, or empty
  Metadata notes;         // other metadata: carried along, never interpreted
};

Case parse_case(const Bytes& bytes);
void write_case(const Case& c, const ByteSink& sink);

Case load_case(const std::filesystem::path& path);
void save_case(const Case& c, const std::filesystem::path& path);

}  // namespace attncheck
