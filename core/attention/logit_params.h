// The parameters that change a logit after the scale. Attention's arguments, the reference's heads and the
// generator's specs all hold this struct, so a new one is declared and read only here.
#pragma once

#include "core/arguments.h"

namespace attncheck {

// The defaults leave a logit as it is.
struct LogitParams {
  double softcap = 0;

  static inline const Names kNames{"softcap"};

  void read_logit_params(Arguments& in) { softcap = in.real("softcap", 0, 0); }

  bool operator==(const LogitParams&) const = default;
};

}  // namespace attncheck
