// The CUDA driver, opened at first use so that the library links to nothing of CUDA's.
#pragma once

#include <cstdint>
#include <string_view>

namespace bertfuse::driver {

constexpr int kMaxMapRank = 5;

struct alignas(128) TensorMap { unsigned char opaque[128]; };

// Axes run from the innermost outwards. Strides are in bytes.
struct MapShape {
  int32_t type, swizzle;
  uint32_t rank;
  uint64_t sizes[kMaxMapRank], strides[kMaxMapRank];
  uint32_t box[kMaxMapRank];
};

struct LaunchShape { unsigned blocks, threads, sharedBytes; bool dependent; };

// A thread with no current context gets the first GPU's, as it would from the CUDA runtime that TensorRT uses.
void ensureContext();

// All of these act on the current context, and throw on failure.
int processorCount();
void* loadKernel(std::string_view cubin, const char* entry, int sharedBytes);
void encode(TensorMap& map, void* address, const MapShape& shape);
void launch(void* kernel, const LaunchShape& shape, void** arguments, void* stream);

// From now on this thread's launches become nodes of the graph, each after the one before. Null ends that.
void launchInto(void* graph) noexcept;

}  // namespace bertfuse::driver
