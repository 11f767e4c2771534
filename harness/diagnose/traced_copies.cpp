#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "harness/diagnose/index_maps.h"
#include "harness/diagnose/patterns.h"

namespace attncheck {
namespace {

constexpr int64_t kMostTraced = 1 << 21;  // input elements
constexpr int64_t kUnknown = -1;

// An element's code is its number among all the coded inputs. Each call carries one digit of it.
struct Coding {
  Names inputs;
  int64_t base;
  int64_t zero;  // stands for the digit 0
};

// The numbers 1 to 8 are exact in every format. An index takes the whole code, well above any length.
Coding number_coding(Names inputs) { return {std::move(inputs), 8, 1}; }
Coding index_coding(const std::string& input) { return {{input}, kMostTraced, 1 << 16}; }

class CopyTracer {
 public:
  CopyTracer(HypothesisTester& tester, std::string output, Coding coding)
      : tester_(tester), c_(tester.c()), output_(std::move(output)), coding_(std::move(coding)) {}

  // Every wrong element must be a copy of one input element, where it should be a copy of another.
  void trace() {
    if (!decode()) return;
    const Tensor right = flat(tester_.rerunner().operation().reference(c_));
    const Tensor given = flat(c_.actual);
    for (int64_t i = 0; i < given.numel(); ++i) {
      if (std::equal(right.at(i), right.at(i + 1), given.at(i))) continue;
      if (wanted_[i] == kUnknown || taken_[i] == kUnknown || wanted_[i] == taken_[i]) return;
      const Move move{unravel(i, c_.actual.at(output_).shape), source_of(wanted_[i]), source_of(taken_[i])};
      if (move.wanted.is(output_, move.place) || move.taken.is(output_, move.place)) return;  // not a copy
      if (!is_real(given.dtype) && value_of(move.taken) != given.real(i)) return;
      moves_.push_back(move);
    }
    if (!moves_.empty()) state_pattern();
  }

 private:
  struct Source {
    std::string input;
    Shape index;
    int64_t flat = 0;

    bool is(const std::string& name, const Shape& place) const { return input == name && index == place; }
  };
  struct Move {
    Shape place;
    Source wanted;
    Source taken;
  };

  Tensor flat(const Tensors& outputs) const {
    const Tensor defined =
        tester_.rerunner().operation().defined_outputs(c_, tester_.contract(), outputs).at(output_);
    return defined.reshaped({defined.numel()});
  }

  double value_of(const Source& source) const {
    const Tensor& input = c_.inputs.at(source.input);
    return input.reshaped({input.numel()}).real(source.flat);
  }

  Source source_of(int64_t code) const {
    size_t n = 0;
    for (; code >= c_.inputs.at(coding_.inputs[n]).numel(); ++n)
      code -= c_.inputs.at(coding_.inputs[n]).numel();
    return {coding_.inputs[n], unravel(code, c_.inputs.at(coding_.inputs[n]).shape), code};
  }

  Case coded(int64_t unit) const {
    Case probe = c_;
    for (auto& [name, input] : probe.inputs) {
      if (is_descale(name)) input = Tensor::full(input.dtype, input.shape, 1);
    }
    int64_t first = 0;
    for (const std::string& name : coding_.inputs) {
      probe.inputs[name] = mapped(probe.inputs[name], [&](double /*x*/, int64_t i) {
        return static_cast<double>(coding_.zero + (first + i) / unit % coding_.base);
      });
      first += probe.inputs[name].numel();
    }
    return probe;
  }

  void add_digits(const Tensor& output, int64_t unit, int64_t total, std::vector<int64_t>& codes) const {
    codes.resize(output.numel());
    for (int64_t i = 0; i < output.numel(); ++i) {
      const double digit = output.real(i) - static_cast<double>(coding_.zero);
      const bool is_digit =
          digit >= 0 && digit < static_cast<double>(coding_.base) && digit == std::floor(digit);
      codes[i] = is_digit && codes[i] != kUnknown ? codes[i] + unit * static_cast<int64_t>(digit) : kUnknown;
      if (codes[i] >= total) codes[i] = kUnknown;
    }
  }

