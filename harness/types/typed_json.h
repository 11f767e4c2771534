// Values in contracts and settings, as people type them. What these functions cannot read they return as it
// is, so that the strict reader after them names the mistake.
#pragma once

#include "core/json.h"

namespace attncheck {

Json as_typed_flag(const Json& json);    // "True" and 1 are true
Json as_typed_number(const Json& json);  // "64" is 64

// "64, 128" and "[64, 128]" are lists of two texts. Any other single value is a list of one.
Json as_typed_list(const Json& json);

bool is_word(const Json& json, const std::string& word);  // in any case

}  // namespace attncheck
