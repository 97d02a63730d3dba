#include "dense/program.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "base/thread_pool.h"

namespace embserve {
namespace {

// Few enough rows that a layer's activations stay in the second-level cache beside a panel.
constexpr int64_t kMostBlockRows = 96;
// About 50 µs of work, several times what waking a helper costs.
constexpr int64_t kLeastMultipliesPerThread = 4'000'000;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int gram_side(size_t vectors) { return round_up(static_cast<int>(vectors), kGramPadding); }

}  // namespace

// The program at work on some consecutive rows, in this thread's scratch memory.
class DenseProgram::Block {
 public:
  Block(const DenseProgram& program, std::span<const Matrix> inputs, int64_t first, int64_t rows)
      : program_(program), first_(first), rows_(rows), values_(program.values_.size()) {
    thread_local Buffer<float> scratch;
    float* unused = scratch.reserve(program.scratch_per_row_ * rows);
    for (size_t i = 0; i < inputs.size(); ++i) {
      values_[program.inputs_[i]] = {inputs[i].data + first * inputs[i].stride, inputs[i].stride};
    }
    for (const Step& step : program.steps_) {
      values_[step.result] = {unused, program.values_[step.result].stride};
      unused += values_[step.result].stride * rows;
    }
  }

  void run(std::span<const Matrix> outputs) const {
    for (const Step& step : program_.steps_) {
      std::visit([&](const auto& operation) { apply(operation, values_[step.result]); },
                 step.operation);
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      copy(program_.outputs_[i], {outputs[i].data + first_ * outputs[i].stride, outputs[i].stride});
    }
  }

 private:
  const float* at(Columns columns, int64_t row) const {
    const Matrix& value = values_[columns.value];
    return value.data + row * value.stride + columns.first;
  }

  void copy(Columns columns, Matrix out) const {
    for (int64_t row = 0; row < rows_; ++row) {
      std::copy_n(at(columns, row), columns.count, out.data + row * out.stride);
    }
  }

  void apply(const Linear& linear, Matrix out) const {
    program_.kernels_->linear(linear.packed, at(linear.in, 0), values_[linear.in.value].stride,
                              rows_, out.data, out.stride);
  }

  void apply(const Sigmoid& sigmoid, Matrix out) const {
    for (int64_t row = 0; row < rows_; ++row) {
      const float* in = at(sigmoid.in, row);
      std::transform(in, in + sigmoid.in.count, out.data + row * out.stride,
                     [](float x) { return 1 / (1 + std::exp(-x)); });
    }
  }

  void apply(const Concat& concat, Matrix out) const {
    for (Columns part : concat.parts) {
      copy(part, out);
      out.data += part.count;
    }
  }

  void apply(const Interaction& interaction, Matrix out) const {
    const auto& vectors = interaction.vectors;
    const int side = gram_side(vectors.size());
    thread_local Buffer<float> gram_memory;
    float* gram = gram_memory.reserve(side * side);
    std::vector<const float*> starts(side, at(vectors[0], 0));
    for (int64_t row = 0; row < rows_; ++row) {
      for (size_t i = 0; i < vectors.size(); ++i) starts[i] = at(vectors[i], row);
      program_.kernels_->gram(starts.data(), static_cast<int>(vectors.size()),
                              static_cast<int>(vectors[0].count), gram, side);
      std::ranges::transform(interaction.picks, out.data + row * out.stride,
                             [&](int pick) { return gram[pick]; });
    }
  }

