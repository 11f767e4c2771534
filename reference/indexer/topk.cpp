#include "reference/indexer/topk.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/parallel.h"

namespace attncheck::reference {
namespace {

using Places = std::vector<int64_t>;

Places first_places(int64_t count) {
  Places places(count);
  std::iota(places.begin(), places.end(), 0);
  return places;
}

// Ascending places that hold the k largest scores and all their equals. A sample suggests a score that
// somewhat more than k reach; if fewer do, every place is a candidate.
Places candidates(std::span<const double> scores, int64_t k) {
  constexpr int64_t kStride = 31;
  std::vector<double> sample;
  for (size_t j = 0; j < scores.size(); j += kStride) sample.push_back(scores[j]);
  if (const int64_t rank = k * 5 / 4 / kStride + 16; rank < std::ssize(sample)) {
    const double least = nth_largest(std::move(sample), rank);
    Places places;
    for (int64_t j = 0; j < std::ssize(scores); ++j) {
      if (scores[j] >= least) places.push_back(j);
    }
    if (std::ssize(places) >= k) return places;
  }
  return first_places(std::ssize(scores));
}

}  // namespace

double nth_largest(std::vector<double> values, int64_t n) {
  std::nth_element(values.begin(), values.begin() + (n - 1), values.end(), std::greater<>());
  return values[n - 1];
}

Places top_places(std::span<const double> scores, int64_t k) {
  if (k == 0 || k >= std::ssize(scores)) return first_places(std::min(k, std::ssize(scores)));
  const Places places = candidates(scores, k);
  std::vector<double> values;
  for (const int64_t j : places) values.push_back(scores[j]);
  const double cut = nth_largest(values, k);
  int64_t equals = k - std::ranges::count_if(values, [&](double score) { return score > cut; });
  Places chosen;
  for (const int64_t j : places) {
    if (scores[j] > cut || (scores[j] == cut && equals-- > 0)) chosen.push_back(j);
  }
  return chosen;
}

Places index_names(const TopkArgs& args, int64_t row) {
  const TokenNames name_of_token(args, row);
  Places names = first_places(args.lengths.integer(row));
  for (int64_t& j : names) j = name_of_token(j * args.expand);
  return names;
}

Places listed_tokens(const TopkArgs& args, int64_t row, std::span<const int64_t> places) {
  const TokenNames name_of_token(args, row);
  Places names;
  const auto list = [&](TokenRange range) {
    for (int64_t token = range.begin; token < range.end; ++token) names.push_back(name_of_token(token));
  };
  for (const int64_t j : places) list({j * args.expand, (j + 1) * args.expand});
  list(args.open_group(row));
  return names;
}

Tensor topk(const TopkArgs& args) {
  Tensor indices = Tensor::full(DType::i32, {args.tokens(), args.width()}, -1);
  parallel_for(args.tokens(), [&](int64_t row) {
    const Places names = listed_tokens(args, row, top_places(args.window(row), args.k));
    std::ranges::copy(names, reinterpret_cast<int32_t*>(indices.at(row)));
  });
  return indices;
}

}  // namespace attncheck::reference
