// The kernel of a fused loop. It runs one instruction at a time on a chunk of about 1,024 numbers,
// which makes the cost of interpreting the instruction small.
#pragma once

#include "dense/kernel.h"
#include "dense/math-inl.h"
#include "dense/transpose-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

constexpr auto add = [](auto a, auto b) { return a + b; };
// As in torch, a NaN on either side wins.
constexpr auto maximum = [](auto a, auto b) { return a != a ? a : a > b ? a : b; };
constexpr auto minimum = [](auto a, auto b) { return a != a ? a : a < b ? a : b; };

bool is_transposed(const Strided& matrix) { return matrix.row == 1 && matrix.column > 1; }

// Some rows of the loop's matrix, or part of one row. Each row of a result is padded to whole
// vectors, and the padding may hold anything.
class Chunk {
 public:
  Chunk(const LoopCall& call, int64_t row, int64_t column, int64_t rows, int64_t width)
      : call_(call),
        row_(row),
        column_(column),
        rows_(rows),
        width_(width),
        vectors_(ceil_div<int64_t>(width, kLanes)) {}

  void run() const {
    float* const slots = call_.scratch + 16 * call_.count;
    const int64_t slot_size = slot_floats(call_.has_columns, call_.width);
    const Instruction& last = call_.instructions[call_.count - 1];
    const Vectors destination{start_of(call_.out), call_.out.row, kLanes};
    const bool in_place = call_.store == Op::kLoad && last.op >= Op::kAdd && !last.column &&
                          has_whole_vectors(call_.out);
    for (int i = 0; i < call_.count; ++i) {
      const Instruction& instruction = call_.instructions[i];
      if (instruction.op == Op::kNumber) continue;
      Vectors& result = call_.results[i];
      result = {slots + instruction.slot * slot_size, vectors_ * kLanes, kLanes};
      if (in_place && &instruction == &last) result = destination;
      execute(instruction, result);
    }
    if (in_place) return;
    const Vectors result = call_.results[call_.count - 1];
    switch (call_.store) {
      case Op::kAdd:
        return store_rows(result, last.column, add);
      case Op::kMaximum:
        return store_rows(result, last.column, maximum);
      case Op::kMinimum:
        return store_rows(result, last.column, minimum);
      default:
        return store_rows(result, last.column, [](auto, auto fresh) { return fresh; });
    }
  }

 private:
  Vectors operand(const Instruction& it, int index) const {
    return call_.results[it.operands[index]];
  }

  float* start_of(const Strided& matrix) const {
    return matrix.data + row_ * matrix.row + column_ * matrix.column;
  }

  bool has_whole_vectors(const Strided& matrix) const {
    return matrix.column == 1 && (matrix.padded || width_ % kLanes == 0);
  }

  // Points `out` at the source itself if it can be read as it is, and otherwise copies it there.
  void load_rows(const Strided& source, bool column, Vectors& out) const {
    float* in = start_of(source);
    if (column) {
      for (int64_t r = 0, rows = rows_; r < rows; ++r) out.data[r] = in[r * source.row];
    } else if (has_whole_vectors(source)) {
      out = {in, source.row, kLanes};
    } else if (source.column == 0) {
      spread(in, source.row, out);
    } else if (is_transposed(source) && 4 * least(rows_, width_) >= kLanes) {
      transpose({in, source.column}, width_, rows_, {out.data, out.row});
    } else {
      const int64_t rows = source.row ? rows_ : 1, width = width_, pitch = out.row;
      for (float* to = out.data; to != out.data + rows * pitch; to += pitch, in += source.row) {
        if (source.column == 1) {
          for (int64_t c = 0; c < width; c += kLanes) store(to + c, load_some(in + c, width - c));
        } else {
          store(to + pitch - kLanes, Vec{});
          for (int64_t c = 0; c < width; ++c) to[c] = in[c * source.column];
        }
      }
      if (!source.row) out.row = 0;
    }
  }

  template <class Combine>
  void store_rows(Vectors result, bool column, Combine combine) const {
    const Strided to = call_.out;
    const int64_t rows = rows_, width = width_;
    float* const first = start_of(to);
    const auto store_number = [&](float& own, float fresh) { own = combine(own, fresh); };
    if (column) {
      for (int64_t r = 0; r < rows; ++r) store_number(first[r * to.row], result.data[r]);
      return;
    }
    for (int64_t c = 0; c < width; c += kLanes, result.data += result.step) {
      const int64_t count = least<int64_t>(width - c, kLanes);
      float* out = first + c * to.column;
      if (to.column != 1) {
        for (int64_t r = 0; r < rows; ++r, out += to.row) {
          for (int i = 0; i < count; ++i) {
            store_number(out[i * to.column], result.data[r * result.row + i]);
          }
        }
      } else if (to.row == 0) {
        Vec total = load_some(out, count);
        for (int64_t r = 0; r < rows; ++r)
          total = combine(total, load(result.data + r * result.row));
        store_some(out, total, count);
      } else {
        for (int64_t r = 0; r < rows; ++r, out += to.row) {
          store_some(out, combine(load_some(out, count), load(result.data + r * result.row)),
                     count);
        }
      }
    }
  }