  const DenseProgram& program_;
  int64_t first_;
  int64_t rows_;
  std::vector<Matrix> values_;
};

DenseProgram::DenseProgram(Isa isa) : isa_(isa), kernels_(&EMBSERVE_FOR_ISA(isa, kDenseKernels)) {}

void DenseProgram::check(Columns columns) const {
  require(0 <= columns.value && columns.value < std::ssize(values_) && columns.first >= 0 &&
              columns.count > 0 && columns.first + columns.count <= values_[columns.value].width,
          "columns lie outside their value");
}

Columns DenseProgram::add_input(int64_t width) {
  inputs_.push_back(static_cast<int>(values_.size()));
  values_.push_back({width, 0});
  return {inputs_.back(), 0, width};
}

Columns DenseProgram::add_step(Operation operation, int64_t width) {
  // One more cache line keeps a tile's rows out of each other's cache sets.
  const int64_t stride = round_up<int64_t>(width, std::max(kernels_->panel_width, 16)) + 16;
  steps_.push_back({std::move(operation), static_cast<int>(values_.size())});
  values_.push_back({width, stride});
  scratch_per_row_ += stride;
  return {steps_.back().result, 0, width};
}

Columns DenseProgram::add_linear(Columns in, const float* weight, const float* bias,
                                 int64_t outputs, bool relu) {
  check(in);
  const int64_t width = kernels_->panel_width;
  const int64_t floats = round_up(outputs, width) * (in.count + 1);
  Buffer<float> panels(floats);
  std::fill_n(panels.data(), floats, 0.f);
  for (int64_t output = 0; output < outputs; ++output) {
    float* column = panels.data() + output / width * width * (in.count + 1) + output % width;
    if (bias) column[0] = bias[output];
    for (int64_t i = 0; i < in.count; ++i) column[(i + 1) * width] = weight[output * in.count + i];
  }
  multiplies_per_row_ += floats;
  const PackedLinear packed{panels.data(), in.count, outputs, relu};
  return add_step(Linear{in, std::move(panels), packed}, outputs);
}

Columns DenseProgram::add_sigmoid(Columns in) {
  check(in);
  return add_step(Sigmoid{in}, in.count);
}

Columns DenseProgram::add_concat(std::vector<Columns> parts) {
  int64_t width = 0;
  for (Columns part : parts) {
    check(part);
    width += part.count;
  }
  return add_step(Concat{std::move(parts)}, width);
}

Columns DenseProgram::add_interaction(std::vector<Columns> vectors,
                                      std::vector<std::pair<int, int>> pairs) {
  require(!vectors.empty(), "an interaction needs vectors");
  for (Columns vector : vectors) {
    check(vector);
    require(vector.count == vectors[0].count, "an interaction's vectors must be equally wide");
  }
  std::vector<int> picks;
  for (const auto& [a, b] : pairs) {
    const auto [low, high] = std::minmax(a, b);
    require(0 <= low && high < std::ssize(vectors), "a pair names a vector that isn't there");
    picks.push_back(high * gram_side(vectors.size()) + low);
  }
  multiplies_per_row_ += std::ssize(pairs) * vectors[0].count;
  return add_step(Interaction{std::move(vectors), std::move(picks)}, std::ssize(pairs));
}

void DenseProgram::add_output(Columns columns) {
  check(columns);
  outputs_.push_back(columns);
}

std::vector<int64_t> DenseProgram::input_widths() const {
  std::vector<int64_t> widths;
  for (int input : inputs_) widths.push_back(values_[input].width);
  return widths;
}

std::vector<const char*> DenseProgram::operations() const {
  constexpr const char* kNames[] = {"linear", "sigmoid", "concat", "dot_interaction"};
  std::vector<const char*> names;
  for (const Step& step : steps_) {
    const auto* linear = std::get_if<Linear>(&step.operation);
    names.push_back(linear && linear->packed.relu ? "linear_relu" : kNames[step.operation.index()]);
  }
  return names;
}

void DenseProgram::run(std::span<const Matrix> inputs, std::span<const Matrix> outputs,
                       int64_t rows, int threads) const {
  require(inputs.size() == inputs_.size() && outputs.size() == outputs_.size(),
          "the program has another number of inputs or outputs");
  if (rows == 0) return;
  const int64_t workers = std::clamp<int64_t>(
      rows * multiplies_per_row_ / kLeastMultipliesPerThread, 1, std::min<int64_t>(threads, rows));
  const int64_t blocks = round_up(ceil_div(rows, kMostBlockRows), workers);
  parallel_for(static_cast<int>(blocks), static_cast<int>(workers), [&](int block) {
    const int64_t first = rows * block / blocks;
    Block(*this, inputs, first, rows * (block + 1) / blocks - first).run(outputs);
  });
}

}  // namespace embserve
