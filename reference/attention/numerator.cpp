#include "reference/attention/numerator.h"

#include <algorithm>
#include <array>
#include <numbers>
#include <utility>

#include "reference/attention/row_values.h"
#include "reference/attention/running_sums.h"
#include "reference/attention/short_accumulator.h"

namespace attncheck::reference {
namespace {

// The most products that a matrix instruction aligns to the largest among them.
constexpr double kAlignedTogether = 32;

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
    for (int64_t c = 0; c < kChannelsAtOnce; ++c) {
      const double size = std::fmin(std::fmin(likely[c], term.worst[c]), kInfinity);
      if (size <= largest_[c]) continue;
      largest_[c] = size;
      sources_[c] = source;
    }
  }

  Channels total() const { return linear_ + lambda_ * squares_.sqrt(); }
  ErrorSource largest(int64_t c) const { return sources_[c]; }

 private:
  double lambda_;
  Channels linear_ = Channels::Zero();
  Channels squares_ = Channels::Zero();
  Channels largest_ = Channels::Zero();
  std::array<ErrorSource, kChannelsAtOnce> sources_{};
};

// The terms of the numerator for kChannelsAtOnce columns of a row's values.
class ChannelTerms {
 public:
  ChannelTerms(const WeightedRow& row, const RowValues& values, int64_t column, const Channels& o,
               const Channels& is_out)
      : row_(row),
        a_(row.a),
        keys_(row.weights.keys),
        ranked_(row.weights.ranked),
        count_(std::ssize(keys_)),
        n_(static_cast<double>(count_)),
        values_(values),
        column_(column),
        o_(o),
        is_out_(is_out),
        numerator_(count_, [&](int64_t i) { return Channels(keys_[i].high * v(i)); }) {
    const double least_value = a_.least_normal * std::abs(row_.head.value_scale);
    Channels most_misaligned = Channels::Zero();
    for (int64_t i = 0; i < count_; ++i) {
      const Weight& w = keys_[i];
      const Channels error = v_error(i);
      const Channels size = v(i).abs() + error;
      const Channels away = (v(i) - o_).abs() + error;
      total_ += w.high;
      logit_errors_ += (w.high - w.p) * away;
      fixed_errors_ += w.fixed * away;
      // The denominator may or may not use the rounded weight.
      roundings_ += (w.rounding * size.max(away)).max(w.scaled_rounding * size * is_out_);
      value_errors_ += w.high * (error + a_.kv.relative * size * is_out_);
      const Channels excess =
          w.aligned * size.max(least_value * std::max(1.0, row_.logits.keys[i].value_unit)) - w.high * size;
      misaligned_ += kAlignedTogether * excess;
      most_misaligned = most_misaligned.max(excess);
      lowest_ = lowest_.min(v(i) - error);
      highest_ = highest_.max(v(i) + error);
    }
    size_ = numerator_.size + value_errors_;
    misaligned_ = misaligned_.min(n_ * most_misaligned);
    ranked_values_.reserve(count_);
    for (const int32_t i : row.weights.by_logit) ranked_values_.push_back(v(i));
  }

  // `query` is the first order of what the rounding of q can do.
  Term logits(const Channels& query) const {
    Term term{logit_errors_, fixed_errors_ + query};
    for_bins(
        row_.weights.bins.coarse,
        [&](int64_t i) { return Channels(ranked_[i].smooth * (ranked_values_[i] - o_)); },
        [&](const RunningSum& bin, const Channels& squares) {
          term.systematic += bin.range();
          term.squares += squares;
        });
    const Runs centred(count_, [&](int64_t i) { return Channels(keys_[i].high * (v(i) - o_)); });
    term.squares += std::pow(std::expm1(row_.logits.run_error), 2) * centred.run_squares;
    if (!row_.head.inexact && !a_.kv.rounds()) return term;

    // Keys round alike if they are copies of one token. Then their logits are close, or their values are.
    for_bins(
        row_.weights.bins.coarse,
        [&](int64_t i) { return Channels(ranked_[i].operand * (ranked_values_[i] - o_)); },
        [&](const RunningSum& bin, const Channels& /*squares*/) { term.squares += bin.range().square(); });
    term.squares += by_value([&](int64_t i, int64_t c) { return keys_[i].operand * (v(i, c) - o_[c]); });
    return term;
  }

