#include "bench/counts/counted_backend.h"

#include <dlfcn.h>

#include "core/error.h"
#include "harness/backend/backend.h"
#include "harness/backend/worker/plugin.h"
#include "harness/check/case_check.h"
#include "harness/ops/registry.h"

namespace attncheck::bench {

Measurement measure(const std::string& backend, const Case& c, int slices) {
  const std::string path = installation() / "lib" / fmt::format("libattncheck-{}.so", backend);
  const attncheck_backend api = load_plugin(path);
  void* get_probe = dlsym(dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD), "attncheck_get_probe");
  if (get_probe == nullptr) reject("{} has no counters", path);
  const optimized::Probe& probe = *reinterpret_cast<decltype(&attncheck_get_probe)>(get_probe)();
  call_backend(api.open, "");
  probe.start_counting(static_cast<int>(ceil_div(probe.vendor.multiprocessors, slices)));

  Measurement result{probe.vendor};
  CaseCheck check(c, operation_named(c.op).contract(api.contract(c.op.c_str())));
  result.verdict = check.run([&](const Call& call) {
    const CallResult call_result = execute(api, call);
    result.counters = probe.take_counters();
    return call_result;
  });
  for (const auto& output : check.record().actual) result.output_bytes += output.second.bytes();
  return result;
}

}  // namespace attncheck::bench
