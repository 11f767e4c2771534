#include "harness/import/flashinfer_calls.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/limits.h"
#include "harness/backend/backend.h"
#include "harness/import/case_folder.h"
#include "harness/import/pages.h"

namespace attncheck::importing {
namespace {

// Arguments that only choose types, memory or a schedule. A case takes its types from the tensors.
const Names kHarmless{"float_workspace_buffer",
                      "workspace_buffer",
                      "multi_ctas_kv_counter_buffer",
                      "use_tensor_cores",
                      "enable_pdl",
                      "non_blocking",
                      "out",
                      "lse",
                      "return_lse",
                      "q_data_type",
                      "kv_data_type",
                      "o_data_type",
                      "data_type",
                      "o_dtype",
                      "out_dtype",
                      "output_dtype",
                      "fixed_split_size",
                      "disable_split_kv",
                      "max_q_len",
                      "max_total_num_rows",
                      "max_token_per_sequence",
                      "max_sequence_kv",
                      "uniform_q_len",
                      "qo_indptr_cpu",
                      "kv_indptr_cpu",
                      "has_sinks",
                      "query_layout",
                      "kv_cache_layout",
                      "lse_mode"};

struct Keys {
  Tensor k;
  Tensor v;
};

Tensor reals(const std::vector<double>& values) {
  Tensor tensor = Tensor::zeros(DType::f32, {std::ssize(values)});
  tensor.write_row(tensor.data, values.data());
  return tensor;
}

// Those of the ALiBi paper. FlashInfer raises a base that is rounded to fp32.
Tensor alibi_slopes(int64_t heads) {
  if (heads > limits::kHeads) reject("q has {} heads, and the limit is {}", heads, limits::kHeads);
  const auto usual = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(heads)));
  const auto base = [&](double exponent) { return double{static_cast<float>(std::exp2(exponent / usual))}; };
  std::vector<double> slopes;
  for (int64_t h = 0; h < heads; ++h)
    slopes.push_back(h < usual ? std::pow(base(-8), h + 1) : std::pow(base(-4), 2 * (h - usual) + 1));
  return reals(slopes);
}

// Both as [pages,P,Hk,·], or as [pages,Hk,P,·]. A cache of pages of one key may lack that axis.
Keys paged_keys(const std::vector<Tensor>& given, bool heads_first) {
  const auto with_page_axis = [&](const Tensor& cache, int rank) {
    return expect_rank(cache.rank() == rank - 1 ? cache.unsqueezed(rank - (heads_first ? 2 : 3)) : cache,
                       rank);
  };
  if (given.size() == 2) return {with_page_axis(given[0], 4), with_page_axis(given[1], 4)};
  const Tensor both = with_page_axis(given[0], 5);
  if (both.shape[1] != 1 && both.shape[1] != 2)
    decline("{} has shape {}, but axis 1 must hold K and V", both.name, to_string(both.shape));
  return {both.select(1, 0), both.select(1, both.shape[1] - 1)};
}

void expect_as_planned(DumpedCall& plan, const std::string& name, int64_t size) {
  if (const int64_t planned = plan.integer(name, size); planned != size)
    decline("it does not fit the last plan in the dump, whose {} is {} and not {}", name, planned, size);
}

// Gathers one case from the arguments of a call, and of its plan.
class CaseBuilder {
 public:
  explicit CaseBuilder(std::string op) : contract_(flashinfer_contract()) { c_.op = std::move(op); }

  void doubt(std::string reason) {
    if (doubt_.empty()) doubt_ = std::move(reason);
  }

  void set(const std::string& name, Value value) { c_.params[name] = std::move(value); }
  void add(const std::string& name, Tensor tensor) { c_.inputs[name] = std::move(tensor); }
  const Tensor& input(const std::string& name) const { return c_.inputs.at(name); }

  void read_backend(DumpedCall& call) {
    const std::string backend = call.text("backend", "auto");
    if (!contains({"auto", "fa2", "fa3"}, backend))
      doubt(fmt::format("the contract does not describe how the backend '{}' rounds", backend));
    if (call.flag("batch_invariant")) doubt("the contract does not describe the batch-invariant kernels");
  }

