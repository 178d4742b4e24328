#include "plan.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <stdexcept>
#include <tuple>

namespace bertfuse {
namespace {

constexpr int kMaxDepth = 128, kMaxLaunches = 1024;
constexpr int64_t kUndefined = INT64_MIN;  // a term may be, as long as nothing that is asked for depends on it
const trt::Field kDeclared[] = {{"plan", nullptr, trt::kInt32Field, 0}, {"kernels", nullptr, trt::kInt8Field, 0}};

const trt::Field& find(const trt::Fields* given, const trt::Field& declared) {
  const std::string label = std::string("the field '") + declared.name + "' ";
  for (int i = 0; given && given->items && i < given->count; ++i) {
    const trt::Field& field = given->items[i];
    if (!field.name || std::strcmp(field.name, declared.name) != 0) continue;
    if (field.type != declared.type)
      throw std::runtime_error(label + "has type " + std::to_string(field.type) + ", not " +
                               std::to_string(declared.type));
    if (!field.data || field.length <= 0) throw std::runtime_error(label + "is empty");
    return field;
  }
  throw std::runtime_error(label + "is missing: give TensorRT the lowered.onnx that `bertfuse build` writes");
}

uint32_t adler32(uint32_t running, const void* data, size_t size) {
  constexpr uint32_t kModulus = 65521;
  constexpr size_t kRunWithoutOverflow = 5552;
  const auto* bytes = static_cast<const unsigned char*>(data);
  uint32_t low = running & 0xffff, high = running >> 16;
  for (size_t at = 0; at < size; low %= kModulus, high %= kModulus)
    for (const size_t end = std::min(size, at + kRunWithoutOverflow); at < end; ++at) high += low += bytes[at];
  return high << 16 | low;
}

// Reads the words after the checksum. Whatever will index something is checked here, once.
class Reader {
 public:
  explicit Reader(Plan& plan) : plan_(plan) {}

  void require(bool holds) const {
    if (!holds) throw std::runtime_error("the field 'plan' is malformed at word " + std::to_string(at_));
  }
  bool finished() const { return at_ == plan_.words.size(); }

  int32_t word() {
    require(!finished());
    return plan_.words[at_++];
  }

  int32_t below(size_t limit) {
    const int32_t value = word();
    require(value >= 0 && static_cast<size_t>(value) < limit);
    return value;
  }

  Expression expression(int depth = 0) {
    require(depth < kMaxDepth);
    Term read{static_cast<Term::Code>(below(Term::kProcessors + 1)), 0, 0};
    if (read.code == Term::kConstant) read.first = word();
    if (read.code == Term::kDimension) read.first = below(kMaxInputs), read.second = below(trt::kMaxRank);
    if (read.code < Term::kConstant) read.first = expression(depth + 1), read.second = expression(depth + 1);
    const auto [found, isNew] = seen_.try_emplace({read.code, read.first, read.second}, plan_.terms.size());
    if (isNew) plan_.terms.push_back(read);
    return found->second;
  }

  TensorSpec tensor() {
    TensorSpec read;
    read.type = word();
    for (int rank = below(trt::kMaxRank + 1); rank > 0; --rank) read.sizes.push_back(expression());
    return read;
  }

  Argument argument() {
    Argument read;
    read.kind = static_cast<Argument::Kind>(below(Argument::kTensorMap + 1));
    if (read.kind != Argument::kInteger) {
      read.place = static_cast<Argument::Place>(below(Argument::kWorkspace + 1));
      read.index = below(read.place == Argument::kInput ? plan_.inputs.size() : 1);
    }
    read.value = expression();
    if (read.kind != Argument::kTensorMap) return read;
    read.map.type = word();
    read.map.swizzle = word();
    read.map.rank = below(driver::kMaxMapRank + 1);
    for (uint32_t axis = 0; axis < read.map.rank; ++axis) {
      read.mapSizes.push_back(expression());
      read.map.strides[axis] = word();
      read.map.box[axis] = word();
    }
    return read;
  }

