// How a case's tensors lie in the backend's memory, and how it is called. See docs/guide/case-files.md.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/tensor.h"
#include "core/text.h"

namespace attncheck {

// What unused memory holds. `stale` leaves ordinary values wherever a generator has some.
enum class Poison : uint8_t { nan, huge, stale };
inline const Names kPoisonNames{"nan", "huge", "stale"};

enum class Calls : uint8_t { once, twice, after_other, alone, chunked };
inline const Names kCallsNames{"once", "twice", "after_other", "alone", "chunked"};

inline const std::string& name_of(Poison poison) { return kPoisonNames[static_cast<size_t>(poison)]; }
inline const std::string& name_of(Calls calls) { return kCallsNames[static_cast<size_t>(calls)]; }

// What an unused element of this type holds.
double poison_value(DType dtype, Poison poison);

// Sets an output to a pattern that no right kernel writes; is_unwritten recognises it.
void fill_unwritten(const Tensor& output);
bool is_unwritten(const std::byte* element, DType dtype);

struct Layout {
  Shape strides;       // in elements
  int64_t offset = 0;  // of the first element from an aligned address
};

// The one axis whose slices may lie far apart: the outermost if the tensor is nearly all gaps, and else 0.
// `placed` has the strides of its layout.
int far_axis(const Tensor& placed);

// An output that is the same memory as one slice of an input, along axis 0.
struct Alias {
  std::string input;
  int64_t index = 0;
};
using Aliases = std::map<std::string, Alias, std::less<>>;  // by output

// Pages from `first` on are moved up by `shift`, in the caches and in the tables that name them.
struct FarPages {
  Names caches;
  Names tables;
  int64_t first = 0;
  int64_t shift = 0;
  Names slots;  // tables that hold page * page_size + offset
  int64_t page_size = 1;
};

// The calls of one case differ in so many low bits of their seed, and share the others.
inline constexpr int kCallSeedBits = 4;

struct Placement {
  std::map<std::string, Layout, std::less<>> layouts;  // a tensor without one is compact
  std::optional<FarPages> far_pages;
  Poison poison = Poison::nan;
  Calls calls = Calls::once;
  int64_t seed = 0;

  static Placement parse(std::string_view text);  // empty text is the default
  std::string to_json() const;

  // Rejects what does not fit these tensors, of which only types and shapes are read.
  void check(const Tensors& tensors) const;

  Layout layout_of(const std::string& name, const Tensor& tensor) const;
  int64_t shift_of(const std::string& name) const;

  // Elements from the aligned address to the end of the tensor.
  int64_t reach(const std::string& name, const Tensor& tensor) const;
};

}  // namespace attncheck