  Term weights() const {
    const Term alone = weights_times(row_.weights.bins, &Weight::rounding, Channels::Zero());
    const Term both = weights_times(row_.weights.bins, &Weight::rounding, o_);
    Term term{roundings_, alone.systematic.max(both.systematic), alone.squares.max(both.squares)};
    if (!row_.weights.scaled) return term;
    // A product with a value's scale serves only the numerator.
    const Term scaled = weights_times(*row_.weights.scaled, &Weight::scaled_rounding, Channels::Zero());
    return {roundings_, term.systematic.max(is_out_ * scaled.systematic),
            term.squares.max(is_out_ * scaled.squares)};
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
    return {kAddition * (signed_sums.min((n_ + kExtraAdditions) * (size_ + denominator)) + misaligned_)};
  }

  Term narrow_additions() const {
    const double in_one_run = a_.narrow_error(n_);
    const Channels apart = narrow_error_of_total(a_, n_) * total_ * o_.abs() + a_.narrow_step * misaligned_;
    const Channels step = a_.narrow_step * numerator_.range;  // what one cut can lose
    const Channels worst = apart + (in_one_run * size_).min(n_ * step);
    if (a_.narrow_block == 1) return {worst, apart, in_one_run * in_one_run * numerator_.run_squares};
    if (a_.narrow_span > 0)
      return {is_out_ * worst, is_out_ * apart, is_out_ * in_one_run * in_one_run * numerator_.run_squares};

    // The sum is cut once in a block. Each product is cut too, toward zero, so its error lies within half a
    // step of a systematic part.
    const AccumulatorErrors cuts = addition_errors(weighted_values(), step, value_bins());
    const auto blocks = static_cast<double>(ceil_div(row_.logits.extent, a_.narrow_block) + 1);
    const double whole_blocks = n_ / static_cast<double>(a_.narrow_block);
    const Channels of_sums =
        a_.narrow_step * (whole_blocks * mean_partial_sum() + size_).min(whole_blocks * numerator_.range) +
        (blocks - whole_blocks) * step;
    return {is_out_ * worst, is_out_ * (apart + of_sums + cuts.systematic), is_out_ * cuts.squares / 4};
  }

  Term value_accumulator() const {
    if (!a_.value_accumulator.rounds()) return {Channels::Zero()};
    const double underflow = 2 * n_ * a_.value_accumulator.absolute * row_.weights.heaviest *
                             std::max(1.0, std::abs(row_.head.value_scale));
    const double unit = a_.value_accumulator.relative;
    const AccumulatorErrors likely =
        addition_errors(weighted_values(), unit * numerator_.range, value_bins());
    const Channels rescalings = lost_in_rescalings(row_.logits.keys, unit) * numerator_.range;
    return {is_out_ * (value_accumulation(a_, n_) * numerator_.range + underflow),
            is_out_ * (likely.systematic + rescalings + underflow), is_out_ * likely.squares};
  }

  // The errors so far are part of what a 16-bit accumulator rounds, which can at most double them.
  Channels growth_in(const Term& accumulator) const {
    const Channels error =
        accumulator.worst.min(accumulator.systematic + row_.lambda * accumulator.squares.sqrt());
    return 1 + (error < numerator_.range).select(error / numerator_.range, (error > 0).cast<double>());
  }

  Term partials() const {
    const Channels share = is_out_ * compounded(a_.partials, a_.merges);
    return {share * size_, Channels::Zero(), share.square() * numerator_.run_squares};
  }

