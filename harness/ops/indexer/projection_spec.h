// The part of a spec that makes the inputs and parameters of `index_project`, for any tokens.
#pragma once

#include "core/indexer/index_project.h"
#include "harness/generate/setting_rows.h"

namespace attncheck {

inline constexpr int64_t kLongPosition = 100'000;

enum class Activations : uint8_t { normal, sparse, offset, tiny };
inline const Names kActivationsNames{"normal", "sparse", "offset", "tiny"};

int64_t farthest_position(const IndexProjectArgs& args);

struct ProjectionSpec {
  uint64_t seed = 0;
  DType dtype = DType::bf16;
  std::optional<DType> hidden_format;  // FP8
  int64_t scale_groups = 0;            // of hidden_scale; 0 if there is none
  bool wide_gate = false;              // fp32
  bool wide_norm = false;
  int64_t heads = 1;
  int64_t head_dim = 16;
  int64_t hidden_dim = 8;
  int64_t latent_dim = 8;
  int64_t rope_dim = 0;
  bool interleaved = false;
  double rope_theta = 10000;
  double yarn_factor = 1;
  int64_t yarn_original_len = 4096;
  bool hadamard = false;
  Activations family = Activations::normal;

  bool operator==(const ProjectionSpec&) const = default;

  static SettingRows<ProjectionSpec, IndexProjectArgs> settings();
  static std::string summary_of(const IndexProjectArgs& args);

  static ProjectionSpec draw(Draw& draw, const DrawContext& context);
  std::vector<ProjectionSpec> shrinks() const;

  // Adds every input and parameter. A token's values follow from its row number.
  void add_to(Case& c, const Tensor& positions) const;
};

}  // namespace attncheck
