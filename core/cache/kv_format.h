// How paged caches of keys and values are stored: the parameters `kv_format`, `swizzle_v` and `layout`, which
// `attention` and `write_kv_cache` share. docs/operations/kv-caches.md defines them.
#pragma once

#include <optional>
#include <string>

#include "core/arguments.h"
#include "core/attention/paging.h"

namespace attncheck {

enum class KvFormat : uint8_t { plain, token, q8_0, nvfp4 };
inline const Names kKvFormatNames{"plain", "token", "q8_0", "nvfp4"};

enum class KvLayout : uint8_t { nhd, hnd, striped, shuffled };
inline const Names kKvLayoutNames{"NHD", "HND", "striped", "shuffled"};

// X: the striped and shuffled layouts keep this many elements, 16 bytes, together.
constexpr int64_t stripe_of(DType dtype) { return 16 / size_of(dtype); }

enum class KvPart : uint8_t { keys, values };

struct KvForm {
  KvFormat format = KvFormat::plain;
  KvLayout layout = KvLayout::nhd;
  bool swizzle_v = false;

  // Fills in `kv_format` and `swizzle_v` only if they are given.
  static KvForm read(Arguments& in, const Params& params);

  bool has_scales() const { return format != KvFormat::plain; }
  bool has_stripes() const { return layout == KvLayout::striped || layout == KvLayout::shuffled; }

  // A cache is then nothing but a strided tensor [pages,P,Hk,width] of its numbers.
  bool is_simple() const { return !has_scales() && !has_stripes(); }

  // How many of a head's `width` numbers share a scale.
  int64_t block(int64_t width) const {
    return format == KvFormat::q8_0 ? 32 : format == KvFormat::nvfp4 ? 16 : width;
  }

  // Of a format with scales. Codes of e2m1 are kept in `u8`.
  DTypes code_types() const;
  DTypes scale_types() const;

  // The shapes of a cache and of its scales, where `sizes` is [pages,P,Hk,width].
  Shape cache_shape(KvPart part, DType dtype, const Shape& sizes) const;
  Shape scale_shape(const Shape& sizes) const;

  bool operator==(const KvForm&) const = default;
};

// An axis whose indices may lie in runs. One that is not split is a single run. Strides are in elements.
struct SplitAxis {
  int64_t size = 0;
  int64_t run = 1;
  int64_t stride = 0;      // within a run
  int64_t run_stride = 0;  // from a run's first index to the next run's

  bool is_split() const { return run < size; }
  int64_t offset(int64_t i) const { return i < run ? i * stride : i / run * run_stride + i % run * stride; }
};

// A cache or its scales, in any layout, addressed as [pages,P,Hk,columns]. An element's offset is the sum of
// one term for each of those axes. Only `read` and `write` touch elements, so the tensor may be on a device.
class KvTensor {
 public:
  Tensor given;  // with the shape that the operation takes
  int64_t page_stride = 0;
  int64_t head_stride = 0;
  int64_t heads = 0;
  SplitAxis token;   // split in shuffled values, and in swizzled scales
  SplitAxis column;  // split in striped and shuffled keys, and in swizzled scales

  KvTensor() = default;
  KvTensor(Tensor tensor, KvLayout layout, KvPart part, bool swizzled = false);

  int64_t offset(Slot slot, int64_t head, int64_t c) const {
    return slot.page * page_stride + token.offset(slot.offset) + head * head_stride + column.offset(c);
  }
  std::byte* at(Slot slot, int64_t head, int64_t c = 0) const {
    return given.data + offset(slot, head, c) * size_of(given.dtype);
  }
  Shape index_in_given(Slot slot, int64_t head, int64_t c) const;

  // All the columns of one token's head.
  void read(Slot slot, int64_t head, double* values) const;
  void write(Slot slot, int64_t head, const double* values) const;
  int64_t first_non_finite(Slot slot, int64_t head) const;  // or -1

 private:
  KvLayout layout_ = KvLayout::nhd;
  KvPart part_ = KvPart::keys;
  bool swizzled_ = false;
  Tensor run_;  // the type, length and stride of one run of columns
};

// The keys or the values. Number d of a head is its code times the scale in column d / block().
struct KvCache {
  KvForm form;
  KvTensor codes;                  // a column is a number, or under "nvfp4" a byte of two
  std::optional<KvTensor> scales;  // a column is a block

  // From tensors of the right shapes. `scales` is absent if the format is plain.
  static KvCache of(const KvForm& form, KvPart part, const Tensor& codes,
                    const std::optional<Tensor>& scales);

  // A plain cache, from a view [pages,P,Hk,width].
  static KvCache of_view(const Tensor& view) { return of({}, KvPart::keys, view, std::nullopt); }

  int64_t pages() const { return codes.given.shape[0]; }
  int64_t page_size() const { return codes.token.size; }
  int64_t heads() const { return codes.heads; }
  int64_t width() const { return codes.column.size * (form.format == KvFormat::nvfp4 ? 2 : 1); }
  int64_t block() const { return form.block(width()); }

  // [pages,P,Hk,width], in the codes' type. It is a view of the codes, unless they are e2m1 or lie in split
  // axes: then only its shape, type and name mean anything.
  Tensor view() const;

  // The `width` numbers of one token's head: codes times scales, which are exact in float64.
  void decode(Slot slot, int64_t head, double* numbers) const;

  // Its codes alone, as the numbers that they stand for. What is written must be such numbers.
  void read_codes(Slot slot, int64_t head, double* values) const;
  void write_codes(Slot slot, int64_t head, const double* values) const;
};

struct KvCaches {
  KvCache k;
  KvCache v;

  // Reads `k_cache`, `v_cache`, `k_scale_cache` and `v_scale_cache`. A plain cache has one of `plain_types`.
  // A size that the caller does not know yet is -1. Reads no elements.
  static KvCaches read(const Arguments& in, const KvForm& form, const DTypes& plain_types, int64_t heads,
                       int64_t head_dim, int64_t head_dim_v);
};

}  // namespace attncheck
