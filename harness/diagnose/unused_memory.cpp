// Experiments with what unused memory holds: inside the inputs, around them, and in the workspace.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "core/error.h"
#include "core/keyed_random.h"
#include "harness/diagnose/experiments.h"
#include "harness/types/causes.h"

namespace attncheck {
namespace {

// Elements [begin, end) of an input, counted flat: poison, within one row.
struct Stretch {
  std::string name;
  int64_t begin;
  int64_t end;
};
using Stretches = std::vector<Stretch>;

// The sizes of the values that replace poison, relative to the others. One of the large two gives weight to
// a key that a kernel really attends to, which tells that from a weight of 0 times NaN.
constexpr std::array<double, 3> kFillings{1, 16, -16};

constexpr double kNanCode = 0x7f;  // of e4m3fn, in a cache of bytes

Stretches poison_in(const std::string& name, const Tensor& tensor, bool is_cache, bool with_nan_code) {
  const Tensor flat = tensor.reshaped({tensor.numel()});
  const bool real = is_real(tensor.dtype);
  const bool bytes = size_of(tensor.dtype) == 1 && !real;
  if ((bytes && !is_cache) || tensor.numel() == 0) return {};
  const double huge = bytes ? 0x7b : poison_value(tensor.dtype, Poison::huge);
  const double negative = bytes ? 0xff : -1;
  const int64_t row = tensor.rank() == 0 ? 1 : tensor.shape.back();
  // Data in bytes or FP8 may look like poison, but hardly several times in a row.
  const int64_t shortest = bytes ? 4 : size_of(tensor.dtype) <= 2 ? std::min<int64_t>(row, 8) : 1;
  Stretches found;
  for (int64_t begin = 0, end = 0; begin < flat.numel(); begin = std::max(end, begin + 1)) {
    const auto is_poison = [&](double x) {
      return std::isnan(x) || x == huge || (!real && x == negative) ||
             (bytes && with_nan_code && x == kNanCode);
    };
    end = begin;
    while (end < (begin / row + 1) * row && is_poison(flat.real(end))) ++end;
    if (end - begin >= shortest || (end > begin && std::isnan(flat.real(begin))))
      found.push_back({name, begin, end});
  }
  return found;
}

double root_mean_square(const Tensor& flat) {
  double squares = 0;
  double count = 0;
  for (int64_t i = 0; i < flat.numel(); ++i) {
    const double x = flat.real(i);
    if (!std::isfinite(x) || x == poison_value(flat.dtype, Poison::huge)) continue;
    squares += x * x;
    ++count;
  }
  return squares > 0 ? std::sqrt(squares / count) : 1;
}

Case refilled(Case c, const Stretches& stretches, double filling) {
  std::string name;
  Tensor flat;
  double size = 0;
  for (const Stretch& stretch : stretches) {
    if (std::exchange(name, stretch.name) != stretch.name) {
      Tensor& tensor = c.inputs.at(name);
      tensor = tensor.clone();
      flat = tensor.reshaped({tensor.numel()});
      size = is_real(flat.dtype) ? filling * root_mean_square(flat) : 0;
    }
    const double limit = poison_value(flat.dtype, Poison::huge) / 2;
    const KeyedRandom random = KeyedRandom(0)(name);
    for (int64_t i = stretch.begin; i < stretch.end; ++i) {
      // As a byte, 0x3c is an ordinary number in every format.
      const double plain = flat.dtype == DType::u8 ? 0x3c : 0;
      flat.write(flat.at(i),
                 is_real(flat.dtype) ? std::clamp(size * random[i].normal(), -limit, limit) : plain);
    }
  }
  return c;
}

// A -1 may mean something, such as the end of a list, and 0 in its place may give the same result by chance.
// Only an index that is really unused may also lie far out of range.
Case with_huge_indices(Case c, const Stretches& stretches) {
  Tensor& tensor = c.inputs.at(stretches[0].name);
  tensor = tensor.clone();
  const Tensor flat = tensor.reshaped({tensor.numel()});
  for (const Stretch& stretch : stretches)
    flat.slice(0, stretch.begin, stretch.end).fill(poison_value(flat.dtype, Poison::huge));
  return c;
}

// What looks like poison, in the inputs where other values leave the reference's result as it is.
Stretches unused_entries(const Case& c, const Rerunner& rerunner, bool with_nan_code = false) {
  const Operation& operation = rerunner.operation();
  const CaseInfo info = operation.validate(c, rerunner.contract());
  std::optional<Tensors> expected;
  Stretches all;
  for (const auto& [name, tensor] : c.inputs) {
    const Stretches found = poison_in(name, tensor, contains(info.caches, name), with_nan_code);
    if (found.empty() || rerunner.is_out_of_time()) continue;
    if (!expected) expected = operation.reference(c);
    try {
      const Case other = refilled(c, found, 1);
      operation.validate(other, rerunner.contract());
      if (tensor.dtype == DType::i32 || tensor.dtype == DType::i64)
        operation.validate(with_huge_indices(c, found), rerunner.contract());
      const auto is_same = [&](const auto& output) {
        const Tensor& before = expected->at(output.first);
        return before.shape == output.second.shape && first_difference(before, output.second) < 0;
      };
      if (std::ranges::all_of(operation.reference(other), is_same))
        all.insert(all.end(), found.begin(), found.end());
    } catch (const BadInput&) {  // NOLINT(bugprone-empty-catch): those entries mean something
    }
  }
  return all;
}

std::string place_of(const Stretch& stretch, const Case& c) {
  const Tensor& tensor = c.inputs.at(stretch.name);
  Shape index = unravel(stretch.begin, tensor.shape);
  if (index.size() > 1 && stretch.end - stretch.begin == tensor.shape.back()) index.pop_back();
  return stretch.name + to_string(index);
}

// By halving, the stretch whose poison alone makes a difference. `clean` has none.
Diagnosis located(const Case& poisoned, const Stretches& all, const JudgedCase& clean,
                  const Rerunner& rerunner) {
  const auto matters = [&](size_t begin, size_t end) {
    Stretches others = all;
    others.erase(others.begin() + begin, others.begin() + end);
    const std::optional<JudgedCase> ran = rerunner.run(refilled(poisoned, others, 1));
    return ran && (clean.verdict.failed() ? !rerunner.same_outcome(*ran, clean) : ran->verdict.failed());
  };
  size_t begin = 0;
  size_t end = all.size();
  while (end - begin > 1) {
    const size_t middle = (begin + end) / 2;
    (matters(begin, middle) ? end : begin) = middle;
  }
  Diagnosis diagnosis{cause::kUnusedMemory, "unused entries of the inputs are read"};
  if (matters(begin, end)) {
    diagnosis.likely =
        fmt::format("unused memory is read: {} is no part of the case, yet its contents matter",
                    place_of(all[begin], poisoned));
  }
  return diagnosis;
}

// Guard bands and gaps hold NaN, a huge number or an ordinary one. The workspace is huge in the last two.
Refilled vary_surroundings(const JudgedCase& failed, const Rerunner& rerunner) {
  const auto with = [&](Poison poison) {
    return rerunner.run(with_placement(failed, [&](Placement& p) { p.poison = poison; }));
  };
  const std::optional<JudgedCase> plain = with(Poison::stale);
  const std::optional<JudgedCase> huge = with(Poison::huge);
  const std::optional<JudgedCase> nan = with(Poison::nan);
  const std::optional<JudgedCase> again = with(Poison::stale);
  if (!plain || !huge || !nan || !again || !rerunner.same_outcome(*plain, *again)) return {failed, {}};
  Refilled result{plain->verdict.failed() ? plain : std::nullopt, {}};
  if (!rerunner.same_outcome(*plain, *huge)) {
    result.dependence = {cause::kOverrun,
                         "memory outside the tensors is read: the output changes with what lies around them"};
  } else if (!rerunner.same_outcome(*plain, *nan)) {
    result.dependence = {
        cause::kUnusedMemory,
        plain->verdict.failed()
            ? "scratch memory is read before it is written: the output changes with what the workspace held"
            : "NaN in the workspace, or just outside a tensor, reaches the output, as in 0 times NaN"};
  }
  if (!result.dependence) return {failed, {}};
  if (!result.failed) result.dependence->passes = "with ordinary values around the tensors";
  return result;
}

// A code that is NaN in the other 4-bit-exponent format becomes its neighbour, in case the kernel reads that
// format.
std::optional<JudgedCase> without_ambiguous_codes(Case c, const Rerunner& rerunner) {
  bool changed = false;
  for (auto& [name, tensor] : c.inputs) {
    if (tensor.dtype != DType::e4m3fn && tensor.dtype != DType::e4m3fnuz) continue;
    const bool is_fn = tensor.dtype == DType::e4m3fn;
    tensor = mapped(tensor, [&](double x, int64_t /*i*/) {
      return is_fn ? (x == 0 ? 0 : x) : std::clamp(x, -224.0, 224.0);
    });
    changed = true;
  }
  return changed ? rerunner.run(c) : std::nullopt;
}

}  // namespace

// Kernels stray most often to a tensor's start or into the rest of a page, so the first of each is named.
std::string unused_nans(const Case& c, const Rerunner& rerunner) {
  Stretches all = unused_entries(c, rerunner, /*with_nan_code=*/true);
  std::erase_if(all, [&](const Stretch& stretch) {
    const Tensor& tensor = c.inputs.at(stretch.name);
    const double first = tensor.reshaped({tensor.numel()}).real(stretch.begin);
    return !std::isnan(first) && (tensor.dtype != DType::u8 || (first != 0xff && first != kNanCode));
  });
  Names places;
  bool has_tail = false;
  for (size_t i = 0; i < all.size(); ++i) {
    const Tensor& tensor = c.inputs.at(all[i].name);
    const bool is_first = i == 0 || all[i - 1].name != all[i].name;
    const bool follows_data = is_first || all[i - 1].end != all[i].begin;
    const bool is_tail =
        follows_data && tensor.rank() > 1 && all[i].begin % (tensor.numel() / tensor.shape[0]) != 0;
    if (is_first || (is_tail && !has_tail)) places.push_back(place_of(all[i], c));
    has_tail = is_tail || (has_tail && !is_first);
  }
  return join(places) + (all.size() > places.size() ? " and elsewhere" : "");
}

Refilled refill_unused(const JudgedCase& failed, const Rerunner& rerunner, bool locate) {
  if (!rerunner.has_kernel()) return {failed, {}};
  Refilled result{failed, {}};
  if (const Stretches unused = unused_entries(failed.c, rerunner); !unused.empty()) {
    const std::optional<JudgedCase> clean = rerunner.run(refilled(failed.c, unused, kFillings[0]));
    if (!clean) return result;
    result.failed = clean;
    for (const double filling : std::span(kFillings).subspan(1)) {
      if (result.failed && !result.failed->verdict.failed())
        result.failed = rerunner.run(refilled(failed.c, unused, filling));
    }
    if (result.failed && !result.failed->verdict.failed()) result.failed.reset();
    const auto repeats = [&] {
      const std::optional<JudgedCase> again = rerunner.run(failed.c);
      return again && rerunner.same_outcome(*again, failed);
    };
    if (locate && !rerunner.same_outcome(*clean, failed) && repeats()) {
      result.dependence = located(failed.c, unused, *clean, rerunner);
      if (!result.failed) result.dependence->passes = "with ordinary values in the unused entries";
    }
  }
  if (result.failed && locate) {
    if (Refilled around = vary_surroundings(*result.failed, rerunner); around.dependence) return around;
  }
  if (result.failed && result.failed->verdict.kind == FailureKind::not_finite) {
    std::optional<JudgedCase> tamed = without_ambiguous_codes(result.failed->c, rerunner);
    if (tamed && tamed->verdict.kind == FailureKind::wrong) result.failed = std::move(tamed);
  }
  return result;
}

}  // namespace attncheck
