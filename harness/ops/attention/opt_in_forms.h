// What the draws of attention's opt-in forms share. A contract that names none of them must get the cases
// that it always got, so those draws then make no choice at all.
#pragma once

#include <algorithm>

#include "harness/generate/draw.h"
#include "harness/types/operation.h"

namespace attncheck {

inline bool allows_any_on(const Draw& d, const Names& settings) {
  return std::ranges::any_of(settings, [&](const std::string& name) {
    return d.allowed().has(name) && d.allowed().allows_on(name);
  });
}

// Six cases in eleven have no form that they can do without, unless --set asks about one of `settings`. The
// period shares no factor with any other schedule's.
inline bool is_kept_plain(const Draw& d, const DrawContext& context, const Names& settings) {
  return context.index * 5 % 11 >= 5 &&
         std::ranges::none_of(settings, [&](const std::string& name) { return d.allowed().is_pinned(name); });
}

// For a setting that means nothing in this case. Only a pin to a value other than "off" rules the case out.
inline void leave_out_unless_pinned_on(Draw& d, const std::string& name) {
  const std::optional<Value>& off = d.allowed().setting(name).off;
  if (d.allowed().is_pinned(name) && !(off && d.allowed().allows(name, *off))) d.rule_out(name);
  d.require_each(name, {});
}

}  // namespace attncheck
