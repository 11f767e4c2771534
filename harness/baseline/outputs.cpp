#include "harness/baseline/outputs.h"

#include <algorithm>
#include <cmath>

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

StoredOutput stored_output(const Tensor& output) {
  const Tensor compact = output.compact();
  uint64_t key = hash_of(name_of(compact.dtype));
  for (const int64_t size : compact.shape) key = mix(key, size);
  const std::string_view bytes(reinterpret_cast<const char*>(compact.data), compact.bytes());
  StoredOutput stored{fmt::format("{:016x}", hash_of(bytes, key)), {}};
  for (const int64_t place : sample_places(compact.numel())) stored.sample.push_back(bits_at(compact, place));
  return stored;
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
  return changed == 0 ? fmt::format("{} changed, but not in its {}", name, sampled)
                      : fmt::format("{}; {} of {}", first, changed, sampled);
}

// Smaller errors count as this one. Rounding to the output's type gives about 0.4 of its unit roundoff, so a
// row below a quarter was lucky. Sums in fp32 stay below 2^-17 in any order, and one rounding to a narrower
// type goes well above.
double least_error(DType dtype) {
  return std::max(0x1p-17, std::ldexp(0.25, -1 - format_of(dtype).mantissa_bits));
}

// Adds the logarithm of each row's error to `sum`.
void add_rows(const Tensor& actual, const Tensor& expected, RowError& sum) {
  if (actual.numel() == 0 || actual.rank() == 0) return;
  const int64_t width = actual.shape.back();
  const Tensor got_rows = actual.reshaped({actual.numel() / width, width});
  const Tensor wanted_rows = expected.reshaped(got_rows.shape);
  std::vector<double> got(width);
  std::vector<double> wanted(width);
  for (int64_t row = 0; row < got_rows.shape[0]; ++row) {
    got_rows.read_row(got_rows.at(row), got.data());
    wanted_rows.read_row(wanted_rows.at(row), wanted.data());
    double errors = 0;
    double squares = 0;
    int64_t counted = 0;
    for (int64_t i = 0; i < width; ++i) {
      if (!std::isfinite(got[i]) || !std::isfinite(wanted[i])) continue;
      errors += (got[i] - wanted[i]) * (got[i] - wanted[i]);
      squares += wanted[i] * wanted[i];
      ++counted;
    }
    if (!std::isnormal(squares)) continue;
    sum.size += std::log(std::clamp(std::sqrt(errors / squares), least_error(actual.dtype), 1.0));
    sum.rows += 1;
    sum.elements += counted;
  }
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
      changes.push_back({name, "the kernel no longer gives " + name});
    } else if (const StoredOutput after = stored_output(output->second); after.hash != before.hash) {
      changes.push_back({name, change_text(name, output->second, before, after)});
    }
  }
  std::ranges::stable_partition(changes, [](const OutputChange& change) { return change.output != "lse"; });
  return changes;
}

// The mean is geometric, so a long request counts as much as a short one, whose outputs are larger. The LSE
// is in the kernel's own convention, and an output that is updated in place is mostly a copy.
RowError row_error(const CaseCheck& check) {
  const Case& c = check.record();
  Names measured;
  for (const auto& [name, tensor] : c.actual) {
    if (is_real(tensor.dtype) && name != "lse" && !c.inputs.contains(name)) measured.push_back(name);
  }
  if (measured.empty()) return {};
  const Tensors reference = check.contract().operation->reference(c);
  Tensors expected = c.actual;
  for (const std::string& name : measured) expected[name] = reference.at(name);
  expected = defined_outputs(check, expected);
  RowError error;
  for (const auto& [name, tensor] : defined_outputs(check, c.actual)) {
    if (contains(measured, name)) add_rows(tensor, expected.at(name), error);
  }
  if (error.rows > 0) error.size = std::exp(error.size / static_cast<double>(error.rows));
  return error;
}

}  // namespace attncheck::baseline