  // True for HND.
  static bool read_layout(DumpedCall& call, const std::string& usual) {
    const std::string layout = call.text("kv_layout", usual);
    if (layout != "NHD" && layout != "HND") decline("kv_layout is '{}', but must be NHD or HND", layout);
    return layout == "HND";
  }

  void add_queries(const Tensor& q, const Tensor& indptr) {
    const int64_t planned = indptr.integer(counts_of(indptr).size());
    if (expect_rank(q, 3).shape[0] != planned)
      decline("q has {}, but its plan or its tables have {}", count_of(q.shape[0], "row"), planned);
    add("q", q);
    add("cu_seqlens_q", indptr);
  }

  void add_paged_keys(const Keys& keys, const PageLists& lists, bool heads_first) {
    const Integers kept = add_csr_tables(lists, std::min(keys.k.shape[0], keys.v.shape[0]), c_.inputs);
    add("k_cache", gather_pages(keys.k, kept));
    add("v_cache", gather_pages(keys.v, kept));
    set("layout", heads_first ? "HND" : "NHD");
  }

  // One tensor, or the latent and the rotary part.
  void add_latents(const std::vector<Tensor>& parts, const PageLists& lists) {
    const Integers kept =
        add_csr_tables(lists, std::min(parts.front().shape[0], parts.back().shape[0]), c_.inputs);
    const Tensor first = gather_pages(parts[0], kept);
    add("kv_cache", parts.size() == 1 ? first : concatenated(first, gather_pages(parts[1], kept)));
  }

  // Without an indptr, all the keys are one request's.
  void add_ragged_keys(DumpedCall& call, bool heads_first, std::optional<Tensor> indptr = {}) {
    for (const char* name : {"k", "v"}) {
      Tensor rows = expect_rank(call.tensor(name), 3);
      if (heads_first) rows = rows.transposed(0, 1);
      if (!indptr) indptr = even_indptr(1, rows.shape[0]);
      const int64_t used = indptr->integer(counts_of(*indptr).size());
      add(name, rows.slice(0, 0, std::min(used, rows.shape[0])));
    }
    add("cu_seqlens_k", *indptr);
  }

  void read_window(DumpedCall& call) {
    if (call.has("window_left")) set("window_left", std::max<int64_t>(call.integer("window_left", -1), -1));
  }

  void read_logit_options(DumpedCall& call) {
    if (const std::optional<double> scale = call.real("sm_scale")) set("scale", *scale);
    set("softcap", std::max(call.real("logits_soft_cap").value_or(0), 0.0));
    read_window(call);
    const std::string mode = call.text("pos_encoding_mode", "NONE");
    if (mode != "NONE" && mode != "ALIBI")
      decline("pos_encoding_mode is '{}', and attention has no rotary step", mode);
    if (mode == "ALIBI" && input("q").numel() > 0) add("alibi_slopes", alibi_slopes(input("q").shape[1]));
    call.ignore({"rope_scale", "rope_theta"});
  }

  void read_mask(DumpedCall& call) {
    set("causal", call.flag("causal"));
    if (!call.has("custom_mask")) return;
    const Tensor mask = call.tensor("custom_mask");
    add("custom_mask", mask.reshaped({mask.numel()}));
  }

  void read_descale(DumpedCall& call, const std::string& name, const std::string& descale) {
    const double scale = call.real(name).value_or(1);
    if (scale == 1) return;
    add(descale, reals({scale}));
    // FlashInfer multiplies the rounded output by v_scale. The named contract says so for FP8 caches alone.
    if (name == "v_scale") contract_["arithmetic"]["merges"] = 2;
  }

  void read_descales(DumpedCall& call, const Names& tensors) {
    for (const std::string& name : tensors) read_descale(call, name + "_scale", name + "_descale");
  }

