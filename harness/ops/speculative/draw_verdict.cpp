// docs/internals/bounds/speculative.md derives the allowances.
#include "harness/ops/speculative/draw_verdict.h"

#include <numeric>

#include "core/error.h"
#include "reference/speculative/slack.h"

namespace attncheck {
namespace {

Verdict any_token_would_pass(const std::vector<double>& p, std::string_view why) {
  if (std::ranges::count(p, 0.0) + 1 == std::ssize(p)) return {};
  return {Outcome::weak, FailureKind::none,
          fmt::format("any possible final token would pass, since {}", why)};
}

constexpr std::string_view kNoResidual =
    "its weights are within rounding of 0; a draft that differs more from the target would decide it";

bool leaves_every_token_possible(const FinalWeights& weights, const std::vector<double>& p) {
  return std::ranges::equal(p, weights.most, [](double own, double most) { return own == 0 || most > 0; });
}

const char* why_impossible(double p) {
  return p == 0 ? "whose probability is 0" : "to which the rejection leaves no weight";
}

// The ends of a kernel's weight / noise. Eight roundings cover the weight, an approximate reciprocal and a
// product. The weight, the noise, its reciprocal and the quotient may each be flushed.
double least_quotient(double weight, double noise) {
  if (weight < reference::kTiniest || noise > 1 / reference::kTiniest) return 0;
  const double quotient = weight / noise * (1 - 8 * reference::kEps);
  return quotient < reference::kTiniest ? 0 : std::min(quotient, largest(kF32));
}

double greatest_quotient(double weight, double noise) {
  return noise < reference::kTiniest ? kInfinity : weight / noise * (1 + 8 * reference::kEps);
}

}  // namespace

Verdict judge_draw(const FinalWeights& weights, const std::vector<double>& p, double coin, int64_t token) {
  const reference::WeightedSampler& sampler = weights.exact;
  const double rounding = reference::draw_slack(sampler);
  if (sampler.total() > 0 && sampler.total() <= rounding && p[token] > 0) {
    return any_token_would_pass(
        p, fmt::format("its weights sum to {:.2g}, which fp32 may flush to 0; weights that sum "
                       "to more than 1e-30 would decide it",
                       sampler.total()));
  }
  const double slack =
      rounding + std::transform_reduce(weights.most.begin(), weights.most.end(), weights.least.begin(), 0.0,
                                       std::plus{}, std::minus{});
  const bool possible = weights.most[token] > 0;
  if (possible && sampler.total() <= slack && leaves_every_token_possible(weights, p))
    return any_token_would_pass(p, kNoResidual);
  const double mark = coin * sampler.total();
  const double excess = std::max(sampler.before(token) - mark, mark - sampler.through(token));
  return within_slack(possible ? excess : kInfinity, slack, [&] {
    const std::string why =
        possible ? fmt::format("which needs a coin from {:.9g} to {:.9g}, ± {:.2g}",
                               sampler.before(token) / sampler.total(),
                               sampler.through(token) / sampler.total(), slack / sampler.total())
                 : why_impossible(p[token]);
    return fmt::format("the final token is {}, {}; the coin, {:.9g}, gives token {}", token, why, coin,
                       sampler.draw(coin));
  });
}

Verdict judge_race(const FinalWeights& weights, const std::vector<double>& p, const std::vector<double>& q,
                   const std::vector<double>& noise, int64_t token) {
  const auto failure = [&](const std::string& why) {
    return Verdict::failure(FailureKind::wrong,
                            fmt::format("the final token is {}, {}; the noise gives token {}", token, why,
                                        weights.exact.race(noise)));
  };
  double to_beat = 0;
  for (size_t x = 0; x < p.size(); ++x)
    to_beat = std::max(to_beat, least_quotient(weights.least[x], noise[x]));
  if (to_beat == 0 && std::ranges::max(weights.least) > 0 && p[token] > 0)
    return any_token_would_pass(
        p, "fp32 may flush each weight / noise to 0; a quotient above 1e-30 would decide it");
  if (weights.most[token] == 0) return failure(why_impossible(p[token]));
  if (to_beat == 0 && leaves_every_token_possible(weights, p)) return any_token_would_pass(p, kNoResidual);
  if (greatest_quotient(weights.most[token], noise[token]) < to_beat) {
    return failure(fmt::format("whose weight / noise is {:.9g}, where the largest is at least {:.9g}",
                               weights.exact.weights()[token] / noise[token], to_beat));
  }
  for (int64_t x = 0; x < token; ++x) {
    if (p[x] == p[token] && q[x] == q[token] && noise[x] == noise[token])
      return failure(fmt::format("but token {} ties with it, and the lowest wins", x));
  }
  return {};
}

}  // namespace attncheck