  // A stored state holds some of the passes. If those are runs of keys, there are two states for each store
  // that one value goes through.
  Term states() const {
    if (!row_.head.interleaves_passes)
      return {is_out_ * compounded(a_.states, a_.pass_stores) * (2 * numerator_.range).min(size_)};
    Channels pass = Channels::Zero();
    Channels passes = Channels::Zero();
    for (int64_t i = 0; i < count_; ++i) {
      pass += keys_[i].high * v(i);
      if (i + 1 == count_ || row_.logits.keys[i + 1].pass != row_.logits.keys[i].pass)
        passes += std::exchange(pass, Channels::Zero()).abs();
    }
    // A rank's output is stored twice. A sum of some ranks exceeds neither the positive nor the negative
    // ones.
    const int64_t own_stores = std::min<int64_t>(2, a_.pass_stores);
    const Channels own = compounded(a_.states, own_stores) * passes;
    const Channels partial = (passes + numerator_.sum.abs()) / 2 + own;
    return {is_out_ * (own + compounded(a_.states, a_.pass_stores - own_stores) * partial)};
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

  static ValueBins& value_bins() {
    thread_local ValueBins bins;
    return bins;
  }

  template <class TermOf>
  Channels by_value(TermOf term) const {
    return value_bins().squares(count_, [&](int64_t i, int64_t c) { return v(i, c); }, term);
  }

  std::vector<Channels> weighted_values() const {
    std::vector<Channels> terms;
    terms.reserve(count_);
    for (int64_t i = 0; i < count_; ++i) terms.emplace_back(keys_[i].high * v(i));
    return terms;
  }

  // The mean, over the keys, of the largest sum of a run that ends there. A kernel goes in one direction.
  Channels mean_partial_sum() const {
    Channels most = Channels::Zero();
    for (const bool backwards : {false, true}) {
      RunningSum running;
      Channels total = Channels::Zero();
      for (int64_t step = 0; step < count_; ++step) {
        const int64_t i = backwards ? count_ - 1 - step : step;
        running.add(keys_[i].high * v(i));
        total += (running.sum - running.lowest).max(running.highest - running.sum);
      }
      most = most.max(total);
    }
    return most / n_;
  }

  Channels flushed_values() const {
    Channels lost = Channels::Zero();
    const double below = a_.flush_below * std::abs(row_.head.value_scale);
    for (int64_t i = 0; below > 0 && i < count_; ++i)
      lost += keys_[i].high * (v(i).abs() - v_error(i) < below).select(v(i).abs() + v_error(i), 0.0);
    return lost;
  }

  // The weights of a bin may round all alike, each on its own, or alike up to some logit or position.
  Term weights_times(const RoundingBins& alike, double Weight::* rounding, const Channels& centre) const {
    const auto term = [&](int64_t i) {
      return Channels(ranked_[i].*rounding * (ranked_values_[i] - centre));
    };
    Term sum{Channels::Zero()};
    for (const Bins* bins : {&alike.fine, &alike.fine_by_position}) {
      Channels squares = Channels::Zero();
      Channels last = Channels::Zero();
      for_bins(*bins, term, [&](const RunningSum& bin, const Channels& own) {
        last = bin.range();
        squares += own.max(bin.sum.square()).max(last.square() / 2);
      });
      sum.squares = sum.squares.max(squares);
      if (alike.some_vanish) sum.systematic = sum.systematic.max(last);  // these all err downwards
    }
    if (a_.weights.biased) {  // so do all weights, by a share that varies with the logit
      for_bins(alike.coarse, term,
               [&](const RunningSum& bin, const Channels& /*squares*/) { sum.systematic += bin.range(); });
    }
    return sum;
  }

  const WeightedRow& row_;
  const Arithmetic& a_;
  const std::vector<Weight>& keys_;
  const std::vector<Weight>& ranked_;
  int64_t count_;
  double n_;
  const RowValues& values_;
  int64_t column_;
  Channels o_;
  Channels is_out_;  // 1 for a channel of `out`, and 0 for the LSE
  Runs numerator_;
  std::vector<Channels> ranked_values_;
  double total_ = 0;
  Channels size_;
  Channels logit_errors_ = Channels::Zero();
  Channels fixed_errors_ = Channels::Zero();
  Channels roundings_ = Channels::Zero();
  Channels value_errors_ = Channels::Zero();
  Channels misaligned_ = Channels::Zero();  // what subnormal operands add to the sizes of partial sums
  Channels lowest_ = Channels::Zero();
  Channels highest_ = Channels::Zero();
};

// An error in channel d of q moves the output by the covariance of k[d] and v under the row's weights.
Eigen::RowVectorXd query_effects(const WeightedRow& row, const RowValues& values,
                                 const Eigen::RowVectorXd& o) {
  if (!row.a.query.rounds()) return Eigen::RowVectorXd::Zero(o.size());
  Matrix factors = values.values.rowwise() - o;
  for (int64_t i = 0; i < factors.rows(); ++i)
    factors.row(i) *= row.weights.keys[i].p * row.logits.keys[i].slope;
  const Matrix covariances = keys_times(row.head, row.logits, factors);
  return (covariances.array().abs().colwise() * row.logits.query_errors).colwise().sum();
}

// As many as fit in 32 MiB. An odd number of cache lines keeps the rows of a matrix from sharing cache sets.
int64_t channels_in_memory(int64_t keys) {
  return kChannelsAtOnce * (std::clamp<int64_t>((int64_t{1} << 22U) / (kChannelsAtOnce * keys), 0, 6) | 1);
}

}  // namespace

