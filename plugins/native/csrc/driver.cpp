#include "driver.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace bertfuse::driver {
namespace {

constexpr int kProcessorCountAttribute = 16;
constexpr int kMaxDynamicSharedAttribute = 8;
constexpr int kDependentLaunchAttribute = 6;
constexpr int kPromoteL2To128Bytes = 2;

struct LaunchAttribute { int32_t id; alignas(8) int32_t value[16]; };
struct LaunchConfig {
  unsigned grid[3], block[3], sharedBytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attributeCount;
};

struct KernelNode {
  void* function;
  unsigned grid[3], block[3], sharedBytes;
  void **arguments, **extra;
  void *kernel, *context;
};
struct Edge { unsigned char fromPort, toPort, type, reserved[5]; };
constexpr Edge kAfterCompletion{}, kDependentLaunch{1, 0, 1, {}};

thread_local void* openGraph = nullptr;
thread_local void* lastNode = nullptr;

void* symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("the NVIDIA driver (libcuda.so.1) is not installed");
  void* found = dlsym(library, name);
  if (!found)
    throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name + ": it must support CUDA 12.8");
  return found;
}

template <typename... Arguments>
void call(void* function, const char* name, Arguments... arguments) {
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (status == 0) return;
  const char* reason = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(symbol("cuGetErrorString"))(status, &reason);
  throw std::runtime_error(std::string(name) + ": " + (reason ? reason : "unknown error"));
}

// The argument types must be exactly those of the driver's function.
#define CUDA(name, ...)                        \
  do {                                         \
    static void* const function = symbol(#name); \
    call(function, #name, __VA_ARGS__);         \
  } while (false)

void addNode(void* kernel, const LaunchShape& shape, void** arguments) {
  const KernelNode added{kernel, {shape.blocks, 1, 1}, {shape.threads, 1, 1}, shape.sharedBytes, arguments, {}, {}, {}};
  void* node = nullptr;
  CUDA(cuGraphAddKernelNode_v2, &node, openGraph, static_cast<void**>(nullptr), size_t{0}, &added);
  const Edge* edge = shape.dependent ? &kDependentLaunch : &kAfterCompletion;
  if (lastNode) CUDA(cuGraphAddDependencies_v2, openGraph, &lastNode, &node, edge, size_t{1});
  lastNode = node;
}

}  // namespace

void ensureContext() {
  void* context = nullptr;
  CUDA(cuCtxGetCurrent, &context);
  if (context) return;
  int device = 0;
  CUDA(cuDeviceGet, &device, 0);
  CUDA(cuDevicePrimaryCtxRetain, &context, device);
  CUDA(cuCtxSetCurrent, context);
}

int processorCount() {
  int device = 0, count = 0;
  CUDA(cuCtxGetDevice, &device);
  CUDA(cuDeviceGetAttribute, &count, kProcessorCountAttribute, device);
  return count;
}

void* loadKernel(std::string_view cubin, const char* entry, int sharedBytes) {
  // Modules stay for as long as their context: a captured graph may outlive every plugin.
  static std::mutex lock;
  static std::map<unsigned long long, std::map<std::string, void*, std::less<>>> loaded;

  void* context = nullptr;
  unsigned long long contextId = 0;
  CUDA(cuCtxGetId, context, &contextId);
  const std::lock_guard guard(lock);
  auto& modules = loaded[contextId];
  auto found = modules.find(cubin);
  if (found == modules.end()) {
    std::string image(cubin);  // aligned, unlike the view
    void* module = nullptr;
    CUDA(cuModuleLoadData, &module, image.data());
    found = modules.emplace(std::move(image), module).first;
  }
  void* kernel = nullptr;
  CUDA(cuModuleGetFunction, &kernel, found->second, entry);
  int allowed = 0;  // launches that share a kernel may ask for different amounts
  CUDA(cuFuncGetAttribute, &allowed, kMaxDynamicSharedAttribute, kernel);
  if (allowed < sharedBytes) CUDA(cuFuncSetAttribute, kernel, kMaxDynamicSharedAttribute, sharedBytes);
  return kernel;
}

void encode(TensorMap& map, void* address, const MapShape& shape) {
  static const uint32_t dense[kMaxMapRank] = {1, 1, 1, 1, 1};
  const int noInterleave = 0, zeroFill = 0;
  CUDA(cuTensorMapEncodeTiled, &map, shape.type, shape.rank, address, +shape.sizes, shape.strides + 1, +shape.box,
       +dense, noInterleave, shape.swizzle, kPromoteL2To128Bytes, zeroFill);
}

void launch(void* kernel, const LaunchShape& shape, void** arguments, void* stream) {
  if (openGraph) return addNode(kernel, shape, arguments);
  LaunchAttribute dependent{kDependentLaunchAttribute, {1}};
  LaunchConfig config{{shape.blocks, 1, 1}, {shape.threads, 1, 1}, shape.sharedBytes, stream, &dependent,
                      shape.dependent ? 1u : 0u};
  CUDA(cuLaunchKernelEx, &config, kernel, arguments, static_cast<void**>(nullptr));
}

void launchInto(void* graph) noexcept { openGraph = graph, lastNode = nullptr; }

}  // namespace bertfuse::driver
