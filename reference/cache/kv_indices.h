#pragma once

#include "core/cache/kv_indices.h"

namespace attncheck::reference {

Tensors kv_indices(const KvIndicesArgs& a);
Tensors draft_kv_indices(const DraftKvIndicesArgs& a);

}  // namespace attncheck::reference
