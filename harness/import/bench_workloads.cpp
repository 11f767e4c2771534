#include "harness/import/bench_workloads.h"

#include <algorithm>
#include <fstream>
#include <set>

#include "core/json.h"
#include "core/limits.h"
#include "harness/import/pages.h"
#include "harness/run/golden.h"

namespace attncheck::importing {
namespace fs = std::filesystem;
namespace {

// One line of a workload can ask for a tensor of any size. The largest real ones are far below this.
constexpr int64_t kMostRandomBytes = int64_t{4} << 30;

// After this many lines in a row that are not JSON, the rest of a file is not read.
constexpr int kMostBadLines = 10;

const Names kAttentionTypes{"gqa_paged", "gqa_ragged", "mla_paged", "mla_ragged", "dsa_paged"};

std::string text_field(const Json& object, const std::string& name, std::string_view what) {
  return json_text(field(object, name, what), name);
}

// A definition's inputs, at the sizes and with the values that one workload gives them.
class Workload {
 public:
  Workload(const SourceFolder& source, const Json& definition, const Json& workload)
      : source_(source),
        definition_(definition),
        workload_(workload),
        inputs_(field(definition, "inputs", "the definition")),
        random_(KeyedRandom(0)(text_field(workload, "uuid", "the workload"))) {
    expect_object(inputs_, "the definition's inputs");
  }

  bool has(const std::string& name) const {
    if (!inputs_.contains(name)) return false;
    const bool optional =
        inputs_[name].contains("optional") && json_flag(inputs_[name]["optional"], "optional");
    return !optional || field(workload_, "inputs", "the workload").contains(name);
  }

  Shape shape(const std::string& name, int rank) const {
    Shape sizes;
    for (const std::string& axis : json_names(field(declared(name), "shape", name), "the shape of " + name))
      sizes.push_back(size_of_axis(axis));
    if (std::ssize(sizes) != rank) decline("{} has {} axes, but must have {}", name, sizes.size(), rank);
    return sizes;
  }

  double scalar(const std::string& name) {
    const Json& spec = given(name);
    if (text_field(spec, "type", name) != "scalar") decline("the workload gives {} no fixed value", name);
    return json_real(field(spec, "value", name), name, -1e30, 1e30);
  }

  // With `pages`, only those entries of axis 0.
  Tensor tensor(const std::string& name, int rank, const Integers* pages = nullptr) {
    Shape sizes = shape(name, rank);
    const Json& spec = given(name);
    const std::string type = text_field(spec, "type", name);
    if (type == "safetensors") {
      const Tensor whole = stored(name, spec, sizes);
      return pages == nullptr ? whole : gather_pages(whole, *pages);
    }
    if (type != "random") decline("{} is of type '{}', which is not known", name, type.substr(0, 60));
    if (!is_real(dtype(name))) decline("{} is random, but must be a table from a file", name);
    if (pages != nullptr) sizes[0] = std::ssize(*pages);
    if (checked_bytes(dtype(name), sizes) > kMostRandomBytes) {
      reject("{} of shape {} is past the limit of {} GiB for a random tensor", name, to_string(sizes),
             kMostRandomBytes >> 30);
    }
    return normal_tensor(dtype(name), sizes, random_(name));
  }

  void expect_all_read() const {
    for (const auto& input : inputs_.items()) {
      if (has(input.key()) && !read_.contains(input.key()))
        decline("its definition has the input '{}', which may change the result", input.key().substr(0, 80));
    }
  }

 private:
  const Json& declared(const std::string& name) const {
    if (!has(name)) decline("its definition has no input '{}'", name);
    return inputs_[name];
  }

  const Json& given(const std::string& name) {
    declared(name);
    read_.insert(name);
    return field(field(workload_, "inputs", "the workload"), name, "the workload's inputs");
  }

  int64_t size_of_axis(const std::string& name) const {
    const Json& axis = field(field(definition_, "axes", "the definition"), name, "the definition's axes");
    const Json& size = text_field(axis, "type", name) == "const"
                           ? field(axis, "value", name)
                           : field(field(workload_, "axes", "the workload"), name, "the workload's axes");
    return json_integer(size, "the axis " + name, 0, INT32_MAX);
  }

