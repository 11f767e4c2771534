#include "harness/run/golden.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/text.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// Real results are float64. Any other type is exact, and must match bit for bit.
std::string difference(const Tensor& stored, const Tensor& fresh) {
  if (stored.dtype != fresh.dtype || stored.shape != fresh.shape) {
    return fmt::format(" is stored as {} {}, but the reference gives {} {}", name_of(stored.dtype),
                       to_string(stored.shape), name_of(fresh.dtype), to_string(fresh.shape));
  }
  const Tensor before = stored.reshaped({stored.numel()});
  const Tensor after = fresh.reshaped({fresh.numel()});
  int64_t changed = 0;
  int64_t worst = 0;
  double largest_change = 0;
  for (int64_t i = 0; i < before.numel(); ++i) {
    if (std::equal(before.at(i), before.at(i + 1), after.at(i))) continue;
    const double change = std::abs(after.real(i) - before.real(i)) / std::max(1.0, std::abs(before.real(i)));
    if (stored.dtype == DType::f64 && change <= kGoldenTolerance) continue;
    if (changed++ == 0 || !(change <= largest_change)) {
      worst = i;
      largest_change = std::isnan(change) ? kInfinity : change;
    }
  }
  if (changed == 0) return "";
  return fmt::format("{} is stored as {:.12g}, but the reference gives {:.12g}; {} of {}",
                     to_string(unravel(worst, stored.shape)), before.real(worst), after.real(worst), changed,
                     count_of(before.numel(), "element"));
}

}  // namespace

std::vector<fs::path> files_under(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_directory() && entry.path().extension() == extension) files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

std::vector<fs::path> find_cases(const fs::path& path) {
  if (!fs::exists(path)) reject("{} does not exist", path.string());
  if (!fs::is_directory(path)) return {path};
  std::vector<fs::path> files = files_under(path, ".safetensors");
  if (files.empty()) reject("{} holds no .safetensors files", path.string());
  return files;
}

Names golden_differences(const Tensors& stored, const Tensors& fresh) {
  Names lines;
  for (const auto& [name, tensor] : fresh) {
    const std::string differs =
        stored.contains(name) ? difference(stored.at(name), tensor) : " is not stored";
    if (!differs.empty()) lines.push_back(fmt::format("expected.{}{}", name, differs));
  }
  for (const auto& entry : stored) {
    if (!fresh.contains(entry.first))
      lines.push_back(fmt::format("expected.{} is no output of the operation", entry.first));
  }
  return lines;
}

}  // namespace attncheck