  // Codes in a length or a table of places are bad input, or change the output's shape. No kernel runs on
  // those.
  bool decode() {
    const Operation& operation = tester_.rerunner().operation();
    int64_t total = 0;
    for (const std::string& name : coding_.inputs) total += c_.inputs.at(name).numel();
    if (total < 2 || total > kMostTraced) return false;
    for (int64_t unit = 1; unit < total; unit *= coding_.base) {
      const Case probe = coded(unit);
      try {
        expect_outputs(c_.actual, operation.validate(probe, tester_.contract()).outputs);
      } catch (const BadInput&) {
        return false;
      }
      add_digits(flat(operation.reference(probe)), unit, total, wanted_);
      if (std::ranges::count(wanted_, kUnknown) == std::ssize(wanted_)) return false;
      const std::optional<Tensors> outputs = tester_.rerunner().outputs_of(probe);
      if (!outputs || !outputs->contains(output_)) return false;
      add_digits(flat(*outputs), unit, total, taken_);
    }
    return true;
  }

  void claim(const std::string& words, cause::Name cause = cause::kWrongIndex) const {
    const Move& move = moves_[0];
    tester_.accept(
        {cause, words,
         fmt::format("{}{} comes from {}{}, not from {}{}", output_, to_string(move.place), move.taken.input,
                     to_string(move.taken.index), move.wanted.input, to_string(move.wanted.index))},
        Strength::strong);
  }

  void state_pattern() const {
    const std::string& name = moves_[0].wanted.input;
    const auto takes_new_contents = [&](const Move& move) {
      return move.wanted.input == output_ && move.taken.input == output_ &&
             move.taken.flat != move.wanted.flat &&
             source_of(std::max<int64_t>(taken_[move.wanted.flat], 0)).is(output_, move.taken.index);
    };
    if (std::ranges::all_of(moves_, takes_new_contents)) {
      claim(name + " is read after it has been overwritten", cause::kAliasing);
      return;
    }
    const int rank = c_.inputs.at(name).rank();
    std::set<int> axes;
    for (const Move& move : moves_) {
      if (move.wanted.input != name || move.taken.input != name) {
        claim(fmt::format("elements of {} are copied from the wrong input", output_));
        return;
      }
      for (int axis = 0; axis < rank; ++axis) {
        if (move.wanted.index[axis] != move.taken.index[axis]) axes.insert(axis);
      }
    }
    if (const int axis = *axes.begin(); axes.size() == 1) {
      for (const IndexMap& map : IndexMaps(tester_).of_axis(c_.inputs.at(name).shape[axis])) {
        const auto follows = [&](const Move& m) {
          return m.taken.index[axis] == map.from(m.wanted.index[axis]);
        };
        if (!std::ranges::all_of(moves_, follows)) continue;
        claim(fmt::format("{} is copied in place of {}", subscripted(name, rank, axis, map.words),
                          subscripted(name, rank, axis, "i")));
      }
      claim(fmt::format("{} is read at the wrong index on its axis {}", name, axis));
    }
    claim(fmt::format("the wrong elements of {} are copied", name));
  }

  HypothesisTester& tester_;
  const Case& c_;
  std::string output_;
  Coding coding_;
  std::vector<int64_t> wanted_;  // for each element of the output, the code that the reference puts there
  std::vector<int64_t> taken_;   // and the kernel
  std::vector<Move> moves_;
};

bool is_index(const Tensor& tensor) { return tensor.dtype == DType::i32 || tensor.dtype == DType::i64; }

void trace_output(HypothesisTester& tester, const std::string& output) {
  const Case& c = tester.c();
  Names numbers;
  for (const auto& [name, input] : c.inputs) {
    if (is_index(input) && is_index(c.actual.at(output)))
      CopyTracer(tester, output, index_coding(name)).trace();
    if (!is_index(input) && input.dtype != DType::boolean && !is_descale(name)) numbers.push_back(name);
  }
  if (!is_index(c.actual.at(output))) CopyTracer(tester, output, number_coding(numbers)).trace();
}

}  // namespace

void traced_copies(HypothesisTester& tester) {
  const Case& c = tester.c();
  const Verdict& verdict = tester.verdict();
  const bool is_exact = verdict.share == 0;
  if (!is_exact || !tester.rerunner().has_kernel()) return;
  const Operation& operation = tester.rerunner().operation();
  for (const auto& [name, output] : operation.defined_outputs(c, tester.contract(), c.actual)) {
    if ((verdict.output.empty() || verdict.output == name) && output.shape == c.actual.at(name).shape)
      trace_output(tester, name);
  }
}

}  // namespace attncheck
