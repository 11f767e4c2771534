#include "optimized/gpu/runtime_emulated.h"

#include <fmt/core.h>

#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "optimized/gpu/runtime.h"

namespace attncheck::gpu {
namespace {

using emulator::source::Kernel;

thread_local std::vector<Kernel>* capturing = nullptr;  // the stream of the capture that is under way

}  // namespace

void enqueue(const Kernel& kernel, void* stream) {
  if (capturing == nullptr) {
    emulator::source::launch(kernel);
  } else if (stream == capturing) {
    capturing->push_back(kernel);
  } else {
    throw Error(fmt::format("kernel {}: launched past the stream that is being captured", kernel.name));
  }
}

Graph capture(const std::function<void(void* stream)>& launches) {
  std::vector<Kernel> captured;
  capturing = &captured;
  try {
    launches(&captured);
  } catch (...) {
    capturing = nullptr;
    throw;
  }
  capturing = nullptr;
  return [captured] {
    for (const Kernel& kernel : captured) emulator::source::launch(kernel);
  };
}

const char* intern_name(const char* name) {
  static std::mutex guard;
  static std::set<std::string, std::less<>> names;
  const std::lock_guard lock(guard);
  const auto known = names.find(name);
  return (known == names.end() ? names.emplace(name).first : known)->c_str();
}

}  // namespace attncheck::gpu
