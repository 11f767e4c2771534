// Laws of attention that need no oracle. They hold for the reference and for every backend.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/attention/request.h"
#include "harness/ops/attention/attention.h"
#include "property_tests/support/kernel_under_test.h"

namespace attncheck::testing {
namespace {

// The same keys in another form, on shuffled pages of this size, with NaN in all else.
Case with_keys_in(const Case& c, KeyForm form, int64_t page_size, bool heads_first) {
  const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
  Case moved = c;
  for (const char* name : {"k", "v", "cu_seqlens_k", "k_cache", "v_cache", "block_table", "seq_lens",
                           "kv_indptr", "kv_indices", "kv_last_page_len"}) {
    moved.inputs.erase(name);
  }
  std::vector<int64_t> first_page{0}, lengths, last_lengths;
  for (int64_t b = 0; b < args.batch(); ++b) {
    lengths.push_back(args.paging.keys(b));
    last_lengths.push_back((lengths[b] + page_size - 1) % page_size + 1);
    first_page.push_back(first_page[b] + ceil_div(lengths[b], page_size));
  }
  std::vector<int64_t> pages(first_page.back() + 1);
  std::iota(pages.begin(), pages.end(), 0);
  if (form != KeyForm::ragged) std::shuffle(pages.begin(), pages.end(), std::mt19937_64(pages.size()));

  for (const auto& [name, source] : {std::pair{std::string("k"), args.k}, {"v", args.v}}) {
    const Tensor cache =
        Tensor::zeros(source.dtype, {std::ssize(pages), page_size, source.shape[2], source.shape[3]});
    cache.fill(kNaN);
    for (int64_t b = 0; b < args.batch(); ++b) {
      for (int64_t j = 0; j < lengths[b]; ++j) {
        const Slot slot = args.paging.locate(b, j);
        cache.select(0, pages[first_page[b] + j / page_size])
            .select(0, j % page_size)
            .copy_from(source.select(0, slot.page).select(0, slot.offset));
      }
    }
    moved.inputs[form == KeyForm::ragged ? name : name + "_cache"] =
        (form == KeyForm::ragged ? cache.select(1, 0)
         : heads_first           ? cache.transposed(1, 2)
                                 : cache)
            .clone();
  }
  moved.params["layout"] = heads_first ? "HND" : "NHD";
  const auto add = [&](const char* name, const std::vector<int64_t>& values) {
    moved.inputs[name] = Tensor::of(DType::i32, values);
  };
  if (form == KeyForm::ragged) {
    add("cu_seqlens_k", first_page);
  } else if (form == KeyForm::csr) {
    add("kv_indptr", first_page);
    add("kv_indices", pages);
    add("kv_last_page_len", last_lengths);
  } else {
    add("seq_lens", lengths);
    const Tensor table = moved.inputs["block_table"] =
        Tensor::zeros(DType::i32, {args.batch(), std::ssize(pages)});
    table.fill(-1);
    for (int64_t b = 0; b < args.batch(); ++b) {
      for (int64_t i = first_page[b]; i < first_page[b + 1]; ++i)
        table.write(table.at(b, i - first_page[b]), static_cast<double>(pages[i]));
    }
  }
  return moved;
}

Tensors rows_of(const Tensors& outputs, int64_t first, int64_t count) {
  Tensors rows;
  for (const auto& [name, tensor] : outputs) rows[name] = tensor.slice(0, first, first + count);
  return rows;
}

TEST(Laws, MovingPagesChangesNothing) {
  KernelUnderTest kernel("attention");
  for_cases(kernel.source({"form=block_table"}), 20, [&](const Case& c) {
    const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
    EXPECT_TRUE(kernel.same(
        kernel.outputs(c),
        kernel.outputs(with_keys_in(c, KeyForm::block_table, args.paging.page_size, args.heads_first))));
  });
}

TEST(Laws, TheThreeFormsOfKeysAgree) {
  KernelUnderTest kernel("attention");
  for_cases(kernel.source(), 20, [&](const Case& c) {
    const Tensors ragged = kernel.outputs(with_keys_in(c, KeyForm::ragged, 1, false));
    EXPECT_TRUE(kernel.same(ragged, kernel.outputs(with_keys_in(c, KeyForm::block_table, 16, false))));
    EXPECT_TRUE(kernel.same(ragged, kernel.outputs(with_keys_in(c, KeyForm::csr, 5, true))));
  });
}

void expect_same_requests(KernelUnderTest& kernel, const Case& c, const std::vector<int64_t>& order) {
  const AttentionArgs args = AttentionArgs::read(c.inputs, c.params);
  const std::vector<Request> requests = requests_of(args);
  const Tensors whole = kernel.outputs(c);
  const Tensors selected = kernel.outputs(select_requests(c, order));
  int64_t token = 0;
  for (const int64_t b : order) {
    EXPECT_TRUE(kernel.same(rows_of(whole, requests[b].first_token, requests[b].queries),
                            rows_of(selected, token, requests[b].queries)))
        << "request " << b;
    token += requests[b].queries;
  }
}

TEST(Laws, TheOrderOfABatchChangesNothing) {
  KernelUnderTest kernel("attention");
  for_cases(kernel.source({"batch=4"}), 20,
            [&](const Case& c) { expect_same_requests(kernel, c, {2, 0, 3, 1}); });
}

// More requests than a warp has lanes, so a block that searches for its own needs a second round.
TEST(Laws, ARequestIsFoundInALongUnevenBatch) {
  KernelUnderTest kernel("attention");
  const Names many{"batch=150", "kv_heads=1", "group=17", "head_dim=8", "unequal_head_dims=false", "lk=9"};
  for_cases(kernel.source(many), 3,
            [&](const Case& c) { expect_same_requests(kernel, c, {149, 64, 32, 0}); });
}

TEST(Laws, SinksAndSlopesMayHaveAnyOfTheirTypes) {
  KernelUnderTest kernel("attention");
  for_cases(kernel.source({"group=2", "kv_heads=1", "empty_rows=true"}), 6, [&](Case c) {
    const auto outputs_with = [&](DType dtype) {
      c.inputs["sinks"] = tensor(dtype, {2}, {1.5, -0x1.fep127});
      c.inputs["alibi_slopes"] = tensor(dtype == DType::f32 ? dtype : DType::f16, {2}, {0.25, 0.125});
      return kernel.outputs(c);
    };
    EXPECT_TRUE(kernel.same(outputs_with(DType::f32), outputs_with(DType::bf16)));
  });
}

// With this many KV heads and keys, the usual mode would split a lone request differently.
TEST(Laws, InTheBatchInvariantModeNeighboursChangeNothing) {
  KernelUnderTest kernel("attention", "batch-invariant");
  const Names crowded{"batch=12", "kv_heads=16", "group=1",         "head_dim=8", "unequal_head_dims=false",
                      "lq=1",     "lk=1100",     "num_splits=false"};
  for_cases(kernel.source(crowded), 2, [&](const Case& c) { expect_same_requests(kernel, c, {5}); });
}

}  // namespace
}  // namespace attncheck::testing
