// Runs hand-written programs, so that each kernel is checked on every instruction set and under the
// sanitizers. Buffers have their exact sizes, so that a read past a row's end is caught.
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "check.h"
#include "dense/execution.h"

namespace embserve::testing {
namespace {

using Floats = std::vector<float>;
using Access = DenseProgram::Access;
using Stored = DenseProgram::Value;

Floats random_floats(size_t count, float largest = 1) {
  std::mt19937 random(count);
  Floats values(count);
  for (float& value : values)
    value = std::uniform_real_distribution<float>(-1, 1)(random) * largest;
  return values;
}

// A program whose value 0 is its one output. Each input is a flat row, and outlives the sketch.
class Sketch {
 public:
  Sketch(Isa isa, int64_t output_width) : width_(output_width) {
    program_.isa = isa;
    program_.outputs = {{DType::kFp32, {width_}}};
    program_.values = {{DType::kFp32, DenseProgram::kRow, Stored::kOutput, width_}};
    for (DenseProgram::Phase& phase : program_.phases) {
      phase.groups.resize(1);
      phase.work = 1 << 22;  // Enough for any number of threads.
    }
  }

  int input(float* data, int64_t width, DenseProgram::Scope scope = DenseProgram::kRow) {
    const bool shared = scope != DenseProgram::kRow;
    program_.inputs.push_back({{width}, shared});
    feeds_.push_back({Shape{width}, shared, reinterpret_cast<std::byte*>(data), 4 * width});
    return add({DType::kFp32, scope, Stored::kInput, width, static_cast<int>(feeds_.size()) - 1});
  }

  int hoisted(int64_t width) {
    return add({DType::kFp32, DenseProgram::kRequest, Stored::kHoisted, width});
  }

  int in_tile(int64_t width) {
    const int value = add({DType::kFp32, DenseProgram::kRow, Stored::kTile, width});
    program_.phases[DenseProgram::kRow].groups[0].slots.push_back({value});
    return value;
  }

  void step(ops::Operation operation, std::vector<Size> extents, std::vector<Access> operands) {
    program_.phases[program_.values[operands[0].value].scope].groups[0].steps.push_back(
        {std::move(operation), std::move(extents), std::move(operands)});
  }

  Floats run(std::vector<int64_t> request_ends, int threads = 1) const {
    Floats out(request_ends.back() * width_, NAN);
    std::byte* const address = reinterpret_cast<std::byte*>(out.data());
    Execution execution(program_, program_.bind(feeds_).value(), feeds_, request_ends);
    Buffer<std::byte> hoisted;
    execution.hoist(hoisted, threads);
    execution.run(hoisted, {&address, 1}, threads);
    return out;
  }

 private:
  int add(Stored value) {
    program_.values.push_back(std::move(value));
    return static_cast<int>(program_.values.size()) - 1;
  }

