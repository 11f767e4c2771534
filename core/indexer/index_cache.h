// Where the indexer's keys lie, and what their bytes mean; docs/operations/indexer.md defines the cache.
#pragma once

#include <optional>

#include "core/attention/paging.h"

namespace attncheck {

enum class IndexForm : uint8_t {
  rows,      // a key's numbers or FP8 codes lie together, and it has at most one scale, in fp32
  shuffled,  // the same FP8 codes and scales, with a page's codes in tiles of 16 keys by 16 codes
  mxfp4,     // e2m1 codes, and an e8m0 scale for each 32 of them
};

inline constexpr int64_t kMxfp4Block = 32;
inline constexpr int64_t kShuffleTile = 16;

// The form of a cache, from the parameter `layout`, which is filled in only if it is given.
IndexForm read_index_form(Arguments& in, const Params& params, bool mxfp4);

// A page holds the codes of all of its P keys, and then their scales.
struct IndexCache {
  static constexpr int64_t kScaleBytes = 4;  // of an FP8 key

  Tensor bytes;  // u8 [pages,P*(d+4)], or [pages,P*(d/2+d/32)] for MXFP4
  int64_t head_dim = 0;
  int64_t page_size = 0;
  IndexForm form = IndexForm::rows;

  // The input `cache`.
  static IndexCache read(const Arguments& in, int64_t head_dim, IndexForm form = IndexForm::rows);
  static IndexCache zeros(int64_t pages, int64_t page_size, int64_t head_dim, IndexForm form);
  IndexCache in(const Tensor& other_bytes) const { return {other_bytes, head_dim, page_size, form}; }

  // Of one key.
  int64_t block() const { return form == IndexForm::mxfp4 ? kMxfp4Block : head_dim; }  // numbers to a scale
  int64_t blocks() const { return head_dim / block(); }
  int64_t code_width() const { return form == IndexForm::mxfp4 ? head_dim / 2 : head_dim; }  // in bytes
  int64_t scale_width() const { return form == IndexForm::mxfp4 ? blocks() : kScaleBytes; }
  int64_t key_bytes() const { return code_width() + scale_width(); }

  // Views, which take the keys and their codes in order.
  Tensor code_bytes() const;   // u8 [pages,P,code_width], or [pages,P/16,16,d/16,16] if shuffled
  Tensor scale_bytes() const;  // u8 [pages,P,scale_width]

  // The rest is for the host, where a page's bytes are contiguous. A scale need not be aligned.
  // A block's codes follow codes_at(), unless the cache is shuffled.
  std::byte* codes_at(int64_t slot, int64_t block_index = 0) const {
    return bytes.at(slot / page_size, slot % page_size * code_width() + block_index * kMxfp4Block / 2);
  }
  std::byte* scale_at(int64_t slot, int64_t block_index = 0) const {
    return bytes.at(slot / page_size,
                    page_size * code_width() + slot % page_size * scale_width() + block_index);
  }

  // A copy in another of the two FP8 forms, or in its own form.
  IndexCache copy_as(IndexForm other) const;
  IndexCache unshuffled() const { return form == IndexForm::shuffled ? copy_as(IndexForm::rows) : *this; }
};

// The indexer's keys, as views. Ragged keys are pages of one, and MXFP4 queries are pages of heads.
struct KeyPages {
  Tensor codes;  // [pages,P,d]; u8 [pages,P,d/2] for MXFP4; [pages,P/16,16,d/16,16] if shuffled
  std::optional<Tensor> scale_bytes;  // u8 [pages,P,4], since they need not be aligned; or [pages,P,d/32]
  IndexForm form = IndexForm::rows;

  static KeyPages of(const IndexCache& cache, DType format);
  static KeyPages ragged(const Tensor& k, const std::optional<Tensor>& k_scale);

  int64_t page_size() const { return codes.shape[1] * (form == IndexForm::shuffled ? kShuffleTile : 1); }
  int64_t head_dim() const;
  std::byte* tile_row(Slot slot, int64_t tile) const {  // the 16 codes that a shuffled key has in a tile
    return codes.at(slot.page, slot.offset / kShuffleTile, slot.offset % kShuffleTile, tile);
  }

  // The rest read elements. A key is scale() times the d numbers of read(). MXFP4's scales are part of its
  // numbers, and leave a scale() of 1.
  void read(Slot slot, double* numbers) const;
  float scale(Slot slot) const;
  bool has_finite_scales(Slot slot) const;
  bool is_finite(Slot slot) const;
};

}  // namespace attncheck
