#include "harness/ops/cache/reserved_slot.h"

namespace attncheck {
namespace {

bool has_entry(const Tensor& slots, int64_t slot) {
  for (int64_t token = 0; token < slots.shape[0]; ++token) {
    if (slots.integer(token) == slot) return true;
  }
  return false;
}

// `take_over` copies the slot from the kernel's caches, in `after`, into the given ones.
void as_if_reserved_slot_held(
    HypothesisTester& tester,
    const std::function<void(int64_t slot, const Case& after, const Case& before)>& take_over) {
  const Case& c = tester.c();
  const auto param = c.params.find("reserved_slot");
  const int64_t slot = param == c.params.end() ? -1 : as_integer(param->second).value_or(-1);
  if (slot < 0 || !has_entry(c.inputs.at("slot_mapping"), slot)) return;
  tester.as_if({cause::kIgnoredArgument, "reserved_slot is ignored", "only the slot of the padding is wrong"},
               [&](Case& before, Contract& /*terms*/) {
                 Case after = c;
                 for (const auto& [name, output] : c.actual) {
                   if (!c.inputs.contains(name)) continue;
                   before.inputs[name] = c.inputs.at(name).clone();
                   after.inputs[name] = output.compact();
                 }
                 take_over(slot, after, before);
               });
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
  as_if_reserved_slot_held(tester, [&](int64_t slot, const Case& after, const Case& before) {
    const std::vector<Tensor> written = views_of(after);
    const std::vector<Tensor> given = views_of(before);
    for (size_t i = 0; i < given.size(); ++i)
      SlottedCache::of_rows(given[i].name, given[i].shape[1]).copy_slot(slot, written[i], given[i]);
  });
}

void reserved_slot_hypothesis(HypothesisTester& tester, const std::vector<SlottedCache>& caches) {
  as_if_reserved_slot_held(tester, [&](int64_t slot, const Case& after, const Case& before) {
    for (const SlottedCache& cache : caches)
      cache.copy_slot(slot, after.inputs.at(cache.name), before.inputs.at(cache.name));
  });
}

}  // namespace attncheck
