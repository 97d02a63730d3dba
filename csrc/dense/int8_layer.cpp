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

// Some whole steps of a layer's inputs, with the memory for their codes.
struct InputPart {
  std::vector<Segment> segments;
  std::vector<StepRange> ranges;
  std::vector<RowScale> scales;  // One for each row.
  Buffer<uint8_t> codes;

  // Takes the segments' inputs from `first` up to `end`.
  void take(std::span<const Segment> all, int64_t first, int64_t end) {
    if (first == end) return;
    ranges.push_back({first, round_up<int64_t>(end, kStepInputs)});
    for (const Segment& own : all) {
      const int64_t from = std::max(first, own.first), to = std::min(end, own.first + own.count);
      if (from >= to) continue;
      segments.push_back({{own.in.data + (from - own.first), own.in.stride}, from, to - from});
    }
  }

  CodedRows quantize(const Int8Kernels& kernels) {
    int64_t bytes = kCodeSlack;
    for (const StepRange& range : ranges) bytes += range.end - range.first;
    // An odd number of cache lines keeps a tile's rows in different cache sets.
    const int64_t stride = round_up<int64_t>(bytes, 64) | 64, count = std::ssize(scales);
    const CodedRows rows{count,         codes.reserve(count * stride),
                         stride,        scales.data(),
                         ranges.data(), std::ssize(ranges)};
    kernels.quantize(segments.data(), std::ssize(segments), rows);
    return rows;
  }
};

// Gives `shared` the long runs of steps in which all rows have the same inputs, and `own` the rest.
void divide_inputs(const LinearCall& call, InputPart& own, InputPart& shared) {
  constexpr int64_t kLeastRows = 8, kLeastRun = 2 * kStepInputs;
  for (InputPart* part : {&own, &shared}) {
    part->segments.clear();
    part->ranges.clear();
  }
  const std::span all(call.segments, call.segment_count);
  int64_t taken = 0, run_start = 0;
  for (size_t i = 0; i < all.size() && call.rows >= kLeastRows; ++i) {
    const int64_t end = all[i].first + all[i].count, run_end = end - end % kStepInputs;
    const bool ends_run = i + 1 == all.size() || all[i + 1].in.stride;
    if (all[i].in.stride) {
      run_start = round_up<int64_t>(end, kStepInputs);
    } else if (ends_run && run_end - run_start >= kLeastRun) {
      own.take(all, taken, run_start);
      shared.take(all, run_start, taken = run_end);
    }
  }
  own.take(all, taken, all.back().first + all.back().count);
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
  thread_local InputPart own, shared;
  divide_inputs(call, own, shared);
  const CodedWeights weights{codes_.data(), scales_.data(), totals_.data(), depth_, outputs_};
  // The shared inputs count towards every row's range.
  shared.scales.assign(1, {});
  if (!shared.ranges.empty()) shared.quantize(kernels_);
  own.scales.assign(call.rows, shared.scales[0]);
  CodedRows rows = own.quantize(kernels_);

  thread_local Buffer<int32_t> memory;
  if (!shared.ranges.empty()) {
    // Rows of one scale give the shared inputs the same codes, so their sums are computed once.
    thread_local std::vector<int32_t*> starts, sums;
    int32_t* const first = memory.reserve(call.rows * totals_.size());
    starts.clear();
    sums.clear();
    shared.scales.clear();
    for (const RowScale& scale : own.scales) {
      const auto is_same = [&](const RowScale& other) {
        return other.above == scale.above && other.below == scale.below;
      };
      const size_t index = std::ranges::find_if(shared.scales, is_same) - shared.scales.begin();
      if (index == sums.size()) {
        shared.scales.push_back(scale);
        sums.push_back(first + index * totals_.size());
      }
      starts.push_back(sums[index]);
    }
    CodedRows distinct = shared.quantize(kernels_);
    distinct.sums = sums.data();
    kernels_.multiply(call, distinct, weights);
    rows.starts = starts.data();
  }
  kernels_.multiply(call, rows, weights);
  memory.release_if_huge();
  for (InputPart* part : {&own, &shared}) part->codes.release_if_huge();
}

}  // namespace embserve
