#include "harness/ops/attention/attention_values.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "harness/ops/attention/key_rules.h"

namespace attncheck {
namespace {

// Past this, the rounding of a whole dot product would swamp the bound, so a query has few nonzero entries.
constexpr double kSparseBeyond = 1000;
constexpr size_t kSparseChannels = 4;

constexpr double kLargestKey = 192;  // every format holds it

void fill_normal(std::span<double> row, KeyedRandom random, double mean, double deviation) {
  for (int64_t c = 0; c < std::ssize(row); ++c) row[c] = mean + deviation * random[c].normal();
}

}  // namespace

AttentionValues::AttentionValues(const AttentionSpec& spec) : spec_(spec), random_(spec.seed) {
  int64_t longest = 1;
  for (const RequestSpec& request : spec.requests) longest = std::max(longest, request.keys);
  if (spec.window_left >= 0) longest = std::min(longest, spec.window_left + 1);
  if (spec.chunk > 0) longest = std::min(longest, spec.chunk * (spec.chunks_back + 1));
  if (spec.chosen) longest = std::clamp<int64_t>(spec.chosen_count * spec.chosen_block, 1, longest);
  const double crowd = std::log(static_cast<double>(longest));
  mass_ = crowd;
  if (spec.family == Family::comb) spread_ = 0.1;
  if (spec.family == Family::sharp) {
    spread_ = 8;
    mass_ = spread_ * std::sqrt(2 * crowd);
  } else if (spec.family == Family::needle) {
    spread_ = 0.5;
    height_ = crowd + 1;  // each needle outweighs all the hay
    mass_ = height_ + 2;
    for (const RequestSpec& request : spec.requests) needles_[request.id] = find_needles(request);
  } else if (spec.family == Family::shifted) {
    height_ = spec.shift;
    mass_ += spec.shift;
  }
  const double product = std::abs(height_) / spec.scale();
  steering_ = std::max(std::sqrt(product), product / (kLargestKey * kv_descale()));
  if (spec.dtype != DType::f32)
    steering_ = std::min(steering_, largest(format_of(spec.dtype)) * descale(spec.dtype));
}

// Keys on and just beyond each boundary, for the first, the last and one other query.
std::vector<int64_t> AttentionValues::find_needles(const RequestSpec& request) const {
  const KeyedRandom random = random_("needles")[request.id];
  const int64_t keys = request.keys;
  const int64_t prefix = spec_.top_left ? 0 : keys - request.queries;
  std::vector<int64_t> edges{0, keys};  // each lies between two keys
  int64_t first_seen = 0;
  for (const int64_t i : {request.queries - 1, random("query").below(request.queries + 1), int64_t{0}}) {
    edges.push_back(prefix + i + 1);
    if (spec_.window_right >= 0) edges.push_back(prefix + i + spec_.window_right + 1);
    if (spec_.window_left >= 0)
      edges.push_back(first_seen = std::max<int64_t>(0, prefix + i - spec_.window_left));
    for (const int64_t edge : edges_of_key_rules(spec_, request, i)) edges.push_back(edge);
  }
  const int64_t span = std::max<int64_t>(1, keys - first_seen);
  const int64_t splits = spec_.num_splits > 1 ? spec_.num_splits : 2 + random("splits").below(7);
  const int64_t tile = int64_t{16} << random("tile").below(5);
  for (const int64_t unit :
       {spec_.page_size, tile, round_up(ceil_div(span, splits), 16), round_up(ceil_div(span, splits), 64)}) {
    const int64_t origin = unit == spec_.page_size || random("origin").chance(0.5) ? 0 : first_seen;
    edges.push_back(origin + (first_seen - origin + random("edge")[unit].below(span)) / unit * unit);
    edges.push_back(origin + (keys - 1 - origin) / unit * unit);
  }
  if (spec_.path == Path::cascade) edges.push_back(spec_.shared_keys());
  if (spec_.path == Path::dcp) {  // where the last run, the last round and the last page of the context begin
    for (const int64_t unit : {spec_.interleave, spec_.ranks * spec_.interleave, spec_.page_keys()})
      edges.push_back((prefix - 1) / unit * unit);
    edges.push_back(prefix);
  }
  std::vector<int64_t> needles;
  for (const int64_t edge : edges) needles.insert(needles.end(), {edge - 1, edge});
  std::sort(needles.begin(), needles.end());
  return needles;
}

bool AttentionValues::is_shared(const RequestSpec& request, int64_t j) const {
  const int64_t prefix = spec_.shared_keys();
  return j < prefix && request.keys >= prefix;
}

KeyedRandom AttentionValues::key_random(const char* label, const RequestSpec& request, int64_t j,
                                        int64_t kv_head) const {
  return random_(label)[is_shared(request, j) ? -1 : request.id][j][kv_head];
}

void AttentionValues::query(const RequestSpec& request, int64_t i, int64_t head,
                            std::span<double> row) const {
  const size_t used = std::abs(height_) > kSparseBeyond ? std::min(kSparseChannels, row.size()) : row.size();
  std::fill(row.begin(), row.end(), 0);
  fill_normal(row.first(used), random_("q")[request.id][request.queries - i][head], 0,
              spread_ / (spec_.scale() * std::sqrt(static_cast<double>(used))));
  if (steering_ > 0) row[0] = steering_;
}

void AttentionValues::key(const RequestSpec& request, int64_t j, int64_t kv_head,
                          std::span<double> row) const {
  const KeyedRandom random = key_random("k", request, j, kv_head);
  fill_normal(row, random, 0, 1);
  if (steering_ == 0) return;
  double height = height_;
  if (spec_.family == Family::needle) {
    const auto is_needle = [&](const RequestSpec& owner) {
      const std::vector<int64_t>& needles = needles_.at(owner.id);
      return std::binary_search(needles.begin(), needles.end(), j);
    };
    const bool raised = is_shared(request, j)
                            ? std::any_of(spec_.requests.begin(), spec_.requests.end(), is_needle)
                            : is_needle(request);
    height = raised ? height_ + random("height").uniform(0, 2) : 0;
  }
  row[0] = height / (spec_.scale() * steering_);
}

void AttentionValues::value(const RequestSpec& request, int64_t j, int64_t kv_head,
                            std::span<double> row) const {
  const KeyedRandom random = key_random("v", request, j, kv_head);
  if (spec_.family == Family::comb) {
    std::fill(row.begin(), row.end(), 0);
    row[j % std::ssize(row)] = random.uniform(0.5, 1.5);
  } else if (spec_.family == Family::offset || std::abs(height_) > kSparseBeyond) {
    fill_normal(row, random, random_("sign")[kv_head].chance(0.5) ? 4 : -4, 1);
  } else {
    fill_normal(row, random, 0, 1);
  }
  if (spec_.kv_format == KvFormat::nvfp4 && kv_descale() == 1) spread_block_scales(kv_head, row);
}

// Gives some of V's blocks scales at either end of e4m3fn's range. A block has the same gain in every token,
// so that the other keys do not hide an error in a small one.
void AttentionValues::spread_block_scales(int64_t kv_head, std::span<double> row) const {
  constexpr std::array kGains{1.0, 1.0, 0x1p-6, 0x1p10};
  const int64_t block = spec_.kv_form().block(std::ssize(row));
  const KeyedRandom random = random_("block gain")[kv_head];
  for (int64_t c = 0; c < std::ssize(row); ++c) row[c] *= kGains.at(random[c / block].below(kGains.size()));
}

// The key itself stays like its neighbours, so it would get their weight, and its logit is theirs: adding
// -10,000 to it hides it. Values that serve as keys too must stay small enough for that.
void AttentionValues::masked_value(const RequestSpec& request, int64_t j, int64_t kv_head,
                                   std::span<double> row) const {
  constexpr double kLargestLatent = 8;
  constexpr double kLargestValue = 2048;  // leaves fp16 room for a descale
  const double most = spec_.values_are_keys          ? kLargestLatent
                      : size_of(spec_.kv_dtype) == 1 ? kLargestKey * kv_descale()
                                                     : kLargestValue;
  const KeyedRandom random = key_random("masked", request, j, kv_head);
  for (int64_t c = 0; c < std::ssize(row); ++c) {
    const double drawn = random[c].uniform(-0.5, 0.5);
    row[c] = most * (drawn + std::copysign(0.5, drawn));
  }
}

double AttentionValues::descale(DType dtype) const {
  return is_fp8(dtype) && spec_.descale != Scope::none
             ? std::ldexp(1.0, -static_cast<int>(random_("descale").below(3)))
             : 1;
}

// NVFP4's descale brings the scales near either end of e4m3fn's range. Its subnormal end is too coarse for a
// shift.
double AttentionValues::kv_descale() const {
  if (spec_.kv_format == KvFormat::plain) return descale(spec_.kv_dtype);
  if (spec_.kv_format != KvFormat::nvfp4 || spec_.descale == Scope::none) return 1;
  constexpr std::array kDescales{0x1p-5, 0x1p-2, 1.0, 0x1p5};
  const double drawn = kDescales.at(random_("descale").below(spec_.family == Family::shifted ? 3 : 4));
  // Normal keys have no planned logit that saturation would spoil, so their scales go up to the largest.
  return spec_.family == Family::normal && drawn < 1 ? 0x1p-9 : drawn;
}

// An output of 1 lands well inside the codes' range, or in a quarter of the cases near its end, so that
// larger ones saturate.
double AttentionValues::out_scale() const {
  const KeyedRandom random = random_("out_scale");
  const double codes = random("saturates").chance(0.25) ? random.uniform(0.5, 2) : random.uniform(0.02, 0.1);
  return 1 / (codes * largest(format_of(spec_.out_dtype)));
}

// Most lie near the rest of the row's mass, so that they matter; some so far from it that exp over- or
// underflows.
double AttentionValues::sink(int64_t head) const {
  constexpr double kFar = 100;
  const KeyedRandom random = random_("sink")[head];
  // Unless it is the only head, head 0 has a sink that matters.
  const bool is_last = head == spec_.heads() - 1;
  if (spec_.infinite_sinks && (is_last || (head > 0 && random("none").chance(0.3)))) return -kInfinity;
  const double centre = spec_.softcap > 0 ? spec_.softcap * std::tanh(mass_ / spec_.softcap) : mass_;
  // Head 0 keeps its keys' weight, or the whole output could be zeros.
  const double offset =
      head > 0 && random("far").chance(0.3) ? (random("side").chance(0.6) ? kFar : -kFar) : 0;
  const double most = largest(format_of(spec_.sink_dtype));
  const double sink = std::clamp(centre + offset + random.uniform(-4, 1), -most, most);
  if (sink == 0) return 0;
  // Rounded down, since a 16-bit step at a large shift is more than any row's mass.
  const double step = std::ldexp(1.0, std::ilogb(sink) - format_of(spec_.sink_dtype).mantissa_bits);
  return std::floor(sink / step) * step;
}

int64_t AttentionValues::parent(const RequestSpec& request, int64_t i) const {
  return i == 0 ? -1 : std::max<int64_t>(0, i - 1 - random_("parent")[request.id][i].below(4));
}

}  // namespace attncheck
