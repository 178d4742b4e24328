// How TensorRT finds the creators: it asks for them (loadLibrary), or they register when the file is opened.
#include <dlfcn.h>

#include <iterator>
#include <mutex>

#include "plugin.h"

namespace bertfuse {
namespace {

const char* const kOps[] = {BERTFUSE_OPS};
constexpr size_t kCount = std::size(kOps);

// Where IPluginRegistry has registerCreator and deregisterCreator in its table of virtual functions.
struct Runtime { const char* soname; int registerSlot, deregisterSlot; };
constexpr Runtime kRuntimes[] = {{"libnvinfer.so.11", 8, 11},
                                 {"libnvinfer.so.10", 12, 15},
                                 {"libnvinfer_lean.so.11", 8, 11},
                                 {"libnvinfer_lean.so.10", 12, 15}};

class Registration {
 public:
  Registration() {
    // Never freed: the registry may use them until the process ends.
    for (size_t i = 0; i < kCount; ++i) creators[i] = new Creator(kOps[i]);
    // Under LD_PRELOAD the library is opened before TensorRT is.
    if (!registerWithRuntime(RTLD_NOLOAD) && isPreloaded()) registerWithRuntime(0);
  }

  // loadLibrary registers the creators itself, and fails if they are there already.
  void withdraw() {
    const std::lock_guard guard(lock_);
    for (size_t i = 0; i < kCount; ++i) {
      if (registered_[i]) slot<bool (*)(void*, trt::Creator*)>(runtime_->deregisterSlot)(registry_, creators[i]);
      registered_[i] = false;
    }
  }

  trt::Creator* creators[kCount];

 private:
  // However LD_PRELOAD spells its path, a preloaded library's symbols are among the program's own.
  static bool isPreloaded() { return dlsym(dlopen(nullptr, RTLD_LAZY), "bertfuseCreators"); }

  template <typename Function>
  Function slot(int index) const {
    return reinterpret_cast<Function>((*static_cast<void***>(registry_))[index]);
  }

  bool registerWithRuntime(int flags) {
    for (const Runtime& runtime : kRuntimes) {
      void* library = dlopen(runtime.soname, RTLD_LAZY | flags);
      void* getRegistry = library ? dlsym(library, "getPluginRegistry") : nullptr;
      if (!getRegistry || !(registry_ = reinterpret_cast<void* (*)()>(getRegistry)())) continue;
      runtime_ = &runtime;
      const auto add = slot<bool (*)(void*, trt::Creator*, const char*)>(runtime.registerSlot);
      for (size_t i = 0; i < kCount; ++i) registered_[i] = add(registry_, creators[i], BERTFUSE_NAMESPACE);
      return true;
    }
    return false;
  }

  std::mutex lock_;
  const Runtime* runtime_ = nullptr;
  void* registry_ = nullptr;
  bool registered_[kCount] = {};
} registration;

}  // namespace

// The creators, for a caller that is not TensorRT and must leave its registry alone.
BERTFUSE_EXPORT trt::Creator* const* bertfuseCreators(int32_t& count) {
  count = kCount;
  return registration.creators;
}

BERTFUSE_EXPORT trt::Creator* const* getCreators(int32_t& count) {
  registration.withdraw();
  return bertfuseCreators(count);
}

BERTFUSE_EXPORT void setLoggerFinder(void*) {}

}  // namespace bertfuse