  Launch launch() {
    Launch read;
    read.when = expression();
    read.blocks = expression();
    read.entry = plan_.kernels.c_str() + below(plan_.kernels.size());
    const size_t start = below(plan_.kernels.size());
    read.cubin = std::string_view(plan_.kernels).substr(start, below(plan_.kernels.size() - start + 1));
    read.shape.threads = word();
    read.shape.sharedBytes = word();
    read.shape.dependent = word();
    size_t maps = 0;
    for (int count = below(kMaxArguments + 1); count > 0; --count) {
      read.arguments.push_back(argument());
      maps += read.arguments.back().kind == Argument::kTensorMap;
    }
    require(maps <= kMaxTensorMaps);
    return read;
  }

  void requireDimensionsExist() const {
    for (const Term& term : plan_.terms) {
      const size_t input = term.first, axis = term.second;
      require(term.code != Term::kDimension || (input < plan_.inputs.size() && axis < plan_.inputs[input].sizes.size()));
    }
  }

 private:
  Plan& plan_;
  size_t at_ = 1;
  std::map<std::tuple<Term::Code, int32_t, int32_t>, Expression> seen_;
};

}  // namespace

const trt::Fields Plan::kFieldNames = {2, kDeclared};

Plan::Plan(const trt::Fields* given) : saved{find(given, kDeclared[0]), find(given, kDeclared[1])}, fields{2, saved} {
  words.resize(saved[0].length);
  std::memcpy(words.data(), saved[0].data, words.size() * sizeof(int32_t));
  kernels.assign(static_cast<const char*>(saved[1].data), saved[1].length);
  saved[0] = {kDeclared[0].name, words.data(), saved[0].type, saved[0].length};
  saved[1] = {kDeclared[1].name, kernels.data(), saved[1].type, saved[1].length};

  const uint32_t ofWords = adler32(1, words.data() + 1, (words.size() - 1) * sizeof(int32_t));
  if (adler32(ofWords, kernels.data(), kernels.size()) != static_cast<uint32_t>(words[0]))
    throw std::runtime_error("the fields 'plan' and 'kernels' fail their checksum: one is short or damaged");

  Reader reader(*this);
  for (int count = reader.below(kMaxInputs + 1); count > 0; --count) inputs.push_back(reader.tensor());
  output = reader.tensor();
  workspace = reader.expression();
  for (int count = reader.below(kMaxLaunches); count > 0; --count) launches.push_back(reader.launch());
  reader.require(reader.finished());
  reader.requireDimensionsExist();
}

int64_t Values::evaluate(const Term& term) const {
  if (term.code == Term::kConstant) return term.first;
  if (term.code == Term::kDimension) return shapes_.inputs[term.first]->sizes[term.second];
  if (term.code == Term::kProcessors) return shapes_.processors;
  const int64_t a = values_[term.first], b = values_[term.second];
  if (a == kUndefined || b == kUndefined) return kUndefined;
  int64_t result = 0;
  switch (term.code) {
    case Term::kSum: return __builtin_add_overflow(a, b, &result) ? kUndefined : result;
    case Term::kProduct: return __builtin_mul_overflow(a, b, &result) ? kUndefined : result;
    case Term::kSub: return __builtin_sub_overflow(a, b, &result) ? kUndefined : result;
    case Term::kMax: return std::max(a, b);
    case Term::kMin: return std::min(a, b);
    case Term::kEqual: return a == b;
    case Term::kLess: return a < b;
    default: return b > 0 ? a / b + (term.code == Term::kCeilDiv ? a % b > 0 : -(a % b < 0)) : kUndefined;
  }
}

int64_t Values::operator[](Expression wanted) {
  for (; known_ <= wanted; ++known_) values_[known_] = evaluate(terms_[known_]);
  if (values_[wanted] == kUndefined) throw std::runtime_error("a size overflows or is divided by zero");
  return values_[wanted];
}

const trt::Symbol* Plan::build(Expression size, const trt::SymbolicDims* given, trt::SymbolFactory& factory) const {
  const auto [code, first, second] = terms[size];
  if (code == Term::kProcessors) throw std::runtime_error("an output's shape cannot depend on the GPU");
  const trt::Symbol* built = nullptr;
  if (code == Term::kConstant) built = factory.constant(first);
  else if (code == Term::kDimension) built = given[first].sizes[second];
  else built = factory.operation(code, build(first, given, factory), build(second, given, factory));
  if (!built) throw std::runtime_error("the builder refused an expression in the output's shape");
  return built;
}

}  // namespace bertfuse
