#include "harness/ops/cache/entry_verdict.h"

#include <numeric>

#include "core/error.h"
#include "harness/judge/element_verdict.h"
#include "reference/codes.h"

namespace attncheck {
namespace {

using reference::BoundedEntry;

// A quotient by a scale that is no power of two, or a product with its reciprocal.
constexpr double kQuotientError = 8 * reference::kEps;

double euclidean_norm(const std::vector<double>& numbers) {
  return std::sqrt(std::inner_product(numbers.begin(), numbers.end(), numbers.begin(), 0.0));
}

bool is_binade(float scale) {
  int exponent = 0;
  return std::frexp(scale, &exponent) == 0.5F;
}

// The most that rounding to a code of this type moves a quotient.
reference::Rounding rounding_to_code(DType type) {
  if (type == DType::u8) return {0.25, 0.25};  // e2m1
  const Format format = format_of(type);
  const double relative = std::ldexp(1.0, -format.mantissa_bits - 1);
  return {relative, std::ldexp(relative, 1 - format.bias)};
}

class StoredEntryJudge {
 public:
  StoredEntryJudge(const BoundedEntry& entry, const EntryCache& cache, int64_t slot,
                   const reference::Rounding& to_bf16)
      : entry_(entry), cache_(cache), bytes_(cache.at(slot)), to_bf16_(to_bf16), excess_(cache.head_dim) {
    // Rounding is monotonic, so a rounded number lies between the rounded ends.
    for (int64_t i = 0; i < cache.head_dim; ++i) {
      const double low = entry.value[i] - entry.bound[i];
      const double high = entry.value[i] + entry.bound[i];
      low_.push_back(std::min(low, rounded_end(low, -1)));
      high_.push_back(std::max(high, rounded_end(high, 1)));
    }
  }

  Verdict judge() {
    for (int64_t b = 0; b < cache_.blocks(); ++b) {
      const BlockScaling& rule = cache_.rule;
      const float scale = ScaleType{rule.scale_type}.load(&bytes_.scales[b * rule.scale_bytes()]);
      Verdict verdict = judge_scale(b, scale);
      for (int64_t i = b * rule.block; i < (b + 1) * rule.block && !verdict.failed(); ++i)
        verdict = judge_code(i, scale);
      if (verdict.failed()) return verdict;
    }
    for (int64_t i = cache_.coded; i < cache_.head_dim; ++i) {
      if (Verdict verdict = judge_plain(i); verdict.failed()) return verdict;
    }
    return judge_distance(entry_, excess_);
  }

 private:
  double rounded_end(double end, double direction) const {
    return to_bf16_.biased ? end + direction * to_bf16_.at(end) : decode(kBF16, encode(kBF16, end));
  }

  // A scale never falls as amax rises.
  Verdict judge_scale(int64_t block, float scale) const {
    const BlockScaling& rule = cache_.rule;
    double least_amax = 0;
    double most_amax = 0;
    for (int64_t i = block * rule.block; i < (block + 1) * rule.block; ++i) {
      least_amax = std::max({least_amax, low_[i], -high_[i]});
      most_amax = std::max({most_amax, -low_[i], high_[i]});
    }
    const auto scales_at = [&](double amax) -> std::pair<float, float> {
      const auto narrow = static_cast<float>(std::clamp<double>(amax, 0, FLT_MAX));
      return std::minmax({reference::scale_of(narrow, rule, false), reference::scale_of(narrow, rule, true)});
    };
    const float least = scales_at(least_amax).first;
    const float most = scales_at(most_amax).second;
    if (scale >= least && scale <= most && (!rule.pow2 || is_binade(scale))) return {};
    const std::string expected = least == most ? fmt::format("{:.6g}", least)
                                               : fmt::format("{}from {:.6g} to {:.6g}",
                                                             rule.pow2 ? "a power of two " : "", least, most);
    return Verdict::failure(
        kind_of_wrong_number(scale),
        fmt::format("the scale of block {} is {:.6g}, expected {} for an amax of {:.5g}", block, scale,
                    expected,
                    reference::amax_of(std::span(entry_.value).subspan(block * rule.block, rule.block))));
  }

