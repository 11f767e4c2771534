// The other ways in which people write our names and values.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/text.h"

namespace attncheck {

std::string_view trimmed(std::string_view text);

// true, True, 1, on and yes, and their opposites.
std::optional<bool> spelled_flag(std::string_view typed);

// The entry of `known` that `typed` spells: "torch.bfloat16" is bf16, and "nhd" is NHD. If there is none, it
// is `typed` itself. Rejects a spelling that could mean several entries, such as "fp8".
std::string our_spelling(std::string_view what, std::string_view typed, const Names& known);

// The same, but rejects a value that spells no entry.
std::string known_spelling(std::string_view what, std::string_view typed, const Names& known);

// A name that other libraries use, and ours for it. It is only ever suggested, since the meanings may differ.
struct Synonym {
  std::string ours;
  std::string difference;  // empty if there is none
};
std::optional<Synonym> synonym_among(std::string_view typed, const Names& known);

}  // namespace attncheck
