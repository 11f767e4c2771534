#include "harness/baseline/outputs.h"

#include <algorithm>

#include "core/error.h"
#include "harness/baseline/element_text.h"
#include "harness/baseline/filler.h"

namespace attncheck::baseline {
namespace {

// The places of a sample are part of the format. Each lies in its own stretch of the tensor.
std::vector<int64_t> sample_places(int64_t elements) {
  const int64_t count = std::min<int64_t>(elements, 32);
  std::vector<int64_t> places;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = elements * i / count;
    places.push_back(begin + static_cast<int64_t>(mix(elements, i) % (elements * (i + 1) / count - begin)));
  }
  return places;
}

// So are the bands, which cut axis 0 into as many parts.
constexpr int64_t kBands = 32;
constexpr size_t kDigitsOfABand = 3;

int64_t band_count(const Tensor& output) {
  return output.rank() == 0 ? 0 : std::min(output.shape[0], kBands);
}

int64_t band_start(const Tensor& output, int64_t band) { return output.shape[0] * band / band_count(output); }

StoredOutput stored_output(const Tensor& output) {
  const Tensor compact = output.compact();
  uint64_t key = hash_of(name_of(compact.dtype));
  for (const int64_t size : compact.shape) key = mix(key, size);
  const std::string_view bytes(reinterpret_cast<const char*>(compact.data), compact.bytes());
  StoredOutput stored{fmt::format("{:016x}", hash_of(bytes, key)), "", {}};
  for (int64_t band = 0; band < band_count(compact); ++band) {
    const int64_t row_bytes = compact.bytes() / compact.shape[0];
    const int64_t begin = band_start(compact, band) * row_bytes;
    const uint64_t hash = hash_of(bytes.substr(begin, band_start(compact, band + 1) * row_bytes - begin));
    stored.bands += fmt::format("{:016x}", hash).substr(0, kDigitsOfABand);
  }
  for (const int64_t place : sample_places(compact.numel())) stored.sample.push_back(bits_at(compact, place));
  return stored;
}

// "out[3]" or "out[8:12]": the first band that changed.
std::string first_changed_band(const std::string& name, const Tensor& output, const StoredOutput& before,
                               const StoredOutput& after) {
  const auto differing = std::ranges::mismatch(after.bands, before.bands).in1;
  if (differing == after.bands.end()) return name;
  const auto band = static_cast<int64_t>((differing - after.bands.begin()) / kDigitsOfABand);
  const int64_t begin = band_start(output, band);
  const int64_t end = band_start(output, band + 1);
  return end == begin + 1 ? fmt::format("{}[{}]", name, begin) : fmt::format("{}[{}:{}]", name, begin, end);
}

std::string change_text(const std::string& name, const Tensor& output, const StoredOutput& before,
                        const StoredOutput& after) {
  if (before.sample.size() != after.sample.size()) return name + " has another size";
  const std::vector<int64_t> places = sample_places(output.numel());
  std::string first;
  int64_t changed = 0;
  for (size_t i = 0; i < places.size(); ++i) {
    if (before.sample[i] == after.sample[i] || ++changed > 1) continue;
    first = fmt::format("{}{} was {:.9g} and is {:.9g}", name, to_string(unravel(places[i], output.shape)),
                        value_of(output.dtype, before.sample[i]), value_of(output.dtype, after.sample[i]));
  }
  const std::string sampled = count_of(std::ssize(places), "sampled element");
  return changed == 0 ? fmt::format("{} changed, but in none of the output's {}",
                                    first_changed_band(name, output, before, after), sampled)
                      : fmt::format("{}; {} of {}", first, changed, sampled);
}

}  // namespace

Tensors defined_outputs(const CaseCheck& check, const Tensors& actual) {
  return check.contract().operation->defined_outputs(check.record(), check.contract(), actual);
}

std::map<std::string, StoredOutput> stored_form(const Tensors& outputs) {
  std::map<std::string, StoredOutput> stored;
  for (const auto& [name, tensor] : outputs) stored[name] = stored_output(tensor);
  return stored;
}

std::vector<OutputChange> changes_between(const std::map<std::string, StoredOutput>& stored,
                                          const Tensors& outputs) {
  std::vector<OutputChange> changes;
  for (const auto& [name, before] : stored) {
    const auto output = outputs.find(name);
    if (output == outputs.end()) {
      changes.push_back({name, "the kernel no longer gives " + name, true});
    } else if (const StoredOutput after = stored_output(output->second); after.hash != before.hash) {
      changes.push_back({name, change_text(name, output->second, before, after)});
    }
  }
  std::ranges::stable_partition(changes, [](const OutputChange& change) { return change.output != "lse"; });
  return changes;
}

}  // namespace attncheck::baseline
