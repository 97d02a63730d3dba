// The kernel of a fused loop. It runs one instruction at a time on a chunk of about 512 numbers,
// which makes the cost of interpreting the instruction small.
#pragma once

#include "dense/kernel.h"
#include "dense/math-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

constexpr auto add = [](auto a, auto b) { return a + b; };
// As in torch, a NaN on either side wins.
constexpr auto maximum = [](auto a, auto b) { return a != a ? a : a > b ? a : b; };
constexpr auto minimum = [](auto a, auto b) { return a != a ? a : a < b ? a : b; };

// Some rows of the loop's matrix, or part of one row. In a result, each row is padded to whole
// vectors, and the padding may hold anything.
class Chunk {
 public:
  Chunk(const LoopCall& call, int64_t row, int64_t column, int64_t rows, int64_t width)
      : call_(call),
        row_(row),
        column_(column),
        rows_(rows),
        width_(width),
        pitch_(round_up<int64_t>(width, kLanes)) {}

  void run() const {
    float* const slots = call_.scratch + 16 * call_.count;
    const int64_t slot_size = slot_floats(call_.has_columns, call_.width);
    const Instruction& last = call_.instructions[call_.count - 1];
    float* const destination = start_of(call_.out);
    const bool in_place = call_.store == Op::kLoad && !last.column && is_dense(call_.out);
    for (int i = 0; i < call_.count; ++i) {
      const Instruction& instruction = call_.instructions[i];
      if (instruction.op == Op::kNumber) continue;
      float* out = in_place && &instruction == &last ? destination
                                                     : slots + instruction.slot * slot_size;
      call_.results[i] = execute(instruction, out);
    }
    const Operand result = operand(call_.count - 1);
    if (result.data == destination) return;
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
  // An instruction's result. A number is a single vector, which a mask of 0 reads at every place.
  struct Operand {
    const float* data;
    int64_t mask;

    EMBSERVE_INLINE Vec operator[](int64_t at) const { return load(data + (at & mask)); }
  };

  Operand operand(int index) const {
    return {call_.results[index], call_.instructions[index].op == Op::kNumber ? 0 : -1};
  }

  float* start_of(const Strided& matrix) const {
    return matrix.data + row_ * matrix.row + column_ * matrix.column;
  }

  // Whether the chunk's part of a matrix is laid out exactly as a result is.
  bool is_dense(const Strided& matrix) const {
    return matrix.column == 1 && width_ == pitch_ && (rows_ == 1 || matrix.row == width_);
  }

  const float* load_rows(const Strided& source, bool column, float* out) const {
    const float* in = start_of(source);
    const int64_t rows = rows_, width = width_, pitch = pitch_;
    if (column) {
      for (int64_t r = 0; r < rows; ++r) out[r] = in[r * source.row];
    } else if (is_dense(source)) {
      return in;
    } else if (source.column == 0) {
      spread(in, source.row, out);
    } else if (source.column == 1) {
      for (int64_t r = 0; r < rows; ++r, in += source.row) {
        for (int64_t c = 0; c < width; c += kLanes) {
          store(out + r * pitch + c, load_some(in + c, width - c));
        }
      }
    } else {
      for (int64_t r = 0; r < rows; ++r, in += source.row) {
        store(out + (r + 1) * pitch - kLanes, Vec{});
        for (int64_t c = 0; c < width; ++c) out[r * pitch + c] = in[c * source.column];
      }
    }
    return out;
  }

  template <class Combine>
  void store_rows(Operand result, bool column, Combine combine) const {
    const Strided to = call_.out;
    const int64_t width = column ? 1 : width_, pitch = column ? 1 : pitch_;
    float* out = start_of(to);
    for (int64_t r = 0; r < rows_; ++r, out += to.row) {
      if (to.column == 1 && !column) {
        for (int64_t c = 0; c < width; c += kLanes) {
          store_some(out + c, combine(load_some(out + c, width - c), result[r * pitch + c]),
                     width - c);
        }
        continue;
      }
      for (int64_t c = 0; c < width; ++c) {
        float& own = out[c * to.column];
        own = combine(own, result.data[(r * pitch + c) & result.mask]);
      }
    }
  }

  void spread(const float* in, int64_t stride, float* out) const {
    const int64_t rows = rows_, pitch = pitch_;
    for (int64_t r = 0; r < rows; ++r, out += pitch) {
      const Vec repeated = splat(in[r * stride]);
      for (int64_t c = 0; c < pitch; c += kLanes) store(out + c, repeated);
    }
  }

  // Reduces four rows at a time. The last row stands in for any that the chunk lacks.
  template <class Combine>
  void reduce(Operand in, float neutral, Combine combine, float* out) const {
    Vec lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = static_cast<float>(i);
    const int64_t rows = rows_, pitch = pitch_, last = pitch - kLanes;
    const auto is_real = lanes < static_cast<float>(width_ - last);
    for (int64_t r = 0; r < rows; r += 4) {
      int64_t starts[4];
      Vec totals[4];
      EMBSERVE_UNROLL
      for (int i = 0; i < 4; ++i) {
        starts[i] = least(r + i, rows - 1) * pitch;
        totals[i] = is_real ? in[starts[i] + last] : splat(neutral);
      }
      for (int64_t c = 0; c < last; c += kLanes) {
        EMBSERVE_UNROLL
        for (int i = 0; i < 4; ++i) totals[i] = combine(totals[i], in[starts[i] + c]);
      }
      reduce4(totals[0], totals[1], totals[2], totals[3], combine, out + r);
    }
  }

  template <int kOperands, class Formula>
  void map(const Instruction& instruction, float* out, Formula formula) const {
    const int64_t count = instruction.column ? rows_ : rows_ * pitch_;
    const Operand a = operand(instruction.operands[0]);
    const Operand b = operand(instruction.operands[kOperands > 1]);
    const Operand c = operand(instruction.operands[kOperands - 1]);
#pragma GCC unroll 2
    for (int64_t at = 0; at < count; at += kLanes) {
      if constexpr (kOperands == 1) store(out + at, formula(a[at]));
      if constexpr (kOperands == 2) store(out + at, formula(a[at], b[at]));
      if constexpr (kOperands == 3) store(out + at, formula(a[at], b[at], c[at]));
    }
  }

  // Applies a function of the C library, for the operations that models seldom use.
  void map_lanes(const Instruction& instruction, float* out, float (*function)(float)) const {
    map<1>(instruction, out, [function](Vec x) {
      for (int i = 0; i < kLanes; ++i) x[i] = function(x[i]);
      return x;
    });
  }

  // Returns the result's address, which is `out` unless a source can be read where it is.
  const float* execute(const Instruction& it, float* out) const {
    const Vec one = splat(1), zero{};
    // clang-format off
    switch (it.op) {
      case Op::kLoad: return load_rows(call_.sources[it.operands[0]], it.column, out);
      case Op::kSpread: spread(operand(it.operands[0]).data, 1, out); break;
      case Op::kSum: reduce(operand(it.operands[0]), 0, add, out); break;
      case Op::kLargest: reduce(operand(it.operands[0]), -__builtin_inff(), maximum, out); break;
      case Op::kSmallest: reduce(operand(it.operands[0]), __builtin_inff(), minimum, out); break;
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
    return out;
  }

  const LoopCall& call_;
  const int64_t row_, column_, rows_, width_, pitch_;
};

void loop(const LoopCall& call) {
  for (int i = 0; i < call.count; ++i) {
    if (call.instructions[i].op != Op::kNumber) continue;
    store(call.scratch + 16 * i, splat(call.instructions[i].number));
    call.results[i] = call.scratch + 16 * i;
  }
  const int64_t width = call.has_columns ? call.width : least(call.width, kChunkFloats);
  const int64_t pitch = round_up<int64_t>(width, kLanes);
  int64_t rows = greatest<int64_t>(kChunkFloats / pitch, 1);
  if (call.has_columns && pitch <= kChunkFloats) rows = round_up<int64_t>(rows, 4);
  for (int64_t row = 0; row < call.rows; row += rows) {
    for (int64_t column = 0; column < call.width; column += width) {
      Chunk(call, row, column, least(rows, call.rows - row), least(width, call.width - column))
          .run();
    }
  }
}

}  // namespace
}  // namespace embserve::EMBSERVE_ISA
