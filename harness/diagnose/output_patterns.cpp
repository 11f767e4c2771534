#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "harness/diagnose/index_maps.h"
#include "harness/diagnose/patterns.h"

namespace attncheck {
namespace {

constexpr double kPlainShare =
    10;  // of the bound. A coarse rounding may show in the LSE alone too, but by less

std::vector<double> elements_of(const Tensor& tensor) {
  std::vector<double> values(tensor.numel());
  const Tensor flat = tensor.reshaped({tensor.numel()});
  if (!values.empty()) flat.read_row(flat.data, values.data());
  return values;
}

// An output beside the reference's. Elements are counted flat.
class WrongOutput {
 public:
  WrongOutput(HypothesisTester& tester, const std::string& name, const Tensor& given, const Tensor& right)
      : tester_(tester),
        name_(name),
        tensor_(given.compact()),
        given_(elements_of(given)),
        right_(elements_of(right)),
        is_exact_(tester.verdict().share == 0) {
    double squares = 0;
    for (const double x : right_) squares += std::isfinite(x) ? x * x : 0;
    typical_ = std::sqrt(squares / static_cast<double>(right_.size()));
    for (int64_t i = 0; i < std::ssize(given_); ++i) {
      if (!is_near(given_[i], right_[i])) wrong_.push_back(i);
    }
  }

  void state_patterns() const {
    if (wrong_.empty()) return;
    if (tester_.c().inputs.contains(name_) && updates_in_place()) return;
    early_stops();
    if (std::ranges::any_of(wrong_, [&](int64_t i) { return !is_untouched(i); })) misplacements();
    if (std::ranges::any_of(wrong_, [&](int64_t i) { return is_untouched(i); })) return;
    if (wrong_padding()) return;
    // A wrong count or scale spoils the outputs that follow from it, and an LSE may be in another convention.
    if ((!is_real(tensor_.dtype) || is_fp8(tensor_.dtype) || name_ == "lse") && !is_only_wrong_output())
      return;
    if (tensor_.dtype == DType::i32 || tensor_.dtype == DType::i64) integer_offsets();
    if (!is_real(tensor_.dtype)) return;
    clamps();
    if (is_fp8(tensor_.dtype)) rounding_modes();
    real_changes();
    row_factors();
  }

 private:
  // An inexact output gets a few roundings of bf16. A smaller error shows no pattern here.
  bool is_near(double x, double right) const {
    if (x == right || (std::isnan(x) && std::isnan(right))) return true;
    if (!is_real(tensor_.dtype) || !std::isfinite(right)) return false;
    return std::abs(x - right) <=
           (is_exact_ ? 0x1p-21 * std::abs(right) : 0x1p-6 * std::abs(right) + 0x1p-9 * typical_);
  }

  const std::byte* element(int64_t i) const { return tensor_.data + i * size_of(tensor_.dtype); }
  bool is_untouched(int64_t i) const { return is_unwritten(element(i), tensor_.dtype); }
  bool holds_for_all(const std::function<bool(int64_t)>& test) const {
    return std::ranges::all_of(wrong_, test);
  }
  std::string place(int64_t i) const { return name_ + to_string(unravel(i, tensor_.shape)); }
  int64_t step_of(int axis) const { return compact_strides(tensor_.shape)[axis]; }
  int64_t index_of(int64_t i, int64_t step, int axis) const { return i / step % tensor_.shape[axis]; }

  void claim(cause::Name cause, const std::string& words, Evidence evidence = Evidence::fitted,
             const std::string& particulars = "") const {
    tester_.accept({cause, words, particulars, evidence}, Strength::fair);
  }

  bool is_only_wrong_output() const {
    const auto mend = [&](Case& c, Contract& /*terms*/) {
      c.actual[name_] = mapped(c.actual[name_], [&](double /*x*/, int64_t i) { return right_[i]; });
    };
    return tester_.verdict_if(mend).has_value();
  }

