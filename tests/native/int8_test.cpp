// Compares every int8 kernel that this processor runs with a scalar loop, bit for bit.
#include <cfloat>
#include <cmath>
#include <random>

#include "check.h"
#include "dense/layer.h"

namespace embserve::testing {
namespace {

std::vector<float> bell_curve(size_t count, float deviation = 1) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random) * deviation;
  return values;
}

bool is_same_float(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

struct Int8Case {
  int64_t inputs;
  std::vector<float> weight, in;

  int64_t outputs() const { return std::ssize(weight) / inputs; }
  int64_t rows() const { return std::ssize(in) / inputs; }

  // Computes one result in 64-bit integers, and checks that it is close to the unrounded product.
  float reference(int64_t row, int64_t output) const {
    const std::span x(&in[row * inputs], inputs), w(&weight[output * inputs], inputs);
    std::vector<int8_t> codes(inputs);
    const float weight_scale = quantize_weights(w, codes.data());
    float above = 0, below = 0;
    for (float value : x) {
      if (!std::isfinite(value) || std::isnan(weight_scale)) return NAN;
      above = std::max(above, value);
      below = std::max(below, -value);
    }
    for (float* reach : {&above, &below}) {
      const double unit = std::ldexp(1.0, std::ilogb(std::max(*reach, FLT_MIN)) - 3);
      const double rounded = std::ceil(*reach / unit) * unit;
      if (rounded <= FLT_MAX) *reach = rounded;
    }
    const float scale = std::max((above / 2 + below / 2) * (2.f / 127), FLT_MIN);
    const int zero = static_cast<int>(below / scale + 0.5f);
    int64_t sum = 0;
    double exact = 0, allowed = 1e-30;
    for (int64_t i = 0; i < inputs; ++i) {
      const float steps = std::min<float>(x[i] * (1 / scale), 127 - zero);
      sum += (static_cast<int>(steps + (zero + 0.5f)) - zero) * codes[i];
      exact += double{x[i]} * w[i];
      allowed +=
          0.501 * (std::abs(double{x[i]}) + std::abs(codes[i]) * double{scale}) * weight_scale;
    }
    const float result = static_cast<float>(sum) * (weight_scale * scale);
    CHECK(std::abs(result - exact) <= allowed);
    return result;
  }

  // Each segment has its own exact buffer, so that a read past its end is caught.
  std::vector<float> run(const Int8Layer& layer, int64_t first_row, int64_t count, int64_t longest,
                         LinearCall call = {}) const {
    std::vector<std::vector<float>> copies;
    std::vector<Segment> segments;
    for (int64_t first = 0; first < inputs; first += segments.back().count) {
      const int64_t size = std::min(std::max<int64_t>(longest - copies.size(), 1), inputs - first);
      std::vector<float>& copy = copies.emplace_back(count * size);
      for (int64_t row = 0; row < count; ++row) {
        std::copy_n(&in[(first_row + row) * inputs + first], size, &copy[row * size]);
      }
      segments.push_back({{copy.data(), size}, first, size});
    }
    std::vector<float> out(count * outputs(), 7);
    call.segments = segments.data();
    call.segment_count = std::ssize(segments);
    call.rows = count;
    call.out = {out.data(), outputs()};
    layer.apply(call);
    return out;
  }

  // Returns the results, on which every kernel has agreed.
  std::vector<float> check() const {
    std::vector<float> expected, bias = bell_curve(outputs()),
                                 more = bell_curve(rows() * outputs());
    for (int64_t at = 0; at < std::ssize(more); ++at) {
      expected.push_back(reference(at / outputs(), at % outputs()));
    }
    const LinearCall adding{{}, nullptr, 0, 0, {}, {{bias.data(), 0}, {more.data(), outputs()}},
                            2,  true};
    for (Isa isa : supported_isas()) {
      for (const Int8Kernels* kernels :
           {&EMBSERVE_FOR_ISA(isa, kInt8Kernels), &int8_kernels_for(isa)}) {
        const Int8Layer layer(*kernels, weight.data(), inputs, outputs());
        CHECK(std::ranges::equal(run(layer, 0, rows(), inputs), expected, is_same_float));
        const std::vector<float> added = run(layer, 0, rows(), inputs / 3 + 1, adding);
        for (int64_t row = 0, at = 0; row < rows(); ++row) {
          for (float alone : run(layer, row, 1, inputs / 2 + 1)) {
            CHECK(is_same_float(alone, expected[at]));
            const float sum = alone + bias[at % outputs()] + more[at];
            CHECK(is_same_float(added[at++], sum < 0 ? 0 : sum));
          }
        }
      }
    }
    return expected;
  }
};

}  // namespace

TEST(kernel_int8_matches_a_scalar_loop_in_any_batch) {
  for (const auto& [inputs, outputs, rows] : {std::array{1, 1, 1},
                                              {3, 4, 2},
                                              {15, 9, 3},
                                              {16, 16, 4},
                                              {17, 17, 5},
                                              {33, 40, 6},
                                              {64, 65, 7},
                                              {67, 120, 1},
                                              {131, 31, 14},
                                              {415, 5, 8}}) {
    Int8Case{inputs, bell_curve(inputs * outputs, 0.1f), bell_curve(rows * inputs)}.check();
  }
}

