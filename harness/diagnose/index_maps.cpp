#include "harness/diagnose/index_maps.h"

#include <algorithm>
#include <map>

#include "core/error.h"

namespace attncheck {

IndexMaps::IndexMaps(const HypothesisTester& tester) {
  const CaseInfo info = tester.rerunner().operation().validate(tester.c(), tester.contract());
  for (const auto& [name, value] : info.setting_values) {
    if (contains({"group", "kv_heads", "page_size"}, name))
      sizes_.emplace_back(name, as_integer(value).value_or(1));
  }
}

std::vector<IndexMap> IndexMaps::of_axis(int64_t size) const {
  if (size < 2) return {};
  std::vector<IndexMap> maps{{"0", [](int64_t /*i*/) { return int64_t{0}; }},
                             {"i + 1", [](int64_t i) { return i + 1; }},
                             {"i - 1", [](int64_t i) { return i - 1; }},
                             {"last", [size](int64_t /*i*/) { return size - 1; }},
                             {"last - i", [size](int64_t i) { return size - 1 - i; }},
                             {"i ^ 1", [](int64_t i) { return i + 1 - i % 2 * 2; }}};
  std::vector<std::pair<std::string, int64_t>> steps = sizes_;
  for (const int64_t tile : tiles_below(size)) steps.emplace_back(std::to_string(tile), tile);
  for (const auto& [name, step] : steps) {
    const int64_t n = step;
    if (n < 1) continue;
    if (n < size) maps.push_back({"i % " + name, [n](int64_t i) { return i % n; }});
    if (n < 2) continue;
    maps.push_back({"i / " + name, [n](int64_t i) { return i / n; }});
    maps.push_back({fmt::format("i / {0} * {0}", name), [n](int64_t i) { return i / n * n; }});
    if (n < size)
      maps.push_back({fmt::format("min(i, {} - 1)", name), [n](int64_t i) { return std::min(i, n - 1); }});
  }
  return maps;
}

std::vector<int64_t> tiles_below(int64_t size) {
  std::vector<int64_t> tiles;
  for (int64_t tile = 2; tile < size; tile *= 2) tiles.push_back(tile);
  return tiles;
}

std::string subscripted(const std::string& name, int rank, int axis, const std::string& index) {
  Names indices(rank, ":");
  indices[axis] = index;
  return fmt::format("{}[{}]", name, join(indices, ","));
}

bool is_descale(const std::string& name) { return name.ends_with("descale") || name.ends_with("_scale"); }

cause::Name cause_of_misreading(const Case& c, const std::string& name) {
  static const std::map<std::string, cause::Name> own{{"sinks", cause::kSinkMissing},
                                                      {"alibi_slopes", cause::kAlibi},
                                                      {"custom_mask", cause::kMask},
                                                      {"softcap", cause::kSoftcap},
                                                      {"causal", cause::kCausalOffset},
                                                      {"window_left", cause::kWindow},
                                                      {"window_right", cause::kWindow},
                                                      {"scale", cause::kScale},
                                                      {"temperature", cause::kScale},
                                                      {"format", cause::kFp8Format},
                                                      {"pow2_scale", cause::kScaleRounded},
                                                      {"bias", cause::kMask},
                                                      {"top_left", cause::kTopLeft},
                                                      {"chosen", cause::kMask},
                                                      {"spans", cause::kMask},
                                                      {"chunk", cause::kMask},
                                                      {"chunks_back", cause::kMask}};
  if (name == "bias" && c.inputs.contains("logits"))
    return cause::kIgnoredArgument;  // a sampler's is no mask
  if (const auto found = own.find(name); found != own.end()) return found->second;
  return is_descale(name) ? cause::kDescale : cause::kIgnoredArgument;
}

cause::Name cause_of_wrong_index(const Case& c, const std::string& name, int axis) {
  if (name == "sinks") return cause::kWrongSink;
  if ((name == "coins" || name.ends_with("_probs")) && axis == 1) return cause::kWrongPosition;
  const bool has_queries = c.inputs.contains("q") || c.inputs.contains("q_nope");
  if (has_queries && (name == "block_table" || name.ends_with("indices"))) return cause::kWrongKeys;
  if (has_queries && contains({"k", "v", "k_cache", "v_cache", "kv_cache", "cache"}, name)) {
    const int rank = c.inputs.at(name).rank();
    const auto layout = c.params.find("layout");
    const bool heads_first = rank >= 4 && layout != c.params.end() && layout->second != Value("NHD");
    if (rank > 2 && name != "kv_cache" && name != "cache" && axis == (heads_first ? 1 : rank - 2))
      return cause::kKvHead;
    return axis < rank - 1 ? cause::kWrongKeys : cause::kWrongIndex;
  }
  const bool has_own =
      is_descale(name) || name == "alibi_slopes" || name == "custom_mask" || (has_queries && name == "bias");
  return has_own ? cause_of_misreading(c, name) : cause::kWrongIndex;
}

}  // namespace attncheck
