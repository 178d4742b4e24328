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

// An index into the plan's terms.
using Expression = uint32_t;

struct Term {
  enum Code { kSum, kProduct, kMax, kMin, kSub, kEqual, kLess, kFloorDiv, kCeilDiv, kConstant, kDimension, kProcessors };
  Code code;
  int32_t first, second;  // two earlier terms, a constant, or an input and its axis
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
  Expression value = 0;  // the integer, or the offset of the address
  driver::MapShape map{};
  std::vector<Expression> mapSizes;
};

struct Launch {
  Expression when = 0, blocks = 0;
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

  std::vector<Term> terms;  // each once: the conditions of a plan's launches have most of theirs in common
  std::vector<TensorSpec> inputs;
  TensorSpec output;
  Expression workspace = 0;
  std::vector<Launch> launches;

  const trt::Symbol* build(Expression size, const trt::SymbolicDims* given, trt::SymbolFactory& factory) const;
};

// A plan's expressions at some shapes. Terms are worked out in order, as far as they are asked for.
class Values {
 public:
  Values(const Plan& plan, const Shapes& shapes) : terms_(plan.terms), shapes_(shapes), values_(terms_.size()) {}

  // Throws if the expression overflows or divides by zero.
  int64_t operator[](Expression wanted);

 private:
  int64_t evaluate(const Term& term) const;

  const std::vector<Term>& terms_;
  const Shapes shapes_;
  std::vector<int64_t> values_;
  Expression known_ = 0;
};

}  // namespace bertfuse
