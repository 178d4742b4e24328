// The creator of one op's plugins.
#pragma once

#include "tensorrt_abi.h"

#define BERTFUSE_EXPORT extern "C" __attribute__((visibility("default")))

namespace bertfuse {

class Creator final : public trt::Creator {
 public:
  Creator(const char* op) : op_(op) {}
  trt::Plugin* createPlugin(const char* name, const trt::Fields* fields, int32_t phase) noexcept override;
  const trt::Fields* getFieldNames() noexcept override;
  const char* getPluginName() const noexcept override { return op_; }
  const char* getPluginVersion() const noexcept override { return BERTFUSE_PLUGIN_VERSION; }
  const char* getPluginNamespace() const noexcept override { return BERTFUSE_NAMESPACE; }

 private:
  const char* op_;
};

}  // namespace bertfuse
