#include "harness/backend/processor_name.h"

#include <cpuid.h>
#include <dlfcn.h>

#include <array>

#include "core/error.h"

namespace attncheck {

std::string host_processor_name() {
  std::array<unsigned, 4> features{};  // eax, ebx, ecx, edx
  __get_cpuid_count(7, 0, features.data(), &features[1], &features[2], &features[3]);
  const bool has_amx = (features[3] >> 22U & 1U) != 0;
  return fmt::format("{} CPU with {}{}{}",
                     __builtin_cpu_is("amd")     ? "AMD"
                     : __builtin_cpu_is("intel") ? "Intel"
                                                 : "x86-64",
                     __builtin_cpu_supports("avx512f") ? "AVX-512" : "AVX2",
                     __builtin_cpu_supports("avx512bf16") ? ", BF16" : "", has_amx ? ", AMX" : "");
}

// Both drivers number their devices from 0, and return 0 for success.
std::string gpu_name(attncheck_device device) {
  const bool is_cuda = device == ATTNCHECK_CUDA;
  void* driver = dlopen(is_cuda ? "libcuda.so.1" : "libamdhip64.so", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr) return "";
  const auto init = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, is_cuda ? "cuInit" : "hipInit"));
  const auto get_name = reinterpret_cast<int (*)(char*, int, int)>(
      dlsym(driver, is_cuda ? "cuDeviceGetName" : "hipDeviceGetName"));
  std::array<char, 257> name{};
  const bool is_named =
      init != nullptr && get_name != nullptr && init(0) == 0 && get_name(name.data(), 256, 0) == 0;
  return is_named ? name.data() : "";
}

}  // namespace attncheck
