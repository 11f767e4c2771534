#include "harness/diagnose/reproduction.h"

#include <numeric>

namespace attncheck {
namespace {

// Shares of the squared error. An unrelated model of the same size leaves twice the whole.
constexpr double kLeftOfAll = 0.25;
constexpr double kLeftOfWorst = 0.5;

// Landing in the right interval shows little: an unrelated model does so often. So no match counts as closer
// than this share of a unit in the last place.
constexpr double kResolution = 1.0 / 16;
constexpr double kMostBitsEach = 8;  // for one independent number

double distance(const ObservedRow& row, size_t c, double model) {
  const double actual = row.actual[c];
  const double beyond = std::abs(actual - model) - row.stored.unit_at(actual) / 2 - row.noise;
  return beyond < 0 ? 0 : beyond;
}

// Many bugs multiply a row by a factor, as does a rounding toward zero on average.
Numbers nearest_multiple(const ObservedRow& row, const Numbers& model) {
  const double squares = std::inner_product(model.begin(), model.end(), model.begin(), 0.0);
  if (model.size() == 1 || squares == 0) return model;
  const double factor = std::inner_product(model.begin(), model.end(), row.actual.begin(), 0.0) / squares;
  Numbers scaled = model;
  for (double& number : scaled) number *= factor;
  return row.misfit(scaled) < row.misfit(model) ? scaled : model;
}

}  // namespace

double ObservedRow::misfit(std::span<const double> model) const {
  double squares = 0;
  for (size_t c = 0; c < actual.size(); ++c) {
    const double away = distance(*this, c, model[c]);
    squares += away * away;
  }
  return squares;
}

double ObservedRow::relative_misfit(std::span<const double> model) const {
  const double relative = misfit(model) / (size * size);
  return std::isnan(relative) ? kInfinity : relative;
}

bool explains(std::span<const ObservedRow> rows, const ModelledRows& with, const ModelledRows& without) {
  double left = 0;
  double whole = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    left += rows[i].relative_misfit(with[i]);
    whole += rows[i].relative_misfit(without[i]);
    if (i == 0 && left > kLeftOfWorst * whole) return false;
  }
  return std::isfinite(whole) && left < kLeftOfAll * whole;
}

double bits_gained(const ObservedRow& row, const Numbers& with, const Numbers& without, double freedom) {
  const Numbers rival = nearest_multiple(row, without);
  double floor = 0;
  double off = 0;  // elements that either model gets wrong
  double squares = 0;
  double fourths = 0;
  for (size_t c = 0; c < with.size(); ++c) {
    const double away = std::max(distance(row, c, with[c]), distance(row, c, rival[c])) / row.size;
    if (!(away > 0)) continue;
    ++off;
    floor += std::pow(kResolution * row.stored.unit_at(row.actual[c]) + row.noise, 2);
    squares += away * away;
    fourths += std::pow(away, 4);
  }
  if (!(fourths > 0)) return 0;
  const double carriers = squares * squares / fourths;  // how many elements hold the error, in effect
  floor *= std::min(1.0, freedom / off);  // many elements fix a few numbers more finely than one does
  const double each = std::log2((row.misfit(rival) + floor) / (row.misfit(with) + floor)) / 2;
  return std::min(carriers, freedom) * std::clamp(each, -kMostBitsEach, kMostBitsEach);
}

}  // namespace attncheck
