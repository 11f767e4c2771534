#include "bench/workloads.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/keyed_random.h"
#include "core/mla/listed_cache.h"

namespace attncheck::bench {
namespace {

template <class Value>
Tensor tensor_of(DType dtype, const Shape& shape, Value value) {
  const Tensor tensor = Tensor::zeros(dtype, shape);
  std::vector<double> row(shape.back());
  for (int64_t first = 0; first < tensor.numel(); first += shape.back()) {
    for (int64_t i = 0; i < shape.back(); ++i) row[i] = value(first + i);
    tensor.write_row(tensor.data + first * size_of(dtype), row.data());
  }
  return tensor;
}

Tensor normal(std::string_view label, DType dtype, const Shape& shape, double deviation = 1) {
  const KeyedRandom random = KeyedRandom(0)(label);
  return tensor_of(dtype, shape, [&](int64_t i) { return deviation * random[i].normal(); });
}

struct Paging {
  Tensors inputs;  // cu_seqlens_q, seq_lens and block_table
  int64_t tokens = 0;
  int64_t pages = 0;
};

Paging page_out(const Requests& requests, int64_t page_size) {
  std::vector<int64_t> starts{0};
  std::vector<int64_t> lengths;
  int64_t pages = 0;
  int64_t widest = 0;
  for (const auto [queries, keys] : requests) {
    starts.push_back(starts.back() + queries);
    lengths.push_back(keys);
    pages += ceil_div(keys, page_size);
    widest = std::max(widest, ceil_div(keys, page_size));
  }
  std::vector<int64_t> order(pages);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [random = KeyedRandom(0)("pages")](int64_t page) { return random[page].bits(); });

  std::vector<int64_t> table;
  auto next = order.begin();
  for (const int64_t keys : lengths) {
    for (int64_t column = 0; column < widest; ++column)
      table.push_back(column * page_size < keys ? *next++ : 0);
  }
  return {{{"cu_seqlens_q", Tensor::of(DType::i32, starts)},
           {"seq_lens", Tensor::of(DType::i32, lengths)},
           {"block_table", Tensor::of(DType::i32, table).reshaped({std::ssize(requests), widest})}},
          starts.back(),
          pages};
}

Tensor key_scales(const Shape& shape) {
  const KeyedRandom random = KeyedRandom(0)("k_scale");
  return tensor_of(DType::f32, shape, [&](int64_t i) { return random[i].uniform(0.005, 0.015); });
}

// A page holds all of its codes, and then a scale for each key.
Tensor index_cache(const IndexShape& s, int64_t pages) {
  const Tensor codes = normal("k", DType::e4m3fn, {pages, s.page_size * s.head_dim}, 100);
  const Tensor scales = key_scales({pages, s.page_size});
  const Tensor cache = Tensor::zeros(DType::u8, {pages, s.page_size * (s.head_dim + 4)});
  for (int64_t page = 0; page < pages; ++page) {
    std::memcpy(cache.at(page), codes.at(page), codes.shape[1]);
    std::memcpy(cache.at(page, codes.shape[1]), scales.at(page), s.page_size * sizeof(float));
  }
  return cache;
}

// Its numbers are about 1 in size. Any byte is two e2m1 codes, so those are FP8 codes too.
Tensor packed_cache(std::string_view label, const PackedEntry& entry, int64_t pages, int64_t page_size) {
  const Tensor cache = Tensor::zeros(DType::u8, {pages, page_size, entry.bytes()});
  const Tensor codes = normal(label, DType::e4m3fn, {pages * page_size, entry.code_bytes()}, 64);
  const Tensor tails = normal(label, PackedEntry::kRope, {pages * page_size, entry.tail()});
  const KeyedRandom random = KeyedRandom(0)(label)("scales");
  for (int64_t slot = 0; slot < pages * page_size; ++slot) {
    const PackedParts parts(entry, cache, slot);
    std::copy_n(codes.at(slot), entry.code_bytes(), parts.codes.data);
    std::copy_n(tails.at(slot), entry.tail_bytes(), parts.rope.data);
    for (int64_t b = 0; b < entry.blocks(); ++b) {
      const auto exponent = static_cast<int>(random[slot][b].below(3));
      parts.set_scale(b, std::ldexp(entry.code_type() == DType::u8 ? 0.125 : 0x1p-7, exponent));
    }
  }
  return cache;
}

}  // namespace

int64_t causal_pairs(const Requests& requests) {
  int64_t pairs = 0;
  for (const auto [queries, keys] : requests) pairs += queries * keys - queries * (queries - 1) / 2;
  return pairs;
}

Case attention_case(const AttentionShape& s) {
  auto [inputs, tokens, pages] = page_out(s.requests, s.page_size);
  inputs["q"] = normal("q", DType::bf16, {tokens, s.heads, s.head_dim});
  for (const char* name : {"k_cache", "v_cache"})
    inputs[name] = normal(name, s.cache, {pages, s.page_size, s.kv_heads, s.head_dim});
  return {.op = "attention", .params = {{"causal", true}}, .inputs = inputs};
}

