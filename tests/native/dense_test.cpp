#include <cmath>
#include <random>

#include "check.h"
#include "dense/program.h"

namespace embserve::testing {
namespace {

std::vector<float> random_floats(size_t count) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

std::vector<float> run(const DenseProgram& program, float* in, int64_t rows, int threads) {
  const int64_t width = program.outputs()[0].count;
  std::vector<float> out(rows * width, NAN);
  const Matrix input{in, program.input_widths()[0]}, output{out.data(), width};
  program.run({&input, 1}, {&output, 1}, rows, threads);
  return out;
}

void check_linear(Isa isa, int64_t inputs, int64_t outputs, int64_t rows, int threads) {
  const bool relu = outputs % 2;
  std::vector<float> weight = random_floats(inputs * outputs), bias = random_floats(outputs);
  std::vector<float> in = random_floats(rows * inputs);
  DenseProgram program(isa);
  program.add_output(
      program.add_linear(program.add_input(inputs), weight.data(), bias.data(), outputs, relu));
  const std::vector<float> out = run(program, in.data(), rows, threads);
  for (int64_t row = 0; row < rows; ++row) {
    const std::vector<float> alone = run(program, &in[row * inputs], 1, 1);
    for (int64_t o = 0; o < outputs; ++o) {
      double sum = bias[o];
      for (int64_t i = 0; i < inputs; ++i)
        sum += double{in[row * inputs + i]} * weight[o * inputs + i];
      CHECK(std::abs(out[row * outputs + o] - (relu ? std::max(sum, 0.0) : sum)) < 1e-4);
      CHECK(out[row * outputs + o] == alone[o]);
    }
  }
}

}  // namespace

TEST(kernel_linear_matches_the_reference_and_a_lone_row_exactly) {
  for (Isa isa : supported_isas()) {
    for (int64_t outputs : {1, 4, 9, 16, 65, 150}) {
      for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 20, 101}) {
        check_linear(isa, /*inputs=*/1 + (outputs + rows) % 19, outputs, rows, /*threads=*/1);
      }
    }
  }
}

TEST(threads_split_a_large_program) {
  check_linear(default_isa(), /*inputs=*/200, /*outputs=*/301, /*rows=*/230, /*threads=*/3);
}

TEST(kernel_interaction_matches_the_reference) {
  for (Isa isa : supported_isas()) {
    for (const auto& [count, dim] : {std::pair{1, 1}, {2, 5}, {5, 16}, {13, 19}, {27, 64}}) {
      DenseProgram program(isa);
      const int input = program.add_input(count * dim).value;
      std::vector<Columns> vectors;
      std::vector<std::pair<int, int>> pairs;
      for (int i = 0; i < count; ++i) {
        vectors.push_back({input, i * dim, dim});
        for (int j = 0; j < count; ++j) pairs.emplace_back(i, j);
      }
      program.add_output(program.add_interaction(vectors, pairs));
      std::vector<float> in = random_floats(2 * count * dim);
      const std::vector<float> out = run(program, in.data(), /*rows=*/2, /*threads=*/1);
      for (size_t at = 0; at < out.size(); ++at) {
        const float* row = &in[at / pairs.size() * count * dim];
        const auto [i, j] = pairs[at % pairs.size()];
        double dot = 0;
        for (int k = 0; k < dim; ++k) dot += double{row[i * dim + k]} * row[j * dim + k];
        CHECK(std::abs(out[at] - dot) < 1e-4);
      }
    }
  }
}

TEST(kernel_relu_keeps_a_nan) {
  for (Isa isa : supported_isas()) {
    float one = 1, in = NAN;
    DenseProgram program(isa);
    program.add_output(program.add_linear(program.add_input(1), &one, nullptr, 1, /*relu=*/true));
    CHECK(std::isnan(run(program, &in, 1, 1)[0]));
  }
}

}  // namespace embserve::testing
