// The settings that choose the form of the indexer's keys, for the operations that write and read them.
#pragma once

#include "core/indexer/index_cache.h"
#include "harness/generate/draw.h"

namespace attncheck {

enum class IndexLayout : uint8_t { plain, shuffled };
inline const Names kIndexLayoutNames{"plain", "shuffled"};

inline Setting mxfp4_setting() { return Setting::opt_in(Setting::flag("mxfp4"), false); }
inline Setting index_layout_setting() {
  return Setting::opt_in(Setting::choice("layout", kIndexLayoutNames, "plain"), "plain");
}

inline IndexLayout draw_index_layout(Draw& d, double shuffled) {
  return enum_named<IndexLayout>(
      "layout", d.choice("layout", {{"plain", 1 - shuffled}, {"shuffled", shuffled}}), kIndexLayoutNames);
}

constexpr IndexLayout layout_of(IndexForm form) {
  return form == IndexForm::shuffled ? IndexLayout::shuffled : IndexLayout::plain;
}

constexpr IndexForm index_form(bool mxfp4, IndexLayout layout) {
  if (mxfp4) return IndexForm::mxfp4;
  return layout == IndexLayout::shuffled ? IndexForm::shuffled : IndexForm::rows;
}

// What the head size and the page size must be multiples of.
constexpr int64_t page_unit(IndexForm form) { return form == IndexForm::shuffled ? kShuffleTile : 1; }
constexpr int64_t head_unit(IndexForm form) {
  return form == IndexForm::mxfp4 ? kMxfp4Block : page_unit(form);
}

// The setting whose value the form cannot have, or null.
constexpr const char* size_against(IndexForm form, int64_t head_dim, int64_t page_size) {
  if (head_dim % head_unit(form) != 0) return "head_dim";
  return page_size % page_unit(form) != 0 ? "page_size" : nullptr;
}

}  // namespace attncheck
