#include "reference/attention/bound.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "reference/attention/row_values.h"
#include "reference/attention/running_sums.h"

namespace attncheck::reference {
namespace {

// The most products that a matrix instruction aligns to the largest among them.
constexpr double kAlignedTogether = 32;

// Rounding `times` in a row changes a number by at most this share.
double compounded(const Rounding& rounding, int64_t times) {
  return std::expm1(static_cast<double>(times) * std::log1p(rounding.relative));
}

// A 16-bit accumulator rounds when it adds a key, and again when a new maximum rescales it.
double value_accumulation(const Arithmetic& a, double keys) {
  return 2 * keys * a.value_accumulator.relative;
}

// The additions that err in proportion to the magnitudes, whatever the signs.
double unsigned_additions(double repeats) { return kExtraAdditions + repeats / 2; }

// A source of error in the numerator. It is at most `worst`. With the assumptions of the derivation it is
// also at most `systematic` plus a sum of independent errors, whose squared limits add up to `squares`.
struct Term {
  Channels worst;
  Channels systematic = worst;
  Channels squares = Channels::Zero();
};

// Independent errors add in quadrature, unless a term's worst case is the smaller.
class TermSum {
 public:
  explicit TermSum(double lambda) : lambda_(lambda) {}

  void add(ErrorSource source, const Term& term) {
    const Channels likely = term.systematic + lambda_ * term.squares.sqrt();
    const auto takes_likely = likely < term.worst;
    linear_ += takes_likely.select(term.systematic, term.worst);
    squares_ += takes_likely.select(term.squares, 0.0);
    const double first = takes_likely[0] ? likely[0] : term.worst[0];
    if (first <= largest_ || std::isinf(largest_)) return;
    largest_ = std::isnan(first) ? kInfinity : first;
    largest_source_ = source;
  }

  Channels total() const { return linear_ + lambda_ * squares_.sqrt(); }
  ErrorSource largest_in_first_channel() const { return largest_source_; }

 private:
  double lambda_;
  Channels linear_ = Channels::Zero();
  Channels squares_ = Channels::Zero();
  double largest_ = 0;
  ErrorSource largest_source_ = ErrorSource::weights;
};

// What the bounds of a row's channels share.
struct SharedByChannels {
  const Head& head;
  const Arithmetic& a;
  const RowLogits& logits;
  const RowWeights& weights;
  ValueBins& value_bins;
};

// The terms of the numerator for kChannelsAtOnce columns of a row's values.
class ChannelTerms {
 public:
  ChannelTerms(const SharedByChannels& row, const RowValues& values, int64_t column, const Channels& o,
               const Channels& is_out)
      : row_(row),
        a_(row.a),
        keys_(row.weights.keys),
        count_(std::ssize(keys_)),
        n_(static_cast<double>(count_)),
        values_(values),
        column_(column),
        o_(o),
        is_out_(is_out),
        numerator_(count_, [&](int64_t i) { return Channels(keys_[i].high * v(i)); }) {
    for (int64_t i = 0; i < count_; ++i) {
      const Weight& w = keys_[i];
      const Channels error = v_error(i);
      const Channels size = v(i).abs() + error;
      const Channels away = (v(i) - o_).abs() + error;
      total_ += w.high;
      logit_errors_ += (w.high - w.p) * away;
      fixed_errors_ += w.fixed * away;
      roundings_ += w.rounding * size.max(away);  // the denominator may or may not use the rounded weight
      value_errors_ += w.high * (error + a_.kv.relative * size * is_out_);
      misaligned_ += w.aligned * size.max(a_.least_normal * std::abs(row_.head.value_scale)) - w.high * size;
      lowest_ = lowest_.min(v(i) - error);
      highest_ = highest_.max(v(i) + error);
    }
    size_ = numerator_.size + value_errors_;
  }

