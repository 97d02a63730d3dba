// Runs the operations that make or follow indices, and the calls of torch.
#include "dense/ops.h"

namespace embserve::ops {
namespace {

int64_t* integers(const View& view) { return reinterpret_cast<int64_t*>(view.data); }

}  // namespace

void run(const Take& op, Nest& nest, Setting setting) {
  nest.collapse(0, 1);
  const int axis = nest.rank - 1;
  const View &out = nest.views[0], &source = nest.views[1], &indices = nest.views[2];
  const int64_t bytes = size_of(out.dtype), length = op.length(setting.symbols);
  const int64_t stride = op.stride(setting.symbols) * bytes;
  const bool whole_vectors =
      indices.strides[axis] == 0 && source.strides[axis] == bytes && out.strides[axis] == bytes;
  const int64_t run = whole_vectors ? nest.extents[axis] : 1;
  nest.for_each(1, [&] {
    for (int64_t i = 0; i < nest.extents[axis]; i += run) {
      const auto given = read_unaligned<int64_t>(indices.data + i * indices.strides[axis]);
      const int64_t index = given < 0 && op.wraps ? given + length : given;
      if (index < 0 || index >= length) throw BadIndex(op.node, "an index is out of bounds");
      std::byte* to = out.data + i * out.strides[axis];
      const std::byte* from = source.data + index * stride + i * source.strides[axis];
      run* bytes == 4 ? memcpy(to, from, 4) : memcpy(to, from, run * bytes);
    }
  });
}

void run(const Ramp& op, Nest& nest, Setting setting) {
  const int64_t start = op.start(setting.symbols), step = op.step(setting.symbols);
  nest.for_each(1, [&] {
    for (int64_t i = 0; i < nest.extents[1]; ++i) integers(nest.views[0])[i] = start + i * step;
  });
}

void run(const Window&, Nest& nest, Setting) {
  const int64_t length = nest.extents[1];
  nest.for_each(1, [&] {
    int64_t start = length, end = 0;
    for (const View& mask : nest.views.subspan(1)) {
      const auto is_off = [&](int64_t i) { return mask.floats()[i * mask.float_stride(1)] == 0; };
      int64_t last = length - 1, first = 0;
      while (last > 0 && is_off(last)) --last;
      while (first < last && is_off(first)) ++first;
      start = std::min(start, first);
      end = std::max(end, last + 1);
    }
    integers(nest.views[0])[0] = start;
    integers(nest.views[0])[1] = end - start;
  });
}

void run(const Foreign& op, Nest& nest, Setting setting) {
  std::vector<Foreign::Tensor> tensors;
  for (const View& view : nest.views) {
    Foreign::Tensor tensor{view.dtype, view.data, {static_cast<size_t>(nest.extents[0])}, {}};
    for (const Size& size : op.shapes[tensors.size()])
      tensor.shape.push_back(size(setting.symbols));
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      tensor.strides.push_back(view.strides[axis] / size_of(view.dtype));
    }
    tensors.push_back(std::move(tensor));
  }
  op.call(tensors);
}

}  // namespace embserve::ops
