// An operation's settings, with one row for each. A row says all that there is to say of a simple setting:
//
//   rows.add(Setting::flag("starts")).input().member(&Spec::starts).chance(0.5).shown();
//
// From the rows follow the contract's `supports`, the values that a case has, the simple draws, the shrinks
// that turn a feature off, and the end of a case's summary. A draw or a shrink that depends on other settings
// is written out in the spec.
#pragma once

#include <functional>
#include <type_traits>

#include "harness/generate/setting_table.h"
#include "harness/generate/shrinks.h"
#include "harness/generate/size_classes.h"

namespace attncheck {

// A setting's value from a member or an argument. An enum must list the setting's choices, in their order.
template <class Field>
Value to_value(const Setting& setting, const Field& field) {
  if constexpr (std::is_same_v<Field, DType>) {
    return name_of(field);
  } else if constexpr (std::is_enum_v<Field>) {
    return setting.choices.at(static_cast<size_t>(field));
  } else {
    return Value(field);
  }
}

template <class Field>
Field from_value(const Setting& setting, const Value& value) {
  if constexpr (std::is_same_v<Field, DType>) {
    return dtype_named(std::get<std::string>(value));
  } else if constexpr (std::is_enum_v<Field>) {
    return enum_named<Field>(setting.name, std::get<std::string>(value), setting.choices);
  } else {
    return std::get<Field>(value);
  }
}

// A case has one value of most settings, none of some (an optional), and many of others (a vector).
template <class Field>
void add_values(SettingValues& values, const Setting& setting, const Field& field) {
  if constexpr (requires { field.has_value(); }) {
    if (field) add_values(values, setting, *field);
  } else if constexpr (requires {
                         field.capacity();
                         requires !std::is_same_v<Field, std::string>;
                       }) {
    for (const auto& each : field) add_values(values, setting, each);
  } else {
    add_value(values, setting, to_value(setting, field));
  }
}

// Fills in one row.
template <class Spec, class Args>
class RowBuilder {
 public:
  explicit RowBuilder(SettingRow& row) : row_(&row) {}

  // Finds the value in a case's arguments. A row that reads nothing, such as `family`, takes the spec's.
  template <class Read>
  RowBuilder read(Read from) {
    row_->read = [from](const Setting& setting, const void* args, const Tensors& /*inputs*/,
                        SettingValues& values) {
      add_values(values, setting, std::invoke(from, *static_cast<const Args*>(args)));
    };
    return *this;
  }

  // The flag is on if the case has the input of the same name.
  RowBuilder input() {
    row_->read_as_input();
    return *this;
  }

  // Where the spec keeps the value.
  template <class Field, class Owner>
  RowBuilder member(Field Owner::* field) {
    row_->get = [field](const Setting& setting, const void* spec) {
      return to_value(setting, static_cast<const Spec*>(spec)->*field);
    };
    row_->set = [field](const Setting& setting, void* spec, const Value& value) {
      static_cast<Spec*>(spec)->*field = from_value<Field>(setting, value);
    };
    return *this;
  }

  // The member is also the case's parameter of the same name; see add_params.
  RowBuilder parameter() {
    row_->is_parameter = true;
    return *this;
  }

  // How the member is drawn: as a flag, a number that is often off, a choice, or a size.
  RowBuilder chance(double probability) {
    row_->draw_as_flag(probability);
    return *this;
  }
  RowBuilder chance(double probability, Value (*propose)(Draw&)) {
    row_->draw_as_optional(probability, propose);
    return *this;
  }
  RowBuilder weights(const Draw::Weighted& options) {
    row_->draw_as_choice(options);
    return *this;
  }
  RowBuilder sizes(int64_t (*propose)(Draw&, const DrawContext&)) {
    row_->draw_as_integer(propose);
    return *this;
  }

  // The classes of a size that a run combines with other settings; see SizeClasses. Each boundary has its
  // source in docs/internals/generators.md.
  RowBuilder classes(const std::vector<int64_t>& starts) {
    row_->setting.classes.starts = starts;
    return *this;
  }
  RowBuilder classes_times(const char* other, const std::vector<int64_t>& starts) {
    row_->setting.classes.times = other;
    row_->setting.classes.product_starts = starts;
    return *this;
  }
  RowBuilder tile(int64_t size) {
    row_->setting.classes.tile = size;
    return *this;
  }

  // For a choice that has no "off".
  RowBuilder shrinks_to(const char* simplest) {
    row_->setting.expect_choice(simplest);
    row_->simplest = simplest;
    return *this;
  }

  // A case's summary names the setting, unless it is off or at its simplest.
  RowBuilder shown(const char* separator = " ") {
    row_->separator = separator;
    return *this;
  }

 private:
  SettingRow* row_;
};

template <class Spec, class Args>
class SettingRows {
 public:
  using Row = RowBuilder<Spec, Args>;

  Row add(const Setting& setting) { return Row(table_.add(setting)); }

  // The two settings that most operations have for the types of their tables and lengths.
  Row add_index_dtype() { return Row(table_.add_index_dtype()); }
  Row add_mixed_indices() { return Row(table_.add_mixed_indices()); }

  // Takes over the settings of a part that several operations share. The part draws and shrinks itself.
  // `args_of` gives its arguments, or an empty optional for a case that lacks it.
  template <class PartSpec, class PartArgs, class SpecOf, class ArgsOf>
  void add_part(const SettingRows<PartSpec, PartArgs>& part, SpecOf spec_of, ArgsOf args_of) {
    const auto in_case = [part, args_of](const void* args, const Tensors& inputs) {
      const auto& own = std::invoke(args_of, *static_cast<const Args*>(args));
      if constexpr (requires { own.has_value(); }) {
        return own ? part.values_in_case(*own, inputs) : SettingValues{};
      } else {
        return part.values_in_case(own, inputs);
      }
    };
    const auto in_spec = [part, spec_of](const void* spec) {
      return part.values_in_spec(std::invoke(spec_of, *static_cast<const Spec*>(spec)));
    };
    table_.add_part(part.table(), {in_case, in_spec});
  }

  // Only the named rows, for an operation that takes some of another's settings.
  SettingRows only(const Names& names) const {
    SettingRows some = *this;
    some.table_.keep_only(names);
    return some;
  }

  // For such an operation, if it has other choices.
  void set_choices(std::string_view name, const Names& choices) {
    table_.row(name).setting.choices = choices;
  }

  const SettingTable& table() const { return table_; }
  Settings settings() const { return table_.settings(); }
  SettingValues values_in_case(const Args& args, const Tensors& inputs) const {
    return table_.values_in_case(&args, inputs);
  }
  SettingValues values_in_spec(const Spec& spec) const { return table_.values_in_spec(&spec); }  // the rest
  void add_params(const Spec& spec, Params& params) const { table_.add_params(&spec, params); }

  // Makes the rows' own draws, in their order. An operation that took `only` some rows draws only those.
  void draw(Spec& spec, Draw& d, const DrawContext& context) const { table_.draw(&spec, d, context); }

  void shrink(Shrinks<Spec>& shrinks) const {
    for (const SettingRow& row : table_.rows()) {
      if (row.set && row.simplest) shrinks.change([&](Spec& s) { row.set(row.setting, &s, *row.simplest); });
    }
  }

 private:
  SettingTable table_;
};

// Spec::settings(), built once.
template <class Spec>
const auto& settings_of() {
  static const auto rows = Spec::settings();
  return rows;
}

// For a part whose rows have no members.
struct NoSpec {};
inline constexpr auto kNoSpec = [](const auto& /*spec*/) { return NoSpec{}; };

}  // namespace attncheck
