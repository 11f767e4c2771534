// Hypotheses about which keys enter a softmax, how often, and from where.
#include <algorithm>
#include <numbers>
#include <numeric>
#include <set>

#include "core/error.h"
#include "harness/ops/attention/hypotheses/softmax_rows.h"

namespace attncheck {
namespace {

// A search of a row takes about this many multiply-adds at most.
constexpr int64_t kMostWork = 30'000'000;

// A row's weights, relative to the largest, and their running sums from either end. What lies outside a run
// of keys then needs no subtraction, which would cancel if the run held nearly all the weight.
class Weights {
 public:
  explicit Weights(RowNumbers numbers)
      : n_(std::move(numbers)),
        top_(std::max(n_.top(), n_.sink)),
        before_((n_.keys() + 1) * (n_.width + 1)),
        after_(before_) {
    for (int64_t j = 0; j < n_.keys(); ++j) weights_.push_back(std::exp(n_.logit(j) - top_));
    for (int64_t j = 0, back = n_.keys() - 1; back >= 0; ++j, --back) {
      for (int64_t c = 0; c <= n_.width; ++c) {
        before_[at(j + 1, c)] = before_[at(j, c)] + weights_[j] * value(j, c);
        after_[at(back, c)] = after_[at(back + 1, c)] + weights_[back] * value(back, c);
      }
    }
  }

  const RowNumbers& numbers() const { return n_; }
  double weight(int64_t j) const { return weights_[j]; }

  // The squared distance from the kernel's row, if keys [begin, end) count that many times.
  double misfit_of_run(int64_t begin, int64_t end, double times) const {
    return misfit([&](int64_t c) {
      return before_[at(begin, c)] + after_[at(end, c)] +
             times * (before_[at(end, c)] - before_[at(begin, c)]);
    });
  }

  // Or if key a takes b's value, and b perhaps a's.
  double misfit_of_move(int64_t a, int64_t b, bool swapped) const {
    const double moved = weights_[a] - (swapped ? weights_[b] : 0);
    return misfit([&](int64_t c) { return after_[at(0, c)] + moved * (value(b, c) - value(a, c)); });
  }

 private:
  // Channel `width` is 1, and so sums the weights.
  double value(int64_t j, int64_t c) const { return c < n_.width ? n_.values[j * n_.width + c] : 1; }
  int64_t at(int64_t j, int64_t c) const { return j * (n_.width + 1) + c; }

  template <class Sum>
  double misfit(const Sum& sum) const {
    const double total = sum(n_.width) + std::exp(n_.sink - top_);
    const double factor = total > 0 ? 1 / total : 0;
    double squares = std::isfinite(n_.lse) ? std::pow(top_ + std::log(total) - n_.lse, 2) : 0;
    for (int64_t c = 0; c < n_.width; ++c) {
      const double error = sum(c) * factor - n_.out[c];
      squares += error * error;
    }
    return squares;
  }

