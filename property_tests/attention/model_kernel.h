// A simple fp32 model of a tiled kernel. It does whatever a contract declares, so that the verdict can be
// tried on every kind of arithmetic, and it can make a few mistakes.
#pragma once

#include "harness/contract.h"
#include "harness/execution.h"

namespace attncheck::testing {

enum class Mistake : uint8_t {
  none,
  scale_one_percent_off,
  drops_last_key,
  sink_in_every_split,
  logits_in_16_bits
};

Executor model_kernel(const Contract& behaviour, Mistake mistake = Mistake::none);

}  // namespace attncheck::testing
