#include "dense/layer.h"

#include <algorithm>

namespace embserve {
namespace {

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

}  // namespace

Layer::Layer(const DenseKernels& kernels, Precision precision, const float* weight,
             const float* bias, int64_t inputs, int64_t outputs)
    : kernels_(&kernels), precision_(precision), inputs_(inputs), outputs_(outputs) {
  const int64_t width = kernels.panel_width, padded = round_up(outputs, width);
  std::fill_n(bias_.reserve(padded), padded, 0.f);
  if (bias) std::copy_n(bias, outputs, bias_.data());

  const int64_t depth = precision == Precision::kBf16 ? ceil_div<int64_t>(inputs, 2) : inputs;
  // Padding each panel by one input keeps panels that are read together in different cache sets.
  panel_pitch_ = (depth + 1) * width;
  std::fill_n(panels_.reserve(padded * (depth + 1)), padded * (depth + 1), 0.f);
  std::vector<float> pairs(depth);
  for (int64_t output = 0; output < outputs; ++output) {
    const float* row = weight + output * inputs;
    if (precision == Precision::kBf16) {
      kernels.round_to_bf16(row, inputs, pairs.data());
      row = pairs.data();
    }
    float* column = panels_.data() + output / width * panel_pitch_ + output % width;
    for (int64_t i = 0; i < depth; ++i) column[i * width] = row[i];
  }
}

void Layer::apply(std::vector<Segment>& segments, const float* partial, bool relu, int64_t rows,
                  Matrix out) const {
  const bool bf16 = precision_ == Precision::kBf16;
  bf16 ? round_inputs(segments, rows) : merge_neighbours(segments);
  const LinearCall call{.panels = panels_.data(),
                        .panel_pitch = panel_pitch_,
                        .outputs = outputs_,
                        .start = partial ? partial : bias_.data(),
                        .relu = relu,
                        .segments = segments.data(),
                        .segment_count = std::ssize(segments),
                        .rows = rows,
                        .out = out};
  (bf16 ? kernels_->linear_bf16 : kernels_->linear)(call);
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
