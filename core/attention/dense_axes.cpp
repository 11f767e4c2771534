#include "core/attention/dense_axes.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "core/text.h"

namespace attncheck {

DenseAxes::DenseAxes(const std::string& text, int64_t queries) : queries_(std::max<int64_t>(queries, 1)) {
  bool valid = true;
  for (size_t begin = 0; valid && begin <= text.size();) {
    const size_t end = std::min(text.find(',', begin), text.size());
    std::string_view part = std::string_view(text).substr(begin, end - begin);
    begin = end + 1;
    Entry entry;
    if (!part.empty() && std::string_view("bhi").find(part[0]) != std::string_view::npos) {
      entry.letter = part[0];
      valid = std::ranges::count(entries_, entry.letter, &Entry::letter) == 0 &&
              (part.size() == 1 || part[1] == '+');
      part = part.size() == 1 ? "0" : part.substr(2);
    }
    uint32_t first = 0;
    const auto [last, error] = std::from_chars(part.begin(), part.end(), first);
    valid = valid && error == std::errc() && last == part.end();
    entry.first = first;
    entries_.push_back(entry);
  }
  if (!valid || std::ranges::count(entries_, 'i', &Entry::letter) == 0) {
    reject(
        R"(parameter 'axes' is "{}", but must list the axes of a dense output, as "b,h,i" or "1,b+4,i,h" do)",
        printable(text));
  }
}

int64_t DenseAxes::first_head() const {
  const auto heads = std::ranges::find(entries_, 'h', &Entry::letter);
  return heads == entries_.end() ? 0 : heads->first;
}

Shape DenseAxes::index_in(const std::vector<Entry>& entries, int64_t token, int64_t head) const {
  if (!is_dense()) return {token, head};
  Shape index;
  for (const auto [letter, first] : entries) {
    index.push_back(first + (letter == 'b'   ? token / queries_
                             : letter == 'i' ? token % queries_
                             : letter == 'h' ? head
                                             : 0));
  }
  return index;
}

Shape DenseAxes::out_index(int64_t token, int64_t head) const { return index_in(entries_, token, head); }

Shape DenseAxes::lse_index(int64_t token, int64_t head) const {
  std::vector<Entry> entries = entries_;
  std::ranges::stable_partition(entries, [](const Entry& entry) { return entry.letter != 'i'; });
  return index_in(entries, token, head);
}

std::string DenseAxes::slice_name(const std::vector<int64_t>& rows, int64_t heads) const {
  Shape least = out_index(rows.at(0) / heads, rows.at(0) % heads);
  Shape most = least;
  for (const int64_t row : rows) {
    const Shape index = out_index(row / heads, row % heads);
    for (size_t axis = 0; axis < index.size(); ++axis) {
      least[axis] = std::min(least[axis], index[axis]);
      most[axis] = std::max(most[axis], index[axis]);
    }
  }
  Names parts;
  for (size_t axis = 0; axis < least.size(); ++axis) {
    parts.push_back(least[axis] == most[axis] ? std::to_string(least[axis])
                                              : fmt::format("{}:{}", least[axis], most[axis] + 1));
  }
  return fmt::format("out[{}]", join(parts, ","));
}

}  // namespace attncheck