  // `query` is the first order of what the rounding of q can do.
  Term logits(const Channels& query) const {
    Term term{logit_errors_, fixed_errors_ + query};
    for_bins(
        row_.weights.coarse, [&](int64_t i) { return Channels(keys_[i].smooth * (v(i) - o_)); },
        [&](const RunningSum& bin, const Channels& squares) {
          term.systematic += bin.range();
          term.squares += squares;
        });
    const Runs centred(count_, [&](int64_t i) { return Channels(keys_[i].high * (v(i) - o_)); });
    term.squares += std::pow(std::expm1(row_.logits.run_error), 2) * centred.run_squares;
    if (!row_.head.inexact && !a_.kv.rounds()) return term;

    // Keys round alike if they are copies of one token. Then their logits are close, or their values are.
    for_bins(
        row_.weights.coarse, [&](int64_t i) { return Channels(keys_[i].operand * (v(i) - o_)); },
        [&](const RunningSum& bin, const Channels& /*squares*/) { term.squares += bin.range().square(); });
    term.squares += by_value([&](int64_t i, int64_t c) { return keys_[i].operand * (v(i, c) - o_[c]); });
    return term;
  }

  Term weights() const {
    const Term alone = weights_times(Channels::Zero());
    const Term both = weights_times(o_);
    return {roundings_, alone.systematic.max(both.systematic), alone.squares.max(both.squares)};
  }

  // Equal values round alike. Beyond that, all may be off by one factor, or by the drift.
  Term values() const {
    const Channels underflow = is_out_ * (total_ * a_.kv.absolute + flushed_values());
    if (!row_.head.inexact && !a_.kv.rounds()) return {underflow};
    Channels drift = Channels::Zero();
    for (int64_t i = 0; row_.head.inexact && i < count_; ++i)
      drift += keys_[i].high * part(values_.drifts, i);
    const Channels scaling = (size_ > 0).select(value_errors_ / size_ * numerator_.sum.abs(), 0.0);
    const Channels squares = by_value([&](int64_t i, int64_t c) {
      const double error = row_.head.inexact ? values_.errors(i, column_ + c) : 0;
      // A computed error may be at its limit, so it has three times the variance of a rounding.
      return keys_[i].high * (std::numbers::sqrt3 * error + a_.kv.relative * (std::abs(v(i, c)) + error));
    });
    return {value_errors_ + underflow, scaling + drift.abs() + underflow, squares * is_out_};
  }

  // Each addition errs in proportion to a partial sum, in the numerator and in the denominator.
  Term additions() const {
    const Channels denominator = total_ * o_.abs();
    const Channels signed_sums = n_ * (numerator_.range + denominator) +
                                 unsigned_additions(row_.weights.repeats) * (size_ + denominator);
    return {kAddition * (signed_sums.min((n_ + kExtraAdditions) * (size_ + denominator)) +
                         kAlignedTogether * misaligned_)};
  }

  Term narrow_additions() const {
    const double in_one_run = a_.narrow_error(n_);
    const Channels apart = in_one_run * total_ * o_.abs() + a_.narrow_step * kAlignedTogether * misaligned_;
    return {apart + (in_one_run * size_).min(a_.narrow_step * n_ * numerator_.range), apart,
            in_one_run * in_one_run * numerator_.run_squares};
  }

  Term value_accumulator() const {
    const double underflow = 2 * n_ * a_.value_accumulator.absolute * row_.weights.heaviest *
                             std::max(1.0, std::abs(row_.head.value_scale));
    return {is_out_ * (value_accumulation(a_, n_) * numerator_.range + underflow)};
  }

  Term partials() const {
    const Channels share = is_out_ * compounded(a_.partials, a_.merges);
    return {share * size_, Channels::Zero(), share.square() * numerator_.run_squares};
  }

