// `quantize` and `write_index_cache`.
#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation quantize_operation();
Operation write_index_cache_operation();

}  // namespace attncheck
