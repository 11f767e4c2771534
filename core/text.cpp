#include "core/text.h"

#include <algorithm>
#include <cctype>
#include <numeric>

#include "core/error.h"
#include "core/spellings.h"

namespace attncheck {
namespace {

size_t edit_distance(std::string_view typed, std::string_view known) {
  std::vector<size_t> row(known.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : typed) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < known.size(); ++j) {
      const bool same = std::tolower(static_cast<unsigned char>(letter)) == std::tolower(known[j]);
      const size_t best = std::min({diagonal + (same ? 0 : 1), row[j] + 1, row[j + 1] + 1});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

// The length of the printable UTF-8 character that starts `text`, or 0.
size_t printable_prefix(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (text.size() < length) return 0;
  uint32_t point = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0U) != 0x80) return 0;
    point = point << 6U | (next & 0x3fU);
  }
  const uint32_t least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool reserved = (point >= 0xd800 && point < 0xe000) || point == 0xfffe || point == 0xffff;
  return point >= least && point <= 0x10ffff && !reserved ? length : 0;
}

}  // namespace

bool contains(const Names& names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

std::string join(const Names& parts, std::string_view separator) {
  std::string joined;
  for (size_t i = 0; i < parts.size(); ++i) joined.append(i == 0 ? "" : separator).append(parts[i]);
  return joined;
}

std::string count_of(int64_t count, std::string_view one, std::string_view many) {
  if (count == 1) return fmt::format("1 {}", one);
  return many.empty() ? fmt::format("{} {}s", count, one) : fmt::format("{} {}", count, many);
}

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const size_t length = printable_prefix(text);
    if (length == 0) safe += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    safe += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return safe;
}

void expect_known(std::string_view what, std::string_view name, const Names& known) {
  if (contains(known, name)) return;
  name = name.substr(0, 80);
  if (known.empty()) reject("unknown {} '{}'; there are none", what, name);
  if (const auto synonym = synonym_among(name, known)) {
    reject("unknown {} '{}'; did you mean '{}'?{}{}", what, name, synonym->ours,
           synonym->difference.empty() ? "" : " ", synonym->difference);
  }
  const auto distance = [name](const std::string& candidate) {
    const bool overlap =
        std::min(name.size(), candidate.size()) >= 4 &&
        (name.find(candidate) != std::string::npos || candidate.find(name) != std::string::npos);
    return std::min<size_t>(edit_distance(name, candidate), overlap ? 2 : SIZE_MAX);
  };
  const std::string& nearest = *std::min_element(
      known.begin(), known.end(), [&](const auto& a, const auto& b) { return distance(a) < distance(b); });
  if (distance(nearest) <= (name.size() + 1) / 2)
    reject("unknown {} '{}'; did you mean '{}'?", what, name, nearest);
  reject("unknown {} '{}'; expected one of {}", what, name, join(known));
}

}  // namespace attncheck