  DType dtype(const std::string& name) const {
    static const std::map<std::string, DType> kTypes{
        {"float32", DType::f32},      {"float16", DType::f16},
        {"bfloat16", DType::bf16},    {"float8_e4m3fn", DType::e4m3fn},
        {"float8_e5m2", DType::e5m2}, {"int32", DType::i32},
        {"int64", DType::i64}};
    const std::string type = text_field(declared(name), "dtype", name);
    if (!kTypes.contains(type)) decline("{} is {}, which no case can hold", name, type.substr(0, 60));
    return kTypes.at(type);
  }

  Tensor stored(const std::string& name, const Json& spec, const Shape& sizes) const {
    const std::string path = text_field(spec, "path", name);
    const std::string key = text_field(spec, "tensor_key", name);
    const Tensors file = source_.tensors(path);
    if (!file.contains(key)) reject("{} has no tensor '{}'", path, key.substr(0, 80));
    Tensor found = file.at(key);
    if (found.shape != sizes || found.dtype != dtype(name)) {
      reject("{} is {} {} in {}, but the definition and the workload make it {} {}", name,
             name_of(found.dtype), to_string(found.shape), path, name_of(dtype(name)), to_string(sizes));
    }
    found.name = name;
    return found;
  }

  const SourceFolder& source_;
  const Json& definition_;
  const Json& workload_;
  const Json& inputs_;
  KeyedRandom random_;
  std::set<std::string> read_;
};

// Decode has no qo_indptr, and one query in each request.
void add_requests(Workload& workload, const std::string& definition, const std::string& q, Case& c) {
  const bool is_decode = !workload.has("qo_indptr");
  if (!is_decode && definition.find("prefill_causal") == std::string::npos)
    decline("its definition's name does not say prefill_causal, and its source is not run to find the mask");
  c.params["causal"] = !is_decode;
  c.inputs["cu_seqlens_q"] =
      is_decode ? even_indptr(workload.shape(q, 3)[0], 1) : workload.tensor("qo_indptr", 1);
}

// Without kv_last_page_len, every page is full.
Integers add_tables(Workload& workload, const Shape& cache, Case& c) {
  const Tensor indptr = workload.tensor("kv_indptr", 1);
  const Integers last = workload.has("kv_last_page_len") ? integers_of(workload.tensor("kv_last_page_len", 1))
                                                         : Integers(counts_of(indptr).size(), cache[1]);
  const Integers lengths = csr_lengths(indptr, last, cache[1]);
  return add_csr_tables(PageLists::of_csr(indptr, workload.tensor("kv_indices", 1), lengths, cache[1]),
                        cache[0], c.inputs);
}

Integers expect_in_cache(Integers pages, const Shape& cache) {
  if (!pages.empty() && pages.back() >= cache[0]) decline("its two caches have different numbers of pages");
  return pages;
}

// Tables come first, so that a workload whose files are missing makes no random tensor.
Case case_of(Workload& workload, const std::string& definition, const std::string& op_type) {
  Case c;
  c.contract = R"({"conventions": {"lse_base": "2"}})";
  if (op_type.ends_with("_ragged")) {
    c.op = "attention";
    add_requests(workload, definition, "q", c);
    c.inputs["cu_seqlens_k"] = workload.tensor("kv_indptr", 1);
    for (const char* name : {"q", "k", "v"}) c.inputs[name] = workload.tensor(name, 3);
  } else if (op_type == "gqa_paged") {
    c.op = "attention";
    add_requests(workload, definition, "q", c);
    const Integers pages =
        expect_in_cache(add_tables(workload, workload.shape("k_cache", 4), c), workload.shape("v_cache", 4));
    c.inputs["q"] = workload.tensor("q", 3);
    for (const char* name : {"k_cache", "v_cache"}) c.inputs[name] = workload.tensor(name, 4, &pages);
  } else {
    const bool is_sparse = op_type == "dsa_paged";
    c.op = is_sparse ? "sparse_mla" : "mla_decode";
    const Shape cache = workload.shape("ckv_cache", 3);
    if (!is_sparse) add_requests(workload, definition, "q_nope", c);
    const Integers pages = expect_in_cache(
        is_sparse ? add_slot_lists(workload.tensor("sparse_indices", 2), cache[1], cache[0], c.inputs)
                  : add_tables(workload, cache, c),
        workload.shape("kpe_cache", 3));
    c.inputs["q"] = concatenated(workload.tensor("q_nope", 3), workload.tensor("q_pe", 3));
    c.inputs["kv_cache"] =
        concatenated(workload.tensor("ckv_cache", 3, &pages), workload.tensor("kpe_cache", 3, &pages));
    c.params["latent_dim"] = cache[2];
  }
  if (workload.has("sm_scale")) c.params["scale"] = workload.scalar("sm_scale");
  workload.expect_all_read();
  return c;
}

std::vector<fs::path> relative_files(const SourceFolder& source, const char* folder, const char* extension) {
  std::vector<fs::path> files = files_under(source.root() / folder, extension);
  for (fs::path& file : files) file = file.lexically_relative(source.root());
  return files;
}

class BenchReader {
 public:
  BenchReader(const SourceFolder& source, CaseFolder& cases) : source_(source), cases_(cases) {}