  // Whether the wrong elements are stores that are lost, stray, or both.
  bool updates_in_place() const {
    const std::vector<double> old = elements_of(tester_.c().inputs.at(name_));
    std::vector<int64_t> stray;
    std::vector<int64_t> lost;
    for (const int64_t i : wrong_) {
      if (is_near(right_[i], old[i])) stray.push_back(i);
      if (is_near(given_[i], old[i])) lost.push_back(i);
    }
    if (holds_padding_token(wrong_[0])) {
      claim(cause::kStrayWrite, "a token that has no slot is stored", Evidence::partial,
            fmt::format("{} changes{}", place(wrong_[0]), origin_of(wrong_[0])));
    }
    if (stray.size() == wrong_.size()) {
      claim(cause::kStrayWrite, "a cache is written where no token goes", Evidence::partial,
            fmt::format("{} changes{}", place(stray[0]), origin_of(stray[0])));
    } else if (lost.size() == wrong_.size()) {
      claim(cause::kUnwritten, "a store to a cache is skipped", Evidence::partial,
            place(lost[0]) + " keeps its old contents");
    } else if (4 * std::min(stray.size(), lost.size()) >= wrong_.size()) {
      claim(cause::kMisplacedOutput, "a cache is written in the wrong places", Evidence::partial,
            fmt::format("{} keeps its old contents, and {} changes{}", place(lost[0]), place(stray[0]),
                        origin_of(stray[0])));
    } else {
      return false;
    }
    return true;
  }

  // The row of another input that the row of element i is a copy of, if there is one.
  std::optional<std::pair<std::string, Shape>> source_of(int64_t i) const {
    const int64_t width = tensor_.shape.back();
    const auto row = given_.begin() + i / width * width;
    const auto is_same = [&](double a, double b) { return is_near(a, b); };
    for (const auto& [name, input] : tester_.c().inputs) {
      if (tester_.c().actual.contains(name) || input.rank() < 2 || input.shape.back() != width) continue;
      const std::vector<double> values = elements_of(input);
      for (int64_t first = 0; first < std::ssize(values); first += width) {
        if (!std::equal(row, row + width, values.begin() + first, is_same)) continue;
        Shape index = unravel(first, input.shape);
        index.pop_back();
        return std::pair(name, index);
      }
    }
    return std::nullopt;
  }

  std::string origin_of(int64_t i) const {
    const auto source = source_of(i);
    return source ? fmt::format(", to a copy of {}{}", source->first, to_string(source->second)) : "";
  }

  // Such a store may also land on another token's.
  bool holds_padding_token(int64_t i) const {
    const auto slots = tester_.c().inputs.find("slot_mapping");
    const auto source = source_of(i);
    if (slots == tester_.c().inputs.end() || !source) return false;
    const int64_t token = source->second[0];
    return token >= slots->second.numel() || slots->second.integer(token) < 0;
  }

  // From some index on, an axis holds only zeros, or is not written.
  void early_stops() const {
    for (int axis = 0; axis < tensor_.rank(); ++axis) {
      const int64_t step = step_of(axis);
      const int64_t size = tensor_.shape[axis];
      int64_t end = size;
      for (const int64_t i : wrong_) end = std::min(end, index_of(i, step, axis));
      const bool is_left = is_untouched(wrong_[0]);
      if (end == 0 || !holds_for_all([&](int64_t i) { return is_left ? is_untouched(i) : given_[i] == 0; }))
        continue;
      bool is_blank = true;
      for (int64_t i = 0; i < std::ssize(given_); ++i)
        is_blank = is_blank && (index_of(i, step, axis) < end || given_[i] == 0 || is_untouched(i) ||
                                std::isinf(right_[i]));
      if (!is_blank) continue;
      const auto stop = [&](const std::string& words) {
        claim(
            is_left ? cause::kUnwritten : cause::kStopsEarly,
            fmt::format("axis {} of {} is {} only {}", axis, name_, is_left ? "written" : "computed", words));
      };
      stop(fmt::format("in its first {}", count_of(end, "entry", "entries")));
      for (const int64_t tile : tiles_below(size)) {
        if (end == size / tile * tile) stop(fmt::format("up to a multiple of {}", tile));
      }
    }
  }