Case mla_decode_case(const MlaShape& s) {
  auto [inputs, tokens, pages] = page_out(s.requests, s.page_size);
  inputs["q"] = normal("q", DType::bf16, {tokens, s.heads, s.latent_dim + s.rope_dim});
  inputs["kv_cache"] = normal("kv_cache", s.cache, {pages, s.page_size, s.latent_dim + s.rope_dim});
  Params params{{"scale", 1 / std::sqrt(192.0)}, {"latent_dim", s.latent_dim}};
  if (s.window_left >= 0) params["window_left"] = s.window_left;
  return {.op = "mla_decode", .params = params, .inputs = inputs};
}

Case sparse_mla_case(const SparseShape& s) {
  Case c{.op = "sparse_mla",
         .params = {{"scale", 1 / std::sqrt(512.0)}, {"latent_dim", s.lists[0].entry().latent_dim}},
         .inputs = {{"q", normal("q", DType::bf16, {s.tokens, s.heads, s.head_dim()})}}};
  for (size_t n = 0; n < s.lists.size(); ++n) {
    const ListNames& names = n == 0 ? kFirstList : kExtraList;
    const SparseShape::List& list = s.lists[n];
    const int64_t pages = ceil_div(s.tokens * list.topk, s.page_size);
    c.params[names.format] = name_of(list.format);
    c.inputs[names.cache] = packed_cache(names.cache, list.entry(), pages, s.page_size);
    c.inputs[names.indices] = page_out(Requests(s.tokens, {1, list.topk}), 1).inputs.at("block_table");
  }
  return c;
}

Case index_logits_case(const IndexShape& s) {
  auto [inputs, tokens, pages] = page_out(s.requests, s.page_size);
  inputs["q"] = normal("q", DType::e4m3fn, {tokens, s.heads, s.head_dim}, 100);
  inputs["weights"] = normal("weights", DType::f32, {tokens, s.heads}, 1e-4);
  inputs["cache"] = index_cache(s, pages);
  return {.op = "index_logits", .inputs = inputs};
}

Case ragged_index_logits_case(const IndexShape& s) {
  Case c = index_logits_case(s);
  std::vector<int64_t> ks;
  std::vector<int64_t> ke;
  int64_t first = 0;
  for (const auto [queries, keys] : s.requests) {
    for (int64_t j = keys - queries; j < keys; ++j) {
      ks.push_back(first);
      ke.push_back(first + j + 1);
    }
    first += keys;
  }
  c.inputs = {{"q", c.inputs.at("q")},
              {"weights", c.inputs.at("weights")},
              {"k", normal("k", DType::e4m3fn, {first, s.head_dim}, 100)},
              {"k_scale", key_scales({first})},
              {"ks", Tensor::of(DType::i32, ks)},
              {"ke", Tensor::of(DType::i32, ke)}};
  return c;
}

Case indexer_case(const IndexShape& s) {
  auto [inputs, tokens, pages] = page_out(s.requests, s.page_size);
  std::vector<int64_t> positions;
  std::vector<int64_t> slots;
  for (int64_t b = 0; b < std::ssize(s.requests); ++b) {
    for (int64_t j = s.requests[b].keys - s.requests[b].queries; j < s.requests[b].keys; ++j) {
      positions.push_back(j);
      slots.push_back(inputs["block_table"].integer(b, j / s.page_size) * s.page_size + j % s.page_size);
    }
  }
  inputs["positions"] = Tensor::of(DType::i32, positions);
  inputs["slot_mapping"] = Tensor::of(DType::i64, slots);
  inputs["cache"] = index_cache(s, pages);
  inputs["hidden"] = normal("hidden", DType::bf16, {tokens, s.hidden_dim});
  inputs["q_latent"] = normal("q_latent", DType::bf16, {tokens, s.q_latent_dim});
  const auto add_weights = [&to = inputs](const char* name, int64_t rows, int64_t columns) {
    to[name] = normal(name, DType::bf16, {rows, columns}, 1 / std::sqrt(columns));
  };
  add_weights("wq", s.heads * s.head_dim, s.q_latent_dim);
  add_weights("wk", s.head_dim, s.hidden_dim);
  add_weights("w_gate", s.heads, s.hidden_dim);
  inputs["k_norm_weight"] = Tensor::full(DType::f32, {s.head_dim}, 1);
  inputs["k_norm_bias"] = normal("k_norm_bias", DType::f32, {s.head_dim}, 0.1);
  return {.op = "indexer", .params = {{"k", s.k}, {"rope_dim", s.head_dim / 2}}, .inputs = inputs};
}

Case topk_case(const TopkShape& s) {
  const KeyedRandom random = KeyedRandom(0)("logits");
  const Tensor logits = tensor_of(DType::f32, {s.rows, s.length}, [&](int64_t i) {
    return s.clustered ? random[i].uniform(1, 1.245) : random[i].normal();
  });
  return {.op = "topk",
          .params = {{"k", s.k}},
          .inputs = {{"logits", logits}, {"lengths", Tensor::of(DType::i32, std::vector(s.rows, s.length))}}};
}

}  // namespace attncheck::bench