  void read_sinks(DumpedCall& call) {
    if (!call.has("sinks")) return;
    add("sinks", call.tensor("sinks"));
    doubt("only some of FlashInfer's backends use sinks");
  }

  void use_natural_lse() { contract_["conventions"]["lse_base"] = "e"; }

  void read_lse_options(DumpedCall& call) {
    const std::string base = call.text("lse_base", "log2");
    const std::string layout = call.text("lse_layout", "NH");
    if (!contains({"log2", "ln"}, base) || !contains({"NH", "HN"}, layout))
      decline("an LSE in base '{}' and layout '{}' is not known", base, layout);
    if (base == "ln") use_natural_lse();
    if (layout == "HN") contract_["conventions"]["lse_layout"] = "HT";
  }

  // Results with other leading axes than [T,H] are reshaped, as the query was.
  Converted finish(const DumpedCall& call, const std::vector<DumpedCall*>& used) {
    for (DumpedCall* one : used) {
      if (one == nullptr) continue;
      one->ignore(kHarmless);
      one->expect_all_read();
    }
    const std::vector<Tensor> results = call.results();
    const Shape rows(input("q").shape.begin(), input("q").shape.end() - 1);
    const auto by_row = [&](const Tensor& result, const Shape& last) {
      Shape shape = rows;
      shape.insert(shape.end(), last.begin(), last.end());
      const bool fits =
          result.rank() != std::ssize(shape) && result.bytes() == checked_bytes(result.dtype, shape);
      return fits ? result.reshaped(shape) : result;
    };
    const Tensor& out = results[0];
    c_.actual["out"] = by_row(out, {out.rank() > 0 ? out.shape.back() : 1});
    if (results.size() == 2) c_.actual["lse"] = by_row(results[1], {});
    set("out_dtype", name_of(out.dtype));
    c_.contract = to_text(contract_);
    return {c_, doubt_};
  }

 private:
  static const Json& flashinfer_contract() {
    static const Json contract = parse_json_object(
        read_text_file(installation() / "share" / "contracts" / "flashinfer.json"), "the contract");
    return contract;
  }

  Case c_;
  Json contract_;
  std::string doubt_;
};

void read_init(CaseBuilder& builder, DumpedCall* init) {
  if (init == nullptr) return builder.doubt("the dump lacks the wrapper's __init__, which names its layout");
  builder.read_backend(*init);
  if (init->flag("use_cuda_graph"))
    builder.doubt(
        "a wrapper for CUDA graphs often gets new tables through fast_decode_plan(), which is not dumped");
  init->ignore({"paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer",
                "qo_indptr_buf", "kv_indptr_buf", "paged_kv_indptr_buf", "paged_kv_indices_buf",
                "paged_kv_last_page_len_buf", "custom_mask_buf", "mask_indptr_buf", "qo_indptr", "kv_indptr",
                "kv_indices", "kv_len_arr"});
}

// Some backends read a plan's lengths from these arguments, and others from its indptr.
void expect_same_lengths(DumpedCall& plan, const std::string& name, const Integers& lengths) {
  if (!plan.has(name)) return;
  const Tensor given = plan.tensor(name);
  if (integers_of(given.reshaped({given.numel()})) != lengths)
    decline("its plan's {} disagrees with the plan's other tables", name);
}

