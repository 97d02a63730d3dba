#include "dense/layer.h"

#include <algorithm>

namespace embserve {
namespace {

// A layer with more inputs than this runs in passes, so that a panel stays in the L2 cache.
constexpr int64_t kUsualDepth = 1280, kMostDepth = 1536;

// Merges segments that are adjacent in memory, because one long segment runs faster than many.
void merge_neighbours(std::vector<Segment>& segments) {
  auto last = segments.begin();
  for (auto next = last + 1; next != segments.end(); ++next) {
    if (next->first == last->first + last->count && next->in.stride == last->in.stride &&
        next->in.data == last->in.data + last->count) {
      last->count += next->count;
    } else {
      *++last = *next;
    }
  }
  segments.erase(last + 1, segments.end());
}

int64_t pairs_touched(const Segment& segment) {
  return ceil_div<int64_t>(segment.first % 2 + segment.count, 2);
}

// Some processors with AVX-512 lack its bf16 instructions. The AVX2 kernels emulate them.
const DenseKernels* kernels_for(Isa isa, Precision precision) {
  if (precision == Precision::kBf16 && isa == Isa::kAvx512 && !has_bf16_instructions(isa)) {
    isa = Isa::kAvx2;
  }
  return &EMBSERVE_FOR_ISA(isa, kDenseKernels);
}

}  // namespace

int64_t panel_width(const DenseKernels& kernels, int64_t outputs) {
  const int64_t panels = ceil_div<int64_t>(outputs, kernels.widest_panel);
  return round_up<int64_t>(ceil_div(outputs, panels), kernels.lanes);
}

Layer::Layer(Isa isa, Precision precision, const float* weight, int64_t inputs, int64_t outputs)
    : kernels_(kernels_for(isa, precision)), precision_(precision) {
  if (precision == Precision::kInt8) {
    int8_.emplace(int8_kernels_for(isa), weight, inputs, outputs);
    return;
  }
  const int64_t width = panel_width(*kernels_, outputs), padded = round_up(outputs, width);
  const int64_t depth = precision == Precision::kBf16 ? ceil_div<int64_t>(inputs, 2) : inputs;
  // Padding each panel by one input keeps panels that are read together in different cache sets.
  std::fill_n(memory_.reserve(padded * (depth + 1)), padded * (depth + 1), 0.f);
  panels_ = {memory_.data(), outputs, width, /*pitch=*/(depth + 1) * width, /*stride=*/width};
  std::vector<float> pairs(depth);
  for (int64_t output = 0; output < outputs; ++output) {
    const float* row = weight + output * inputs;
    if (precision == Precision::kBf16) {
      kernels_->round_to_bf16(row, inputs, pairs.data());
      row = pairs.data();
    }
    float* column = memory_.data() + output / width * panels_.pitch + output % width;
    for (int64_t i = 0; i < depth; ++i) column[i * width] = row[i];
  }
}

void Layer::apply(std::vector<Segment>& segments, LinearCall& call) const {
  const bool bf16 = precision_ == Precision::kBf16;
  bf16 ? round_inputs(segments, call.rows) : merge_neighbours(segments);
  if (int8_) {
    call.segments = segments.data();
    call.segment_count = std::ssize(segments);
    return int8_->apply(call);
  }
  call.weights = panels_;
  const bool relu = call.relu;
  // Each pass continues the sums that the last one stored, which leaves the order of a sum as it
  // is.
  for (Segment *next = segments.data(), *end = next + segments.size(); next != end;) {
    call.segments = next;
    int64_t depth = 0;
    while (next != end && depth < kUsualDepth) depth += next++->count;
    Segment& last = next[-1];
    const int64_t left_over = depth > kMostDepth ? depth - kUsualDepth : 0;
    last.count -= left_over;
    call.segment_count = next - call.segments;
    call.relu = relu && next == end && !left_over;
    (bf16 ? kernels_->linear_bf16 : kernels_->linear)(call);
    call.addends[0] = call.out;
    call.addend_count = 1;
    if (left_over) {
      *--next = {{last.in.data + last.count, last.in.stride}, last.first + last.count, left_over};
    }
  }
}

// Repoints each segment at a copy of its inputs in bf16 pairs. An incomplete pair is padded with 0.
void Layer::round_inputs(std::vector<Segment>& segments, int64_t rows) const {
  int64_t stride = 16;  // An extra cache line keeps a tile's rows in different cache sets.
  for (const Segment& segment : segments) stride += pairs_touched(segment);
  thread_local Buffer<float> memory;
  float* column = memory.reserve(rows * stride);
  for (Segment& segment : segments) {
    const int64_t count = pairs_touched(segment);
    for (int64_t row = 0; row < rows; ++row) {
      float* pairs = column + row * stride;
      pairs[0] = pairs[count - 1] = 0;
      kernels_->round_to_bf16(segment.in.data + row * segment.in.stride, segment.count,
                              reinterpret_cast<uint16_t*>(pairs) + segment.first % 2);
    }
    segment = {{column, stride}, segment.first / 2, count};
    column += count;
  }
}

}  // namespace embserve
