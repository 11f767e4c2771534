// The fields of a language model's configuration, each of which has several spellings.
#pragma once

#include <initializer_list>
#include <optional>

#include "core/json.h"
#include "harness/ops/model/model_types.h"

namespace attncheck {

// Of the spellings, the first that is there and is not null counts.
class ModelConfig {
 public:
  using Spellings = std::initializer_list<const char*>;

  // Takes the whole file, and finds the language model in it.
  explicit ModelConfig(const Json& file);

  const std::string& type() const { return type_; }
  const std::string& outer_type() const { return outer_type_; }  // of the whole file
  bool is(ModelTrait trait) const { return has_trait(type_, trait); }
  bool is_nested() const { return is_nested_; }
  const Names& other_parts() const { return other_parts_; }  // such as vision_config

  bool mentions(const char* name) const { return fields_.contains(name); }  // even as null
  const Json* find(Spellings names) const;
  bool flag(Spellings names, bool otherwise = false) const;
  std::string text(Spellings names) const;  // empty unless it is a string
  std::optional<int64_t> integer(Spellings names, int64_t least, int64_t most) const;
  std::optional<double> real(Spellings names, double least, double most) const;
  int64_t required(Spellings names, int64_t least, int64_t most) const;
  [[noreturn]] void reject_missing(const char* name) const;

  // A field of that name that is an object, with the same ways to read it. It may be empty.
  ModelConfig part(Spellings names) const;

  // What block_configs says of a layer's attention, as in Llama Nemotron. It may be empty.
  ModelConfig attention_block(int64_t number) const;

  // With the fields that hold for one layer in place of the general ones.
  ModelConfig for_layer(int64_t number, bool has_window) const;

 private:
  ModelConfig() = default;
  const char* spelling(Spellings names) const;

  Json fields_ = Json::object();
  const ModelConfig* general_ = nullptr;  // for what a layer's own fields lack
  std::string type_;
  std::string outer_type_;
  Names other_parts_;
  bool is_nested_ = false;
};

inline constexpr int64_t kWidestHidden = int64_t{1} << 24;

int64_t hidden_size_of(const ModelConfig& config);

}  // namespace attncheck
