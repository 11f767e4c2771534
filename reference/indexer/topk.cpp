#include "reference/indexer/topk.h"

#include <algorithm>
#include <numeric>

namespace attncheck::reference {

std::vector<int64_t> top_places(std::span<const double> scores, int64_t k) {
  std::vector<int64_t> places(scores.size());
  std::iota(places.begin(), places.end(), 0);
  if (k >= std::ssize(places)) return places;
  std::nth_element(places.begin(), places.begin() + k, places.end(), [&](int64_t i, int64_t j) {
    return scores[i] != scores[j] ? scores[i] > scores[j] : i < j;
  });
  places.resize(k);
  std::sort(places.begin(), places.end());
  return places;
}

std::vector<int64_t> index_names(const TopkArgs& args, int64_t row) {
  std::vector<int64_t> names(args.lengths.integer(row));
  std::iota(names.begin(), names.end(), args.offsets ? args.offsets->integer(row) : 0);
  if (args.page_table) {
    const int64_t request = args.request_of(row);
    for (int64_t& j : names) j = args.page_table->integer(request, j);
  }
  return names;
}

Tensor topk(const TopkArgs& args) {
  Tensor indices = Tensor::full(DType::i32, {args.tokens(), args.k}, -1);
  for (int64_t row = 0; row < args.tokens(); ++row) {
    const std::vector<int64_t> names = index_names(args, row);
    int64_t column = 0;
    for (const int64_t j : top_places(args.window(row), args.k))
      indices.write(indices.at(row, column++), static_cast<double>(names[j]));
  }
  return indices;
}

}  // namespace attncheck::reference
