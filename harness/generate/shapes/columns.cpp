#include "harness/generate/shapes/columns.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

#include "core/error.h"
#include "core/limits.h"

namespace attncheck {
namespace {

constexpr std::string_view kListSeparators = ", ;|\t\r\n";

std::vector<std::string_view> pieces_of(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  for (size_t start = 0; (start = text.find_first_not_of(separators, start)) != std::string_view::npos;) {
    pieces.push_back(text.substr(start, text.find_first_of(separators, start) - start));
    start += pieces.back().size();
  }
  return pieces;
}

// Names are as letters_of gives them, in the singular, and with "len" for "length".
std::map<std::string, ColumnRole, std::less<>> known_columns() {
  using enum ColumnRole;
  const std::pair<ColumnRole, std::string_view> rows[] = {
      {queries,
       "q lq sq query querie qlen lenq querylen qolen seqlenq qseqlen seqq queryseqlen numquerie nquerie "
       "qtoken "
       "querytoken numquerytoken newtoken numnewtoken scheduledtoken numscheduledtoken extendlen "
       "extendseqlen"},
      {query_offsets, "cuseqlensq cuseqlenq cuquerylen querystartloc qoindptr qindptr"},
      {keys,
       "k kv lk lkv sk skv key klen lenk lenkv keylen kvlen seqlen sequencelen seqlenk seqlensk seqlenkv "
       "seqlenskv kseqlen kvseqlen seqk seqkv sequsedk numkey nkey kvtoken numkvtoken totallen"},
      {key_offsets, "cuseqlensk cuseqlenk cuseqlenskv"},
      {cached,
       "cached cachedlen cachedkey cachedtoken numcachedtoken prefixlen extendprefixlen pastlen pastkvlen "
       "pastseqlen computedtoken numcomputedtoken"},
      {context, "context contextlen ctx ctxlen contexttoken cachelen cacheseqlen kvcachelen"},
      {count, "batchsize bs bsz numreq numrequest numseq"},
      {label,
       "batchid batchidx batchindex batchno batchnum batchnumber step stepid stepidx stepindex stepno "
       "stepnum "
       "stepnumber enginestep globalstep iter iteration iterid iterationid forwardid callid"},
      {label_or_count, "batch"},
      {part, "rank tprank dprank pprank localrank layer layerid layeridx layername worker workerid pid"}};
  std::map<std::string, ColumnRole, std::less<>> roles{{"seqlensq", queries}};
  for (const auto& [role, names] : rows) {
    for (const std::string_view name : pieces_of(names, " ")) roles.emplace(name, role);
  }
  return roles;
}

bool is_all_digits(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

// As in 1,024 or 1.024 or 1 024.
bool may_have_thousands(std::string_view text, std::string_view separator) {
  const std::vector<std::string_view> groups = pieces_of(text, separator);
  return groups.size() > 1 && groups[0].size() <= 3 && groups[0][0] != '0' &&
         std::ranges::all_of(groups, is_all_digits) &&
         std::all_of(groups.begin() + 1, groups.end(), [](std::string_view g) { return g.size() == 3; });
}

int64_t length_in(std::string_view text, std::string_view name) {
  const std::string_view shown = text.substr(0, 40);
  if (text.find('.') != std::string_view::npos && may_have_thousands(text, "."))
    reject("'{}' is {}, where the point may mark thousands or decimals; write digits only", name, shown);
  if (text.size() > 1 && text[0] == '0' && is_all_digits(text))
    reject("'{}' has {}, which may be the end of a number such as 1,024; write digits only", name, shown);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value != std::floor(value) || value < 0 ||
      value > limits::kTokens)
    reject("'{}' is '{}', but must be a whole number from 0 to {}", name, shown, limits::kTokens);
  return static_cast<int64_t>(value);
}

}  // namespace

std::string letters_of(std::string_view text) {
  std::string letters;
  for (const unsigned char c : text) {
    if (c < 128 && std::isalnum(c) != 0) letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

std::string_view without_blanks(std::string_view text) {
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view blank : {" ", "\t", "\r", "\n", "\xc2\xa0"}) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

ColumnRole role_of_column(std::string_view name) {
  static const auto roles = known_columns();
  std::string letters = letters_of(name.substr(0, name.find('(')));  // a unit may follow
  if (const size_t at = letters.find("length"); at != std::string::npos) letters.erase(at + 3, 3);
  if (!roles.contains(letters) && letters.ends_with('s')) letters.pop_back();
  const auto found = roles.find(letters);
  return found == roles.end() ? ColumnRole::other : found->second;
}

ShapeColumns::ShapeColumns(Names all) : names(std::move(all)) {
  using enum ColumnRole;
  first_.fill(-1);
  for (int64_t column = 0; column < std::ssize(names); ++column) {
    const ColumnRole role = role_of_column(names[column]);
    if (role == part) parts.push_back(column);
    if (role == other || role == part) continue;
    if (role == label || role == label_or_count) labels.push_back(column);
    if (of(role) < 0) {
      first_[static_cast<size_t>(role)] = column;
    } else if (role < context) {
      reject("'{}' and '{}' name the same lengths; remove or rename one", names[of(role)], names[column]);
    }
  }
  if (labels.empty()) parts.clear();
  const bool has_queries = of(queries) >= 0 || of(query_offsets) >= 0;
  const bool has_keys = of(keys) >= 0 || of(key_offsets) >= 0;
  if (!has_keys && of(cached) < 0 && of(context) >= 0) {
    reject("'{}' may or may not count the queries; rename it to kv_len if it does, or else to prefix_len",
           names[of(context)]);
  }
  const std::string given = join(names).substr(0, 200);
  if (!has_keys && of(cached) < 0) reject("none of these gives the keys: {}. Name one kv_len", given);
  if (!has_queries && (!has_keys || of(cached) < 0))
    reject("none of these gives the queries: {}. Name one q_len; in decoding it is 1", given);
}

std::string ShapeColumns::reading() const {
  using enum ColumnRole;
  const auto source = [&](ColumnRole lengths, ColumnRole offsets, const char* otherwise) {
    const int64_t column = of(lengths) >= 0 ? of(lengths) : of(offsets);
    return column >= 0 ? fmt::format("'{}'", names[column])
                       : fmt::format("{} '{}'", otherwise, names[of(cached)]);
  };
  std::string text =
      fmt::format("queries are {}, keys are {}", source(queries, query_offsets, "the keys minus"),
                  source(keys, key_offsets, "the queries plus"));
  for (const int64_t column : labels) text += fmt::format(", grouped by '{}'", names[column]);
  for (const int64_t column : parts) text += fmt::format(" and by '{}'", names[column]);
  if (of(count) >= 0) text += fmt::format(", with '{}' requests in a batch", names[of(count)]);
  Names ignored;
  for (const std::string& name : names) {
    const ColumnRole role = role_of_column(name);
    if (!name.empty() && (role == other || role == context || (role == part && parts.empty())))
      ignored.push_back(fmt::format("'{}'", name));
  }
  if (!ignored.empty()) text += "; ignored: " + join(ignored).substr(0, 200);
  return text;
}

std::vector<int64_t> lengths_in_cell(std::string_view cell, std::string_view name) {
  if (is_all_digits(cell)) return {length_in(cell, name)};
  if (cell.empty()) reject("'{}' is empty, but must be a length", name);
  const std::string_view shown = cell.substr(0, 40);
  // PyTorch and NumPy print a list as tensor([1, 2], device=...) and array([1, 2]).
  const size_t open = cell[0] == '(' || cell[0] == '{'                            ? 0
                      : cell.starts_with("tensor(") || cell.starts_with("array(") ? cell.find('[')
                      : cell[0] == '['                                            ? 0
                                                                                  : std::string_view::npos;
  if (open != std::string_view::npos) {
    const size_t close = cell.find_first_of("])}");
    if (close == std::string_view::npos || close < open || (open == 0 && close + 1 != cell.size()))
      reject("'{}' is '{}', but must be a length or one list of lengths", name, shown);
    cell = cell.substr(open + 1, close - open - 1);
  } else if (may_have_thousands(cell, ",") || may_have_thousands(cell, " ") ||
             (std::ranges::count(cell, ',') == 1 && (cell.ends_with(",0") || cell.ends_with(",00")))) {
    reject("'{}' is '{}', which may be one number or a list; write digits only, or put a list in brackets",
           name, shown);
  }
  std::vector<int64_t> lengths;
  for (const std::string_view piece : pieces_of(cell, kListSeparators))
    lengths.push_back(length_in(piece, name));
  if (lengths.empty() && open == std::string_view::npos)
    reject("'{}' is '{}', but must be a length", name, shown);
  return lengths;
}

}  // namespace attncheck
