#include <bit>
#include <cmath>
#include <random>

#include "check.h"
#include "dense/program.h"

namespace embserve::testing {
namespace {

using Floats = std::vector<float>;

Floats random_floats(size_t count) {
  std::mt19937 random(count);
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

// The graph's inputs lie side by side in each row of `in`.
Floats run(const DenseGraph& graph, float* in, int64_t rows, int threads = 1,
           std::vector<bool> shared = {}) {
  int64_t in_width = 0;
  for (int64_t width : graph.input_widths()) in_width += width;
  std::vector<Matrix> inputs;
  for (int64_t width : graph.input_widths()) {
    inputs.push_back({std::exchange(in, in + width), in_width});
  }
  const int64_t width = width_of(graph.outputs()[0]);
  Floats out(rows * width, NAN);
  const Matrix output{out.data(), width};
  shared.resize(inputs.size());
  DenseProgram(graph, shared).run(inputs, {&output, 1}, rows, threads);
  return out;
}

double rounded(float value, Precision precision) {
  if (precision == Precision::kFp32) return value;
  int exponent;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
}

void check_linear(Isa isa, Precision precision, int64_t inputs, int64_t outputs, int64_t rows,
                  int threads) {
  const bool relu = outputs % 2;
  Floats weight = random_floats(inputs * outputs), bias = random_floats(outputs);
  Floats in = random_floats(rows * inputs);
  DenseGraph graph(isa, precision);
  Spans parts;  // Of 1, 2, 3... columns, so that some start and end halfway through a pair of bf16.
  while (const int64_t left = inputs - width_of(parts)) {
    parts.push_back(graph.add_input(std::min(std::ssize(parts) + 1, left)));
  }
  const int layer = graph.add_layer(weight.data(), bias.data(), inputs, outputs);
  graph.add_output({graph.add_linear(parts, layer, relu)});
  const Floats out = run(graph, in.data(), rows, threads);
  for (float& value : weight) value = rounded(value, precision);
  for (int64_t row = 0; row < rows; ++row) {
    const Floats alone = run(graph, &in[row * inputs], 1);
    std::vector<double> x(inputs);
    for (int64_t i = 0; i < inputs; ++i) x[i] = rounded(in[row * inputs + i], precision);
    for (int64_t o = 0; o < outputs; ++o) {
      double sum = bias[o];
      for (int64_t i = 0; i < inputs; ++i) sum += x[i] * weight[o * inputs + i];
      CHECK(std::abs(out[row * outputs + o] - (relu ? std::max(sum, 0.0) : sum)) < 1e-4);
      CHECK(out[row * outputs + o] == alone[o]);
    }
  }
}

// Four vectors and their dot products feed a layer. Bit i of `sharing` says if vector i is shared.
void check_sharing(Isa isa, Precision precision, int sharing, int64_t dim, int64_t rows,
                   int threads) {
  DenseGraph graph(isa, precision);
  std::vector<Spans> vectors;
  std::vector<bool> shared;
  Floats in = random_floats(rows * 4 * dim), repeated = in;
  for (int i = 0; i < 4; ++i) {
    vectors.push_back({graph.add_input(dim)});
    shared.push_back(sharing >> i & 1);
    for (int64_t row = 1; shared[i] && row < rows; ++row) {
      std::copy_n(&in[i * dim], dim, &repeated[(row * 4 + i) * dim]);
    }
  }
  const Columns dots = graph.add_interaction(vectors, {{0, 1}, {2, 0}, {3, 3}, {1, 2}, {1, 3}});
  const Floats weight = random_floats((2 * dim + 5) * dim), bias = random_floats(dim);
  const int layer = graph.add_layer(weight.data(), bias.data(), 2 * dim + 5, dim);
  const Columns hidden = graph.add_linear({vectors[0][0], dots, vectors[2][0]}, layer, true);
  graph.add_output({graph.add_elementwise(Arithmetic::kAdd, {{hidden}, vectors[1]}), dots});

  const Floats found = run(graph, in.data(), rows, threads, shared);
  const Floats expected = run(graph, repeated.data(), rows);
  for (size_t i = 0; i < found.size(); ++i) CHECK(std::abs(found[i] - expected[i]) < 1e-3);
}

}  // namespace

TEST(kernel_linear_matches_the_reference_and_a_lone_row_exactly) {
  for (Isa isa : supported_isas()) {
    for (Precision precision : {Precision::kFp32, Precision::kBf16}) {
      for (int64_t outputs : {1, 4, 9, 16, 65, 150}) {
        for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 20}) {
          check_linear(isa, precision, 1 + (outputs + rows) % 19, outputs, rows, /*threads=*/1);
        }
      }
      check_linear(isa, precision, /*inputs=*/70, /*outputs=*/17, /*rows=*/101, /*threads=*/1);
    }
  }
}