  // Under the scale that the kernel stored.
  Verdict judge_code(int64_t i, float scale) {
    const CodeType type{cache_.rule.format};
    const double error = is_binade(scale) ? 0 : kQuotientError;
    const double least = type.rounded((low_[i] - error * std::abs(low_[i])) / scale);
    const double most = type.rounded((high_[i] + error * std::abs(high_[i])) / scale);
    const double code = type.decode(type.at(bytes_.codes.data(), i));
    if (std::isnan(code) || code < least || code > most) {
      return Verdict::failure(
          kind_of_wrong_number(code),
          fmt::format(
              "code {} is {:g}, expected {} for {:.5g} ± {:.2g} at a scale of {:.5g}", i, code,
              least == most ? fmt::format("{:g}", least) : fmt::format("from {:g} to {:g}", least, most),
              entry_.value[i], entry_.bound[i], scale));
    }
    const double size = std::max(-low_[i], high_[i]);
    const bool may_saturate = std::abs(code) >= cache_.rule.top && size > std::abs(code) * scale;
    const double rounding = rounding_to_code(type.dtype).at(code) * scale + error * size + to_bf16_.at(size);
    excess_[i] = may_saturate ? 0 : std::abs(code * scale - entry_.value[i]) - rounding;
    return {};
  }

  Verdict judge_plain(int64_t i) {
    uint16_t code = 0;
    std::memcpy(&code, &bytes_.tail[(i - cache_.coded) * sizeof code], sizeof code);
    const double number = decode(kBF16, code);
    excess_[i] = std::isinf(number) ? 0 : std::abs(number - entry_.value[i]) - to_bf16_.at(number);
    if (number >= low_[i] && number <= high_[i]) return {};
    return Verdict::failure(kind_of_wrong_number(number),
                            fmt::format("number {} is {:.5g}, expected {:.5g} ± {:.2g}", i, number,
                                        entry_.value[i], entry_.bound[i] + to_bf16_.at(entry_.value[i])));
  }

  const BoundedEntry& entry_;
  const EntryCache& cache_;
  EntryBytes bytes_;
  reference::Rounding to_bf16_;
  std::vector<double> low_;  // of each number, as it may be when it becomes a code
  std::vector<double> high_;
  std::vector<double> excess_;
};

}  // namespace

Verdict judge_distance(const BoundedEntry& entry, std::vector<double> excess) {
  for (double& each : excess) each = std::max(each, 0.0);
  const double distance = euclidean_norm(excess);
  if (distance <= entry.radius) return {.share = distance == 0 ? 0 : distance / entry.radius};
  const double root = std::sqrt(static_cast<double>(excess.size()));
  Verdict failure = Verdict::failure(
      FailureKind::wrong,
      fmt::format(
          "the RMS of the entry's errors is at least {:.3g}, expected at most {:.3g} for an RMS of {:.3g}",
          distance / root, entry.radius / root, euclidean_norm(entry.value) / root));
  failure.share = distance / entry.radius;
  return failure;
}

Verdict judge_stored_entry(const BoundedEntry& entry, const EntryCache& cache, int64_t slot,
                           const reference::Rounding& to_bf16) {
  Verdict verdict = StoredEntryJudge(entry, cache, slot, to_bf16).judge();
  const double largest = reference::amax_of(entry.value);
  const auto holds_zero = [](double value, double bound) { return std::abs(value) <= bound; };
  if (verdict.failed() || largest < reference::kTiniest || euclidean_norm(entry.value) > entry.radius ||
      !std::ranges::equal(entry.value, entry.bound, holds_zero))
    return verdict;
  return {.outcome = Outcome::weak,
          .detail = fmt::format("zeros would pass for the entry, whose largest number is {:.3g} ± {:.2g}",
                                largest, std::ranges::max(entry.bound))};
}

}  // namespace attncheck
