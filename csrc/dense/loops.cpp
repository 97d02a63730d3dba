// Runs the fused loops over floats and over integers.
#include <cmath>

#include "dense/ops.h"

namespace embserve::ops {
namespace {

// Sets each element of an accumulating loop's result to the neutral number.
void reset_result(Op store, const Nest& nest) {
  const float neutral = store == Op::kAdd ? 0 : store == Op::kMaximum ? -INFINITY : INFINITY;
  View result = nest.views[0];
  Nest own{nest.rank, {}, {&result, 1}};
  for (int axis = 0; axis < nest.rank; ++axis) {
    own.extents[axis] = result.strides[axis] ? nest.extents[axis] : 1;
  }
  own.collapse(0, 1);
  own.for_each(1, [&] {
    const int64_t count = own.extents[own.rank - 1], stride = result.float_stride(own.rank - 1);
    for (int64_t i = 0; i < count; ++i) result.floats()[i * stride] = neutral;
  });
}

// Prefers an axis along which a transposed source is contiguous, and otherwise the longest one.
int best_axis_for_rows(const Nest& nest) {
  const int column = nest.rank - 1;
  for (const View& view : nest.views.subspan(1)) {
    const auto axis = std::find(view.strides, view.strides + column, 4) - view.strides;
    if (view.float_stride(column) > 1 && axis < column) return static_cast<int>(axis);
  }
  return nest.longest_axis_before(column);
}

// Calls `use` with a pointer of the view's own type.
template <class Use>
void with_elements(const View& view, Use use) {
  switch (view.dtype) {
    case DType::kFp32:
      return use(view.floats());
    case DType::kInt32:
      return use(reinterpret_cast<int32_t*>(view.data));
    case DType::kBool:
      return use(reinterpret_cast<uint8_t*>(view.data));
    default:  // An fp64 value is only ever copied, so its bits pass for an integer.
      return use(reinterpret_cast<int64_t*>(view.data));
  }
}

template <class T>
int64_t to_integer(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (!(std::abs(value) < 0x1p63f)) return INT64_MIN;  // This is what torch gives on x86.
  }
  return static_cast<int64_t>(value);
}

// Unsigned arithmetic wraps around on an overflow, as torch's does.
void compute(const Instruction& it, const int64_t* a, const int64_t* b, const int64_t* c,
             int64_t count, int64_t* out) {
  const auto map = [&](auto formula) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int64_t>(formula(i));
  };
  const auto remainder = [&](int64_t i) { return a[i] % b[i] + (a[i] % b[i] < 0 ? b[i] : 0); };
  // clang-format off
  switch (it.op) {
    case Op::kNumber: return map([&](int64_t) { return it.integer; });
    case Op::kAdd: return map([&](int64_t i) { return uint64_t(a[i]) + uint64_t(b[i]); });
    case Op::kSubtract: return map([&](int64_t i) { return uint64_t(a[i]) - uint64_t(b[i]); });
    case Op::kMultiply: return map([&](int64_t i) { return uint64_t(a[i]) * uint64_t(b[i]); });
    case Op::kFloorDivide: return map([&](int64_t i) { return a[i] / b[i] - (a[i] % b[i] < 0); });
    case Op::kRemainder: return map(remainder);
    case Op::kMaximum: return map([&](int64_t i) { return std::max(a[i], b[i]); });
    case Op::kMinimum: return map([&](int64_t i) { return std::min(a[i], b[i]); });
    case Op::kEqual: return map([&](int64_t i) { return a[i] == b[i]; });
    case Op::kUnequal: return map([&](int64_t i) { return a[i] != b[i]; });
    case Op::kLess: return map([&](int64_t i) { return a[i] < b[i]; });
    case Op::kAtMost: return map([&](int64_t i) { return a[i] <= b[i]; });
    case Op::kWhere: return map([&](int64_t i) { return a[i] ? b[i] : c[i]; });
    case Op::kWrapToInt32: return map([&](int64_t i) { return static_cast<int32_t>(a[i]); });
    default: throw std::logic_error("the operation doesn't take integers");
  }
  // clang-format on
}

}  // namespace

