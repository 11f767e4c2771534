// The arguments of the general kernel.
#pragma once

#include "optimized/attention/general/key_rules.h"
#include "optimized/attention/general/schedule.h"
#include "optimized/attention/general/stored_cache.h"
#include "optimized/gpu/launch.h"

namespace attncheck::optimized {

enum CachePart : uint8_t { kKeyPart, kValuePart };

struct GeneralCall {
  Batch batch;            // without its keys, values and mask
  StoredCache caches[2];  // by CachePart
  PositionRules by_position;
  PairRules by_pair;
  ChosenLists lists;
  Schedule schedule;
};

}  // namespace attncheck::optimized
