// Runs a row of plugins in one call, for the direct backend: a Python loop would be slower than the kernels.
#include "driver.h"
#include "plugin.h"

namespace bertfuse {

struct Step {
  trt::Runtime* plugin;
  const trt::Tensor* tensors;  // the inputs, then the output
  void* const* addresses;      // likewise
  void* workspace;
  int32_t inputs;
  int32_t shapeChanged;
};

// Returns 0, or the first failed call's status.
BERTFUSE_EXPORT int32_t bertfuseEnqueue(Step* steps, int32_t count, void* stream) {
  for (Step* step = steps; step < steps + count; ++step) {
    const trt::Tensor *in = step->tensors, *out = in + step->inputs;
    int32_t status = step->shapeChanged ? step->plugin->onShapeChange(in, step->inputs, out, 1) : 0;
    if (status == 0)
      status = step->plugin->enqueue(in, out, step->addresses, step->addresses + step->inputs, step->workspace, stream);
    if (status != 0) return status;
    step->shapeChanged = 0;
  }
  return 0;
}

BERTFUSE_EXPORT void bertfuseLaunchInto(void* graph) { driver::launchInto(graph); }

}  // namespace bertfuse
