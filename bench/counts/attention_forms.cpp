#include "bench/counts/attention_forms.h"

#include <algorithm>
#include <numeric>

#include "core/keyed_random.h"

namespace attncheck::bench {
namespace {

// No byte is NaN in e4m3fn.
Tensor random_codes(const std::string& label, DType dtype, const Shape& shape) {
  const KeyedRandom random = KeyedRandom(0)(label);
  const Tensor codes = Tensor::zeros(dtype, shape);
  for (int64_t i = 0; i < codes.numel(); ++i)
    codes.data[i] = static_cast<std::byte>(random[i].bits() & 0xfeU);
  return codes;
}

Tensor random_scales(const std::string& label, DType dtype, const Shape& shape, double least) {
  const KeyedRandom random = KeyedRandom(0)(label);
  const Tensor scales =
      Tensor::zeros(dtype, {std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies())});
  std::vector<double> values(scales.numel());
  for (int64_t i = 0; i < scales.numel(); ++i) values[i] = random[i].uniform(least, 2 * least);
  scales.write_row(scales.data, values.data());
  return scales.reshaped(shape);
}

}  // namespace

Case scaled_attention_case(const AttentionShape& s, KvFormat format, DType scale_type) {
  AttentionShape no_keys = s;  // for its page table and q
  no_keys.kv_heads = 0;
  Case c = attention_case(no_keys);
  const KvForm form{.format = format};
  const Shape sizes{c.inputs.at("k_cache").shape[0], s.page_size, s.kv_heads, s.head_dim};
  for (const std::string part : {"k", "v"}) {
    c.inputs[part + "_cache"] = random_codes(part, s.cache, form.cache_shape(KvPart::keys, s.cache, sizes));
    c.inputs[part + "_scale_cache"] =
        random_scales(part, scale_type, form.scale_shape(sizes), format == KvFormat::nvfp4 ? 0.25 : 0.01);
  }
  c.params["kv_format"] = kKvFormatNames[static_cast<size_t>(format)];
  return c;
}

Case chosen_attention_case(const AttentionShape& shape, const ChosenShape& lists) {
  Case c = attention_case(shape);
  std::vector<int64_t> chosen;
  for (const auto [queries, keys] : shape.requests) {
    for (int64_t position = keys - queries; position < keys; ++position) {
      for (int64_t list = 0; list < lists.count; ++list) {
        std::vector<int64_t> blocks(position / lists.block);
        std::iota(blocks.begin(), blocks.end(), 0);
        const KeyedRandom random = KeyedRandom(0)("chosen")[std::ssize(chosen)];
        std::ranges::sort(blocks, {}, [&](int64_t block) { return random[block].bits(); });
        blocks.resize(lists.entries - 1);
        blocks.push_back(position / lists.block);
        std::ranges::sort(blocks);
        chosen.insert(chosen.end(), blocks.begin(), blocks.end());
      }
    }
  }
  c.inputs["chosen"] =
      Tensor::of(DType::i32, chosen).reshaped({c.inputs.at("q").shape[0], lists.count, lists.entries});
  c.params["chosen_block"] = lists.block;
  return c;
}

}  // namespace attncheck::bench
