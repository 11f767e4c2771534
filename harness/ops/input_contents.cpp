#include "harness/ops/input_contents.h"

#include "core/indexer/indexer.h"
#include "core/mla/mla.h"

namespace attncheck {
namespace {

using Holds = RowField::Holds;

std::vector<RowField> fields_of_page(const KeyPages& keys) {
  const int64_t page_size = keys.page_size();
  if (keys.form == IndexForm::mxfp4) {
    return {{Holds::any_bits, DType::u8, page_size * keys.codes.shape[2]},
            {Holds::factors, DType::u8, page_size * keys.scale_bytes->shape[2]}};
  }
  return {{Holds::numbers, keys.codes.dtype, page_size * keys.head_dim()},
          {Holds::factors, DType::f32, page_size}};
}

// Of one entry, or of a whole page if its entries are split.
std::vector<RowField> fields_of_entries(const ListedCache& list) {
  const PackedEntry entry = list.layout();
  const RowField codes{entry.code_type() == DType::u8 ? Holds::any_bits : Holds::numbers, entry.code_type(),
                       entry.code_bytes()};
  const RowField tail{Holds::numbers, PackedEntry::kRope, entry.tail()};
  if (!entry.is_split()) return {codes, {Holds::factors, entry.scale_type(), entry.blocks()}, tail};
  std::vector<RowField> page;
  for (int64_t i = 0; i < list.page_size(); ++i) page.insert(page.end(), {codes, tail});
  page.push_back(
      {Holds::factors, entry.scale_type(), list.page_size() * (entry.blocks() + entry.spare_bytes())});
  return page;
}

std::vector<RowField> fields_of_bytes(const Case& c, const Tensor& bytes) {
  if (c.op == "index_logits") return fields_of_page(IndexLogitsArgs::read(c.inputs, c.params).keys);
  if (c.op == "indexer") return fields_of_page(IndexerArgs::read(c.inputs, c.params).keys_in(bytes));
  if (c.op == "sparse_mla") {
    const auto args = SparseMlaArgs::read(c.inputs, c.params);
    return fields_of_entries(bytes.data == args.kv_cache.data ? args : *args.extra);
  }
  return {{Holds::any_bits, bytes.dtype, bytes.shape.back()}};  // the others only write or copy bytes
}

}  // namespace

std::vector<RowField> fields_of(const Case& c, const std::string& input) {
  const Tensor& tensor = c.inputs.at(input);
  if (tensor.rank() == 0) return {};
  const auto whole_row = [&](Holds holds) {
    return std::vector<RowField>{{holds, tensor.dtype, tensor.shape.back()}};
  };
  if (input.ends_with("_scale_cache")) return whole_row(Holds::factors);
  if (input == "vocab_mask" || tensor.dtype == DType::i8) return whole_row(Holds::any_bits);
  if (tensor.dtype == DType::u8 && (input.ends_with("cache") || input == "x"))
    return fields_of_bytes(c, tensor);
  if (tensor.dtype == DType::u8 && c.op == "index_logits")
    return whole_row(input.ends_with("scale") ? Holds::factors : Holds::any_bits);
  if (!is_real(tensor.dtype)) return {};
  if (input == "bias" && c.op == "attention") return whole_row(Holds::biases);
  if (input.ends_with("_probs")) return whole_row(Holds::probabilities);
  const bool holds_factors = input.ends_with("scale") || input.ends_with("coins") ||
                             contains({"alibi_slopes", "temperature", "top_p", "min_p", "noise"}, input);
  return whole_row(holds_factors ? Holds::factors : Holds::numbers);
}

}  // namespace attncheck
