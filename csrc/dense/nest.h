// The nested loops of one step, with the place of each of its operands.
#pragma once

#include <algorithm>
#include <span>

#include "base/tensor.h"
#include "dense/kernel.h"

namespace embserve {

constexpr int kMostAxes = 12;

struct View {
  std::byte* data;
  DType dtype;
  int64_t strides[kMostAxes];  // In bytes. The stride is 0 along an axis that the operand lacks.

  float* floats() const { return reinterpret_cast<float*>(data); }
  int64_t float_stride(int axis) const { return strides[axis] / 4; }
  Matrix matrix(int row_axis) const { return {floats(), float_stride(row_axis)}; }
};

// Axis 0 runs over the rows of the batch. The first view is the step's result.
struct Nest {
  int rank;
  int64_t extents[kMostAxes];
  std::span<View> views;

  bool is_empty() const { return std::count(extents, extents + rank, 0) > 0; }

  // Removes axes of length 1 and merges neighbours, so that the inner loops are long. The last
  // `fixed` axes stay as they are. At least `least_rank` axes remain.
  void collapse(int fixed, int least_rank) {
    int kept = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const bool is_free = axis < rank - fixed;
      if (is_free && extents[axis] == 1) continue;
      const bool merges = is_free && kept > 0 && std::ranges::all_of(views, [&](const View& view) {
                            return view.strides[kept - 1] == view.strides[axis] * extents[axis];
                          });
      const int to = merges ? kept - 1 : kept++;
      extents[to] = extents[axis] * (merges ? extents[to] : 1);
      for (View& view : views) view.strides[to] = view.strides[axis];
    }
    for (rank = kept; rank < least_rank; ++rank) {
      std::copy_backward(extents, extents + rank, extents + rank + 1);
      extents[0] = 1;
      for (View& view : views) {
        std::copy_backward(view.strides, view.strides + rank, view.strides + rank + 1);
        view.strides[0] = 0;
      }
    }
  }

  int longest_axis_before(int end) const {
    return static_cast<int>(std::max_element(extents, extents + end) - extents);
  }

  void swap_axes(int a, int b) {
    std::swap(extents[a], extents[b]);
    for (View& view : views) std::swap(view.strides[a], view.strides[b]);
  }

  // Calls `visit` for each position along all but the last `inner` axes, with the views moved
  // there.
  template <class Visit>
  void for_each(int inner, Visit&& visit, int axis = 0) {
    if (axis == rank - inner) return visit();
    for (int64_t i = 0; i < extents[axis]; ++i) {
      for_each(inner, visit, axis + 1);
      const int64_t steps = i + 1 < extents[axis] ? 1 : -i;
      for (View& view : views) view.data += steps * view.strides[axis];
    }
  }
};

}  // namespace embserve
