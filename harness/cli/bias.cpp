// `bias`: how far a sampled acceptance rule departs from its target.
#include "harness/ops/speculative/bias.h"

#include "core/error.h"
#include "harness/cli/commands.h"

namespace attncheck::cli {

int bias(const Path& path, const Params& replaced) {
  Case c = load_case(path);
  for (const auto& [name, value] : replaced) c.params[name] = value;
  const std::vector<SamplingBias> requests = in_context(path.string(), [&] { return sampling_bias(c); });
  if (requests.empty()) reject("{}: the case has no requests", path.string());
  fmt::print("request  bias          first_token   accept_length  furthest off\n");
  for (size_t b = 0; b < requests.size(); ++b) {
    const auto& [total, first_token, accept_length, furthest] = requests[b];
    fmt::print("{:<8} {:<13.6g} {:<13.6g} {:<14.6g} node {}, token {}: {:.6g} for {:.6g}\n", b, total,
               first_token, accept_length, furthest.node, furthest.token, furthest.emitted, furthest.target);
  }
  return kRight;
}

}  // namespace attncheck::cli
