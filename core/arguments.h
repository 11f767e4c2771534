// The boundary between names and typed argument structs.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"
#include "core/text.h"
#include "core/value.h"

namespace attncheck {

using DTypes = std::vector<DType>;

inline const DTypes kIndexTypes{DType::i32, DType::i64};
inline const DTypes kMaskTypes{DType::u8, DType::boolean};
inline const DTypes kOutputTypes{DType::f32, DType::f16, DType::bf16};
inline const DTypes kInputTypes{DType::f32,    DType::f16,      DType::bf16,
                                DType::e4m3fn, DType::e4m3fnuz, DType::e5m2};

Names names_of(const DTypes& dtypes);

// One axis of an expected shape: its letter in the manual, and its size if that is already known.
struct Axis {
  const char* name;
  int64_t size = -1;
};
using Axes = std::vector<Axis>;

// What a kernel writes.
struct Output {
  std::string name;
  DType dtype;
  Shape shape;
  bool optional = false;
};

// Reads an operation's inputs and parameters. It looks at types and shapes only, never at elements, so
// the tensors may be on a device.
class Arguments {
 public:
  Arguments(const Tensors& inputs, const Params& params, const Names& input_names, const Names& param_names);

  bool has(std::string_view name) const { return inputs_.contains(name); }
  Tensor tensor(const std::string& name, const DTypes& dtypes, const Axes& axes) const;
  std::optional<Tensor> optional_tensor(const std::string& name, const DTypes& dtypes,
                                        const Axes& axes) const;

  // A tensor given as [heads] or [B,heads], or as [1] if `scalar` allows, and returned as [B,heads].
  std::optional<Tensor> per_head(const std::string& name, const DTypes& dtypes, int64_t batch, Axis heads,
                                 bool scalar) const;

  void require(const std::string& name) const;  // a parameter that has no default
  bool flag(const std::string& name, bool otherwise);
  int64_t integer(const std::string& name, int64_t otherwise, int64_t least = INT64_MIN);
  double real(const std::string& name, double otherwise, double least = -kInfinity);
  std::string choice(const std::string& name, const std::string& otherwise, const Names& choices);

  // The parameters read so far, with their defaults filled in.
  const Params& filled() const { return filled_; }

 private:
  Tensor typed(const std::string& name, const DTypes& dtypes) const;
  Value given(const std::string& name, const Value& otherwise) const;

  const Tensors& inputs_;
  const Params& params_;
  Params filled_;
};

void expect_type(const Tensor& tensor, const DTypes& dtypes);
void expect_shape(const Tensor& tensor, const Axes& axes);
void expect_size(std::string_view what, int64_t size, int64_t least, int64_t most);

// These read elements.
void expect_finite(const Tensor& tensor);
void expect_offsets(const Tensor& offsets, int64_t total, std::string_view holder);

// Rejects `value`, which is not finite, at `index` of a tensor that the operation reads.
[[noreturn]] void reject_non_finite(std::string_view name, const Shape& index, double value);

}  // namespace attncheck
