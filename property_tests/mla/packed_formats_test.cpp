// Sparse MLA on DeepSeek V4's and V4.1's caches: their layouts, bad input, and what the verdict catches.
#include <cmath>

#include "core/mla/mla.h"
#include "harness/ops/input_contents.h"
#include "property_tests/support/support.h"

namespace attncheck::testing {
namespace {

constexpr auto kEverySparseForm = R"({"supports": {
    "cache_format": "any", "descale": "any", "extra_cache": "any", "extra_format": "any", "extra_topk": "any",
    "extra_page_size": "any", "extra_length": "any"}})";

// One query of zeros lists slot 4, which is row 1 of page 1.
Case one_packed_key(const std::string& format, int64_t bytes) {
  return {"sparse_mla",
          {{"scale", 0.1}, {"latent_dim", int64_t{512}}, {"cache_format", format}},
          {{"q", Tensor::zeros(DType::bf16, {1, 1, 512})},
           {"kv_cache", Tensor::zeros(DType::u8, {2, 3, bytes})},
           {"indices", tensor(DType::i32, {1, 1}, {4})}}};
}

void set_page_bytes(const Case& c, const std::map<int64_t, int>& bytes) {
  for (const auto& [at, byte] : bytes) c.inputs.at("kv_cache").at(1)[at] = static_cast<std::byte>(byte);
}

// The e4m3fn codes 0x38 and 0xc4 are 1 and -3.
TEST(PackedFormats, TheOutputOfOneKeyIsItsEntry) {
  struct Entry {
    std::string format;
    int64_t bytes;
    std::map<int64_t, int> page;
    std::map<int64_t, double> numbers;
  };
  const std::vector<Entry> table{
      {"v4",
       584,
       {{576 + 63, 0x38}, {576 + 447, 0xc4}, {576 + 575, 0x40}, {1736, 130}, {1742, 126}, {1743, 255}},
       {{63, 8}, {447, -1.5}, {511, 2}}},
      {"v41",
       528,
       {{528 + 32, 0x38}, {528 + 511, 0xc4}, {528 + 513, 0}, {528 + 527, 128}},
       {{32, 0x1p-127}, {511, -6}}},
      {"v41_fp4",
       288,
       {{288 + 8, 0xf1}, {288 + 255, 0x50}, {288 + 257, 0xc4}, {288 + 287, 0x01}},
       {{16, -1.5}, {17, 18}, {511, 3 * 0x1p-9}}}};
  for (const Entry& entry : table) {
    const Case c = one_packed_key(entry.format, entry.bytes);
    set_page_bytes(c, entry.page);
    EXPECT_NO_THROW(CaseCheck(c, operation_named(c.op).contract("")));
    const Tensor out = operation_named(c.op).reference(c).at("out");
    for (int64_t i = 0; i < 512; ++i)
      EXPECT_EQ(out.real(0, 0, i), entry.numbers.contains(i) ? entry.numbers.at(i) : 0)
          << entry.format << " " << i;
  }
}

TEST(PackedFormats, BadInputIsNamed) {
  const auto bytes = [](int64_t width) { return Tensor::zeros(DType::u8, {1, 2, width}); };
  const auto with_extra = [&](const Tensor& cache, double slot) {
    return [=](Case& c) {
      c.inputs.insert({{"extra_cache", cache}, {"extra_indices", tensor(DType::i32, {1, 1}, {slot})}});
    };
  };
  const std::vector<std::pair<std::function<void(Case&)>, std::string>> table{
      {[](Case& c) { c.params["cache_format"] = "v5"; }, "one of v32, v4, v41, v41_fp4"},
      {[](Case& c) { c.params["cache_format"] = "v41"; }, "must be [pages,P,bytes=528]"},
      {[](Case& c) { c.params["latent_dim"] = int64_t{448}; }, "needs C = 512 and R = 0"},
      {[](Case& c) { c.inputs["kv_cache"] = Tensor::zeros(DType::bf16, {2, 3, 512}); }, "needs u8"},
      {[](Case& c) { c.inputs["q"] = Tensor::zeros(DType::e4m3fn, {1, 1, 512}); },
       "q is e4m3fn, but cache_format"},
      {[](Case& c) { c.inputs["kv_cache"] = Tensor::zeros(DType::u8, {2, 3, 592}).slice(2, 0, 584); },
       "page must be contiguous"},
      {[](Case& c) { c.inputs["kv_descale"] = Tensor::full(DType::f32, {1}, 1); }, "takes no kv_descale"},
      {[](Case& c) { c.inputs["q_descale"] = Tensor::full(DType::f32, {1}, kNaN); }, "q_descale"},
      {[](Case& c) { set_page_bytes(c, {{1738, 255}}); }, "kv_cache[1,1].scales[2] is NaN"},
      {[](Case& c) { set_page_bytes(c, {{576 + 9, 0x7f}}); }, "kv_cache[1,1].codes[9] is NaN"},
      {[](Case& c) { c.params["extra_format"] = "v4"; }, "there is no 'extra_cache'"},
      {[](Case& c) { c.inputs["extra_length"] = Tensor::of(DType::i32, {0}); }, "there is no 'extra_cache'"},
      {[&](Case& c) { c.inputs["extra_cache"] = bytes(584); }, "'extra_indices'"},
      {with_extra(bytes(288), 0), "extra_format \"v4\""},
      {with_extra(Tensor::zeros(DType::bf16, {1, 2, 512}), 0), "extra_cache is bf16, but must be u8"},
      {with_extra(bytes(584), 2), "extra_indices[0][0] is 2, but extra_cache has 2 slots"}};
  for (const auto& [change, message] : table) {
    Case c = one_packed_key("v4", 584);
    change(c);
    EXPECT_TRUE(rejects([&] { CaseCheck(c, operation_named(c.op).contract("")); }, message));
  }
}