TEST(kernel_int8_sums_never_saturate) {
  // Every input has the last code, and the weights take each pattern of signs and sizes in turn.
  Int8Case own{64, {}, std::vector<float>(64, 1)};
  own.in.resize(128, -1);
  for (float sign : {1, -1}) {
    for (float other : {1.f, 0.5f, 0.f, -1.f}) {
      for (int pattern : {0x5555, 0x3333, 0x0f0f, 0x00ff, 0x0003, 0x0013, 0x1111}) {
        for (int i = 0; i < 64; ++i)
          own.weight.push_back(sign * (pattern >> i % 16 & 1 ? 1 : other));
      }
    }
  }
  // Here all but one weight of a half round up, which takes the codes past the sum of the weights.
  for (int i = 0; i < 64; ++i) own.weight.push_back(i % 16 < 2 ? 33.43f : 31.51f);
  for (int i = 0; i < 64; ++i) own.weight.push_back(i % 16 < 2 ? 37.43f : 31.51f);
  const std::vector<float> sums = own.check();
  CHECK(std::abs(sums[0] - 64) < 1 && std::abs(sums[7] - 48) < 1);
}

TEST(kernel_int8_sums_of_the_widest_layer_fit) {
  constexpr int64_t kInputs = Int8Layer::kMostInputs;
  const std::vector<float> ones(kInputs + 1, 1);
  const Int8Case widest{kInputs, {ones.begin() + 1, ones.end()}, {ones.begin() + 1, ones.end()}};
  const Int8Kernels& kernels = int8_kernels_for(default_isa());
  const Int8Layer layer(kernels, ones.data(), kInputs, 1);
  CHECK(widest.run(layer, 0, 1, kInputs)[0] == widest.reference(0, 0));
  CHECK(throws<std::invalid_argument>([&] { Int8Layer(kernels, ones.data(), kInputs + 1, 1); }));
}

TEST(kernel_int8_takes_any_range) {
  for (int64_t inputs : {1, 3, 17, 70}) {
    std::vector<float> rows;
    const auto add = [&](float deviation, float last) {
      std::ranges::copy(bell_curve(inputs, deviation), std::back_inserter(rows));
      rows.back() = last;
    };
    for (float last : {INFINITY, -INFINITY, NAN, -NAN, 1e6f, -1e6f}) add(1, last);
    for (float size : {0.f, -0.f, 1e-9f, 1e-37f, 1e-44f, 1e30f}) add(size, size);
    rows.resize(rows.size() + inputs, 0.3f);
    add(1, FLT_MAX);
    rows[rows.size() - inputs] = -FLT_MAX;

    // The same values serve first as rows of inputs, and then as each output's weights.
    const std::vector<float> small = bell_curve(inputs, 0.01f);
    for (const auto& out :
         {Int8Case{inputs, small, rows}.check(), Int8Case{inputs, rows, small}.check()}) {
      for (size_t i = 0; i < out.size(); ++i)
        CHECK(i < 4 ? std::isnan(out[i]) : std::isfinite(out[i]));
      CHECK(out[6] == 0 && out[7] == 0);
    }
  }
}

TEST(kernel_int8_reads_shared_inputs_as_if_they_were_repeated) {
  constexpr int64_t kRows = 19, kOutputs = 21;
  // Each layout gives its segments' lengths. A negative one is shared by all rows.
  using Layout = std::vector<int64_t>;
  for (const Layout& layout : {Layout{-21, 30}, {-64, 5}, {-48}, {3, -30, -25, 9, -7, 16, -70}}) {
    int64_t inputs = 0;
    for (int64_t length : layout) inputs += std::abs(length);
    Int8Case own{inputs, bell_curve(inputs * kOutputs), bell_curve(inputs * kRows)};
    own.in[6 * inputs - 1] = own.in[7 * inputs] = NAN;
    for (int64_t i = 0; i < inputs; ++i) own.in[9 * inputs + i] *= 5;
    std::vector<Segment> segments;
    for (int64_t first = 0; int64_t length : layout) {
      segments.push_back({{&own.in[first], length < 0 ? 0 : inputs}, first, std::abs(length)});
      for (int64_t row = 1; row < kRows && length < 0; ++row) {
        std::copy_n(&own.in[first], -length, &own.in[row * inputs + first]);
      }
      first += std::abs(length);
    }
    const std::vector<float> expected = own.check();
    for (Isa isa : supported_isas()) {
      std::vector<float> out(kRows * kOutputs);
      std::vector<Segment> copy = segments;
      LinearCall call{{}, nullptr, 0, kRows, {out.data(), kOutputs}};
      Layer(isa, Precision::kInt8, own.weight.data(), inputs, kOutputs).apply(copy, call);
      CHECK(std::ranges::equal(out, expected, is_same_float));
    }
  }
}

}  // namespace embserve::testing
