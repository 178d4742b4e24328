// The part of TensorRT's binary interface (10.7 and later, Itanium ABI) that the library implements or calls.
// Only the order of members and virtual functions matters. Do not reorder them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace trt {

constexpr int kMaxRank = 8;
constexpr int32_t kLinearFormat = 0;
enum FieldType : int32_t { kInt8Field = 3, kInt32Field = 5 };
enum CapabilityType : int32_t { kCore, kBuild, kRuntime };

struct Dims { int32_t rank; int64_t sizes[kMaxRank]; };
struct Tensor { Dims dims; int32_t type; int32_t format; float scale; };
struct DynamicTensor { Tensor tensor; Dims min, max, opt; };
struct Field { const char* name; const void* data; int32_t type; int32_t length; };
struct Fields { int32_t count; const Field* items; };
struct Info { const char* kind; int32_t major, minor; };

struct Symbol;
struct SymbolicDims { int32_t rank; const Symbol* sizes[kMaxRank]; };

struct SymbolFactory {
  virtual ~SymbolFactory() = default;
  virtual const Symbol* constant(int64_t value) = 0;
  virtual const Symbol* operation(int32_t code, const Symbol* left, const Symbol* right) = 0;
};
struct ExpressionBuilder { void* vtable; SymbolFactory* factory; };

struct Interface {
  virtual int32_t getAPILanguage() const noexcept { return 0; }
  virtual Info getInterfaceInfo() const noexcept = 0;
  virtual ~Interface() = default;
};

struct Plugin : Interface {
  Info getInterfaceInfo() const noexcept override { return {"PLUGIN", 1, 0}; }
  virtual Interface* getCapabilityInterface(int32_t type) noexcept = 0;
  virtual Plugin* clone() noexcept = 0;
};

struct Core : Interface {
  Info getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

struct Build : Interface {
  Info getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(const DynamicTensor* in, int32_t inputs, const DynamicTensor* out,
                                  int32_t outputs) noexcept = 0;
  virtual int32_t getOutputDataTypes(int32_t* out, int32_t outputs, const int32_t* in,
                                     int32_t inputs) const noexcept = 0;
  virtual int32_t getOutputShapes(const SymbolicDims* in, int32_t inputs, const SymbolicDims* shapes,
                                  int32_t shapeInputs, SymbolicDims* out, int32_t outputs,
                                  ExpressionBuilder& builder) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t position, const DynamicTensor* all, int32_t inputs,
                                         int32_t outputs) noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual size_t getWorkspaceSize(const DynamicTensor* in, int32_t inputs, const DynamicTensor* out,
                                  int32_t outputs) const noexcept = 0;
  virtual int32_t getValidTactics(int32_t*, int32_t) noexcept { return 0; }
  virtual int32_t getNbTactics() noexcept { return 0; }
  virtual const char* getTimingCacheID() noexcept { return nullptr; }
  virtual int32_t getFormatCombinationLimit() noexcept { return 100; }
  virtual const char* getMetadataString() noexcept { return nullptr; }
};

struct Runtime : Interface {
  Info getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
  virtual int32_t setTactic(int32_t) noexcept { return 0; }
  virtual int32_t onShapeChange(const Tensor* in, int32_t inputs, const Tensor* out, int32_t outputs) noexcept = 0;
  virtual int32_t enqueue(const Tensor* in, const Tensor* out, const void* const* inputs, void* const* outputs,
                          void* workspace, void* stream) noexcept = 0;
  virtual Plugin* attachToContext(void* context) noexcept = 0;
  virtual const Fields* getFieldsToSerialize() noexcept = 0;
};

struct Creator : Interface {
  Info getInterfaceInfo() const noexcept override { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
  virtual Plugin* createPlugin(const char* name, const Fields* fields, int32_t phase) noexcept = 0;
  virtual const Fields* getFieldNames() noexcept = 0;
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

}  // namespace trt