// The reference on a changed call, with its output in the call's types.
KernelFn kernel_misreading(const std::function<void(Case&)>& change) {
  return [change](Call call) {
    for (auto& [name, input] : call.inputs) input = input.clone();
    Case c = case_of(call);
    change(c);
    CallResult result{{}, operation_named(c.op).reference(c)};
    for (auto& [name, output] : result.outputs) {
      const Tensor exact = output.reshaped({output.numel()});
      output = Tensor::zeros(call.outputs.at(name).dtype, output.shape);
      const Tensor flat = output.reshaped({output.numel()});
      for (int64_t i = 0; i < flat.numel(); ++i) flat.write(flat.at(i), exact.real(i));
    }
    return result;
  };
}

auto in_each_entry(const std::function<void(const PackedParts&)>& change) {
  return [change](Case& c) {
    const auto args = SparseMlaArgs::read(c.inputs, c.params);
    const ListedCache& last = args.extra ? *args.extra : args;
    for (int64_t slot = 0; slot < last.slots(); ++slot) change(last.parts(slot));
  };
}

TEST(PackedFormats, FaultsAreCaughtInAFewCases) {
  const auto last_scale_is_the_one_before = in_each_entry([](const PackedParts& parts) {
    parts.set_scale(parts.layout.blocks() - 1, parts.scale(parts.layout.blocks() - 2));
  });
  const auto ignoring = [](const char* name) { return [name](Case& c) { c.inputs.erase(name); }; };
  const std::vector<std::pair<Names, std::function<void(Case&)>>> table{
      {{"cache_format=v4"}, last_scale_is_the_one_before},
      {{"cache_format=v41", "extra_format=v41_fp4", "extra_topk=9"}, last_scale_is_the_one_before},
      {{"cache_format=v41_fp4", "extra_cache=false"}, in_each_entry([](const PackedParts& parts) {
         *parts.codes.data = *parts.codes.data << 4 | *parts.codes.data >> 4;
       })},
      {{"cache_format=v4", "extra_length=true", "extra_topk=9", "poison=stale"}, ignoring("extra_length")},
      {{"cache_format=v41", "extra_topk=9"},
       [](Case& c) { c.inputs.at("extra_indices").select(1, 8).fill(-1); }},
      {{"descale=tensor", "extra_cache=false"}, ignoring("kv_descale")},
      {{"descale=tensor", "extra_cache=false"}, ignoring("q_descale")}};
  for (auto [settings, change] : table) {
    settings.insert(settings.end(), {"heads=2", "topk=12", "calls=once", "page_size=4"});
    const CaseSource source = source_of("sparse_mla", settings, kEverySparseForm);
    bool caught = false;
    for (int64_t index = 0; index < 16 && !caught; ++index) {
      const Case c = source.generate(index);
      EXPECT_FALSE(CaseCheck(c, source.contract).run(kernel_misreading([](Case& /*right*/) {})).failed());
      caught = CaseCheck(c, source.contract).run(kernel_misreading(change)).failed();
    }
    EXPECT_TRUE(caught) << join(settings);
  }
}

TEST(PackedFormats, GeneratedStridesLeaveAV4PageWhole) {
  const Names settings{"cache_format=v4", "extra_format=same", "extra_topk=3", "topk=5",
                       "heads=1",         "page_size=3",       "strided=true"};
  int64_t with_gaps = 0;
  for_cases(source_of("sparse_mla", settings, kEverySparseForm), 12, [&](const Case& c) {
    for (const char* name : {"kv_cache", "extra_cache"}) {
      const Tensor& cache = c.inputs.at(name);
      const Shape strides = Placement::parse(c.placement).layout_of(name, cache).strides;
      EXPECT_EQ(strides[1], 584);
      with_gaps += strides[0] > cache.strides[0] ? 1 : 0;
    }
  });
  EXPECT_GT(with_gaps, 0);
}

TEST(PackedFormats, ABaselineFillsWholeRows) {
  for (const auto& [format, bytes] : {std::pair{"v4", 584}, {"v41", 528}, {"v41_fp4", 288}}) {
    Case c = one_packed_key(format, bytes);
    c.inputs["kv_cache"] = c.inputs["kv_cache"].reshaped({6, 1, bytes});
    int64_t filled = 0;
    for (const RowField& field : fields_of(c, "kv_cache")) filled += field.count * size_of(field.dtype);
    EXPECT_EQ(filled, bytes);
  }
}

TEST(PackedFormats, ABaselineFillsWholePagesOfSplitEntries) {
  const Case c = one_packed_key("v4", 584);
  int64_t filled = 0;
  for (const RowField& field : fields_of(c, "kv_cache")) filled += field.count * size_of(field.dtype);
  EXPECT_EQ(filled, c.inputs.at("kv_cache").select(0, 0).bytes());
}

TEST(MlaWindow, OneKeyTooWideOrNarrowFails) {
  const Names settings{"window_left=5", "heads=2",    "latent_dim=16", "lk=40",
                       "lq=2",          "calls=once", "poison=stale"};
  const CaseSource source = source_of("mla_decode", settings, R"({"supports": {"window_left": "any"}})");
  for (const int64_t window : {4, 5, 6}) {
    const KernelFn kernel = kernel_misreading([=](Case& c) { c.params["window_left"] = window; });
    int64_t failures = 0;
    for (int64_t index = 0; index < 6; ++index)
      failures += CaseCheck(source.generate(index), source.contract).run(kernel).failed() ? 1 : 0;
    EXPECT_EQ(failures > 0, window != 5) << window;
  }
}

}  // namespace
}  // namespace attncheck::testing
