#include "dense/int8_layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

namespace embserve {
namespace {

// Returns the largest magnitude that the weights of one sign add up to, in any half of a step.
double fullest_half(std::span<const float> weights) {
  double fullest = 0;
  for (size_t first = 0; first < weights.size(); first += kStepInputs) {
    float step[kStepInputs] = {};
    std::copy_n(&weights[first], std::min<size_t>(kStepInputs, weights.size() - first), step);
    double sums[2] = {}, magnitudes[2] = {};
    EMBSERVE_UNROLL
    for (int i = 0; i < kStepInputs; ++i) {
      sums[half_of_step(i)] += step[i];
      magnitudes[half_of_step(i)] += std::abs(step[i]);
    }
    for (int half : {0, 1}) {
      fullest = std::max(fullest, (magnitudes[half] + std::abs(sums[half])) / 2);
    }
  }
  return fullest;
}

}  // namespace

const Int8Kernels& int8_kernels_for(Isa isa) {
#if defined(__x86_64__)
  if (has_int8_dot_product(isa)) return avx512::kInt8DotKernels;
#elif defined(__aarch64__)
  if (has_int8_dot_product(isa)) return neon::kInt8DotKernels;
#endif
  return EMBSERVE_FOR_ISA(isa, kInt8Kernels);
}

float quantize_weights(std::span<const float> weights, int8_t* codes) {
  const int64_t count = std::ssize(weights);
  // Magnitudes order as their bits do, with a NaN above an infinity.
  int32_t bits = 0;
  for (const float& weight : weights) {
    bits = std::max(bits, read_unaligned<int32_t>(&weight) & 0x7fffffff);
  }
  const double largest = float_from_bits(bits);
  if (largest == 0 || !std::isfinite(largest)) {
    std::fill_n(codes, count, 0);
    return largest == 0 ? 0 : NAN;
  }
  // Rounding adds at most half a code to each of a half's weights, so this leaves room for that.
  constexpr int kRoom = kMostCodesInHalf - kStepInputs / 4;
  const double fullest = fullest_half(weights);
  const auto scale = static_cast<float>(std::max({largest / 127, fullest / kRoom, 0x1p-126}));
  const double inverse = 1.0 / scale;
  for (int64_t i = 0; i < count; ++i) {
    const double steps = weights[i] * inverse;
    codes[i] = static_cast<int8_t>(steps + std::copysign(0.5, steps));
  }
  return scale;
}

Int8Layer::Int8Layer(const Int8Kernels& kernels, const float* weight, int64_t inputs,
                     int64_t outputs)
    : kernels_(kernels), depth_(round_up<int64_t>(inputs, kStepInputs)), outputs_(outputs) {
  if (inputs > kMostInputs) throw std::invalid_argument("a layer has too many inputs for int8");
  const int64_t width = kernels.panel_width, padded = round_up(outputs, width);
  std::fill_n(codes_.reserve(padded * depth_), padded * depth_, 0);
  scales_.resize(padded);
  totals_.resize(padded);
  std::vector<int8_t> row(depth_);
  for (int64_t output = 0; output < outputs; ++output) {
    scales_[output] = quantize_weights(std::span(weight + output * inputs, inputs), row.data());
    totals_[output] = std::accumulate(row.begin(), row.end(), 0);
    const int64_t lane = output % width;
    int8_t* const column = codes_.data() + (output - lane) * depth_ + lane * kLaneInputs;
    for (int64_t i = 0; i < depth_; i += kLaneInputs) {
      std::copy_n(&row[i], kLaneInputs, column + i * width);
    }
  }
}

void Int8Layer::apply(const LinearCall& call) const {
  thread_local Buffer<uint8_t> memory;
  thread_local Buffer<RowScale> scales;
  // An odd number of cache lines keeps a tile's rows in different cache sets.
  const int64_t stride = round_up<int64_t>(depth_ + kCodeSlack, 64) | 64;
  const CodedRows rows{memory.reserve(call.rows * stride), stride, scales.reserve(call.rows)};
  kernels_.quantize(call, rows);
  kernels_.multiply(call, rows, {codes_.data(), scales_.data(), totals_.data(), depth_, outputs_});
  memory.release_if_huge();
}

}  // namespace embserve