Converted paged_run(WrapperKind kind, DumpedCall* init, DumpedCall& plan, DumpedCall& run) {
  const bool is_decode = kind == WrapperKind::decode;
  CaseBuilder builder("attention");
  read_init(builder, init);
  const std::vector<Tensor> cache = run.tensors("paged_kv_cache");
  const bool heads_first = init != nullptr
                               ? CaseBuilder::read_layout(*init, "NHD")
                               : paged_keys(cache, false).k.shape[1] != plan.integer("page_size", 0);
  const Keys keys = paged_keys(cache, heads_first);
  const Tensor q = expect_rank(run.tensor("q"), 3);
  const int64_t page_size = keys.k.shape[heads_first ? 2 : 1];
  expect_as_planned(plan, "page_size", page_size);
  expect_as_planned(plan, "num_qo_heads", q.shape[1]);
  expect_as_planned(plan, "num_kv_heads", keys.k.shape[heads_first ? 1 : 2]);
  for (const char* name : {"head_dim", "head_dim_qk"}) expect_as_planned(plan, name, q.shape[2]);
  expect_as_planned(plan, "head_dim_vo", keys.v.shape[3]);

  const std::string prefix = is_decode ? "" : "paged_kv_";
  const Tensor indptr = plan.tensor(prefix + "indptr");
  const Integers lengths = csr_lengths(indptr, integers_of(plan.tensor(prefix + "last_page_len")), page_size);
  expect_same_lengths(plan, "seq_lens", lengths);
  if (plan.has("block_tables"))
    builder.doubt("some backends read the plan's block_tables, and not its indices");
  if (is_decode) {
    const int64_t queries = run.integer("q_len_per_req", plan.integer("q_len_per_req", 1));
    builder.add_queries(q, even_indptr(std::ssize(lengths), std::max<int64_t>(queries, 0)));
    builder.set("causal", plan.flag("is_causal", queries > 1));
  } else {
    builder.add_queries(q, plan.tensor("qo_indptr"));
    expect_same_lengths(plan, "seq_lens_q", counts_of(plan.tensor("qo_indptr")));
    builder.read_mask(plan);
  }
  builder.read_logit_options(plan);
  builder.read_window(run);
  builder.read_descales(run, {"q", "k", "v"});
  builder.read_sinks(run);
  builder.read_lse_options(run);
  builder.add_paged_keys(keys, PageLists::of_csr(indptr, plan.tensor(prefix + "indices"), lengths, page_size),
                         heads_first);
  return builder.finish(run, {init, &plan, &run});
}

Converted ragged_run(DumpedCall* init, DumpedCall& plan, DumpedCall& run) {
  CaseBuilder builder("attention");
  read_init(builder, init);
  const bool heads_first = init != nullptr
                               ? CaseBuilder::read_layout(*init, "NHD")
                               : expect_rank(run.tensor("k"), 3).shape[1] != plan.integer("num_kv_heads", 0);
  builder.add_queries(run.tensor("q"), plan.tensor("qo_indptr"));
  builder.add_ragged_keys(run, heads_first, plan.tensor("kv_indptr"));
  const Tensor q = builder.input("q");
  const Tensor v = builder.input("v");
  expect_as_planned(plan, "num_qo_heads", q.shape[1]);
  expect_as_planned(plan, "num_kv_heads", v.shape[1]);
  expect_as_planned(plan, "head_dim_qk", q.shape[2]);
  expect_as_planned(plan, "head_dim_vo", v.shape[2]);
  expect_same_lengths(plan, "seq_lens", counts_of(plan.tensor("kv_indptr")));
  expect_same_lengths(plan, "seq_lens_q", counts_of(plan.tensor("qo_indptr")));
  builder.read_mask(plan);
  builder.read_logit_options(plan);
  builder.read_lse_options(run);
  if (is_fp8(v.dtype) && !is_fp8(q.dtype)) builder.read_descales(run, {"k", "v"});
  // Otherwise some backends apply the scales, and others drop them.
  for (const std::string name : {"q_scale", "k_scale", "v_scale", "o_scale"}) {
    const bool applied = is_fp8(v.dtype) && !is_fp8(q.dtype) && (name == "k_scale" || name == "v_scale");
    if (!applied && run.real(name).value_or(1) != 1)
      decline("{} is not 1, and only some backends apply it", name);
  }
  return builder.finish(run, {init, &plan, &run});
}

