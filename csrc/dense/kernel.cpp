// Compiled once for each instruction set.
#include "dense/kernel.h"

#include "base/simd/vec.h"

namespace embserve::EMBSERVE_ISA {
namespace {

// A tile's sums fill most of the vector registers: 12 of 16, or 24 of 32.
#if defined(EMBSERVE_ISA_AVX512) || defined(EMBSERVE_ISA_NEON)
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif
constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr int kTileRows = 6;

// Fewer sums than this can't hide the latency of a multiply-add.
constexpr int kLeastSums = 8;

struct Operands {
  const float* in;
  int64_t in_stride;
  float* out;
  int64_t out_stride;
};

EMBSERVE_INLINE int64_t panel_floats(const PackedLinear& layer) {
  return (layer.inputs + 1) * kPanelWidth;
}

// `kRows` rows by `kPanels` panels. Meanwhile it asks for `upcoming`, a vector's worth each step.
template <int kRows, int kPanels, int kVectors = kPanelVectors>
void tile(const PackedLinear& layer, int64_t first_panel, const Operands& at,
          const float* upcoming) {
  constexpr int kColumns = kPanels * kVectors;
  const int64_t pitch = panel_floats(layer);
  const float* weights = layer.panels + first_panel * pitch;
  const auto column = [&](int c) __attribute__((always_inline)) {
    return load(weights + c / kVectors * pitch + c % kVectors * kLanes);
  };

  Vec sums[kRows][kColumns];
  EMBSERVE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    EMBSERVE_UNROLL
    for (int c = 0; c < kColumns; ++c) sums[r][c] = column(c);
  }
  const float* in = at.in;
  const int64_t in_stride = at.in_stride;
#pragma GCC unroll 2
  for (const float* end = in + layer.inputs; in != end; ++in) {
    weights += kPanelWidth;
    if constexpr (kRows == kTileRows) __builtin_prefetch(upcoming += kLanes, 0, 2);
    Vec w[kColumns];
    EMBSERVE_UNROLL
    for (int c = 0; c < kColumns; ++c) w[c] = column(c);
    EMBSERVE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec x = splat(in[r * in_stride]);
      EMBSERVE_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[r][c] = fma(x, w[c], sums[r][c]);
    }
  }
  EMBSERVE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* out = at.out + r * at.out_stride + first_panel * kPanelWidth;
    EMBSERVE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const Vec sum = sums[r][c];
      store(out + c * kLanes, layer.relu ? (sum < 0 ? Vec{} : sum) : sum);  // Keeps a NaN.
    }
  }
}

// One tile of rows across panels [first, end), several at a time if the rows are few.
template <int kRows>
void strip(const PackedLinear& layer, int64_t first, int64_t end, const Operands& at,
           const float* upcoming) {
  constexpr int kPanels =
      kRows * kPanelVectors < kLeastSums - 1 ? ceil_div(kLeastSums, kRows * kPanelVectors) : 1;
  if (layer.outputs <= kLanes) return tile<kRows, 1, 1>(layer, 0, at, upcoming);
  for (; first + kPanels <= end; first += kPanels) tile<kRows, kPanels>(layer, first, at, upcoming);
  for (; first < end; ++first) tile<kRows, 1>(layer, first, at, upcoming);
}

constexpr decltype(&strip<1>) kStrips[kTileRows] = {strip<1>, strip<2>, strip<3>,
                                                    strip<4>, strip<5>, strip<6>};

void linear(const PackedLinear& layer, const float* in, int64_t in_stride, int64_t rows, float* out,
            int64_t out_stride) {
  const int64_t panels = ceil_div<int64_t>(layer.outputs, kPanelWidth);
  if (rows <= kTileRows) {
    if (rows) kStrips[rows - 1](layer, 0, panels, {in, in_stride, out, out_stride}, layer.panels);
    return;
  }
  // A panel stays in cache while all rows pass it, and its first tiles fetch the next one. Rows are
  // dealt evenly, so that no tile is left with just one or two.
  const int64_t tiles = ceil_div<int64_t>(rows, kTileRows);
  const int64_t short_height = rows / tiles, tall_tiles = rows % tiles;
  for (int64_t panel = 0; panel < panels; ++panel) {
    const float* next = layer.panels + least(panel + 1, panels - 1) * panel_floats(layer);
    for (int64_t index = 0, row = 0; index < tiles; ++index) {
      const int64_t height = short_height + (index < tall_tiles);
      const Operands at{in + row * in_stride, in_stride, out + row * out_stride, out_stride};
      const float* upcoming =
          next + least<int64_t>(index, kPanelVectors - 1) * layer.inputs * kLanes;
      kStrips[height - 1](layer, panel, panel + 1, at, upcoming);
      row += height;
    }
  }
}

void gram(const float* const* vectors, int count, int dim, float* gram, int stride) {
  constexpr int kRows = 3, kColumns = 4;
  static_assert(kGramPadding % kRows == 0 && kGramPadding % kColumns == 0);
  const int whole = dim / kLanes * kLanes;
  const int tail_bytes = (dim - whole) * static_cast<int>(sizeof(float));

  for (int i = 0; i < count; i += kRows) {
    for (int j = 0; j < least(i + kRows, count); j += kColumns) {
      Vec sums[kRows][kColumns] = {};
      const auto accumulate = [&](auto fetch) __attribute__((always_inline)) {
        const Vec left[kRows] = {fetch(vectors[i]), fetch(vectors[i + 1]), fetch(vectors[i + 2])};
        EMBSERVE_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          const Vec right = fetch(vectors[j + c]);
          EMBSERVE_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][c] = fma(left[r], right, sums[r][c]);
        }
      };
      for (int k = 0; k < whole; k += kLanes) {
        accumulate([&](const float* vector) { return load(vector + k); });
      }
      if (tail_bytes) {
        accumulate([&](const float* vector) { return load_bytes(vector + whole, tail_bytes); });
      }
      EMBSERVE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sum4(sums[r][0], sums[r][1], sums[r][2], sums[r][3], gram + (i + r) * stride + j);
      }
    }
  }
}

}  // namespace

const DenseKernels kDenseKernels{kPanelWidth, linear, gram};

}  // namespace embserve::EMBSERVE_ISA
