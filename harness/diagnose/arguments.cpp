// Hypotheses that need to know nothing of an operation but the names and types of its arguments.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/diagnose/hypotheses.h"
#include "harness/diagnose/hypothesis_tester.h"

namespace attncheck {
namespace {

bool is_descale(const std::string& name) { return name.ends_with("descale") || name.ends_with("_scale"); }

cause::Name cause_of_misreading(const std::string& name) {
  static const std::map<std::string, cause::Name> own{
      {"sinks", cause::kSinkMissing},       {"alibi_slopes", cause::kAlibi},
      {"custom_mask", cause::kMask},        {"softcap", cause::kSoftcap},
      {"causal", cause::kCausalOffset},     {"window_left", cause::kWindow},
      {"window_right", cause::kWindow},     {"scale", cause::kScale},
      {"temperature", cause::kScale},       {"format", cause::kFp8Format},
      {"pow2_scale", cause::kScaleRounded}, {"bias", cause::kMask},
      {"top_left", cause::kTopLeft}};
  if (const auto found = own.find(name); found != own.end()) return found->second;
  return is_descale(name) ? cause::kDescale : cause::kIgnoredArgument;
}

void ignored_arguments(HypothesisTester& tester) {
  const Case& c = tester.c();
  for (const auto& input : c.inputs) {
    const std::string& name = input.first;
    tester.as_if({cause_of_misreading(name), name + " is ignored", "the output is right without it"},
                 [&](Case& other, Contract& /*terms*/) { other.inputs.erase(name); });
  }
  for (const auto& param : c.params) {
    const std::string& name = param.first;
    if (name == "axes") continue;  // it changes only the report
    if (const bool* flag = std::get_if<bool>(&param.second)) {
      tester.as_if_param({cause_of_misreading(name), name + " is not heeded",
                          fmt::format("the output matches {} {}", name, !*flag)},
                         name, !*flag);
    } else {
      tester.as_if({cause_of_misreading(name), name + " is ignored", "the output matches its default"},
                   [&](Case& other, Contract& /*terms*/) { other.params.erase(name); });
    }
  }
  tester.as_if_input({cause::kScale, "temperature is ignored", "the output matches a temperature of 1"},
                     "temperature", [](double t, int64_t /*i*/) { return t > 0 ? 1 : 0; });
  if (const auto warm_up_case = tester.rerunner().operation().warm_up_case; warm_up_case != nullptr) {
    tester.as_if({cause::kStaleState, "something of an earlier call is used again",
                  "the output matches a call with the same shapes and other arguments"},
                 [&](Case& other, Contract& /*terms*/) { other = warm_up_case(other); });
  }
}

void off_by_one(HypothesisTester& tester) {
  const Case& c = tester.c();
  const Names counts_of_keys{"seq_lens", "kv_last_page_len", "topk_length"};
  const Names counts{"lengths", "starts", "offsets", "positions", "ks", "ke", "top_k", "tokens_left"};
  const bool attends = contains(tester.rerunner().operation().schema.optional_outputs, "lse");
  for (const int step : {1, -1}) {
    const auto claim = [&](const std::string& name) {
      return fmt::format("{} is taken as one {}", name, step > 0 ? "more" : "less");
    };
    for (const auto& [name, tensor] : c.inputs) {
      if (!contains(counts_of_keys, name) && !contains(counts, name)) continue;
      Hypothesis hypothesis{cause::kOffByOne, claim(name)};
      if (attends) {  // the mask's own hypotheses say more
        hypothesis.evidence = Evidence::partial;
        if (contains(counts_of_keys, name))
          hypothesis.cause = step > 0 ? cause::kExtraKeys : cause::kKeysDropped;
      }
      tester.as_if_input(hypothesis, name, [&](double n, int64_t /*i*/) { return std::max(n + step, 0.0); });
    }
    for (const auto& [name, value] : c.params) {
      const int64_t* count = std::get_if<int64_t>(&value);
      if (attends || count == nullptr || *count < 0 || *count == INT64_MAX) continue;
      tester.as_if_param(
          {cause::kOffByOne, claim(name), fmt::format("the output matches {} {}", name, *count + step)}, name,
          *count + step);
    }
  }
}

void misapplied_descales(HypothesisTester& tester) {
  Names descales;
  for (const auto& input : tester.c().inputs) {
    if (is_descale(input.first) && input.second.numel() > 0) descales.push_back(input.first);
  }
  for (const std::string& name : descales) {
    const auto misread = [&](cause::Name cause, const char* how,
                             const std::function<double(double)>& change) {
      tester.as_if_input({cause, name + how}, name, [&](double x, int64_t /*i*/) { return change(x); });
    };
    const Tensor& tensor = tester.c().inputs.at(name);
    misread(cause::kDescale, " is inverted", [](double x) { return 1 / x; });
    misread(cause::kDescale, " is applied twice", [](double x) { return x * x; });
    misread(cause::kDescale, "'s first entry serves for all",
            [&](double /*x*/) { return tensor.read_real(tensor.data); });
    misread(cause::kScaleRounded, " is rounded down to a power of two",
            [](double x) { return std::exp2(std::floor(std::log2(x))); });
    misread(cause::kScaleRounded, " is rounded up to a power of two",
            [](double x) { return std::exp2(std::ceil(std::log2(x))); });
    for (const std::string& another : descales) {
      if (another == name) continue;
      tester.as_if({cause::kDescale, fmt::format("{} is used in place of {}", another, name)},
                   [&](Case& other, Contract& /*terms*/) { other.inputs[name] = other.inputs[another]; });
    }
  }
  if (descales.size() < 2) return;
  tester.as_if({cause::kDescale, "the descales are ignored", "the output is right without them"},
               [&](Case& other, Contract& /*terms*/) {
                 for (const std::string& name : descales) other.inputs.erase(name);
               });
}

void other_fp8_formats(HypothesisTester& tester) {
  const Case& c = tester.c();
  for (const DType given : {DType::e4m3fn, DType::e4m3fnuz, DType::e5m2}) {
    const bool is_read =
        std::ranges::any_of(c.inputs, [&](const auto& t) { return t.second.dtype == given; });
    const auto format = c.params.find("format");
    const bool is_written = format != c.params.end() && format->second == Value(name_of(given));
    for (const DType taken : {DType::e4m3fn, DType::e4m3fnuz, DType::e5m2}) {
      if (taken == given || (!is_read && !is_written)) continue;
      tester.as_if({cause::kFp8Format, fmt::format("{} is taken for {}", name_of(given), name_of(taken))},
                   [&](Case& other, Contract& /*terms*/) {
                     for (auto& input : other.inputs) {
                       if (input.second.dtype == given) input.second.dtype = taken;
                     }
                     if (is_written) other.params["format"] = name_of(taken);
                   });
    }
  }
}

// Slice i along axis 0 is the source's slice from(i).
Tensor gathered(const Tensor& source, const std::function<int64_t(int64_t)>& from) {
  Tensor copy = source.clone();
  for (int64_t i = 0; i < copy.shape[0]; ++i) copy.select(0, i).copy_from(source.select(0, from(i)));
  return copy;
}

// Once all pages are alike, it no longer matters which one is read. Turning them round instead changes as
// many values, and must not help. In attention it takes the LSE to tell this from keys that are left out.
void other_pages(HypothesisTester& tester) {
  const Case& c = tester.c();
  const bool attends = contains(tester.rerunner().operation().schema.optional_outputs, "lse");
  if (attends ? !c.actual.contains("lse") : !tester.rerunner().operation().scores_keys) return;
  if (tester.verdict().kind != FailureKind::wrong) return;
  for (const char* name : {"v_cache", "v", "k_cache", "k", "kv_cache", "cache"}) {
    if (!c.inputs.contains(name) || c.inputs.at(name).shape[0] < 2 || !tester.wants(cause::kWrongKeys))
      continue;
    const Tensor& pages = c.inputs.at(name);
    Case alike = c;
    alike.inputs[name] = gathered(pages, [](int64_t /*i*/) { return 0; });
    Case turned = c;
    turned.inputs[name] = gathered(pages, [&](int64_t i) { return (i + 1) % pages.shape[0]; });
    if (!tester.rerunner().passes(alike) || !tester.rerunner().fails(turned)) continue;
    const char* part = std::string_view(name).ends_with("cache") ? "page" : "row";
    tester.accept({cause::kWrongKeys, fmt::format("{} is read from the wrong {}", name, part),
                   fmt::format("it passes once all {}s are alike", part), Evidence::circumstantial},
                  tester.verdict().share > 10 ? Strength::fair : Strength::slight);
    return;
  }
}

}  // namespace

void argument_hypotheses(HypothesisTester& tester) {
  ignored_arguments(tester);
  off_by_one(tester);
  misapplied_descales(tester);
  other_fp8_formats(tester);
  other_pages(tester);
}

}  // namespace attncheck