  void misplacements() const {
    const auto consider = [&](const std::string& words, const std::function<int64_t(int64_t)>& from) {
      if (!tester_.wants_claim(words)) return;
      int64_t shown = -1;  // padding is found anywhere
      const auto follows = [&](int64_t i) {
        const int64_t other = from(i);
        if (other < 0 || is_untouched(i)) return true;
        if (shown < 0 && std::isfinite(given_[i]) && given_[i] != 0 && given_[i] != -1) shown = i;
        return is_near(given_[i], right_[other]);
      };
      if (!holds_for_all(follows) || shown < 0) return;
      claim(cause::kMisplacedOutput, words, Evidence::partial,
            fmt::format("{} holds what belongs in {}", place(shown), place(from(shown))));
    };
    if (tensor_.dtype == DType::u8 || tensor_.dtype == DType::boolean) return;  // and so are flags
    const IndexMaps maps(tester_);
    const int rank = tensor_.rank();
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t step = step_of(axis);
      const int64_t size = tensor_.shape[axis];
      for (const IndexMap& map : maps.of_axis(size)) {
        consider(fmt::format("{} gets what belongs in {}", subscripted(name_, rank, axis, "i"),
                             subscripted(name_, rank, axis, map.words)),
                 [&](int64_t i) {
                   const int64_t own = index_of(i, step, axis);
                   const int64_t other = map.from(own);
                   return other < 0 || other >= size ? -1 : i + (other - own) * step;
                 });
      }
      if (axis + 1 == rank) continue;
      const int64_t inner = step_of(axis + 1);
      consider(fmt::format("{} is written with its axes {} and {} swapped", name_, axis, axis + 1),
               [&](int64_t i) {
                 const int64_t pair = i % (step * size) / inner;
                 return i + (pair % size * tensor_.shape[axis + 1] + pair / size - pair) * inner;
               });
    }
  }

  bool wrong_padding() const {
    if (!is_exact_ || is_fp8(tensor_.dtype)) return false;
    const double padding = is_real(tensor_.dtype) ? 0 : -1;
    if (!holds_for_all([&](int64_t i) { return right_[i] == padding; })) return false;
    // Indices in place of -1 may be a list that goes on too long, unless they are all the same.
    if (is_real(tensor_.dtype) || holds_for_all([&](int64_t i) { return given_[i] == given_[wrong_[0]]; })) {
      const std::string words =
          is_real(tensor_.dtype) ? "something else" : fmt::format("{}", given_[wrong_[0]]);
      claim(cause::kWrongPadding, fmt::format("{} is padded with {} in place of {}", name_, words, padding));
    }
    return true;
  }

  // An index that is wrong in a few elements may be off by one by chance, so most that are not padding must
  // be.
  void integer_offsets() const {
    const double offset = given_[wrong_[0]] - right_[wrong_[0]];
    const int64_t used = std::ranges::count_if(right_, [](double x) { return x > 0; });
    if (2 * std::ssize(wrong_) < used ||
        !holds_for_all([&](int64_t i) { return given_[i] - right_[i] == offset; }))
      return;
    claim(std::abs(offset) == 1 ? cause::kOffByOne : cause::kConstantOffset,
          fmt::format("{} is too {} by {}", name_, offset > 0 ? "high" : "low", std::abs(offset)));
  }

  void clamps() const {
    const double right = std::abs(right_[wrong_[0]]);
    const double given = std::abs(given_[wrong_[0]]);
    const auto none_beyond = [&](const std::vector<double>& values, double limit, bool above) {
      return std::ranges::none_of(values, [&](double x) {
        return std::isfinite(x) && !is_near(std::abs(x), limit) && (std::abs(x) > limit) == above;
      });
    };
    for (const bool above : {false, true}) {
      const char* kind = above ? "ceiling" : "floor";
      const auto is_lost = [&](int64_t i) {
        const double x = std::abs(given_[i]);
        return is_near(std::abs(right_[i]), right) && (above ? !(x <= right) : x < right);
      };
      const auto is_cut = [&](int64_t i) {
        return is_near(std::abs(given_[i]), given) && (std::abs(right_[i]) > given) == above;
      };
      if (right > 0 && holds_for_all(is_lost) && none_beyond(right_, right, above))
        claim(cause::kClamp, fmt::format("{} lacks its {} of {:.4g}", name_, kind, right));
      if (given > 0 && std::isfinite(given) && wrong_.size() < given_.size() && holds_for_all(is_cut) &&
          none_beyond(given_, given, above))
        claim(cause::kClamp, fmt::format("{} is cut off at a {} of {:.4g}", name_, kind, given));
    }
  }

