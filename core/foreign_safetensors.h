// Safetensors files that other programs wrote, whose integers may have types that no case has.
#pragma once

#include "core/safetensors.h"

namespace attncheck {

// As parse_safetensors, but the bits of I8 are read as u8, those of U32 as i32, and those of U64 as i64.
Safetensors parse_foreign_safetensors(const Bytes& bytes);

}  // namespace attncheck
