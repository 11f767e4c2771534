#include "harness/import/flashinfer_dumps.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <fstream>
#include <set>

#include "core/limits.h"
#include "harness/import/flashinfer_calls.h"

namespace attncheck::importing {
namespace {

// The parts of YYYYMMDD_HHMMSS_mmm_pidPID_FUNCTION_callNNNN, which are there even if the files are damaged.
struct CallName {
  std::string time;
  std::string process;
  std::string owner;   // a method's class, or empty
  std::string method;  // or the whole function
  int64_t number = 0;  // among the process's calls of this function

  static std::optional<CallName> parse(const std::string& folder) {
    constexpr size_t kTime = 19;
    constexpr size_t kProcess = kTime + 4;
    const size_t function = folder.find('_', kProcess);
    const size_t call = folder.rfind("_call");
    if (call == std::string::npos || function >= call || folder.compare(kTime, 4, "_pid") != 0)
      return std::nullopt;
    CallName name{folder.substr(0, kTime), folder.substr(kProcess, function - kProcess), "",
                  folder.substr(function + 1, call - function - 1)};
    const char* end = folder.data() + folder.size();
    if (std::from_chars(folder.data() + call + 5, end, name.number).ptr != end) return std::nullopt;
    if (const size_t dot = name.method.find('.'); dot != std::string::npos) {
      name.owner = name.method.substr(0, dot);
      name.method.erase(0, dot + 1);
    }
    return name;
  }

  std::string function() const { return owner.empty() ? method : owner + "." + method; }
  std::string wrapper_class() const { return process + " " + owner; }
};

// Of the functions that are not converted, these are worth a line each, and an exit status.
bool sounds_like_attention(const CallName& name) {
  if (!name.owner.empty() && name.method != "run" && name.method != "forward") return false;
  std::string lower = name.function();
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return std::ranges::any_of(
      Names{"attention", "fmha", "xqa", "with_kv_cache", "kvcachewrapper", "sparse_mla"},
      [&](const std::string& word) { return lower.find(word) != std::string::npos; });
}

// Tells one layer's cache from another's: a request's first key stays as it is while the request grows.
std::optional<size_t> first_key_hash(const Case& c) {
  const auto indices = c.inputs.find("kv_indices");
  if (indices == c.inputs.end() || indices->second.numel() == 0) return std::nullopt;
  const Tensor& cache = c.inputs.at(c.inputs.contains("k_cache") ? "k_cache" : "kv_cache");
  if (cache.numel() == 0) return std::nullopt;
  const auto* key = reinterpret_cast<const char*>(cache.at(indices->second.integer(0)));
  return std::hash<std::string_view>{}(std::string_view(key, cache.shape.back() * size_of(cache.dtype)));
}

// The plans that session.jsonl lists, but whose folders are gone. That file is only an index, so it may be
// absent or damaged.
std::set<std::string> removed_plans(const SourceFolder& source, const Names& sorted_folders) {
  constexpr std::string_view kField = R"("dump_dir": ")";
  std::ifstream lines;
  try {
    lines.open(source.file("session.jsonl"), std::ios::binary);
  } catch (const BadInput&) {
    return {};
  }
  std::set<std::string> removed;
  const auto buffer = std::make_unique_for_overwrite<char[]>(limits::kHeaderBytes);
  while (lines.getline(buffer.get(), limits::kHeaderBytes)) {
    std::string_view text(buffer.get());
    const size_t start = text.rfind(kField);
    if (start == std::string_view::npos) continue;
    text.remove_prefix(start + kField.size());
    text = text.substr(0, text.find('"'));
    std::string folder(text.substr(text.rfind('/') + 1));
    const std::optional<CallName> name = CallName::parse(folder);
    if (name && name->method == "plan" && !std::ranges::binary_search(sorted_folders, folder))
      removed.insert(std::move(folder));
  }
  return removed;
}

class DumpReader {
 public:
  DumpReader(const SourceFolder& source, CaseFolder& cases) : source_(source), cases_(cases) {}

  void read(const Names& folders) {
    find_gaps(folders);
    std::set<std::string> removed = removed_plans(source_, folders);
    for (const std::string& folder : folders) {
      for (; !removed.empty() && *removed.begin() < folder; removed.erase(removed.begin()))
        ++lost_plans_[CallName::parse(*removed.begin())->wrapper_class()];
      const CallName name = *CallName::parse(folder);
      const bool prepares = name.method == "__init__" || name.method == "plan";
      const std::optional<WrapperKind> kind = wrapper_named(name.owner);
      if (kind && prepares) {
        if (!cases_.attempt(folder, [&] { prepare(folder, name); })) ++lost_plans_[name.wrapper_class()];
      } else if (kind && name.method == "run") {
        cases_.attempt(folder, [&] { convert_method(*kind, folder, name); });
      } else if (const FunctionConverter convert = converter_named(name.function())) {
        cases_.attempt(folder, [&] {
          DumpedCall call(source_, folder, read_record(source_, folder));
          Converted converted = convert(call);
          cases_.write(folder, std::move(converted.c), converted.doubt);
        });
      } else if (sounds_like_attention(name)) {
        cases_.attempt(folder, [&] { decline("attncheck does not know this function's arguments"); });
      } else {
        cases_.pass_over(name.function());
      }
    }
  }