  void rounding_modes() const {
    const Format format = format_of(tensor_.dtype);
    for (const int step : {-1, 1}) {
      const auto is_next = [&](int64_t i) {
        return static_cast<int>(encode(format, std::abs(given_[i]))) ==
               static_cast<int>(encode(format, std::abs(right_[i]))) + step;
      };
      if (!holds_for_all(is_next)) continue;
      claim(cause::kRoundingMode,
            fmt::format("FP8 codes are rounded {} zero", step < 0 ? "toward" : "away from"), Evidence::fitted,
            "each wrong code is next to the right one");
    }
  }

  void real_changes() const {
    const int64_t largest = std::ranges::max(wrong_, {}, [&](int64_t i) { return std::abs(right_[i]); });
    const double factor = given_[largest] / right_[largest];
    const double offset = given_[largest] - right_[largest];
    if (!std::isfinite(offset)) return;
    if (holds_for_all([&](int64_t i) { return is_near(-given_[i], right_[i]); })) {
      claim(cause::kSign, fmt::format("elements of {} have the wrong sign", name_));
    } else if (factor != 0 &&
               holds_for_all([&](int64_t i) { return is_near(given_[i] / factor, right_[i]); })) {
      const std::string words = fmt::format("{} is {:.3g} times what it should be", name_, factor);
      claim(cause::kOutputScale, words);
      if (wrong_.size() > 1 && 4 * wrong_.size() > 3 * given_.size() && tester_.c().actual.size() == 1)
        claim(cause::kOutputScale, name_ + " is off by one factor", Evidence::fitted, words);
    }
    if (holds_for_all([&](int64_t i) { return is_near(given_[i] - offset, right_[i]); }))
      claim(cause::kConstantOffset, fmt::format("{} is off by {:.3g}", name_, offset));
  }

  // In attention, a wrong sink or an extra key does that too.
  void row_factors() const {
    const int64_t width = tensor_.shape.back();
    if (is_exact_ || width < 4 || contains(tester_.rerunner().operation().schema.optional_outputs, "lse"))
      return;
    for (int64_t first = 0; first < std::ssize(given_); first += width) {
      int64_t largest = first;
      for (int64_t i = first; i < first + width; ++i) {
        if (std::isfinite(right_[i]) && !(std::abs(right_[i]) <= std::abs(right_[largest]))) largest = i;
      }
      const double factor = given_[largest] / right_[largest];
      for (int64_t i = first; i < first + width; ++i) {
        const bool is_scaled = factor > 0 && is_near(given_[i] / factor, right_[i]);
        if (given_[i] != right_[i] && !is_scaled) return;
      }
    }
    claim(cause::kOutputScale, fmt::format("each wrong row of {} is off by a factor of its own", name_));
  }

  HypothesisTester& tester_;
  const std::string& name_;
  Tensor tensor_;
  std::vector<double> given_;
  std::vector<double> right_;
  bool is_exact_;
  double typical_ = 0;
  std::vector<int64_t> wrong_;
};

}  // namespace

void output_patterns(HypothesisTester& tester) {
  const Operation& operation = tester.rerunner().operation();
  const Case& c = tester.c();
  const Tensors given = operation.defined_outputs(c, tester.contract(), c.actual);
  const auto drop_lse = [](Case& other, Contract& /*terms*/) { other.actual.erase("lse"); };
  if (c.actual.contains("lse") && tester.verdict().share > kPlainShare &&
      tester.verdict().kind != FailureKind::unwritten && tester.verdict_if(drop_lse))
    tester.accept(
        {cause::kWrongLse, "the LSE is wrong, though the output is right", "", Evidence::circumstantial},
        Strength::fair);
  Tensors right = operation.reference(c);
  std::erase_if(right, [&](const auto& output) {
    return !c.actual.contains(output.first) || c.actual.at(output.first).shape != output.second.shape;
  });
  right = operation.defined_outputs(c, tester.contract(), right);
  for (const auto& [name, output] : given) {
    const std::string& blamed = tester.verdict().output;
    if ((blamed.empty() || blamed == name) && right.contains(name) && output.numel() > 0)
      WrongOutput(tester, name, output, right.at(name)).state_patterns();
  }
}

}  // namespace attncheck