  RowNumbers n_;
  double top_;
  std::vector<double> weights_;
  std::vector<double> before_;
  std::vector<double> after_;
};

std::set<int64_t> tile_sizes(int64_t page_size) {
  std::set<int64_t> sizes{4, 8, 16, 32, 64, 128, 256, 512, page_size};
  sizes.erase(1);
  return sizes;
}

std::optional<Weights> weights_of(const SoftmaxRows& rows, const Row& row) {
  if (row.verdict.kind == FailureKind::unwritten || row.keys() * row.head->head_dim_v > kMostWork / 4)
    return std::nullopt;
  RowNumbers numbers = rows.numbers(row, /*with_values=*/true);
  if (numbers.top() == -kInfinity) return std::nullopt;
  return Weights(std::move(numbers));
}

// The run of keys that, counted `times`, gives the kernel's row: one key, a head, a tail or a tile, and in a
// short row any run. Of equally good ones the shortest is taken.
std::optional<Alteration> best_run(const SoftmaxRows& rows, const Row& row, int64_t page_size, double times) {
  const std::optional<Weights> weights = weights_of(rows, row);
  if (!weights) return std::nullopt;
  const RowNumbers& n = weights->numbers();
  double least = kInfinity;
  KeyRange best{0, 0};
  const auto attempt = [&](int64_t begin, int64_t end) {
    const bool is_all = begin == 0 && end == n.keys();  // zeros have likelier causes
    const double misfit = is_all && n.keys() > 1 ? kInfinity : weights->misfit_of_run(begin, end, times);
    if (!(misfit < 0.9 * least)) return;
    least = misfit;
    best = {n.first + begin, n.first + end};
  };
  for (int64_t j = 0; j < n.keys(); ++j) attempt(j, j + 1);
  for (const int64_t tile : tile_sizes(page_size)) {
    for (int64_t j = n.first / tile * tile - n.first; j < n.keys(); j += tile)
      attempt(std::max<int64_t>(j, 0), std::min(j + tile, n.keys()));
  }
  const bool is_short = n.keys() * n.keys() * n.width < kMostWork / 8;
  for (int64_t length = 2; length < n.keys(); ++length) {
    for (int64_t j = 0; j + length <= n.keys(); j += is_short ? 1 : n.keys() - length) attempt(j, j + length);
  }
  const std::string keys = best.end - best.begin == 1
                               ? fmt::format("key {}", best.begin)
                               : fmt::format("keys {} to {}", best.begin, best.end - 1);
  return Alteration{
      .shift = [=](int64_t j) { return j >= best.begin && j < best.end ? std::log(times) : 0; },
      .particulars = fmt::format("{} matches {} {} of its {}", rows.name_of(row),
                                 times == 0 ? "without" : "a second count of", keys, row.keys())};
}

// Likewise the key that takes another's value. In a long row only the heaviest are tried.
std::optional<Alteration> best_move(const SoftmaxRows& rows, const Row& row) {
  const std::optional<Weights> weights = weights_of(rows, row);
  if (!weights || row.verdict.kind != FailureKind::wrong) return std::nullopt;
  const RowNumbers& n = weights->numbers();
  std::vector<int64_t> seen;
  for (int64_t j = 0; j < n.keys(); ++j) {
    if (n.sees(j)) seen.push_back(j);
  }
  std::ranges::stable_sort(seen,
                           [&](int64_t a, int64_t b) { return weights->weight(a) > weights->weight(b); });
  const int64_t tried = std::min(std::ssize(seen), kMostWork / (2 * n.keys() * n.width));
  std::tuple<double, bool, int64_t, int64_t> best{kInfinity, false, 0, 0};
  for (const int64_t a : std::span(seen).first(tried)) {
    for (const int64_t b : seen) {
      for (const bool swapped : {false, true})
        best = std::min(best, {weights->misfit_of_move(a, b, swapped), swapped, n.first + a, n.first + b});
    }
  }
  const bool swapped = std::get<1>(best);
  const int64_t a = std::get<2>(best);
  const int64_t b = std::get<3>(best);
  return Alteration{.value_from = [=](int64_t j) { return j == a              ? b
                                                          : j == b && swapped ? a
                                                                              : j; },
                    .particulars = fmt::format("{} matches key {} with the value of key {}{}",
                                               rows.name_of(row), a, b, swapped ? ", and the reverse" : "")};
}

void dropped_and_repeated(const SoftmaxRows& rows, int64_t page_size) {
  const auto drops = [&](const std::string& claim,
                         const std::function<bool(const Row&, int64_t)>& is_dropped) {
    rows.consider({cause::kKeysDropped, claim, "", Evidence::partial}, [&](const Row& row) {
      return std::optional(
          Alteration{.shift = [&](int64_t j) { return is_dropped(row, j) ? -kInfinity : 0; }});
    });
  };
  drops("the last key is left out", [](const Row& row, int64_t j) { return j == row.keys() - 1; });
  drops("the first key is left out", [](const Row& /*row*/, int64_t j) { return j == 0; });
  std::vector<std::pair<std::string, int64_t>> tiles;
  if (page_size > 1) tiles.emplace_back("page", page_size);
  for (const int64_t size : tile_sizes(1)) tiles.emplace_back(fmt::format("tile of {}", size), size);
  for (const auto& [name, size] : tiles) {
    const int64_t tile = size;
    drops(fmt::format("the last, partial {} is left out", name),
          [&](const Row& row, int64_t j) { return j >= row.keys() / tile * tile; });
    drops(fmt::format("the last key of each {} is left out", name),
          [&](const Row& /*row*/, int64_t j) { return j % tile == tile - 1; });
    for (const double logit : std::set{0.0, -rows.wrong()[0].head->softcap}) {
      rows.consider({cause::kExtraKeys, fmt::format("the padding of the last {} joins the softmax", name),
                     logit == 0 ? "the output matches keys of zeros there"
                                : "the output matches keys that are masked before the softcap there"},
                    [&](const Row& row) {
                      const auto padding = static_cast<double>(round_up(row.keys(), tile) - row.keys());
                      return std::optional(Alteration{.zero_keys = padding * std::exp(logit)});
                    });
    }
  }
  rows.consider({cause::kKeysDropped, "keys are left out", "", Evidence::fitted},
                [&](const Row& row) { return best_run(rows, row, page_size, 0); });
  rows.consider({cause::kKeysRepeated, "keys count twice", "", Evidence::fitted},
                [&](const Row& row) { return best_run(rows, row, page_size, 2); });
}

// The page is looked up once for a stretch of keys, and goes stale within it.
void stale_pages(const SoftmaxRows& rows, int64_t page_size) {
  for (const int64_t stretch : tile_sizes(2 * page_size)) {
    if (stretch <= page_size) continue;
    for (const int64_t fresh : std::set{page_size, stretch / 2}) {
      if (fresh % page_size != 0) continue;
      const std::function<int64_t(int64_t)> from = [=](int64_t j) {
        return j - j % stretch + j % stretch % fresh;
      };
      const std::string particulars =
          fmt::format("of each {} keys, the first {} are read again", stretch, fresh);
      rows.consider({cause::kWrongKeys, "V is read from a stale page", particulars},
                    Alteration{.value_from = from});
      rows.consider({cause::kWrongKeys, "K is read from a stale page", particulars},
                    Alteration{.key_from = from});
      rows.consider({cause::kWrongKeys, "K and V are read from a stale page", particulars},
                    Alteration{.key_from = from, .value_from = from});
    }
  }
}

}  // namespace

void key_hypotheses(const SoftmaxRows& rows, int64_t page_size) {
  dropped_and_repeated(rows, page_size);
  if (rows.tester().c().op == "merge_states") return;  // a state has no page
  stale_pages(rows, page_size);
  rows.consider({cause::kWrongKeys, "a value is read from another key's row", "", Evidence::fitted},
                [&](const Row& row) { return best_move(rows, row); });
}

}  // namespace attncheck