  void spread(const float* in, int64_t stride, Vectors& out) const {
    float* const to = out.data;
    for (int64_t r = 0, rows = rows_; r < rows; ++r) store(to + r * kLanes, splat(in[r * stride]));
    out = {to, kLanes, 0};
  }

  // Reduces four rows at a time. The last row stands in for any that the chunk lacks. `include`
  // adds one vector of each operand to a total.
  template <int kOperands, class Combine, class Include>
  void reduce(const Instruction& it, float* out, float neutral, Combine combine,
              Include include) const {
    const Vectors a = operand(it, 0), b = operand(it, kOperands - 1);
    Vec lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = static_cast<float>(i);
    const int64_t rows = rows_, last = vectors_ - 1;
    const auto is_real = lanes < static_cast<float>(width_ - last * kLanes);
    for (int64_t r = 0; r < rows; r += 4) {
      const float *left[4], *right[4];
      Vec totals[4];
      const auto included = [&](Vec total, int i, int64_t v) __attribute__((always_inline)) {
        return include(total, load(left[i] + v * a.step), load(right[i] + v * b.step));
      };
      EMBSERVE_UNROLL
      for (int i = 0; i < 4; ++i) {
        left[i] = a.data + least(r + i, rows - 1) * a.row;
        right[i] = b.data + least(r + i, rows - 1) * b.row;
        totals[i] = is_real ? included(splat(neutral), i, last) : splat(neutral);
      }
      for (int64_t v = 0; v < last; ++v) {
        EMBSERVE_UNROLL
        for (int i = 0; i < 4; ++i) totals[i] = included(totals[i], i, v);
      }
      reduce4(totals[0], totals[1], totals[2], totals[3], combine, out + r);
    }
  }

  template <class Combine>
  void reduce(const Instruction& it, float* out, float neutral, Combine combine) const {
    reduce<1>(it, out, neutral, combine, [=](Vec total, Vec x, Vec) { return combine(total, x); });
  }

  // The inner loop runs over the whole chunk if every operand is evenly spaced, and otherwise over
  // the chunk's longer side.
  template <int kOperands, class Formula>
  void map(const Instruction& it, Vectors out, Formula formula) const {
    Vectors a = operand(it, 0), b = operand(it, kOperands > 1), c = operand(it, kOperands - 1);
    int64_t outer = rows_, inner = vectors_;
    const auto is_even = [=](Vectors own) { return own.row == inner * own.step; };
    if (it.column) {
      inner = ceil_div<int64_t>(outer, kLanes), outer = 1;
    } else if (is_even(a) && is_even(b) && is_even(c) && is_even(out)) {
      inner *= outer, outer = 1;
    } else if (outer > inner) {
      const auto turn = [](Vectors& own) { own = {own.data, own.step, own.row}; };
      turn(a), turn(b), turn(c), turn(out);
      inner = rows_, outer = vectors_;
    }
    for (int64_t i = 0; i < outer; ++i) {
      const float *x = a.data + i * a.row, *y = b.data + i * b.row, *z = c.data + i * c.row;
      float* to = out.data + i * out.row;
#pragma GCC unroll 2
      for (int64_t j = 0; j < inner; ++j, x += a.step, y += b.step, z += c.step, to += out.step) {
        if constexpr (kOperands == 1) store(to, formula(load(x)));
        if constexpr (kOperands == 2) store(to, formula(load(x), load(y)));
        if constexpr (kOperands == 3) store(to, formula(load(x), load(y), load(z)));
      }
    }
  }

  // Applies a function of the C library, for the operations that models seldom use.
  void map_lanes(const Instruction& instruction, Vectors out, float (*function)(float)) const {
    map<1>(instruction, out, [function](Vec x) {
      for (int i = 0; i < kLanes; ++i) x[i] = function(x[i]);
      return x;
    });
  }

