// One plugin class serves every op: what differs between them is in the plan.
#include "plugin.h"

#include <cstdio>
#include <memory>
#include <stdexcept>

#include "plan.h"

namespace bertfuse {
namespace {

constexpr int32_t kFailed = -1;
thread_local char lastError[512];

// No exception may reach TensorRT. Its logger's interface changes between versions, so errors go to stderr.
template <typename Result, typename Work>
Result guarded(const char* op, Result onFailure, Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    std::snprintf(lastError, sizeof lastError, "%s: %s", op, error.what());
    std::fprintf(stderr, "[bertfuse] %s\n", lastError);
    return onFailure;
  }
}

void requireShape(const TensorSpec& spec, const trt::Tensor& tensor, Values& values, const std::string& label) {
  if (tensor.type != spec.type) throw std::runtime_error(label + " has the wrong element type");
  int64_t volume = 1;
  for (int axis = 0; axis < tensor.dims.rank; ++axis) {
    const int64_t size = tensor.dims.sizes[axis], wanted = values[spec.sizes[axis]];
    if (size != wanted || size < 0)
      throw std::runtime_error(label + " has size " + std::to_string(size) + " on axis " + std::to_string(axis) +
                               ", where " + std::to_string(wanted) + " is needed");
    if (size > INT32_MAX || (volume *= size) > INT32_MAX)
      throw std::runtime_error(label + " has 2^31 elements or more");
  }
}

class Plugin final : public trt::Plugin, public trt::Core, public trt::Build, public trt::Runtime {
 public:
  Plugin(const char* op, std::shared_ptr<const Plan> plan) : op_(op), plan_(std::move(plan)) {}

  trt::Interface* getCapabilityInterface(int32_t type) noexcept override {
    if (type == trt::kCore) return static_cast<trt::Core*>(this);
    if (type == trt::kBuild) return static_cast<trt::Build*>(this);
    return type == trt::kRuntime ? static_cast<trt::Runtime*>(this) : nullptr;
  }
  trt::Plugin* clone() noexcept override {
    return guarded<trt::Plugin*>(op_, nullptr, [&] { return new Plugin(*this); });
  }
  trt::Plugin* attachToContext(void*) noexcept override {
    return guarded<trt::Plugin*>(op_, nullptr, [&] { return new Plugin(op_, plan_); });
  }
  const trt::Fields* getFieldsToSerialize() noexcept override { return &plan_->fields; }

  const char* getPluginName() const noexcept override { return op_; }
  const char* getPluginVersion() const noexcept override { return BERTFUSE_PLUGIN_VERSION; }
  const char* getPluginNamespace() const noexcept override { return BERTFUSE_NAMESPACE; }
  int32_t getNbOutputs() const noexcept override { return 1; }

  // getWorkspaceSize cannot report a failure, so this does it first.
  int32_t configurePlugin(const trt::DynamicTensor* in, int32_t inputs, const trt::DynamicTensor*,
                          int32_t outputs) noexcept override {
    return status([&] { workspaceFor(in, inputs, outputs); });
  }

  int32_t getOutputDataTypes(int32_t* out, int32_t outputs, const int32_t*, int32_t inputs) const noexcept override {
    return status([&] {
      requireCounts(inputs, outputs);
      out[0] = plan_->output.type;
    });
  }

  int32_t getOutputShapes(const trt::SymbolicDims* in, int32_t inputs, const trt::SymbolicDims*, int32_t,
                          trt::SymbolicDims* out, int32_t outputs, trt::ExpressionBuilder& builder) noexcept override {
    return status([&] {
      requireCounts(inputs, outputs);
      for (int i = 0; i < inputs; ++i) requireRank(plan_->inputs[i], in[i].rank);
      out->rank = 0;
      for (Expression size : plan_->output.sizes) out->sizes[out->rank++] = plan_->build(size, in, *builder.factory);
    });
  }

  bool supportsFormatCombination(int32_t position, const trt::DynamicTensor* all, int32_t inputs,
                                 int32_t outputs) noexcept override {
    return guarded(op_, false, [&] {
      requireCounts(inputs, outputs);
      if (position < 0 || position > inputs) return false;
      const TensorSpec& spec = position < inputs ? plan_->inputs[position] : plan_->output;
      return all[position].tensor.type == spec.type && all[position].tensor.format == trt::kLinearFormat;
    });
  }

  size_t getWorkspaceSize(const trt::DynamicTensor* in, int32_t inputs, const trt::DynamicTensor*,
                          int32_t outputs) const noexcept override {
    return guarded<size_t>(op_, 0, [&] { return workspaceFor(in, inputs, outputs); });
  }

  int32_t onShapeChange(const trt::Tensor* in, int32_t inputs, const trt::Tensor* out,
                        int32_t outputs) noexcept override {
    return status([&] {
      requireCounts(inputs, outputs);
      prepare(in, *out);
    });
  }

