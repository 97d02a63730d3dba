#include "dense/graph.h"

#include <algorithm>
#include <stdexcept>

namespace embserve {
namespace {

void require_fit(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

size_t operand_count(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kRelu || arithmetic == Arithmetic::kSigmoid) return 1;
  return arithmetic == Arithmetic::kMultiplyAdd ? 3 : 2;
}

}  // namespace

int64_t width_of(const Spans& spans) {
  int64_t width = 0;
  for (Columns span : spans) width += span.count;
  return width;
}

Spans cut_spans(const Spans& spans, int64_t first, int64_t count) {
  Spans kept;
  for (Columns span : spans) {
    const int64_t begin = std::max<int64_t>(first, 0), end = std::min(first + count, span.count);
    if (begin < end) kept.push_back({span.value, span.first + begin, end - begin});
    first -= span.count;
  }
  return kept;
}

DenseGraph::DenseGraph(Isa isa, Precision precision) : isa_(isa), precision_(precision) {
  // The AVX-512 kernels can't emulate the bf16 instruction, but the AVX2 kernels can.
  if (precision == Precision::kBf16 && isa == Isa::kAvx512 && !has_bf16_instructions(isa)) {
    isa_ = Isa::kAvx2;
  }
}

void DenseGraph::check(const Spans& spans) const {
  require_fit(!spans.empty(), "a row needs columns");
  for (const auto [value, first, count] : spans) {
    require_fit(0 <= value && value < std::ssize(nodes_) && first >= 0 && count > 0 &&
                    first + count <= nodes_[value].width,
                "columns lie outside their value");
  }
}

Columns DenseGraph::add(Node node) {
  for (const Spans& operand : node.operands) check(operand);
  require_fit(node.width > 0, "a value needs columns");
  nodes_.push_back(std::move(node));
  return {static_cast<int>(nodes_.size()) - 1, 0, nodes_.back().width};
}

int DenseGraph::add_layer(const float* weight, const float* bias, int64_t inputs, int64_t outputs) {
  layers_.emplace_back(kernels(), precision_, weight, bias, inputs, outputs);
  return static_cast<int>(layers_.size()) - 1;
}

Columns DenseGraph::add_input(int64_t width) {
  const Columns columns = add({Input{}, {}, width});
  input_widths_.push_back(width);
  return columns;
}

Columns DenseGraph::add_constant(const float* row, int64_t width) {
  Buffer<float> copy(width);
  std::copy_n(row, width, copy.data());
  return add({Constant{std::move(copy)}, {}, width});
}

Columns DenseGraph::add_linear(Spans in, int number, bool relu) {
  require_fit(width_of(in) == layer(number).inputs(), "the layer has another number of inputs");
  return add({Linear{number, relu}, {std::move(in)}, layer(number).outputs()});
}

Columns DenseGraph::add_interaction(std::vector<Spans> vectors, Pairs pairs) {
  for (const Spans& vector : vectors) {
    require_fit(width_of(vector) == width_of(vectors[0]), "the vectors must be equally wide");
  }
  for (const auto& [a, b] : pairs) {
    require_fit(0 <= std::min(a, b) && std::max(a, b) < std::ssize(vectors),
                "a pair names a vector that isn't there");
  }
  const int64_t width = std::ssize(pairs);
  return add({Interaction{std::move(pairs)}, std::move(vectors), width});
}

Columns DenseGraph::add_sum(Spans in, int64_t terms, int64_t width) {
  const int64_t given = width_of(in);
  require_fit(terms > 0 && width > 0 && given % (terms * width) == 0, "the terms don't fill a row");
  return add({Sum{terms, width}, {std::move(in)}, given / terms});
}

Columns DenseGraph::add_elementwise(Arithmetic arithmetic, std::vector<Spans> operands) {
  require_fit(operands.size() == operand_count(arithmetic), "it takes another number of operands");
  int64_t width = 1;
  for (const Spans& operand : operands) {
    const int64_t own = width_of(operand);
    require_fit(own == 1 || width == 1 || own == width, "the operands must be equally wide");
    width = std::max(width, own);
  }
  return add({arithmetic, std::move(operands), width});
}

void DenseGraph::add_output(Spans spans) {
  check(spans);
  outputs_.push_back(std::move(spans));
}

}  // namespace embserve
