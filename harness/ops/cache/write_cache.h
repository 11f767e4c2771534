#pragma once

#include "harness/types/operation.h"

namespace attncheck {

Operation write_kv_cache_operation();
Operation write_mla_cache_operation();

}  // namespace attncheck