  void read_definition(const fs::path& file) {
    Json definition = parse_json_object(read_text_file(source_.file(file)), "the definition");
    definition.erase("reference");
    const std::string name = text_field(definition, "name", "the definition");
    if (!definitions_.emplace(name, std::move(definition)).second)
      reject("another definition is also named '{}'", name.substr(0, 200));
  }

  void read_workloads(const fs::path& file) {
    std::ifstream lines(source_.file(file), std::ios::binary);
    if (!lines) reject("it cannot be read");
    // Not zeroed, so that only the longest line takes memory.
    const auto buffer = std::make_unique_for_overwrite<char[]>(limits::kHeaderBytes);
    int bad_lines = 0;
    for (int64_t number = 1; lines.peek() != EOF; ++number) {
      if (!lines.getline(buffer.get(), limits::kHeaderBytes))
        reject("line {} is past the limit of {} MiB", number, limits::kHeaderBytes >> 20);
      const std::string_view line(buffer.get(), lines.gcount() - (lines.eof() ? 0 : 1));
      if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
      if (bad_lines++ == kMostBadLines)
        reject("{} lines in a row are not JSON, so the rest is not read", kMostBadLines);
      cases_.attempt(fmt::format("{}:{}", file.string(), number), [&] {
        const Json trace = parse_json_object(line, "the line");
        bad_lines = 0;
        convert_workload(trace);
      });
    }
  }

 private:
  void convert_workload(const Json& trace) {
    const std::string name = text_field(trace, "definition", "the line");
    if (!definitions_.contains(name)) reject("definitions/ has no '{}'", name.substr(0, 200));
    const Json& definition = definitions_.at(name);
    const std::string op_type = text_field(definition, "op_type", "the definition");
    if (!contains(kAttentionTypes, op_type)) return cases_.pass_over(op_type);
    if (name.find("indexer") != std::string::npos)
      decline("no one operation is the indexer's logits and top-k");
    const Json& given = field(trace, "workload", "the line");
    const std::string case_name = name + "-" + text_field(given, "uuid", "the workload");
    if (written_.contains(case_name)) decline("an earlier workload of its definition has the same uuid");
    Workload workload(source_, definition, given);
    cases_.write(case_name, case_of(workload, name, op_type));
    written_.insert(case_name);
  }

  const SourceFolder& source_;
  CaseFolder& cases_;
  std::map<std::string, Json> definitions_;
  std::set<std::string> written_;
};

}  // namespace

bool import_bench_workloads(const SourceFolder& source, CaseFolder& cases) {
  if (!fs::is_directory(source.root() / "definitions") || !fs::is_directory(source.root() / "workloads"))
    return false;
  BenchReader reader(source, cases);
  for (const fs::path& file : relative_files(source, "definitions", ".json"))
    cases.attempt(file.string(), [&] { reader.read_definition(file); });
  for (const fs::path& file : relative_files(source, "workloads", ".jsonl"))
    cases.attempt(file.string(), [&] { reader.read_workloads(file); });
  return true;
}

}  // namespace attncheck::importing