Loop::Loop(std::vector<Instruction> given, Op store)
    : instructions(std::move(given)), store(store) {
  std::vector<int> last_use(instructions.size(), INT32_MAX);
  for (int i = 0; i < std::ssize(instructions); ++i) {
    has_columns |= instructions[i].column;
    for (int operand : instructions[i].operands) {
      if (operand < 0 || instructions[i].op == Op::kLoad) continue;
      // An instruction may overwrite its own operand, unless it grows that operand as it goes.
      const Op made_by = instructions.at(operand).op;
      const bool grows = made_by <= Op::kSpread || instructions[i].op == Op::kSpread;
      last_use[operand] = i + grows;
    }
  }
  std::vector<int> busy_until;  // For each slot, the first instruction that may overwrite it.
  for (int i = 0; i < std::ssize(instructions); ++i) {
    if (instructions[i].op == Op::kNumber) continue;
    auto slot = std::ranges::find_if(busy_until, [&](int until) { return until <= i; });
    if (slot == busy_until.end()) slot = busy_until.insert(slot, 0);
    *slot = last_use[i];
    instructions[i].slot = static_cast<int>(slot - busy_until.begin());
  }
  slots = static_cast<int>(busy_until.size());
}

void run_on_matrix(const Loop& op, const DenseKernels& kernels, const Strided* sources, Strided out,
                   int64_t rows, int64_t width) {
  thread_local Buffer<float> scratch;
  thread_local Buffer<Vectors> results;
  const int count = static_cast<int>(op.instructions.size());
  kernels.loop({op.instructions.data(), count, op.store, op.has_columns, sources, out, rows, width,
                scratch.reserve(16 * count + op.slots * slot_floats(op.has_columns, width)),
                results.reserve(count)});
  scratch.release_if_huge();
}

void run(const Loop& op, Nest& nest, Setting setting) {
  if (op.store != Op::kLoad) reset_result(op.store, nest);
  nest.collapse(op.has_columns, 2);
  const int row = nest.rank - 2, column = nest.rank - 1;
  // Choosing the kernel's rows freely could change the order of a sum over several axes.
  const int64_t* const strides = nest.views[0].strides;
  if (std::count(strides, strides + column, 0) <= 1) nest.swap_axes(best_axis_for_rows(nest), row);
  thread_local Buffer<Strided> memory;
  Strided* const matrices = memory.reserve(nest.views.size());
  nest.for_each(2, [&] {
    std::ranges::transform(nest.views, matrices, [&](const View& view) {
      return Strided{view.floats(), view.float_stride(row), view.float_stride(column)};
    });
    run_on_matrix(op, setting.kernels, matrices + 1, matrices[0], nest.extents[row],
                  nest.extents[column]);
  });
}

void run(const IntegerLoop& op, Nest& nest, Setting) {
  constexpr int64_t kChunk = 128;
  thread_local Buffer<int64_t> memory;
  int64_t* const results = memory.reserve(op.instructions.size() * kChunk);
  nest.collapse(0, 1);
  const int axis = nest.rank - 1;
  const auto run_chunk = [&](int64_t first, int64_t count) {
    int64_t* out = results;
    const auto for_each_element = [&](const View& view, auto visit) {
      with_elements(view, [&](auto* elements) {
        const int64_t stride = view.strides[axis] / int64_t{sizeof *elements};
        for (int64_t i = 0; i < count; ++i) visit(elements[(first + i) * stride], out[i]);
      });
    };
    for (const Instruction& it : op.instructions) {
      const auto operand = [&](int i) { return results + std::max(it.operands[i], 0) * kChunk; };
      out = results + (&it - op.instructions.data()) * kChunk;
      if (it.op == Op::kLoad) {
        for_each_element(nest.views[1 + it.operands[0]],
                         [](auto stored, int64_t& own) { own = to_integer(stored); });
      } else {
        compute(it, operand(0), operand(1), operand(2), count, out);
      }
    }
    for_each_element(nest.views[0],
                     []<class T>(T& stored, int64_t own) { stored = static_cast<T>(own); });
  };
  nest.for_each(1, [&] {
    for (int64_t first = 0; first < nest.extents[axis]; first += kChunk) {
      run_chunk(first, std::min(kChunk, nest.extents[axis] - first));
    }
  });
}

}  // namespace embserve::ops
