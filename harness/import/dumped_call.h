// One folder of FlashInfer's dumps: a call's arguments, by the names in its signature, and its results.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "core/json.h"
#include "harness/import/source_folder.h"

namespace attncheck::importing {

// The last record of the folder's metadata.jsonl.
Json read_record(const SourceFolder& source, const std::string& folder);

// Remembers which arguments were read, so that one which changes the result cannot go unnoticed.
class DumpedCall {
 public:
  // Declines a call that did not return, was captured in a graph, or has its tensors in a pickle.
  DumpedCall(const SourceFolder& source, std::string folder, Json record);

  // Each gives the signature's default for an argument that was not passed, and `otherwise` for None.
  bool has(const std::string& name);
  bool flag(const std::string& name, bool otherwise = false);
  int64_t integer(const std::string& name, int64_t otherwise);
  std::optional<double> real(const std::string& name);  // may be a tensor of one element
  std::string text(const std::string& name, const std::string& otherwise);

  Tensor tensor(const std::string& name);
  std::vector<Tensor> tensors(const std::string& name);  // one tensor, or a pair

  // Takes the fields of a dataclass as arguments. FlashInfer dumps only the start of its repr.
  void unpack_dataclass(const std::string& name);

  void ignore(const Names& names);

  // Declines the call if an argument that was neither read nor ignored differs from its default.
  void expect_all_read() const;

  // Whether the call passed just this many arguments by position, `self` included, and just these by name.
  bool has_form(int64_t positional, const Names& keywords) const;

  // What the call returned: one tensor, or two.
  std::vector<Tensor> results() const;

 private:
  void bind();
  Json value(const std::string& name);
  Tensor input(const Json& argument, const std::string& name);

  const SourceFolder* source_;
  std::string folder_;
  Json record_;
  std::map<std::string, Json> passed_;
  std::map<std::string, Json> defaults_;
  std::set<std::string> read_;
  int64_t positional_ = 0;
  Names keywords_;
  std::optional<Tensors> inputs_;  // mapped when first needed
  Tensors printed_;                // from unpack_dataclass
};

}  // namespace attncheck::importing