TEST(threads_split_a_large_program) {
  check_linear(default_isa(), Precision::kFp32, /*inputs=*/200, /*outputs=*/301, /*rows=*/230,
               /*threads=*/3);
  check_sharing(default_isa(), Precision::kBf16, /*sharing=*/0b0011, /*dim=*/201, /*rows=*/230,
                /*threads=*/3);
}

TEST(kernel_shared_rows_equal_repeated_ones) {
  for (Isa isa : supported_isas()) {
    for (Precision precision : {Precision::kFp32, Precision::kBf16}) {
      for (int sharing = 1; sharing < 15; ++sharing) {
        check_sharing(isa, precision, sharing, /*dim=*/4 + sharing, /*rows=*/8, /*threads=*/1);
      }
    }
  }
}

TEST(kernel_bf16_rounds_to_even) {
  const Floats in{1 + 0x1p-8f,
                  1 + 0x3p-8f,
                  1 + 0x1.01p-8f,
                  -INFINITY,
                  std::bit_cast<float>(0x7fffffff),
                  std::bit_cast<float>(0x7f800001)};
  for (Isa isa : supported_isas()) {
    uint16_t out[6];
    EMBSERVE_FOR_ISA(isa, kDenseKernels).round_to_bf16(in.data(), 6, out);
    CHECK(out[0] == 0x3f80 && out[1] == 0x3f82 && out[2] == 0x3f81 && out[3] == 0xff80);
    CHECK(std::isnan(bf16_to_float(out[4])) && std::isnan(bf16_to_float(out[5])));
  }
}

TEST(kernel_interaction_matches_the_reference) {
  for (Isa isa : supported_isas()) {
    for (const auto& [count, dim] : {std::pair{1, 1}, {2, 5}, {5, 16}, {13, 19}, {27, 64}}) {
      DenseGraph graph(isa, Precision::kFp32);
      const int input = graph.add_input(count * dim).value;
      std::vector<Spans> vectors;
      DenseGraph::Pairs pairs;
      for (int i = 0; i < count; ++i) {
        vectors.push_back({{input, i * dim, dim}});
        for (int j = 0; j < count; ++j) pairs.emplace_back(i, j);
      }
      graph.add_output({graph.add_interaction(vectors, pairs)});
      Floats in = random_floats(2 * count * dim);
      const Floats out = run(graph, in.data(), /*rows=*/2);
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

TEST(kernel_arithmetic_and_sums_match_the_reference) {
  for (Isa isa : supported_isas()) {
    for (const auto& [terms, width] : {std::pair{1, 1}, {21, 1}, {3, 16}, {4, 19}}) {
      DenseGraph graph(isa, Precision::kFp32);
      const int count = 2 * terms * width;
      const Spans scale{graph.add_input(1)}, x{graph.add_input(count)};
      const Spans scaled{graph.add_elementwise(Arithmetic::kMultiplyAdd, {x, scale, x})};
      graph.add_output({graph.add_sum(scaled, terms, width), graph.add_sum(x, terms, width)});
      Floats in = random_floats(1 + count);
      const Floats out = run(graph, in.data(), /*rows=*/1);
      for (int at = 0; at < 2 * width; ++at) {
        double sum = 0;
        for (int k = 0; k < terms; ++k)
          sum += in[1 + (at / width * terms + k) * width + at % width];
        CHECK(std::abs(out[at] - sum * (in[0] + 1)) < 1e-4);
        CHECK(std::abs(out[2 * width + at] - sum) < 1e-4);
      }
    }
  }
}

TEST(kernel_relu_keeps_a_nan) {
  for (Isa isa : supported_isas()) {
    for (Precision precision : {Precision::kFp32, Precision::kBf16}) {
      float one = 1, in = NAN;
      DenseGraph graph(isa, precision);
      const int layer = graph.add_layer(&one, nullptr, 1, 1);
      graph.add_output({graph.add_linear({graph.add_input(1)}, layer, /*relu=*/true)});
      CHECK(std::isnan(run(graph, &in, 1)[0]));
    }
  }
}

}  // namespace embserve::testing
