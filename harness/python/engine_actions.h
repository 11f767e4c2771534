// The actions behind attncheck.engine, whose rules an engine follows on the host. A request names its rule.
#pragma once

#include "core/json.h"
#include "harness/python/message.h"

namespace attncheck::python {

// A rule that keeps no state.
Json apply_engine_rule(const Json& request, Owners& owners);

// Makes a SlotPool, which is then the only one of `owners`.
Json open_slot_pool(const Json& request, Owners& owners);
Json ask_slot_pool(const Json& request, const Owners& owners);

}  // namespace attncheck::python
