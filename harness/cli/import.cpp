#include "harness/cli/commands.h"

namespace attncheck::cli {

int import_calls(const Path&, const Path&) { return kBadInput; }

}  // namespace attncheck::cli
