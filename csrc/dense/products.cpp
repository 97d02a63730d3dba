// Runs the operations that multiply matrices.
#include <utility>

#include "dense/ops.h"

namespace embserve::ops {
namespace {

// The scores of one block of queries take about this many floats, so that they stay in the cache.
constexpr int64_t kScoresPerBlock = 6 << 10;
constexpr int64_t kLeastQueriesPerBlock = 24;

// The right side of a product that changes with the batch, in the layout that the kernel reads.
class RightSide {
 public:
  // `memory` holds the copy, if one is needed, and must not be shared with another right side.
  RightSide(const DenseKernels& kernels, const Nest& nest, const View& view, int input_axis,
            int output_axis, Buffer<float>& memory)
      : kernels_(kernels),
        nest_(nest),
        view_(view),
        input_axis_(input_axis),
        output_axis_(output_axis),
        memory_(memory) {}
  ~RightSide() { memory_.release_if_huge(); }

  // If `padded`, it fills each row of `out` up to a whole number of vectors.
  void multiply(Matrix left, int64_t rows, Matrix out, bool padded = false) {
    if (view_.data != packed_from_) pack();
    const Segment segment{left, 0, nest_.extents[input_axis_]};
    LinearCall call{panels_, &segment, 1, rows, out};
    if (padded) call.weights.outputs = round_up<int64_t>(panels_.outputs, kernels_.lanes);
    kernels_.linear(call);
  }

 private:
  void pack() {
    const int64_t inputs = nest_.extents[input_axis_], outputs = nest_.extents[output_axis_];
    const int64_t lanes = kernels_.lanes, padded = round_up(outputs, lanes);
    Matrix rows = view_.matrix(input_axis_);
    if (view_.float_stride(output_axis_) != 1) {
      rows = {memory_.reserve(inputs * padded), padded};
      kernels_.transpose(view_.matrix(output_axis_), outputs, inputs, rows);
    } else if (padded != outputs) {
      const Matrix copy{memory_.reserve(inputs * padded), padded};
      for (int64_t i = 0; i < inputs; ++i) {
        float* end = std::copy_n(rows.data + i * rows.stride, outputs, copy.data + i * padded);
        std::fill_n(end, padded - outputs, 0.f);
      }
      rows = copy;
    }
    const int64_t width = panel_width(kernels_, outputs);
    panels_ = {rows.data, outputs, width, /*pitch=*/width, rows.stride};
    packed_from_ = view_.data;
  }

