// A launch plan, read from a plugin's fields. encoding.py writes it and describes the layout.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "driver.h"
#include "tensorrt_abi.h"

namespace bertfuse {

constexpr size_t kMaxInputs = 16, kMaxArguments = 96, kMaxTensorMaps = 8;

// The shapes of a node's inputs.
struct Shapes {
  const trt::Dims* inputs[kMaxInputs];
  int processors;
};

struct Expression {
  enum Code { kSum, kProduct, kMax, kMin, kSub, kEqual, kLess, kFloorDiv, kCeilDiv, kConstant, kDimension, kProcessors };
  Code code = kConstant;
  int32_t value = 0, axis = 0;
  std::vector<Expression> operands;

  int64_t evaluate(const Shapes& shapes) const;
  const trt::Symbol* build(const trt::SymbolicDims* inputs, trt::SymbolFactory& factory) const;
};

struct TensorSpec {
  int32_t type = 0;
  std::vector<Expression> sizes;
};

struct Argument {
  enum Kind { kInteger, kPointer, kTensorMap };
  enum Place { kInput, kOutput, kWorkspace };
  Kind kind = kInteger;
  Place place = kInput;
  int32_t index = 0;
  Expression value;  // the integer, or the offset of the address
  driver::MapShape map{};
  std::vector<Expression> mapSizes;
};

struct Launch {
  Expression when, blocks;
  const char* entry = nullptr;
  std::string_view cubin;
  driver::LaunchShape shape{};
  std::vector<Argument> arguments;
};

struct Plan {
  // Throws if a field is missing, of the wrong type or damaged.
  explicit Plan(const trt::Fields* given);
  Plan(const Plan&) = delete;

  static const trt::Fields kFieldNames;

  std::vector<int32_t> words;
  std::string kernels;
  trt::Field saved[2];
  trt::Fields fields;

  std::vector<TensorSpec> inputs;
  TensorSpec output;
  Expression workspace;
  std::vector<Launch> launches;
};

}  // namespace bertfuse
