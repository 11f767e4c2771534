// Hypotheses that need to know nothing of an operation but the names and types of its arguments.
#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "harness/diagnose/hypotheses.h"
#include "harness/diagnose/index_maps.h"

namespace attncheck {
namespace {

void ignored_arguments(HypothesisTester& tester) {
  const Case& c = tester.c();
  for (const auto& input : c.inputs) {
    const std::string& name = input.first;
    tester.as_if({cause_of_misreading(c, name), name + " is ignored", "the output is right without it"},
                 [&](Case& other, Contract& /*terms*/) { other.inputs.erase(name); });
  }
  for (const auto& param : c.params) {
    const std::string& name = param.first;
    if (name == "axes") continue;  // it changes only the report
    if (const bool* flag = std::get_if<bool>(&param.second)) {
      tester.as_if_param({cause_of_misreading(c, name), name + " is not heeded",
                          fmt::format("the output matches {} {}", name, !*flag)},
                         name, !*flag);
    } else {
      tester.as_if({cause_of_misreading(c, name), name + " is ignored", "the output matches its default"},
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

}  // namespace

void argument_hypotheses(HypothesisTester& tester) {
  ignored_arguments(tester);
  off_by_one(tester);
  misapplied_descales(tester);
  other_fp8_formats(tester);
}

}  // namespace attncheck