  int32_t enqueue(const trt::Tensor* in, const trt::Tensor* out, const void* const* inputs, void* const* outputs,
                  void* workspace, void* stream) noexcept override {
    return status([&] {
      if (!prepared_) prepare(in, *out);  // TensorRT does not promise onShapeChange to each copy of a plugin
      driver::ensureContext();
      Values values = valuesFor(in);
      const void* const* const places[] = {inputs, outputs, &workspace};
      for (size_t i = 0; i < kernels_.size(); ++i)
        if (values[plan_->launches[i].when]) start(plan_->launches[i], kernels_[i], values, places, stream);
    });
  }

 private:
  template <typename Work>
  int32_t status(Work work) const noexcept {
    return guarded(op_, kFailed, [&] { return work(), 0; });
  }

  void requireCounts(int32_t inputs, int32_t outputs) const {
    if (static_cast<size_t>(inputs) != plan_->inputs.size() || outputs != 1)
      throw std::runtime_error("it takes " + std::to_string(plan_->inputs.size()) + " inputs and has one output");
  }

  static void requireRank(const TensorSpec& spec, int32_t rank) {
    if (static_cast<size_t>(rank) != spec.sizes.size())
      throw std::runtime_error("a tensor has rank " + std::to_string(rank) + ", not " +
                               std::to_string(spec.sizes.size()));
  }

  size_t workspaceFor(const trt::DynamicTensor* in, int32_t inputs, int32_t outputs) const {
    requireCounts(inputs, outputs);
    Shapes largest{};
    for (int i = 0; i < inputs; ++i) {
      requireRank(plan_->inputs[i], in[i].max.rank);
      largest.inputs[i] = &in[i].max;
    }
    const int64_t size = Values(*plan_, largest)[plan_->workspace];
    if (size < 0) throw std::runtime_error("its workspace has a negative size");
    return size;
  }

  // Checks the tensors and loads every variant, so that no later shape has to wait for one.
  void prepare(const trt::Tensor* in, const trt::Tensor& out) {
    prepared_ = false;
    Values values = valuesFor(in);
    const size_t inputs = plan_->inputs.size();
    for (size_t i = 0; i < inputs; ++i) requireRank(plan_->inputs[i], in[i].dims.rank);
    requireRank(plan_->output, out.dims.rank);
    for (size_t i = 0; i < inputs; ++i) requireShape(plan_->inputs[i], in[i], values, "input " + std::to_string(i));
    requireShape(plan_->output, out, values, "the output");
    while (kernels_.size() < plan_->launches.size()) {
      const Launch& launch = plan_->launches[kernels_.size()];
      driver::ensureContext();
      processors_ = driver::processorCount();
      kernels_.push_back(driver::loadKernel(launch.cubin, launch.entry, launch.shape.sharedBytes));
    }
    prepared_ = true;
  }

  Values valuesFor(const trt::Tensor* in) const {
    Shapes shapes{{}, processors_};
    for (size_t i = 0; i < plan_->inputs.size(); ++i) shapes.inputs[i] = &in[i].dims;
    return Values(*plan_, shapes);
  }

  static void start(const Launch& launch, void* kernel, Values& values, const void* const* const* places, void* stream) {
    const int64_t blocks = values[launch.blocks];
    if (blocks < 0 || blocks > INT32_MAX) throw std::runtime_error("a grid has " + std::to_string(blocks) + " blocks");
    if (blocks == 0) return;
    driver::LaunchShape shape = launch.shape;
    shape.blocks = static_cast<unsigned>(blocks);

    // The driver reads as many bytes of each value as the kernel declares, from the little end.
    uint64_t words[kMaxArguments];
    void* arguments[kMaxArguments];
    driver::TensorMap maps[kMaxTensorMaps];
    size_t count = 0, mapCount = 0;
    for (const Argument& argument : launch.arguments) {
      words[count] = values[argument.value];
      if (argument.kind != Argument::kInteger)
        words[count] += reinterpret_cast<uintptr_t>(places[argument.place][argument.index]);
      arguments[count] = &words[count];
      if (argument.kind == Argument::kTensorMap) {
        driver::MapShape map = argument.map;
        for (uint32_t axis = 0; axis < map.rank; ++axis) map.sizes[axis] = values[argument.mapSizes[axis]];
        driver::encode(maps[mapCount], reinterpret_cast<void*>(words[count]), map);
        arguments[count] = &maps[mapCount++];
      }
      ++count;
    }
    driver::launch(kernel, shape, arguments, stream);
  }

  const char* op_;
  std::shared_ptr<const Plan> plan_;
  std::vector<void*> kernels_;  // one for each launch
  int processors_ = 0;
  bool prepared_ = false;  // whether the latest tensors passed their checks
};

}  // namespace

trt::Plugin* Creator::createPlugin(const char*, const trt::Fields* fields, int32_t) noexcept {
  return guarded<trt::Plugin*>(op_, nullptr, [&] { return new Plugin(op_, std::make_shared<const Plan>(fields)); });
}

const trt::Fields* Creator::getFieldNames() noexcept { return &Plan::kFieldNames; }

// Why this thread's latest failed call failed.
BERTFUSE_EXPORT const char* bertfuseLastError() { return lastError; }

}  // namespace bertfuse
