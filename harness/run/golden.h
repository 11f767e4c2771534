// Stored cases with their expected outputs.
#pragma once

#include <filesystem>
#include <vector>

#include "core/case_file.h"
#include "core/text.h"

namespace attncheck {

// At any depth, in the order of their paths.
std::vector<std::filesystem::path> files_under(const std::filesystem::path& folder,
                                               std::string_view extension);

inline constexpr double kGoldenTolerance = 1e-9;  // absolute up to 1, relative above

// The case files under a folder, in order; or the one file. None is bad input.
std::vector<std::filesystem::path> find_cases(const std::filesystem::path& path);

// A line for each output that differs between what a file holds and what the reference gives now.
Names golden_differences(const Tensors& stored, const Tensors& fresh);

}  // namespace attncheck