  // A load or a spread may change `out`, to say where and how it left its result.
  void execute(const Instruction& it, Vectors& out) const {
    const Vec one = splat(1), zero{};
    // clang-format off
    switch (it.op) {
      case Op::kLoad: load_rows(call_.sources[it.operands[0]], it.column, out); break;
      case Op::kSpread: spread(operand(it, 0).data, 1, out); break;
      case Op::kSum: reduce(it, out.data, 0, add); break;
      case Op::kDot: reduce<2>(it, out.data, 0, add, [](Vec sum, Vec a, Vec b) { return fma(a, b, sum); }); break;
      case Op::kLargest: reduce(it, out.data, -__builtin_inff(), maximum); break;
      case Op::kSmallest: reduce(it, out.data, __builtin_inff(), minimum); break;
      case Op::kAdd: map<2>(it, out, add); break;
      case Op::kSubtract: map<2>(it, out, [](Vec a, Vec b) { return a - b; }); break;
      case Op::kMultiply: map<2>(it, out, [](Vec a, Vec b) { return a * b; }); break;
      case Op::kDivide: map<2>(it, out, [](Vec a, Vec b) { return a / b; }); break;
      case Op::kMultiplyAdd: map<3>(it, out, [](Vec a, Vec b, Vec c) { return fma(a, b, c); }); break;
      case Op::kMaximum: map<2>(it, out, maximum); break;
      case Op::kMinimum: map<2>(it, out, minimum); break;
      case Op::kEqual: map<2>(it, out, [=](Vec a, Vec b) { return a == b ? one : zero; }); break;
      case Op::kUnequal: map<2>(it, out, [=](Vec a, Vec b) { return a != b ? one : zero; }); break;
      case Op::kLess: map<2>(it, out, [=](Vec a, Vec b) { return a < b ? one : zero; }); break;
      case Op::kAtMost: map<2>(it, out, [=](Vec a, Vec b) { return a <= b ? one : zero; }); break;
      case Op::kWhere: map<3>(it, out, [](Vec a, Vec b, Vec c) { return a != 0 ? b : c; }); break;
      case Op::kAbs: map<1>(it, out, [](Vec x) { return abs(x); }); break;
      case Op::kRelu: map<1>(it, out, [](Vec x) { return relu(x); }); break;
      case Op::kSqrt: map<1>(it, out, [](Vec x) { return sqrt(x); }); break;
      case Op::kExp: map<1>(it, out, [](Vec x) { return exp(x); }); break;
      case Op::kExpm1: map<1>(it, out, [](Vec x) { return expm1(x); }); break;
      case Op::kSigmoid: map<1>(it, out, [](Vec x) { return sigmoid(x); }); break;
      case Op::kTanh: map<1>(it, out, [](Vec x) { return tanh(x); }); break;
      case Op::kErf: map<1>(it, out, [](Vec x) { return erf(x); }); break;
      case Op::kLog: map_lanes(it, out, [](float x) { return __builtin_logf(x); }); break;
      case Op::kLog1p: map_lanes(it, out, [](float x) { return __builtin_log1pf(x); }); break;
      case Op::kSin: map_lanes(it, out, [](float x) { return __builtin_sinf(x); }); break;
      case Op::kCos: map_lanes(it, out, [](float x) { return __builtin_cosf(x); }); break;
      case Op::kFloor: map_lanes(it, out, [](float x) { return __builtin_floorf(x); }); break;
      case Op::kCeil: map_lanes(it, out, [](float x) { return __builtin_ceilf(x); }); break;
      case Op::kTrunc: map_lanes(it, out, [](float x) { return __builtin_truncf(x); }); break;
      case Op::kRound: map_lanes(it, out, [](float x) { return __builtin_rintf(x); }); break;
      case Op::kPower:
        map<2>(it, out, [](Vec a, Vec b) {
          for (int i = 0; i < kLanes; ++i) a[i] = __builtin_powf(a[i], b[i]);
          return a;
        });
        break;
      default: __builtin_trap();
    }
    // clang-format on
  }

  const LoopCall& call_;
  const int64_t row_, column_, rows_, width_, vectors_;
};

void loop(const LoopCall& call) {
  for (int i = 0; i < call.count; ++i) {
    if (call.instructions[i].op != Op::kNumber) continue;
    store(call.scratch + 16 * i, splat(call.instructions[i].number));
    call.results[i] = {call.scratch + 16 * i, 0, 0};
  }
  int64_t widest = kChunkFloats;
  for (int i = 0; i < call.count; ++i) {
    const Instruction& it = call.instructions[i];
    // A chunk must have a vector's worth of rows to transpose a source in whole blocks.
    if (it.op == Op::kLoad && is_transposed(call.sources[it.operands[0]])) {
      widest = kChunkFloats / kLanes;
    }
  }
  const int64_t width = call.has_columns ? call.width : least(call.width, widest);
  const int64_t pitch = round_up<int64_t>(width, kLanes);
  int64_t rows = greatest<int64_t>(kChunkFloats / pitch, 1);
  if (call.has_columns && pitch <= kChunkFloats) rows = greatest<int64_t>(rows / 4 * 4, 4);
  if (4 * call.rows <= 5 * rows) rows = call.rows;  // A few more rows are not worth a chunk.
  for (int64_t row = 0; row < call.rows; row += rows) {
    for (int64_t column = 0; column < call.width; column += width) {
      Chunk(call, row, column, least(rows, call.rows - row), least(width, call.width - column))
          .run();
    }
  }
}

}  // namespace
}  // namespace embserve::EMBSERVE_ISA
