#include "harness/ops/mla/sparse_mla_hypotheses.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.h"
#include "harness/ops/attention/hypotheses/softmax_rows.h"
#include "harness/ops/attention/hypotheses/weight_probe.h"
#include "reference/mla/mla.h"

namespace attncheck {
namespace {

// Considers a kernel that reads each entry of the caches in these formats as `change` leaves it.
void as_if_entries(HypothesisTester& tester, const SparseMlaArgs& args, const Hypothesis& hypothesis,
                   const std::vector<CacheFormat>& formats,
                   const std::function<void(const PackedParts&)>& change) {
  std::vector<const ListedCache*> lists = args.lists();
  std::erase_if(lists, [&](const ListedCache* list) {
    return std::ranges::count(formats, list->layout().format) == 0;
  });
  if (lists.empty()) return;
  tester.as_if(hypothesis, [&](Case& other, Contract& /*terms*/) {
    for (const ListedCache* list : lists) {
      const Tensor cache = other.inputs[list->names.cache] = list->kv_cache.clone();
      for (int64_t slot = 0; slot < list->slots(); ++slot) change(PackedParts(list->layout(), cache, slot));
    }
  });
}

// Block b gets scale_of(scales, b).
auto rescaling(std::function<double(const std::vector<double>&, int64_t)> scale_of) {
  return [scale_of = std::move(scale_of)](const PackedParts& parts) {
    std::vector<double> scales(parts.layout.blocks());
    for (int64_t b = 0; b < std::ssize(scales); ++b) scales[b] = parts.scale(b);
    for (int64_t b = 0; b < std::ssize(scales); ++b) parts.set_scale(b, scale_of(scales, b));
  };
}

void propose_misread_entries(HypothesisTester& tester, const SparseMlaArgs& args) {
  using enum CacheFormat;
  using Scales = const std::vector<double>&;
  const std::vector<std::pair<const char*, double (*)(double)>> roundings{
      {"down", [](double x) { return std::floor(x); }},
      {"up", [](double x) { return std::ceil(x); }},
      {"off", [](double x) { return std::round(x); }},
      {"off",
       [](double x) { return std::floor(x + std::log2(4.0 / 3)); }}};  // half way is 1.5, not the root of 2
  for (const auto& rounding : roundings) {
    as_if_entries(tester, args,
                  {cause::kScaleRounded,
                   fmt::format("the cache's scales are rounded {} to powers of two", rounding.first)},
                  {v32, v41_fp4}, rescaling([&](Scales s, int64_t b) {
                    return std::exp2(rounding.second(std::log2(s[b])));
                  }));
  }
  const std::vector all{v32, v4, v41, v41_fp4};
  as_if_entries(tester, args, {cause::kDescale, "an entry's first scale serves all its blocks"}, all,
                rescaling([](Scales s, int64_t /*b*/) { return s[0]; }));
  as_if_entries(tester, args, {cause::kDescale, "a scale serves twice as many codes as it should"}, all,
                rescaling([](Scales s, int64_t b) { return s[b / 2]; }));
  as_if_entries(tester, args, {cause::kDescale, "each block gets its neighbour's scale"}, all,
                rescaling([](Scales s, int64_t b) { return s[std::min(b ^ 1, std::ssize(s) - 1)]; }));
  as_if_entries(tester, args,
                {cause::kDescale, "the cache's codes count half",
                 "they are read as e4m3fnuz, or e8m0 with a bias of 128"},
                {v4, v41}, rescaling([](Scales s, int64_t b) { return std::max(s[b] / 2, 0x1p-127); }));
  as_if_entries(tester, args, {cause::kWrongIndex, "the two e2m1 codes of each byte are swapped"}, {v41_fp4},
                [](const PackedParts& parts) {
                  for (std::byte& pair : std::span(parts.codes.data, parts.codes.numel()))
                    pair = pair << 4 | pair >> 4;
                });
}

void propose_misread_lists(HypothesisTester& tester, const SparseMlaArgs& args) {
  const auto to_slot_0 = [](double slot, int64_t /*i*/) { return std::max(slot, 0.0); };
  tester.as_if_input({cause::kExtraKeys, "a negative index attends to slot 0"}, "indices", to_slot_0);
  tester.as_if({cause::kKeysDropped, "a slot that a list repeats counts only once"},
               [&](Case& other, Contract& /*terms*/) {
                 for (const ListedCache* list : args.lists()) {
                   const Tensor indices = other.inputs[list->names.indices] =
                       other.inputs.at(list->names.indices).clone();
                   for (int64_t token = 0; token < indices.shape[0]; ++token) {
                     std::set<int64_t> listed;
                     for (int64_t n = 0; n < indices.shape[1]; ++n) {
                       if (!listed.insert(indices.integer(token, n)).second)
                         indices.write(indices.at(token, n), -1);
                     }
                   }
                 }
               });
  if (!args.extra) return;
  tester.as_if_input({cause::kExtraKeys, "a negative entry of extra_indices attends to slot 0"},
                     "extra_indices", to_slot_0);
  for (const ListedCache* list : args.lists()) {
    tester.as_if_input({cause::kKeysDropped, fmt::format("the keys of {} are left out", list->names.cache)},
                       list->names.indices, [](double /*slot*/, int64_t /*i*/) { return -1.0; });
  }
  tester.as_if({cause::kWrongKeys, "extra_indices are looked up in kv_cache"},
               [&](Case& other, Contract& /*terms*/) {
                 other.inputs["extra_cache"] = args.kv_cache;
                 other.params.erase("extra_format");
               });
}

// A cache's latents as [pages,P,1,width]. Those of a packed cache are its codes, once its scales are 1.
Tensor probed_latents(const ListedCache& list, int64_t width) {
  Tensor latents = list.kv_cache;
  if (list.is_packed()) {
    latents.dtype = list.layout().code_type();
    latents.strides[1] = list.layout().offsets_in(list.kv_cache).entry_stride;
    for (int64_t slot = 0; slot < list.slots(); ++slot) {
      const PackedParts parts = list.parts(slot);
      for (int64_t b = 0; b < parts.layout.blocks(); ++b) parts.set_scale(b, 1);
    }
  }
  return latents.unsqueezed(2).slice(3, 0, width);
}

// Each token is a request, whose keys are the slots that it lists.
ValueStore listed_store(const Case& c) {
  const auto args = SparseMlaArgs::read(c.inputs, c.params);
  ValueStore store{reference::sparse_mla_problem(args)};
  const int64_t width = std::min(args.layout().coded(), args.lists().back()->layout().coded());
  for (const ListedCache* list : args.lists()) store.tensors.push_back(probed_latents(*list, width));
  for (int64_t token = 0; token < args.tokens(); ++token) {
    auto& places = store.requests.emplace_back();
    for (int64_t j = 0; j < args.keys(token); ++j) {
      const auto [list, slot] = args.key(token, j);
      places.push_back(
          {list == &args ? 0U : 1U, slot < 0 ? -1 : slot / list->page_size(), slot % list->page_size()});
    }
  }
  return store;
}

}  // namespace

void sparse_mla_hypotheses(HypothesisTester& tester) {
  const auto args = SparseMlaArgs::read(tester.c().inputs, tester.c().params);
  const reference::Problem problem = reference::sparse_mla_problem(args);
  const SoftmaxRows rows(tester, problem, problem,
                         tester.contract().arithmetic_for(args.q.dtype, args.out_dtype));
  softmax_hypotheses(rows, 1);
  softmax_roundings(rows, {args.q.dtype});
  propose_misread_lists(tester, args);
  if (args.is_packed()) propose_misread_entries(tester, args);
}

// A probe writes single numbers into the cache, and an e2m1 code is no element of a tensor.
void sparse_mla_probes(HypothesisTester& tester) {
  const auto args = SparseMlaArgs::read(tester.c().inputs, tester.c().params);
  const auto is_fp4 = [](const ListedCache* list) { return list->layout().code_type() == DType::u8; };
  if (std::ranges::any_of(args.lists(), is_fp4)) {
    tester.abstain();
  } else {
    probe_keys(tester, listed_store);
  }
}

}  // namespace attncheck
