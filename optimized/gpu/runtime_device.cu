// runtime.h on CUDA and HIP, whose calls differ only in their prefix.
#include <memory>
#include <string>
#include <type_traits>

#include "optimized/gpu/runtime.h"
#include "optimized/gpu/target.h"

#ifdef GPU_AMD
#define GPU_API(name) hip##name
#else
#define GPU_API(name) cuda##name
#endif

namespace attncheck::gpu {
namespace {

template <class Failure = Error>
void check(GPU_API(Error_t) status, const std::string& what) {
  if (status == GPU_API(Success)) return;
  static_cast<void>(GPU_API(GetLastError)());  // or the next launch would report it again
  const std::string message = what + ": " + GPU_API(GetErrorString)(status);
  if (status == GPU_API(ErrorIllegalAddress)) throw InvalidAccess(message);
  throw Failure(message);
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, GPU_API(Error_t) (*)(Handle)>;

}  // namespace

Device open_device() {
  int count = 0;
  check<NoDevice>(GPU_API(GetDeviceCount)(&count), "no usable device");
  if (count == 0) throw NoDevice("no usable device: the driver lists none");
#ifdef GPU_AMD
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, 0), "reading the device's properties");
  const std::string architecture = properties.gcnArchName;
  const std::string name = std::string(properties.name) + " (" + architecture + ")";
  if (properties.warpSize != kLanes) {
    throw NoDevice(name + " has " + std::to_string(properties.warpSize) +
                   "-lane waves; the kernels need 64 lanes and MFMA");
  }
  const bool gfx90a = architecture.starts_with("gfx90a");
  if (!gfx90a && !architecture.starts_with("gfx942")) throw NoDevice(name + " is neither gfx90a nor gfx942");
  return {name, properties.multiProcessorCount, gfx90a};
#else
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "reading the device's properties");
  const std::string name =
      std::string(properties.name) + " (sm_" + std::to_string(properties.major * 10 + properties.minor) + ")";
  if (properties.major < 8) throw NoDevice(name + " is older than sm_80, which the kernels need");
  return {name, properties.multiProcessorCount, false};
#endif
}

void synchronize() { check(GPU_API(DeviceSynchronize)(), "the kernel failed"); }

void* allocate(size_t bytes) {
  void* memory = nullptr;
  const auto status = GPU_API(Malloc)(&memory, bytes);
  const std::string what = "allocating " + std::to_string(bytes >> 20U) + " MiB";
  if (status == GPU_API(ErrorMemoryAllocation)) check<Unsupported>(status, what);
  check(status, what);
  return memory;
}

void release(void* memory) { static_cast<void>(GPU_API(Free)(memory)); }

void upload(void* device, const void* host, size_t bytes) {
  check(GPU_API(Memcpy)(device, host, bytes, GPU_API(MemcpyHostToDevice)), "copying to the device");
}

void download(void* host, const void* device, size_t bytes) {
  check(GPU_API(Memcpy)(host, device, bytes, GPU_API(MemcpyDeviceToHost)), "copying from the device");
}

void check_launch(const char* kernel) {
  const auto status = GPU_API(GetLastError)();
  if (status != GPU_API(Success)) check(status, std::string("launching ") + kernel);
}

Graph capture(const std::function<void(void* stream)>& launches) {
  GPU_API(Stream_t) stream{};
  check(GPU_API(StreamCreate)(&stream), "creating a stream");
  const Owned<GPU_API(Stream_t)> stream_owner(stream, GPU_API(StreamDestroy));

  GPU_API(Graph_t) graph{};
  check(GPU_API(StreamBeginCapture)(stream, GPU_API(StreamCaptureModeGlobal)), "starting a capture");
  try {
    launches(stream);
  } catch (...) {
    if (GPU_API(StreamEndCapture)(stream, &graph) == GPU_API(Success))
      static_cast<void>(GPU_API(GraphDestroy)(graph));
    throw;
  }
  check(GPU_API(StreamEndCapture)(stream, &graph), "capturing the launches");
  const Owned<GPU_API(Graph_t)> graph_owner(graph, GPU_API(GraphDestroy));

  GPU_API(GraphExec_t) runnable{};
  check(GPU_API(GraphInstantiateWithFlags)(&runnable, graph, 0), "instantiating the graph");
  const std::shared_ptr<std::remove_pointer_t<GPU_API(GraphExec_t)>> owner =
      Owned<GPU_API(GraphExec_t)>(runnable, GPU_API(GraphExecDestroy));
  return [owner] {
    synchronize();
    check(GPU_API(GraphLaunch)(owner.get(), nullptr), "launching the graph");
    synchronize();
  };
}

}  // namespace attncheck::gpu
