#include "dense/program.h"

#include <algorithm>
#include <stdexcept>

#include "base/thread_pool.h"

namespace embserve {
namespace {

// With this many rows, a layer's activations still fit in the L2 cache beside a panel of weights.
constexpr int64_t kMostBlockRows = 96;
// This much work takes about 50 µs, which is several times the cost of waking a pool thread.
constexpr int64_t kLeastMultipliesPerThread = 4'000'000;

}  // namespace

// Runs one phase on some consecutive rows. `values` points at each value's first row in the block.
class DenseProgram::Block {
 public:
  Block(const DenseProgram& program, std::vector<Matrix>& values, int64_t first, int64_t rows)
      : program_(program),
        kernels_(program.graph_.kernels()),
        values_(values),
        first_(first),
        rows_(rows) {}

  void run(const Phase& phase, Buffer<float>& scratch, std::span<const Matrix> outputs) const {
    float* unused = scratch.reserve(phase.scratch_per_row * rows_);
    for (const Step& step : phase.steps) {
      const Matrix out = values_[step.result] = {unused, phase.shared ? 0 : step.stride};
      unused += step.stride * rows_;
      std::visit([&](const auto& operation) { apply(operation, step, out); }, step.operation);
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (program_.output_is_shared(i) != phase.shared) continue;
      copy(program_.outputs_[i], {outputs[i].data + first_ * outputs[i].stride, outputs[i].stride});
    }
  }

 private:
  float* at(Columns columns, int64_t row) const {
    const Matrix& value = values_[columns.value];
    return value.data + row * value.stride + columns.first;
  }

  void copy(const Spans& spans, Matrix out) const {
    for (int64_t row = 0; row < rows_; ++row) {
      float* next = out.data + row * out.stride;
      for (Columns span : spans) next = std::copy_n(at(span, row), span.count, next);
    }
  }

  void apply(Concat, const Step& step, Matrix out) const { copy(step.operands, out); }

  void apply(const Linear& linear, const Step& step, Matrix out) const {
    thread_local std::vector<Segment> segments;
    segments.clear();
    for (size_t i = 0; i < step.operands.size(); ++i) {
      const Columns in = step.operands[i];
      segments.push_back({{at(in, 0), values_[in.value].stride}, linear.firsts[i], in.count});
    }
    const float* partial = linear.partial < 0 ? nullptr : values_[linear.partial].data;
    linear.layer->apply(segments, partial, linear.relu, rows_, out);
  }

  void apply(const Interaction& interaction, const Step& step, Matrix out) const {
    const Spans& vectors = step.operands;
    thread_local Buffer<float> gram_memory;
    float* gram = gram_memory.reserve(interaction.side * interaction.side);
    std::vector<const float*> starts(interaction.side, at(vectors[0], 0)), upcoming = starts;
    const auto aim_at = [&](int64_t row) {
      std::ranges::transform(vectors, upcoming.begin(), [&](Columns v) { return at(v, row); });
    };
    aim_at(0);
    for (int64_t row = 0; row < rows_; ++row) {
      starts.swap(upcoming);
      aim_at(std::min(row + 1, rows_ - 1));
      kernels_.gram(starts.data(), upcoming.data(), interaction.first,
                    static_cast<int>(vectors.size()), static_cast<int>(vectors[0].count), gram,
                    interaction.side);
      std::ranges::transform(interaction.picks, out.data + row * out.stride,
                             [&](int pick) { return gram[pick]; });
    }
  }

  void apply(DenseGraph::Sum sum, const Step& step, Matrix out) const {
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < step.width; column += sum.width) {
        kernels_.sum(at(step.operands[0], row) + column * sum.terms, sum.terms, sum.width,
                     out.data + row * out.stride + column);
      }
    }
  }

  void apply(Arithmetic arithmetic, const Step& step, Matrix out) const {
    for (int64_t row = 0; row < rows_; ++row) {
      Operand operands[kMostOperands];
      std::ranges::transform(step.operands, operands,
                             [&](Columns in) { return Operand{at(in, row), in.count == 1}; });
      kernels_.elementwise(arithmetic, operands, step.width, out.data + row * out.stride);
    }
  }

  const DenseProgram& program_;
  const DenseKernels& kernels_;
  std::vector<Matrix>& values_;
  int64_t first_;
  int64_t rows_;
};

void DenseProgram::run(std::span<const Matrix> inputs, std::span<const Matrix> outputs,
                       int64_t rows, int threads) const {
  if (inputs.size() != inputs_.size() || outputs.size() != outputs_.size()) {
    throw std::invalid_argument("the program has another number of inputs or outputs");
  }
  if (rows == 0) return;
  std::vector<Matrix> values(values_.size());
  std::ranges::transform(values_, values.begin(), &Value::constant);
  for (size_t i = 0; i < inputs.size(); ++i) {
    values[inputs_[i]] = {inputs[i].data, values_[inputs_[i]].shared ? 0 : inputs[i].stride};
  }
  thread_local Buffer<float> shared_scratch;
  Block(*this, values, 0, 1).run(once_, shared_scratch, outputs);

  const int64_t workers =
      std::clamp<int64_t>(rows * per_row_.multiplies_per_row / kLeastMultipliesPerThread, 1,
                          std::min<int64_t>(threads, rows));
  const int64_t blocks = round_up(ceil_div(rows, kMostBlockRows), workers);
  parallel_for(static_cast<int>(blocks), static_cast<int>(workers), [&](int block) {
    const int64_t first = rows * block / blocks;
    std::vector<Matrix> own = values;
    for (int input : inputs_) own[input].data += first * own[input].stride;
    thread_local Buffer<float> scratch;
    Block(*this, own, first, rows * (block + 1) / blocks - first).run(per_row_, scratch, outputs);
  });
}

std::vector<Kernel> DenseProgram::kernels() const {
  constexpr const char* kOperations[] = {"linear", "dot_interaction", "concat", "sum"};
  constexpr const char* kArithmetic[] = {"add",          "subtract", "multiply", "divide",
                                         "multiply_add", "relu",     "sigmoid"};
  std::vector<Kernel> kernels;
  for (const Phase* phase : {&once_, &per_row_}) {
    for (const Step& step : phase->steps) {
      const auto* arithmetic = std::get_if<Arithmetic>(&step.operation);
      const char* op = arithmetic ? kArithmetic[static_cast<int>(*arithmetic)]
                                  : kOperations[step.operation.index()];
      Kernel kernel{op, "cpu", name_of(graph_.isa()), /*ids=*/"", /*rows=*/"", "fp32", "fp32"};
      if (const auto* linear = std::get_if<Linear>(&step.operation)) {
        if (linear->relu) kernel.op += "_relu";
        if (graph_.precision() == Precision::kBf16) kernel.rows = "bf16";
      }
      if (phase->shared) kernel.op += "_shared";
      kernels.push_back(std::move(kernel));
    }
  }
  return kernels;
}

}  // namespace embserve