Converted mla_run(DumpedCall* init, DumpedCall& plan, DumpedCall& run) {
  CaseBuilder builder("mla_decode");
  read_init(builder, init);
  const auto parts = [&](const char* whole, const char* latent, const char* rotary) {
    std::vector<Tensor> given =
        run.has(whole) ? run.tensors(whole) : std::vector{run.tensor(latent), run.tensor(rotary)};
    for (const Tensor& part : given) expect_rank(part, 3);
    return given;
  };
  const std::vector<Tensor> query = parts("query", "q_nope", "q_pe");
  const std::vector<Tensor> cache = parts("kv_cache", "ckv_cache", "kpe_cache");
  const Tensor q = query.size() == 1 ? query[0] : concatenated(query[0], query[1]);
  const int64_t page_size = cache[0].shape[1];
  const int64_t latent_dim = plan.integer("head_dim_ckv", 0);
  expect_as_planned(plan, "num_heads", q.shape[1]);
  expect_as_planned(plan, "head_dim_kpe", q.shape[2] - latent_dim);
  expect_as_planned(plan, "page_size", page_size);

  plan.unpack_dataclass("metadata");
  if (plan.has("kv_indptr")) {
    // FlashInfer checks that dense tables, if it gets them too, say the same.
    plan.ignore({"cum_seq_lens_q", "block_tables", "seq_lens"});
    builder.add_queries(q, plan.tensor("qo_indptr"));
    builder.add_latents(cache, PageLists::of_csr(plan.tensor("kv_indptr"), plan.tensor("kv_indices"),
                                                 integers_of(plan.tensor("kv_len_arr")), page_size));
  } else {
    builder.add_queries(q, plan.tensor("cum_seq_lens_q"));
    builder.add_latents(cache, PageLists::of_block_table(plan.tensor("block_tables"),
                                                         integers_of(plan.tensor("seq_lens")), page_size));
  }
  builder.set("latent_dim", latent_dim);
  builder.set("causal", plan.flag("causal"));
  if (const std::optional<double> scale = plan.real("sm_scale")) builder.set("scale", *scale);
  if (run.flag("return_lse_base_on_e")) builder.use_natural_lse();
  return builder.finish(run, {init, &plan, &run});
}

Converted single_decode(DumpedCall& call) {
  CaseBuilder builder("attention");
  builder.add_queries(expect_rank(call.tensor("q"), 2).unsqueezed(0), even_indptr(1, 1));
  builder.add_ragged_keys(call, CaseBuilder::read_layout(call, "NHD"));
  builder.read_logit_options(call);
  builder.read_descales(call, {"q", "k", "v"});
  return builder.finish(call, {&call});
}

Converted single_prefill(DumpedCall& call) {
  CaseBuilder builder("attention");
  const Tensor q = expect_rank(call.tensor("q"), 3);
  builder.read_backend(call);
  builder.add_queries(q, even_indptr(1, q.shape[0]));
  builder.add_ragged_keys(call, CaseBuilder::read_layout(call, "NHD"));
  builder.read_mask(call);
  builder.read_logit_options(call);
  builder.read_descales(call, {"k", "v"});
  return builder.finish(call, {&call});
}

// What the TensorRT-LLM functions share. Their `max_seq_len` only sizes the launch.
CaseBuilder trtllm_builder(const std::string& op, DumpedCall& call) {
  CaseBuilder builder(op);
  builder.doubt("the contract does not describe how the TensorRT-LLM kernels round");
  builder.set("scale", call.real("bmm1_scale").value_or(1));
  builder.read_descale(call, "bmm2_scale", "v_descale");
  call.ignore({"backend", "max_seq_len", "max_kv_len", "batch_size", "is_var_seq", "qk_nope_head_dim"});
  return builder;
}

Converted trtllm_paged(DumpedCall& call) {
  CaseBuilder builder = trtllm_builder("attention", call);
  const bool heads_first = CaseBuilder::read_layout(call, "HND");
  const Keys keys = paged_keys(call.tensors("kv_cache"), heads_first);
  const Integers lengths = integers_of(call.tensor("seq_lens"));
  const int64_t queries = std::max<int64_t>(call.integer("q_len_per_req", 1), 0);
  builder.add_queries(call.tensor("query"), call.has("cum_seq_lens_q")
                                                ? call.tensor("cum_seq_lens_q")
                                                : even_indptr(std::ssize(lengths), queries));
  call.ignore({"cum_seq_lens_kv"});  // with paged keys, seq_lens gives the lengths
  builder.set("causal", call.flag("causal", true));
  builder.read_window(call);
  builder.read_sinks(call);
  const int64_t page_size = keys.k.shape[heads_first ? 2 : 1];
  builder.add_paged_keys(keys, PageLists::of_block_table(call.tensor("block_tables"), lengths, page_size),
                         heads_first);
  return builder.finish(call, {&call});
}

