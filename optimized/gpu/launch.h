// A kernel is a struct of arguments with kName, kThreads, kSharedBytes and operator().
#pragma once

#include "optimized/gpu/gpu.h"
#include "optimized/gpu/runtime.h"

namespace attncheck::gpu {

#ifndef GPU_EMULATED
#ifdef GPU_AMD
#define GPU_ARGUMENT
#define GPU_BOUNDS(Kernel) \
  __launch_bounds__(Kernel::kThreads, kResidentBlocksOf<Kernel> > 1 ? 2 : 1)  // waves on a SIMD
#else
#define GPU_ARGUMENT __grid_constant__  // so that taking its address does not copy it for every thread
#define GPU_BOUNDS(Kernel) __launch_bounds__(Kernel::kThreads, kResidentBlocksOf<Kernel>)
#endif

// A kernel's kResidentBlocks, if it has one, asks nvcc for few enough registers that so many blocks fit on a
// multiprocessor. 0 leaves that to the compiler.
template <class Kernel>
inline constexpr int kResidentBlocksOf = 0;
template <class Kernel>
  requires(Kernel::kResidentBlocks > 0)
inline constexpr int kResidentBlocksOf<Kernel> = Kernel::kResidentBlocks;

template <class Kernel, int = Kernel::kThreads, int = Kernel::kSharedBytes>  // ci/counts reads the symbol
__global__ void GPU_BOUNDS(Kernel) run_kernel([[maybe_unused]] const GPU_ARGUMENT Kernel kernel) {
#ifdef __HIP_DEVICE_COMPILE__
  // The same argument, read in place. Through `kernel`, clang loads every field first, and spills most.
  (*(const Kernel*)__builtin_amdgcn_kernarg_segment_ptr())();
#else
  kernel();
#endif
}
#endif

// A kernel's arguments, to be read again in each turn of an outer loop. Clang would otherwise hold all that
// follows from them in scalar registers, of which it has too few.
template <class Kernel>
GPU_DEVICE const Kernel& reload_args(const Kernel& kernel) {
  int zero = 0;
#ifdef __HIP_DEVICE_COMPILE__
  asm volatile("" : "+s"(zero));
#endif
  return (&kernel)[zero];
}

// A launch may take less than the kernel's most, so that more blocks fit on a multiprocessor.
struct BlockSize {
  int threads;
  int shared_bytes;
};

// An empty grid launches nothing.
template <class Kernel>
void launch(const Kernel& kernel, Grid grid, void* stream,
            BlockSize size = {Kernel::kThreads, Kernel::kSharedBytes}) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (size.threads > Kernel::kThreads || size.shared_bytes > Kernel::kSharedBytes)
    throw Error(std::string(Kernel::kName) + " is launched with a larger block than it was compiled for");
#ifdef GPU_EMULATED
  enqueue({Kernel::kName,
           kArchitecture,
           {grid.x, grid.y, grid.z},
           size.threads,
           size.shared_bytes,
           [kernel] { kernel(); }},
          stream);
#else
  if (grid.x > INT32_MAX) throw Error(std::string(Kernel::kName) + " needs more blocks than a grid can hold");
  const dim3 blocks(grid.x, grid.y, grid.z);
#ifdef GPU_AMD
  run_kernel<<<blocks, size.threads, size.shared_bytes, static_cast<hipStream_t>(stream)>>>(kernel);
#else
  if (size.shared_bytes > 48 * 1024) {  // more than that must be asked for
    cudaFuncSetAttribute(run_kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         Kernel::kSharedBytes);
  }
  run_kernel<<<blocks, size.threads, size.shared_bytes, static_cast<cudaStream_t>(stream)>>>(kernel);
#endif
  check_launch(Kernel::kName);
#endif
}

}  // namespace attncheck::gpu