  // A stored state holds some of the passes. If those are runs of keys, there are two states for each store
  // that one value goes through.
  Term states() const {
    Channels held = 2 * numerator_.range;
    if (row_.head.interleaves_passes) {
      Channels pass = held = Channels::Zero();
      for (int64_t i = 0; i < count_; ++i) {
        pass += keys_[i].high * v(i);
        if (i + 1 == count_ || row_.logits.keys[i + 1].pass != row_.logits.keys[i].pass)
          held += std::exchange(pass, Channels::Zero()).abs();
      }
    }
    return {is_out_ * compounded(a_.states, a_.pass_stores) * held.min(size_)};
  }

  // Of the values and 0.
  const Channels& lowest() const { return lowest_; }
  const Channels& highest() const { return highest_; }

 private:
  Channels part(const Matrix& matrix, int64_t i) const {
    return matrix.block<1, kChannelsAtOnce>(i, column_).array();
  }
  Channels v(int64_t i) const { return part(values_.values, i); }
  double v(int64_t i, int64_t c) const { return values_.values(i, column_ + c); }
  Channels v_error(int64_t i) const { return row_.head.inexact ? part(values_.errors, i) : Channels::Zero(); }

  template <class TermOf>
  Channels by_value(TermOf term) const {
    return row_.value_bins.squares(count_, [&](int64_t i, int64_t c) { return v(i, c); }, term);
  }

  Channels flushed_values() const {
    Channels lost = Channels::Zero();
    const double below = a_.flush_below * std::abs(row_.head.value_scale);
    for (int64_t i = 0; below > 0 && i < count_; ++i)
      lost += keys_[i].high * (v(i).abs() - v_error(i) < below).select(v(i).abs() + v_error(i), 0.0);
    return lost;
  }

  // The weights of a bin may round all alike, each on its own, or alike up to some logit or position.
  Term weights_times(const Channels& centre) const {
    const auto term = [&](int64_t i) { return Channels(keys_[i].rounding * (v(i) - centre)); };
    Term sum{Channels::Zero()};
    for (const Bins* bins : {&row_.weights.fine, &row_.weights.fine_by_position}) {
      Channels squares = Channels::Zero();
      Channels last = Channels::Zero();
      for_bins(*bins, term, [&](const RunningSum& bin, const Channels& own) {
        last = bin.range();
        squares += own.max(bin.sum.square()).max(last.square() / 2);
      });
      sum.squares = sum.squares.max(squares);
      if (row_.weights.some_vanish) sum.systematic = sum.systematic.max(last);  // these all err downwards
    }
    if (a_.weights.biased) {  // so do all weights, by a share that varies with the logit
      for_bins(row_.weights.coarse, term,
               [&](const RunningSum& bin, const Channels& /*squares*/) { sum.systematic += bin.range(); });
    }
    return sum;
  }

