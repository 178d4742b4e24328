// A libcuda.so.1 that runs nothing. It reads what it is given through NVIDIA's own declarations, and reports launches.
#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <set>
#include <string>

namespace {

constexpr int kProcessors = 132;
int theContext;
thread_local CUcontext current;
std::set<std::string> entries;
std::map<CUfunction, int> allowedSharedBytes;

CUresult needsContext() { return current ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

}  // namespace

extern "C" {

void (*onLaunch)(const char* entry, unsigned blocks, unsigned threads, unsigned sharedBytes, bool dependent,
                 void* stream, void** arguments);

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "the driver refused", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, needsContext(); }
CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return *id = 1, needsContext(); }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = reinterpret_cast<CUcontext>(&theContext);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = kProcessors;
  return attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = nullptr;
  return std::strncmp(static_cast<const char*>(image), "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : needsContext();
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(const_cast<char*>(entries.insert(name).first->c_str()));
  return needsContext();
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = allowedSharedBytes[function];
  return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? needsContext() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  allowedSharedBytes[function] = value;
  return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? needsContext() : CUDA_ERROR_INVALID_VALUE;
}

// The map becomes 64-bit words: the address, then each axis's size, box and, after the first, stride.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  cuuint64_t* word = map->opaque;
  *word++ = reinterpret_cast<cuuint64_t>(address);
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    *word++ = sizes[axis];
    *word++ = box[axis] * steps[axis];
    if (axis) *word++ = strides[axis - 1];
  }
  return needsContext();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  if (static_cast<int>(config->sharedMemBytes) > allowedSharedBytes[function]) return CUDA_ERROR_INVALID_VALUE;
  const bool dependent = config->numAttrs == 1 &&
                         config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                         config->attrs->value.programmaticStreamSerializationAllowed;
  if (onLaunch)
    onLaunch(reinterpret_cast<const char*>(function), config->gridDimX * config->gridDimY * config->gridDimZ,
             config->blockDimX * config->blockDimY * config->blockDimZ, config->sharedMemBytes, dependent,
             config->hStream, arguments);
  return needsContext();
}

// A graph is the address of three counts: its nodes, its edges, and those of the edges that are dependent launches.
CUresult cuGraphAddKernelNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t dependencies,
                                 const CUDA_KERNEL_NODE_PARAMS_v2* given) {
  if (dependencies || given->extra || given->kern || given->ctx) return CUDA_ERROR_INVALID_VALUE;
  *node = reinterpret_cast<CUgraphNode>(++reinterpret_cast<uintptr_t*>(graph)[0]);
  if (onLaunch)
    onLaunch(reinterpret_cast<const char*>(given->func), given->gridDimX * given->gridDimY * given->gridDimZ,
             given->blockDimX * given->blockDimY * given->blockDimZ, given->sharedMemBytes, false, nullptr,
             given->kernelParams);
  return needsContext();
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* edge, size_t count) {
  auto* counts = reinterpret_cast<uintptr_t*>(graph);
  const bool isLastPair =
      reinterpret_cast<uintptr_t>(*from) == counts[0] - 1 && reinterpret_cast<uintptr_t>(*to) == counts[0];
  counts[1] += count;
  counts[2] += edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC &&
               edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC && !edge->to_port;
  return isLastPair ? needsContext() : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