std::vector<ChannelError> numerator_errors(const WeightedRow& row, std::span<const int64_t> channels) {
  std::vector<int64_t> columns(channels.begin(), channels.end());
  columns.resize(round_up(std::ssize(columns) + 1, kChannelsAtOnce), kLseChannel);
  const int64_t at_a_time = channels_in_memory(std::ssize(row.logits.keys));
  std::vector<ChannelError> errors;
  for (int64_t first = 0; first < std::ssize(columns); first += at_a_time) {
    const auto some = std::span(columns).subspan(first, std::min(at_a_time, std::ssize(columns) - first));
    const RowValues values(row.head, row.logits, some);
    Eigen::RowVectorXd o(some.size()), is_out(some.size());
    for (int64_t c = 0; c < o.size(); ++c) {
      is_out[c] = some[c] == kLseChannel ? 0 : 1;
      o[c] = some[c] == kLseChannel ? 0 : row.out[some[c]];
    }
    const Eigen::RowVectorXd query = query_effects(row, values, o);
    for (int64_t column = 0; column < o.size(); column += kChannelsAtOnce) {
      const auto part = [&](const Eigen::RowVectorXd& all) -> Channels {
        return all.segment<kChannelsAtOnce>(column);
      };
      const ChannelTerms terms(row, values, column, part(o), part(is_out));
      TermSum sum(row.lambda);
      sum.add(ErrorSource::logits, terms.logits(part(query)));
      sum.add(ErrorSource::weights, terms.weights());
      sum.add(ErrorSource::values, terms.values());
      sum.add(ErrorSource::additions, terms.additions());
      sum.add(ErrorSource::narrow_additions, terms.narrow_additions());
      const Term accumulator = terms.value_accumulator();
      sum.add(ErrorSource::value_accumulator, accumulator);
      sum.add(ErrorSource::partials, terms.partials());
      sum.add(ErrorSource::states, terms.states());
      const Channels total = sum.total() * terms.growth_in(accumulator);
      for (int64_t c = 0; c < kChannelsAtOnce; ++c)
        errors.push_back({total[c], sum.largest(c), terms.lowest()[c], terms.highest()[c]});
    }
  }
  errors.resize(channels.size() + 1);
  return errors;
}

}  // namespace attncheck::reference
