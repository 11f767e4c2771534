#pragma once

#include "core/speculative/commit.h"

namespace attncheck::reference {

Tensors commit(const CommitArgs& a);
Tensors move_kv(const MoveKvArgs& a);

}  // namespace attncheck::reference
