#include "core/attention/merge_states.h"

#include <cmath>

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {

MergeStatesArgs MergeStatesArgs::read(const Tensors& inputs, const Params& params) {
  Arguments in(inputs, params, {"outs", "lses"}, {"out_state"});
  MergeStatesArgs a;
  a.outs = in.tensor("outs", kOutputTypes, {{"S"}, {"T"}, {"H"}, {"Dv"}});
  expect_size("the number of states", a.states(), 1, limits::kRequests);
  expect_size("the number of tokens", a.tokens(), 0, limits::kTokens);
  expect_size("the number of heads", a.heads(), 1, limits::kHeads);
  expect_size("the head size of outs", a.head_dim_v(), 1, limits::kHeadDim);
  a.lses = in.tensor("lses", {DType::f32}, {{"S", a.states()}, {"T", a.tokens()}, {"H", a.heads()}});
  // It is filled in only if it is given, so that a kernel which never asked for it does not meet it.
  if (params.contains("out_state")) a.out_state = in.integer("out_state", -1, -1);
  if (a.out_state >= a.states())
    reject("parameter 'out_state' is {}, but outs has {}", a.out_state, count_of(a.states(), "state"));
  a.params = in.filled();
  return a;
}

void MergeStatesArgs::check_values() const {
  for (int64_t s = 0; s < states(); ++s) {
    for (int64_t t = 0; t < tokens(); ++t) {
      for (int64_t h = 0; h < heads(); ++h) {
        const double lse = lses.real(s, t, h);
        if (std::isnan(lse)) reject_non_finite("lses", {s, t, h}, lse);
        const int64_t channel = std::isinf(lse) ? -1 : outs.first_non_finite(outs.at(s, t, h));
        if (channel >= 0) reject_non_finite("outs", {s, t, h, channel}, outs.real(s, t, h, channel));
      }
    }
  }
}

std::vector<Output> MergeStatesArgs::outputs() const {
  return {{"out", outs.dtype, {tokens(), heads(), head_dim_v()}},
          {"lse", DType::f32, {tokens(), heads()}, true}};
}

}  // namespace attncheck