  const int64_t width_;
  DenseProgram program_;
  std::vector<Feed> feeds_;
};

Instruction does(Op op, int a, int b = -1, bool column = false) {
  return {op, column, {a, b, -1}, 0, 0, 0};
}

ops::Loop softmax() {
  return {{does(Op::kLoad, 0), does(Op::kLargest, 0, -1, true), does(Op::kSpread, 1),
           does(Op::kSubtract, 0, 2), does(Op::kExp, 3), does(Op::kSum, 4, -1, true),
           does(Op::kSpread, 5), does(Op::kDivide, 4, 6)},
          Op::kLoad};
}

double dot_of(const float* a, const float* b, int64_t count, int64_t b_stride = 1) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += double{a[i]} * b[i * b_stride];
  return sum;
}

Floats rounded(Floats values, Precision precision) {
  if (precision == Precision::kFp32) return values;
  for (float& value : values) {
    int exponent;
    const double fraction = std::frexp(value, &exponent);
    value = std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
  }
  return values;
}

void check_linear(Isa isa, Precision precision, int64_t inputs, int64_t outputs, int64_t rows) {
  const bool relu = outputs % 2;
  const double tolerance = inputs < 100 ? 1e-4 : 1e-3;
  Floats weight = random_floats(inputs * outputs), addend = random_floats(rows * outputs);
  Floats in = random_floats(rows * inputs);
  const auto layer = std::make_shared<Layer>(isa, precision, weight.data(), inputs, outputs);
  const auto run = [&](int64_t first_row, int64_t count) {
    Sketch sketch(isa, outputs);
    const int x = sketch.input(&in[first_row * inputs], inputs);
    ops::Linear linear{layer, {}, relu};
    std::vector<Access> operands{{0, 0, {}}};
    // Spans of 1, 2, 3... columns start and end halfway through a pair of bf16.
    for (int64_t first = 0, size = 1; first < inputs; first += size++) {
      linear.spans.emplace_back(first, std::min(size, inputs - first));
      operands.push_back({x, first, {}});
    }
    operands.push_back({sketch.input(&addend[first_row * outputs], outputs), 0, {}});
    sketch.step(linear, {}, operands);
    return sketch.run({count});
  };
  const Floats out = run(0, rows), x = rounded(in, precision), w = rounded(weight, precision);
  for (int64_t row = 0; row < rows; ++row) {
    const Floats alone = run(row, 1);
    for (int64_t o = 0, at = row * outputs; o < outputs; ++o, ++at) {
      const double sum = addend[at] + dot_of(&x[row * inputs], &w[o * inputs], inputs);
      CHECK(std::abs(out[at] - (relu ? std::max(sum, 0.0) : sum)) < tolerance);
      CHECK(out[at] == alone[o]);
    }
  }
}

// Computes `-(user @ weights + item)`, where each request has one user.
void check_requests(Isa isa, int64_t dim, const std::vector<int64_t>& ends, int threads) {
  Floats users = random_floats(ends.size() * dim), items = random_floats(ends.back() * dim);
  const Floats weight = random_floats(dim * dim);
  const auto layer = std::make_shared<Layer>(isa, Precision::kFp32, weight.data(), dim, dim);
  Sketch sketch(isa, dim);
  const int user = sketch.input(users.data(), dim, DenseProgram::kRequest);
  const int item = sketch.input(items.data(), dim);
  const int tower = sketch.hoisted(dim), sum = sketch.in_tile(dim);
  sketch.step(ops::Linear{layer, {{0, dim}}, false}, {}, {{tower, 0, {}}, {user, 0, {}}});
  sketch.step(ops::Loop({does(Op::kLoad, 0), does(Op::kLoad, 1), does(Op::kAdd, 0, 1)}, Op::kLoad),
              {dim}, {{sum, 0, {1}}, {tower, 0, {1}}, {item, 0, {1}}});
  sketch.step(
      ops::Loop({does(Op::kNumber, -1), does(Op::kLoad, 0), does(Op::kSubtract, 0, 1)}, Op::kLoad),
      {dim}, {{0, 0, {1}}, {sum, 0, {1}}});
  const Floats out = sketch.run(ends, threads);
  for (int64_t at = 0; at < std::ssize(out); ++at) {
    const int64_t request = std::ranges::upper_bound(ends, at / dim) - ends.begin();
    const double shared = dot_of(&users[request * dim], &weight[at % dim * dim], dim);
    CHECK(std::abs(out[at] + shared + items[at]) < 1e-4);
  }
}

}  // namespace

TEST(kernel_linear_matches_the_reference_and_a_lone_row_exactly) {
  for (Isa isa : supported_isas()) {
    for (Precision precision : {Precision::kFp32, Precision::kBf16}) {
      for (int64_t outputs : {1, 4, 9, 16, 65, 150}) {
        for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 20}) {
          check_linear(isa, precision, 1 + (outputs + rows) % 19, outputs, rows);
        }
      }
      check_linear(isa, precision, /*inputs=*/70, /*outputs=*/17, /*rows=*/101);
      // A layer this deep runs in several passes over its inputs.
      check_linear(isa, precision, /*inputs=*/2900, /*outputs=*/5, /*rows=*/7);
    }
  }
}

TEST(kernel_each_row_reads_its_own_requests_shared_work) {
  for (Isa isa : supported_isas()) check_requests(isa, /*dim=*/19, {1, 9, 10, 14}, /*threads=*/1);
}