 private:
  struct Wrapper {
    std::string init;  // the folders of its calls, or empty
    std::string plan;
    int64_t lost_plans = 0;   // of its class, when it was planned
    std::string doubt;        // about every run until the next plan
    std::set<size_t> caches;  // that have been run under this plan
    std::string tied_at;  // the plan's time, if it replaced another: a run with that time may be the older's
  };

  // FlashInfer numbers a function's calls, also those that it then leaves out for their size.
  void find_gaps(const Names& folders) {
    std::map<std::string, std::pair<int64_t, const std::string*>> latest;
    for (const std::string& folder : folders) {
      const CallName name = *CallName::parse(folder);
      if (name.method != "plan") continue;
      auto& [number, previous] = latest[name.wrapper_class()];
      if (previous != nullptr && name.number - 1 > number) before_gap_.insert(*previous);
      number = name.number;
      previous = &folder;
    }
  }

  Wrapper& wrapper_of(const CallName& name, const Json& record) {
    const int64_t id = json_integer(field(record, "self_id", "its record"), "self_id", 0, INT64_MAX);
    return wrappers_[{name.wrapper_class(), id}];
  }

  void prepare(const std::string& folder, const CallName& name) {
    Wrapper& wrapper = wrapper_of(name, read_record(source_, folder));
    int64_t& lost = lost_plans_[name.wrapper_class()];
    if (name.method == "__init__") {
      wrapper = {folder, "", lost, "", {}, ""};  // Python gives a new object the id of one that is gone
    } else {
      wrapper = {wrapper.init, folder, lost, "", {}, wrapper.plan.empty() ? "" : name.time};
    }
    if (before_gap_.contains(folder)) ++lost;
  }

  DumpedCall earlier_call(const std::string& folder, std::string_view method) const {
    try {
      return in_context(folder, [&] { return DumpedCall(source_, folder, read_record(source_, folder)); });
    } catch (const NotConverted& reason) {
      decline("of its {}: {}", method, reason.what());
    }
  }

  void convert_method(WrapperKind kind, const std::string& folder, const CallName& name) {
    Json record = read_record(source_, folder);
    Wrapper& wrapper = wrapper_of(name, record);
    DumpedCall run(source_, folder, std::move(record));
    if (wrapper.plan.empty())
      decline("the dump has no plan() of its wrapper; fast_decode_plan() is not dumped");
    if (may_come_from_forward(kind, run))
      wrapper.doubt =
          "run() was called as forward() calls it, which replaces the plan's settings and is not dumped";
    if (wrapper.lost_plans != lost_plans_[name.wrapper_class()])
      wrapper.doubt = "a later plan() may be missing from the dump";

    std::optional<DumpedCall> init;
    if (!wrapper.init.empty()) init = earlier_call(wrapper.init, "__init__");
    DumpedCall plan = earlier_call(wrapper.plan, "plan()");
    Converted converted;
    try {
      converted = convert_run(kind, init ? &*init : nullptr, plan, run);
    } catch (const NotConverted&) {
      wrapper.doubt = "an earlier run() under the same plan was not converted, so the plan may be stale";
      throw;
    }

    // An engine plans once for each step, and then runs each layer's cache once.
    if (const auto hash = first_key_hash(converted.c); hash && !wrapper.caches.insert(*hash).second)
      wrapper.doubt =
          "a cache was run twice under one plan, as happens after fast_decode_plan(), which is not dumped";
    if (!wrapper.doubt.empty()) converted.doubt = wrapper.doubt;
    if (wrapper.tied_at == name.time)
      converted.doubt = "it may have come before the plan() of the same millisecond";
    cases_.write(folder, std::move(converted.c), converted.doubt);
  }

  const SourceFolder& source_;
  CaseFolder& cases_;
  std::map<std::pair<std::string, int64_t>, Wrapper> wrappers_;
  std::map<std::string, int64_t> lost_plans_;  // by class: plans that are missing, and may be any wrapper's
  std::set<std::string> before_gap_;           // plans whose successor is missing
};

}  // namespace

bool import_flashinfer_dumps(const SourceFolder& source, CaseFolder& cases) {
  Names folders;
  for (const auto& entry : std::filesystem::directory_iterator(source.root())) {
    std::string folder = entry.path().filename().string();
    if (CallName::parse(folder)) folders.push_back(std::move(folder));
  }
  std::ranges::sort(
      folders);  // by time; within a millisecond, __init__ comes before plan, and plan before run
  DumpReader(source, cases).read(folders);
  return !folders.empty();
}

}  // namespace attncheck::importing
