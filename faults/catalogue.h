// Models of kernels, with planted faults and without. docs/internals/faults.md describes them.
#pragma once

#include <vector>

#include "faults/model.h"

namespace attncheck::faults {

// Contracts that models of both kinds carry.
inline constexpr const char* kRepeatable = R"({"promises": {"repeatable": true}})";
inline constexpr const char* kOwnCoins = R"({"conventions": {"coins": "own"}})";
inline constexpr const char* kMaskStride = R"({"supports": {"mask_stride": "any"}})";
inline constexpr const char* kInPlace = R"({"supports": {"out_state": "any"}})";
inline constexpr const char* kReservedSlot = R"({"supports": {"reserved_slot": "any"}})";
inline constexpr const char* kInRange = R"({"promises": {"indices_in_range": true}})";
inline constexpr const char* kChunkInvariant =
    R"({"supports": {"dtype": ["f16", "bf16"], "num_splits": false}, "promises": {"chunk_invariant": true}})";
inline constexpr const char* kIndexerInFp32 =
    R"({"supports": {"far_offsets": false, "omits": ["q_codes", "q_scales", "weights", "logits"]},
        "arithmetic": {"activations": "f32"}})";

const std::vector<Model>& planted_faults();
const std::vector<Model>& correct_kernels();

// The parts of those two lists that are for quantized caches, compression, sparse attention and the like.
std::vector<Model> shipped_in_forms();
std::vector<Model> imprecise_in_forms();
std::vector<Model> slips_in_forms();
std::vector<Model> correct_in_forms();

// A public bug that has no model, and so counts in no rate.
struct Unmodelled {
  std::string name;
  std::string reason;
};
const std::vector<Unmodelled>& unmodelled_faults();

// The options of the models' backend are NAME, or NAME+VARIANT for a conventional test. In each variant the
// workspace starts as zeros. "without-fault" has no fault, and "naive" also does all that it can in the
// input's type.
enum class Variant : uint8_t { clean, without_fault, naive };
inline const Names kVariantNames{"clean", "without-fault", "naive"};

const Model& model_named(std::string_view name);
Model variant_of(Model model, Variant variant);

}  // namespace attncheck::faults
