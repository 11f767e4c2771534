#pragma once

#include "core/speculative/build_tree.h"

namespace attncheck::reference {

Tensors build_tree(const BuildTreeArgs& a);

}  // namespace attncheck::reference