  const DenseKernels& kernels_;
  const Nest& nest_;
  const View& view_;  // The nest moves the view from one matrix to the next.
  const int input_axis_, output_axis_;
  Buffer<float>& memory_;
  const std::byte* packed_from_ = nullptr;
  Panels panels_{};
};

}  // namespace

void run(const Linear& op, Nest& nest, Setting) {
  nest.collapse(0, 1);
  // The kernel takes the longest axis, along which it reuses the weights most.
  const int axis = nest.rank - 1;
  nest.swap_axes(nest.longest_axis_before(nest.rank), axis);
  thread_local std::vector<Segment> segments;
  nest.for_each(1, [&] {
    LinearCall call{{}, nullptr, 0, nest.extents[axis], nest.views[0].matrix(axis)};
    call.relu = op.relu;
    segments.clear();
    auto view = nest.views.begin() + 1;
    for (const auto& [first, count] : op.spans) {
      segments.push_back({view++->matrix(axis), first, count});
    }
    while (view != nest.views.end()) call.addends[call.addend_count++] = view++->matrix(axis);
    op.layer->apply(segments, call);
  });
}

void run(const Product&, Nest& nest, Setting setting) {
  nest.collapse(3, 3);
  const int m = nest.rank - 3, n = m + 1, k = m + 2;
  thread_local Buffer<float> memory;
  RightSide right(setting.kernels, nest, nest.views[2], k, n, memory);
  nest.for_each(3, [&] {
    right.multiply(nest.views[1].matrix(m), nest.extents[m], nest.views[0].matrix(m));
  });
}

void run(const Attention& op, Nest& nest, Setting setting) {
  nest.collapse(4, 4);
  const int m = nest.rank - 4, n = m + 1, k = m + 2, e = m + 3;
  thread_local Buffer<float> key_memory, value_memory, score_memory;
  thread_local Buffer<Strided> source_memory;
  RightSide keys(setting.kernels, nest, nest.views[2], k, n, key_memory);
  RightSide values(setting.kernels, nest, nest.views[3], n, e, value_memory);
  const int64_t queries = nest.extents[m], length = nest.extents[n];
  const int64_t pitch = round_up<int64_t>(length, setting.kernels.lanes);
  const int64_t block = std::min(queries, std::max(kScoresPerBlock / pitch, kLeastQueriesPerBlock));
  const Matrix scores{score_memory.reserve(block * pitch), pitch};
  const std::span<const View> masks = nest.views.subspan(4);
  Strided* const sources = source_memory.reserve(1 + masks.size());
  sources[0] = {scores.data, pitch, 1, /*padded=*/true};
  nest.for_each(4, [&] {
    for (int64_t first = 0; first < queries; first += block) {
      const int64_t count = std::min(block, queries - first);
      const auto from_first = [&](const View& view) {
        return Matrix{view.floats() + first * view.float_stride(m), view.float_stride(m)};
      };
      std::ranges::transform(masks, sources + 1, [&](const View& view) {
        return Strided{from_first(view).data, view.float_stride(m), view.float_stride(n)};
      });
      keys.multiply(from_first(nest.views[1]), count, scores, /*padded=*/true);
      run_on_matrix(op.weigh, setting.kernels, sources, sources[0], count, length);
      values.multiply(scores, count, from_first(nest.views[0]));
    }
  });
  score_memory.release_if_huge();
}

void run(const Recurrence& op, Nest& nest, Setting setting) {
  nest.collapse(1, 2);
  const int row = nest.rank - 2, time = nest.rank - 1;
  const int64_t rows = nest.extents[row], pitch = round_up<int64_t>(4 * op.size, 16) + 16;
  thread_local Buffer<float> memory;
  thread_local std::vector<Segment> segments;
  const Matrix gates{memory.reserve(rows * pitch), pitch};
  nest.for_each(2, [&] {
    Matrix state = nest.views[3].matrix(row);
    for (int64_t step = 0; step < nest.extents[time]; ++step) {
      const auto now = [&](const View& view) {
        return Matrix{view.floats() + step * view.float_stride(time), view.float_stride(row)};
      };
      LinearCall call{{}, nullptr, 0, rows, gates, {nest.views[2].matrix(row)}, 1};
      segments.assign({{state, 0, op.size}});
      op.layer->apply(segments, call);
      const Matrix before = std::exchange(state, now(nest.views[0]));
      setting.kernels.cell({op.cell, rows, op.size, now(nest.views[1]), gates, before, state});
    }
  });
  memory.release_if_huge();
}

Pairs::Pairs(const std::vector<std::pair<int, int>>& pairs) {
  for (const auto& [a, b] : pairs) {
    first = std::min(first, std::max(a, b));
    side = std::max(side, std::max(a, b) + 1 + kGramColumns);
  }
  for (const auto& [a, b] : pairs) picks.push_back(std::max(a, b) * side + std::min(a, b));
}

void run(const Pairs& op, Nest& nest, Setting setting) {
  const std::span<const View> vectors = nest.views.subspan(1, op.side - kGramColumns);
  thread_local Buffer<float> gram_memory;
  thread_local Buffer<const float*> pointer_memory;
  float* const gram = gram_memory.reserve(op.side * op.side);
  const float** starts = pointer_memory.reserve(2 * op.side);
  const float** upcoming = starts + op.side;
  std::fill_n(starts, 2 * op.side, vectors[0].floats());
  const auto aim_at = [&](int64_t row) {
    std::ranges::transform(vectors, upcoming, [&](const View& vector) {
      return vector.floats() + row * vector.float_stride(0);
    });
  };
  const Matrix out = nest.views[0].matrix(0);
  aim_at(0);
  for (int64_t row = 0; row < nest.extents[0]; ++row) {
    std::swap(starts, upcoming);
    aim_at(std::min(row + 1, nest.extents[0] - 1));
    setting.kernels.gram(starts, upcoming, op.first, static_cast<int>(vectors.size()),
                         static_cast<int>(nest.extents[1]), gram, op.side);
    std::ranges::transform(op.picks, out.data + row * out.stride,
                           [&](int pick) { return gram[pick]; });
  }
}

}  // namespace embserve::ops
