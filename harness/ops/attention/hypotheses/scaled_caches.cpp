// Hypotheses about how a kernel reads the codes and scales of a `kv_format`.
#include <cmath>

#include "core/attention/attention.h"
#include "core/error.h"
#include "harness/diagnose/hypothesis_tester.h"
#include "harness/ops/attention/hypotheses/hypotheses.h"

namespace attncheck {
namespace {

using Misread = std::function<Tensor(const Tensor&)>;

// In K alone, in V alone, and in both.
void misread_in_each(HypothesisTester& tester, cause::Name cause, const char* suffix, const char* claim,
                     const Misread& misread) {
  for (const Names& letters : {Names{"k"}, Names{"v"}, Names{"k", "v"}}) {
    Names names;
    for (const std::string& letter : letters) names.push_back(letter + suffix);
    tester.as_if({cause, fmt::format("in {}, {}", join(names, " and "), claim)},
                 [&](Case& other, Contract& /*terms*/) {
                   for (const std::string& name : names) other.inputs[name] = misread(other.inputs.at(name));
                 });
  }
}

Misread each_element(double (*change)(double)) {
  return [change](const Tensor& tensor) {
    return mapped(tensor, [&](double x, int64_t /*i*/) { return change(x); });
  };
}

Misread first_of_axis(int axis) {
  return [axis](const Tensor& tensor) { return gathered(tensor, axis, [](int64_t /*i*/) { return 0; }); };
}

}  // namespace

void scaled_cache_hypotheses(HypothesisTester& tester) {
  const auto args = AttentionArgs::read(tester.c().inputs, tester.c().params);
  const KvForm form = args.kv_form();
  const auto scales = [&](cause::Name cause, const char* claim, const Misread& misread) {
    misread_in_each(tester, cause, "_scale_cache", claim, misread);
  };
  scales(cause::kDescale, "the scales are ignored", each_element([](double /*x*/) { return 1.0; }));
  scales(cause::kScaleRounded, "the scales are rounded down to powers of two",
         each_element([](double x) { return std::exp2(std::floor(std::log2(x))); }));
  scales(cause::kWrongIndex, "every KV head gets the first one's scales",
         first_of_axis(args.heads_first ? 1 : 2));
  if (!form.swizzle_v)
    scales(cause::kWrongIndex, "every token gets the scales of its page's first",
           first_of_axis(args.heads_first ? 2 : 1));
  if (!form.swizzle_v && form.format != KvFormat::token) {
    scales(cause::kWrongIndex, "every block gets the scale of its head's first", first_of_axis(3));
    for (const int step : {1, -1}) {
      scales(
          cause::kWrongIndex,
          step > 0 ? "each block gets the next one's scale" : "each block gets the scale of the one before",
          [step](const Tensor& tensor) {
            const int64_t blocks = tensor.shape[3];
            return gathered(tensor, 3, [&](int64_t c) { return (c + blocks + step) % blocks; });
          });
    }
  }
  for (const auto& names :
       {std::pair{"k_scale_cache", "v_scale_cache"}, {"v_scale_cache", "k_scale_cache"}}) {
    tester.as_if(
        {cause::kDescale, fmt::format("{} is used in place of {}", names.first, names.second)},
        [&](Case& other, Contract& /*terms*/) { other.inputs[names.second] = other.inputs.at(names.first); });
  }
  if (form.format != KvFormat::nvfp4) return;
  misread_in_each(tester, cause::kWrongIndex, "_cache", "the two codes of each byte are swapped",
                  each_element([](double x) {
                    const auto byte = static_cast<uint32_t>(x);
                    return static_cast<double>(byte >> 4U | (byte & 0xfU) << 4U);
                  }));
  misread_in_each(tester, cause::kSign, "_cache", "the codes lose their signs", each_element([](double x) {
                    return static_cast<double>(static_cast<uint32_t>(x) & 0x77U);
                  }));
}

}  // namespace attncheck