Converted trtllm_mla(DumpedCall& call) {
  CaseBuilder builder = trtllm_builder("mla_decode", call);
  const Tensor q = call.tensor("query");
  if (call.has("cum_seq_lens_q")) {
    builder.add_queries(q, call.tensor("cum_seq_lens_q"));
  } else {
    const Tensor indptr = even_indptr(expect_rank(q, 4).shape[0], q.shape[1]);
    builder.add_queries(q.reshaped({q.shape[0] * q.shape[1], q.shape[2], q.shape[3]}), indptr);
  }
  if (call.integer("sparse_mla_top_k", 0) != 0)
    decline("sparse_mla_top_k is not 0, and sparse calls are not converted");
  Tensor cache = call.tensor("kv_cache");
  if (cache.rank() == 4 && cache.shape[1] == 1) cache = cache.select(1, 0);
  builder.add_latents(
      {cache}, PageLists::of_block_table(call.tensor("block_tables"), integers_of(call.tensor("seq_lens")),
                                         expect_rank(cache, 3).shape[1]));
  builder.set("latent_dim", call.integer("kv_lora_rank", 0));
  call.ignore({"qk_rope_head_dim"});
  if (call.text("return_lse_base", "base2") == "basee") builder.use_natural_lse();
  return builder.finish(call, {&call});
}

}  // namespace

std::optional<WrapperKind> wrapper_named(std::string_view class_name) {
  if (class_name == "BatchDecodeWithPagedKVCacheWrapper") return WrapperKind::decode;
  if (class_name == "CUDAGraphBatchDecodeWithPagedKVCacheWrapper") return WrapperKind::decode;
  if (class_name == "BatchPrefillWithPagedKVCacheWrapper") return WrapperKind::paged_prefill;
  if (class_name == "BatchPrefillWithRaggedKVCacheWrapper") return WrapperKind::ragged_prefill;
  if (class_name == "BatchMLAPagedAttentionWrapper") return WrapperKind::mla;
  return std::nullopt;
}

bool may_come_from_forward(WrapperKind kind, const DumpedCall& run) {
  if (kind == WrapperKind::mla) return false;
  const int64_t positional = kind == WrapperKind::ragged_prefill ? 4 : 3;
  Names keywords;
  if (kind != WrapperKind::ragged_prefill) keywords = {"k_scale", "v_scale"};
  if (kind == WrapperKind::decode) keywords.emplace_back("q_scale");
  if (run.has_form(positional, keywords)) return true;
  keywords.emplace_back("return_lse");  // from forward_return_lse()
  return run.has_form(positional, keywords);
}

Converted convert_run(WrapperKind kind, DumpedCall* init, DumpedCall& plan, DumpedCall& run) {
  if (kind == WrapperKind::mla) return mla_run(init, plan, run);
  return kind == WrapperKind::ragged_prefill ? ragged_run(init, plan, run) : paged_run(kind, init, plan, run);
}

FunctionConverter converter_named(std::string_view function) {
  if (function == "single_decode_with_kv_cache") return single_decode;
  if (function == "single_prefill_with_kv_cache") return single_prefill;
  if (function == "trtllm_batch_decode_with_kv_cache") return trtllm_paged;
  if (function == "trtllm_batch_context_with_kv_cache") return trtllm_paged;
  if (function == "trtllm_batch_decode_with_kv_cache_mla") return trtllm_mla;
  return nullptr;
}

}  // namespace attncheck::importing