  const SharedByChannels& row_;
  const Arithmetic& a_;
  const std::vector<Weight>& keys_;
  int64_t count_;
  double n_;
  const RowValues& values_;
  int64_t column_;
  Channels o_;
  Channels is_out_;  // 1 for a channel of `out`, and 0 for the LSE
  Runs numerator_;
  double total_ = 0;
  Channels size_;
  Channels logit_errors_ = Channels::Zero();
  Channels fixed_errors_ = Channels::Zero();
  Channels roundings_ = Channels::Zero();
  Channels value_errors_ = Channels::Zero();
  Channels misaligned_ = Channels::Zero();
  Channels lowest_ = Channels::Zero();
  Channels highest_ = Channels::Zero();
};

// An error in channel d of q moves the output by the covariance of k[d] and v under the row's weights.
Eigen::RowVectorXd query_effects(const SharedByChannels& row, const RowValues& values,
                                 const Eigen::RowVectorXd& o) {
  if (!row.a.query.rounds()) return Eigen::RowVectorXd::Zero(o.size());
  Matrix factors = values.values.rowwise() - o;
  for (int64_t i = 0; i < factors.rows(); ++i)
    factors.row(i) *= row.weights.keys[i].p * row.logits.keys[i].slope;
  const Matrix covariances = keys_times(row.head, row.logits, factors);
  return (covariances.array().abs().colwise() * row.logits.query_errors).colwise().sum();
}

// What the roundings after the weights multiply an error by.
double growth(const Arithmetic& a, double keys) {
  return (1 + a.kv.relative) * (1 + compounded(a.partials, a.merges)) *
         (1 + compounded(a.states, a.pass_stores)) * (1 + std::min(1.0, value_accumulation(a, keys)));
}

// Whatever its logits, a kernel's output is a mean of its values and 0, times a factor below this. An
// addition cannot err by more than it adds, and nor can a rounding by more than the weight.
double widening(const Arithmetic& a, double keys) {
  return (1 + a.weights.relative + std::min(1.0, keys * a.weights.absolute)) *
         (1 + std::min(1.0, 4 * a.gamma(keys))) * growth(a, keys);
}

// As many as fit in 32 MiB. An odd number of cache lines keeps the rows of a matrix from sharing cache sets.
int64_t channels_in_memory(int64_t keys) {
  return kChannelsAtOnce * (std::clamp<int64_t>((int64_t{1} << 22U) / (kChannelsAtOnce * keys), 0, 6) | 1);
}

}  // namespace

// A rounding error is uniform within +-g, so sub-Gaussian with variance g^2/3. Then a sum of independent
// ones passes lambda * sqrt(sum of g^2) with probability at most 2 exp(-3 lambda^2 / 2).
ErrorModel::ErrorModel(const Arithmetic& arithmetic, int64_t elements)
    : arithmetic_(arithmetic),
      lambda_(std::sqrt(2.0 / 3 *
                        std::log(2 * static_cast<double>(std::max<int64_t>(elements, 1)) / kFalseAlarms))) {}

RowBound ErrorModel::bound(const Head& head, int64_t row, const double* out, double lse,
                           std::span<const int64_t> channels) const {
  const Arithmetic& a = arithmetic_;
  const RowLogits logits = logits_with_errors(head, row, a);
  const int64_t count = std::ssize(logits.keys);
  const auto n = static_cast<double>(count);
  RowBound bound{.out = std::vector<ElementBound>(channels.size()), .keys = count};
  if (count == 0) return bound;
  if (count == 1 && logits.keys[0].key < 0) {  // the sink alone: out is exactly 0, and the LSE is its logit
    const double relative = a.weights.relative + a.gamma(n);
    bound.lse = logits.keys[0].delta() + relative / (1 - relative) + kScalarSteps * std::abs(lse);
    return bound;
  }

  const RowWeights weights(logits, lse, a);
  thread_local ValueBins value_bins;
  const SharedByChannels shared{head, a, logits, weights, value_bins};
  const double underflow = (static_cast<double>(a.merges) * a.partials.absolute +
                            static_cast<double>(a.pass_stores) * a.states.absolute + n * kTiniest) *
                           std::max(1.0, std::abs(head.value_scale));
  const double underflow_of_values =
      a.kv.absolute + 2 * n * a.value_accumulator.absolute * std::max(1.0, std::abs(head.value_scale));

  std::vector<int64_t> columns(channels.begin(), channels.end());
  columns.resize(round_up(std::ssize(columns) + 1, kChannelsAtOnce), kLseChannel);
  const int64_t at_a_time = channels_in_memory(count);
  for (int64_t first = 0; first < std::ssize(columns); first += at_a_time) {
    const auto some = std::span(columns).subspan(first, std::min(at_a_time, std::ssize(columns) - first));
    const RowValues values(head, logits, some);
    Eigen::RowVectorXd o(some.size()), is_out(some.size());
    for (int64_t c = 0; c < o.size(); ++c) {
      is_out[c] = some[c] == kLseChannel ? 0 : 1;
      o[c] = some[c] == kLseChannel ? 0 : out[some[c]];
    }
    const Eigen::RowVectorXd query = query_effects(shared, values, o);
    for (int64_t column = 0; column < o.size(); column += kChannelsAtOnce) {
      const auto part = [&](const Eigen::RowVectorXd& all) -> Channels {
        return all.segment<kChannelsAtOnce>(column);
      };
      const ChannelTerms terms(shared, values, column, part(o), part(is_out));
      TermSum sum(lambda_);
      sum.add(ErrorSource::logits, terms.logits(part(query)));
      sum.add(ErrorSource::weights, terms.weights());
      sum.add(ErrorSource::values, terms.values());
      sum.add(ErrorSource::additions, terms.additions());
      sum.add(ErrorSource::narrow_additions, terms.narrow_additions());
      sum.add(ErrorSource::value_accumulator, terms.value_accumulator());
      sum.add(ErrorSource::partials, terms.partials());
      sum.add(ErrorSource::states, terms.states());
      if (first + column == 0) bound.largest = sum.largest_in_first_channel();
      const Channels errors = sum.total() / weights.least_total;
      const Channels slack =
          (widening(a, n) - 1) * terms.highest().max(-terms.lowest()) + underflow + underflow_of_values;
      for (int64_t c = 0; c < kChannelsAtOnce; ++c) {
        // fmin passes over a NaN, which is what overflowing weights leave.
        if (some[column + c] == kLseChannel) {
          const double most = weights.largest_delta + (lse - logits.top) + std::log(2 * widening(a, n));
          bound.lse = std::fmin(errors[c], most) + kScalarSteps * std::abs(lse);
        } else {
          const double error = errors[c] * growth(a, n) + underflow;
          bound.out[first + column + c] = {std::fmin(error, o[column + c] - terms.lowest()[c] + slack[c]),
                                           std::fmin(error, terms.highest()[c] - o[column + c] + slack[c])};
        }
      }
    }
  }
  return bound;
}

// Drops terms of bound(), and replaces others by less: each weight by p, bins and runs by single keys, a
// range by |o|, and the least total by 1.
void ErrorModel::least(const SolvedRows& solved, int64_t r, const State& allowance, int64_t row) const {
  if (solved.lse[r] == -kInfinity) return;
  const Arithmetic& a = arithmetic_;
  const double n = solved.keys[r];
  const double partials = compounded(a.partials, a.merges);
  // Larger errors could reach the limits that the values set.
  const double logit_error = std::min(0.25, a.exp_error + kScalarSteps * std::abs(solved.top[r]));
  const double on_sizes = kAddition * unsigned_additions(std::sqrt(n));
  const double on_sums = std::min(0.5, kAddition * (2 * n - std::sqrt(n) / 2) + a.narrow_error(n));
  const double weight_norm = std::sqrt(solved.weight_squares[r]);

  const auto o = solved.out.row(r).array().abs();
  const auto size = solved.magnitudes.row(r).array();
  const Eigen::Array<double, 1, Eigen::Dynamic> norm = solved.squares.row(r).array().sqrt();
  const auto spread = size.min(lambda_ * norm);
  const auto away = (size - o).abs().min(lambda_ * (norm - o * weight_norm).abs());
  const double roundings = std::hypot(a.weights.relative, a.kv.relative, partials);
  Eigen::Map<Eigen::Array<double, 1, Eigen::Dynamic>>(allowance.out_row(row), o.size()) =
      ((roundings * spread).square() + (logit_error * away).square()).sqrt() + on_sums * o + on_sizes * size +
      compounded(a.states, a.pass_stores) * o;
  allowance.lse_row(row) =
      std::hypot(a.weights.relative * std::min(1.0, lambda_ * weight_norm), logit_error) +
      std::min(0.25, a.gamma(n)) / 2 + kScalarSteps * std::abs(solved.lse[r]);
}

}  // namespace attncheck::reference