TEST(threads_split_a_large_program) {
  check_requests(default_isa(), /*dim=*/301, {3, 150, 151, 400}, /*threads=*/3);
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

TEST(kernel_pairs_match_the_reference) {
  for (Isa isa : supported_isas()) {
    for (const auto& [count, dim] : {std::pair{1, 1}, {2, 5}, {5, 16}, {13, 19}, {27, 64}}) {
      Floats in = random_floats(2 * count * dim);
      Sketch sketch(isa, count * count);
      const int x = sketch.input(in.data(), count * dim);
      std::vector<Access> operands{{0, 0, {1}}};
      std::vector<std::pair<int, int>> pairs;
      for (int i = 0; i < count; ++i) {
        operands.push_back({x, i * dim, {1}});
        for (int j = 0; j < count; ++j) pairs.emplace_back(i, j);
      }
      sketch.step(ops::Pairs(pairs), {dim}, operands);
      const Floats out = sketch.run({2});
      for (size_t at = 0; at < out.size(); ++at) {
        const float* row = &in[at / pairs.size() * count * dim];
        const auto [i, j] = pairs[at % pairs.size()];
        CHECK(std::abs(out[at] - dot_of(row + i * dim, row + j * dim, dim)) < 1e-4);
      }
    }
  }
}

TEST(kernel_activations_match_the_c_library) {
  using Function = double (*)(double);
  const std::pair<Op, Function> functions[] = {
      {Op::kExp, std::exp},   {Op::kExpm1, std::expm1},
      {Op::kTanh, std::tanh}, {Op::kErf, std::erf},
      {Op::kSqrt, std::sqrt}, {Op::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
      {Op::kLog, std::log},   {Op::kRelu, [](double x) { return x < 0 ? 0 : x; }}};
  Floats in{0, 1e-20f, -1e-6f, 88.5f, 89, -200, 1e30f, INFINITY, -INFINITY, NAN};
  for (float largest : {0.5f, 5.f, 85.f}) {
    std::ranges::copy(random_floats(401, largest), std::back_inserter(in));
  }
  for (Isa isa : supported_isas()) {
    for (const auto& [op, function] : functions) {
      Sketch sketch(isa, std::ssize(in));
      sketch.step(ops::Loop({does(Op::kLoad, 0), does(op, 0)}, Op::kLoad), {std::ssize(in)},
                  {{0, 0, {1}}, {sketch.input(in.data(), std::ssize(in)), 0, {1}}});
      const Floats out = sketch.run({1});
      for (size_t i = 0; i < in.size(); ++i) {
        const double exact = function(in[i]);
        const float wanted = exact > 0x1p128 ? INFINITY : static_cast<float>(exact);
        CHECK(std::isnan(wanted)
                  ? std::isnan(out[i])
                  : out[i] == wanted || std::abs(out[i] - wanted) <= 1e-6 * std::abs(wanted));
      }
    }
  }
}

TEST(kernel_loops_reduce_along_either_axis) {
  for (Isa isa : supported_isas()) {
    for (const auto& [height, width] : {std::pair{1, 1}, {21, 3}, {3, 16}, {6, 19}, {2, 1100}}) {
      Floats in = random_floats(2 * height * width);
      Sketch down(isa, width), across(isa, height);
      down.step(ops::Loop({does(Op::kLoad, 0)}, Op::kAdd), {height, width},
                {{0, 0, {0, 1}}, {down.input(in.data(), height * width), 0, {width, 1}}});
      across.step(ops::Loop({does(Op::kLoad, 0), does(Op::kDot, 0, 0, true)}, Op::kLoad),
                  {height, width},
                  {{0, 0, {1, 0}}, {across.input(in.data(), height * width), 0, {width, 1}}});
      const Floats sums = down.run({2}), squares = across.run({2}), ones(height, 1);
      for (int at = 0; at < 2 * width; ++at) {
        const float* column = &in[at / width * height * width + at % width];
        CHECK(std::abs(sums[at] - dot_of(ones.data(), column, height, width)) < 1e-4);
      }
      for (int at = 0; at < 2 * height; ++at) {
        CHECK(std::abs(squares[at] - dot_of(&in[at * width], &in[at * width], width)) < 1e-3);
      }
    }
  }
}

TEST(kernel_products_take_either_layout_of_the_right_side) {
  for (Isa isa : supported_isas()) {
    for (const auto& [m, n, k] : {std::array{2, 2, 1}, {7, 16, 16}, {5, 70, 19}, {9, 3, 33}}) {
      for (const auto& [along_n, along_k] : {std::pair{1, n}, {k, 1}}) {
        Floats a = random_floats(2 * m * k), b = random_floats(2 * k * n);
        Sketch sketch(isa, m * n);
        sketch.step(ops::Product{}, {m, n, k},
                    {{0, 0, {n, 1, 0}},
                     {sketch.input(a.data(), m * k), 0, {k, 0, 1}},
                     {sketch.input(b.data(), k * n), 0, {0, along_n, along_k}}});
        const Floats out = sketch.run({2});
        for (int at = 0; at < 2 * m * n; ++at) {
          const float* column = &b[at / (m * n) * k * n + at % n * along_n];
          CHECK(std::abs(out[at] - dot_of(&a[at / n * k], column, k, along_k)) < 1e-4);
        }
      }
    }
  }
}

TEST(kernel_attention_matches_the_reference) {
  for (Isa isa : supported_isas()) {
    // The last shape needs several blocks of queries.
    for (const auto& [m, n, k, e] : {std::array{1, 5, 4, 3}, {7, 16, 16, 32}, {30, 270, 3, 5}}) {
      Floats q = random_floats(m * k), keys = random_floats(n * k), v = random_floats(n * e);
      Sketch sketch(isa, m * e);
      sketch.step(ops::Attention{softmax()}, {m, n, k, e},
                  {{0, 0, {e, 0, 0, 1}},
                   {sketch.input(q.data(), m * k), 0, {k, 0, 1, 0}},
                   {sketch.input(keys.data(), n * k), 0, {0, k, 1, 0}},
                   {sketch.input(v.data(), n * e), 0, {0, e, 0, 1}}});
      const Floats out = sketch.run({1});
      for (int i = 0; i < m; ++i) {
        Floats weights(n);
        for (int j = 0; j < n; ++j) weights[j] = std::exp(dot_of(&q[i * k], &keys[j * k], k));
        const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
        for (int c = 0; c < e; ++c) {
          CHECK(std::abs(out[i * e + c] - dot_of(weights.data(), &v[c], n, e) / total) < 1e-5);
        }
      }
    }
  }
}

TEST(kernel_recurrent_cells_match_the_reference) {
  constexpr int kSize = 19;
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  Floats x = random_floats(4 * kSize), h = random_floats(4 * kSize, 2);
  Floats before = random_floats(2 * kSize), gru(kSize), lstm(2 * kSize);
  for (Isa isa : supported_isas()) {
    for (const auto& [cell, after] : {std::pair{Cell::kGru, &gru}, {Cell::kLstm, &lstm}}) {
      EMBSERVE_FOR_ISA(isa, kDenseKernels)
          .cell({cell,
                 1,
                 kSize,
                 {x.data(), 0},
                 {h.data(), 0},
                 {before.data(), 0},
                 {after->data(), 0}});
    }
    for (int i = 0; i < kSize; ++i) {
      const auto gate = [&](int index) { return x[index * kSize + i] + h[index * kSize + i]; };
      const double first = sigmoid(gate(0)), second = sigmoid(gate(1));
      const double fresh = std::tanh(x[2 * kSize + i] + first * h[2 * kSize + i]);
      CHECK(std::abs(gru[i] - ((1 - second) * fresh + second * before[i])) < 1e-5);
      const double memory = second * before[kSize + i] + first * std::tanh(gate(2));
      CHECK(std::abs(lstm[kSize + i] - memory) < 1e-5);
      CHECK(std::abs(lstm[i] - sigmoid(gate(3)) * std::tanh(memory)) < 1e-5);
    }
  }
}

TEST(kernel_relu_keeps_a_nan) {
  for (Isa isa : supported_isas()) {
    for (Precision precision : {Precision::kFp32, Precision::kBf16}) {
      float one = 1, in = NAN;
      Sketch sketch(isa, 1);
      sketch.step(ops::Linear{std::make_shared<Layer>(isa, precision, &one, 1, 1), {{0, 1}}, true},
                  {}, {{0, 0, {}}, {sketch.input(&in, 1), 0, {}}});
      CHECK(std::isnan(sketch.run({1})[0]));
    }
  }
}

}  // namespace embserve::testing
