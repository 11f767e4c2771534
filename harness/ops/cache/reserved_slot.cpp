#include "harness/ops/cache/reserved_slot.h"

namespace attncheck {
namespace {

bool has_entry(const Tensor& slots, int64_t slot) {
  for (int64_t token = 0; token < slots.shape[0]; ++token) {
    if (slots.integer(token) == slot) return true;
  }
  return false;
}

}  // namespace

Setting reserved_slot_setting() {
  return Setting::opt_in(Setting::integer("reserved_slot", -1, INT32_MAX, -1), int64_t{-1});
}

int64_t draw_reserved_slot(Draw& d) {
  return std::get<int64_t>(
      d.optional("reserved_slot", 0.4, [&] { return d.chance(0.7) ? 0 : d.log_between(1, 100); }));
}

void reserved_slot_hypothesis(HypothesisTester& tester, SlotViews views_of) {
  const Case& c = tester.c();
  const auto param = c.params.find("reserved_slot");
  const int64_t slot = param == c.params.end() ? -1 : as_integer(param->second).value_or(-1);
  if (slot < 0 || !has_entry(c.inputs.at("slot_mapping"), slot)) return;
  const auto slot_in = [slot](const Tensor& cache) {
    return cache.select(0, slot / cache.shape[1]).select(0, slot % cache.shape[1]);
  };
  tester.as_if({cause::kIgnoredArgument, "reserved_slot is ignored", "only the slot of the padding is wrong"},
               [&](Case& before, Contract& /*terms*/) {
                 Case after = c;
                 for (const auto& [name, output] : c.actual) {
                   if (!c.inputs.contains(name)) continue;
                   before.inputs[name] = c.inputs.at(name).clone();
                   after.inputs[name] = output.compact();
                 }
                 const std::vector<Tensor> written = views_of(after);
                 const std::vector<Tensor> given = views_of(before);
                 for (size_t i = 0; i < given.size(); ++i) slot_in(given[i]).copy_from(slot_in(written[i]));
               });
}

}  // namespace attncheck
