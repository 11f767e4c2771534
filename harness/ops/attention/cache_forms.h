// Generates attention's caches with scales or stripes, and its FP8 outputs.
#pragma once

#include <span>

#include "core/keyed_random.h"
#include "harness/ops/attention/attention_spec.h"

namespace attncheck {

void add_cache_forms(SettingRows<AttentionSpec, AttentionArgs>& rows);

// Once the spec has its types, heads and pages. It may round their sizes up.
void draw_cache_forms(AttentionSpec& spec, Draw& d, const DrawContext& context);

// Stores nearly these numbers. Each block's scale is a random multiple of the least that would do, so that
// another block's scale is plainly wrong. `numbers` is overwritten.
void store_with_scales(const AttentionSpec& spec, const KvCache& cache, Slot slot, int64_t head,
                       std::span<double> numbers, KeyedRandom random);

}  // namespace attncheck
