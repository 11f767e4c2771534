// What SettingRows does, with the types of the spec and of the arguments erased, so that it is compiled once.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "harness/generate/draw.h"
#include "harness/types/operation.h"

namespace attncheck {

struct SettingRow {
  Setting setting;
  std::optional<Value> simplest;         // what a failing case shrinks to, and a summary leaves out
  std::optional<std::string> separator;  // if a summary shows it: what stands between its name and value
  bool is_parameter = false;

  // Each may be absent.
  std::function<void(const Setting&, const void* args, const Tensors& inputs, SettingValues&)> read;
  std::function<Value(const Setting&, const void* spec)> get;
  std::function<void(const Setting&, void* spec, const Value&)> set;
  std::function<Value(Draw&, const DrawContext&)> draw;

  void read_as_input();
  void draw_as_flag(double probability);
  void draw_as_optional(double probability, Value (*propose)(Draw&));
  void draw_as_choice(const Draw::Weighted& options);
  void draw_as_integer(int64_t (*propose)(Draw&, const DrawContext&));
};

class SettingTable {
 public:
  // How the values of a shared part are found.
  struct Part {
    std::function<SettingValues(const void* args, const Tensors& inputs)> in_case;
    std::function<SettingValues(const void* spec)> in_spec;
  };

  // Out of line, or every operation would compile them again.
  SettingTable();
  SettingTable(const SettingTable& other);
  SettingTable& operator=(const SettingTable& other);
  ~SettingTable();

  SettingRow& add(const Setting& setting);
  SettingRow& add_index_dtype();
  SettingRow& add_mixed_indices();
  void add_part(const SettingTable& table, Part part);
  void keep_only(const Names& names);
  SettingRow& row(std::string_view name);

  const std::vector<SettingRow>& rows() const { return rows_; }
  Settings settings() const;
  SettingValues values_in_case(const void* args, const Tensors& inputs) const;
  SettingValues values_in_spec(const void* spec) const;
  void draw(void* spec, Draw& d, const DrawContext& context) const;
  void add_params(const void* spec, Params& params) const;
  // Removes the opt-in parameters that are off, and that a contract does not ask for. Its kernel may be older
  // than they are, and may refuse a parameter that it does not know.
  void drop_unasked_params(const AllowedSettings& allowed, Params& params) const;
  std::string summary(const SettingValues& values) const;

 private:
  std::vector<SettingRow> rows_;
  std::vector<Part> parts_;
};

void add_value(SettingValues& values, const Setting& setting, const Value& value);

}  // namespace attncheck
