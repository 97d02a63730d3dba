// The matrix product's kernel. `Format` supplies the vector multiply-add, for fp32 or for bf16.
#pragma once

#include "dense/kernel.h"
#include "dense/math-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

// A tile's sums fill most of the vector registers: 12 of 16, or 24 of 32.
#if defined(EMBSERVE_ISA_AVX512) || defined(EMBSERVE_ISA_NEON)
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif
constexpr int kPanelWidth = kPanelVectors * kLanes;
template <int kVectors>
constexpr int kTileRows = kVectors == kPanelVectors ? 6 : 8;

// Fewer sums than this can't hide the latency of a multiply-add.
constexpr int kLeastSums = 8;

// A tile's first row, and which part of the next panel the tile prefetches while it runs.
struct Place {
  int64_t row;
  int64_t share;
};

// Computes one tile of the output: `kRows` rows by `kPanels` panels of `kVectors` vectors.
template <class Format, int kRows, int kVectors, int kPanels = 1>
void tile(const LinearCall& call, int64_t first_panel, Place place) {
  constexpr int kColumns = kPanels * kVectors;
  const int64_t pitch = call.weights.pitch, step = call.weights.stride;
  const int64_t first = first_panel * call.weights.width;
  const int64_t in_last_vector = call.weights.outputs - first - (kColumns - 1) * kLanes;
  const float* const panel = call.weights.data + first_panel * pitch;
  const int64_t to_next_panel = in_last_vector > kLanes ? pitch : 0;

  Vec sums[kRows][kColumns] = {};
  for (int i = 0; i < call.addend_count; ++i) {
    const float* row = call.addends[i].data + place.row * call.addends[i].stride + first;
    EMBSERVE_UNROLL
    for (int r = 0; r < kRows; ++r, row += call.addends[i].stride) {
      EMBSERVE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        sums[r][c] += load_some(row + c * kLanes, c + 1 < kColumns ? kLanes : in_last_vector);
      }
    }
  }
  const Segment* segment = call.segments;
  do {
    const int64_t stride = segment->in.stride;
    const float* in = segment->in.data + place.row * stride;
    const float* const end = in + segment->count;
    const float* weights = panel + segment->first * step;
    const float* upcoming = weights + to_next_panel + place.share * segment->count * kLanes;
    if (in == end) __builtin_unreachable();
#pragma GCC unroll 2
    for (; in != end; ++in, weights += step) {
      if constexpr (kRows > 3 && kVectors == kPanelVectors) {
        __builtin_prefetch(upcoming += kLanes, 0, 2);
      }
      Vec w[kColumns];
      EMBSERVE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        w[c] = load(weights + c / kVectors * pitch + c % kVectors * kLanes);
      }
      EMBSERVE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec x = splat(in[r * stride]);
        EMBSERVE_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          sums[r][c] = Format::multiply_add(x, w[c], sums[r][c]);
        }
      }
    }
  } while (++segment != call.segments + call.segment_count);

  if (call.relu) {
    EMBSERVE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      EMBSERVE_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[r][c] = relu(sums[r][c]);
    }
  }
  const Matrix out = call.out;
  float* row = out.data + place.row * out.stride + first;
  EMBSERVE_UNROLL
  for (int r = 0; r < kRows; ++r, row += out.stride) {
    EMBSERVE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      store_some(row + c * kLanes, sums[r][c], c + 1 < kColumns ? kLanes : in_last_vector);
    }
  }
}

template <class Format, int kVectors, int kRows = kTileRows<kVectors>>
EMBSERVE_INLINE void tile_of(int64_t rows, const LinearCall& call, int64_t panel, Place place) {
  if (rows == kRows) return tile<Format, kRows, kVectors>(call, panel, place);
  if constexpr (kRows > 1) tile_of<Format, kVectors, kRows - 1>(rows, call, panel, place);
}

// A panel stays in the cache while all rows use it, and its first tiles prefetch the next panel.
// Rows are spread evenly over the tiles, so that no tile is left with only one or two.
template <class Format, int kVectors = kPanelVectors>
void run_panel(const LinearCall& call, int64_t panel, int64_t vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return run_panel<Format, kVectors - 1>(call, panel, vectors);
  }
  const int64_t tiles = ceil_div<int64_t>(call.rows, kTileRows<kVectors>);
  const int64_t short_height = call.rows / tiles, tall_tiles = call.rows % tiles;
  for (int64_t index = 0, row = 0; index < tiles; ++index) {
    const int64_t height = short_height + (index < tall_tiles);
    tile_of<Format, kVectors>(height, call, panel, {row, least<int64_t>(index, kVectors - 1)});
    row += height;
  }
}

// With few rows, a tile takes several whole panels. Returns the number of panels that were done.
template <class Format, int kRows = 1>
int64_t run_few_rows(const LinearCall& call) {
  if constexpr (kRows * kPanelVectors >= kLeastSums - 1) {
    return 0;
  } else {
    if (call.rows != kRows) return run_few_rows<Format, kRows + 1>(call);
    constexpr int kPanels = ceil_div(kLeastSums, kRows * kPanelVectors);
    int64_t panel = 0;
    for (; (panel + kPanels) * kPanelWidth <= call.weights.outputs; panel += kPanels) {
      tile<Format, kRows, kPanelVectors, kPanels>(call, panel, {0, 0});
    }
    return panel;
  }
}

template <class Format>
void linear(const LinearCall& call) {
  const int64_t width = call.weights.width;
  int64_t panel = width == kPanelWidth ? run_few_rows<Format>(call) : 0;
  for (int64_t left; (left = call.weights.outputs - panel * width) > 0; ++panel) {
    run_panel<Format>(call, panel, ceil_div<int64_t>(least(left, width), kLanes));
  }
}

}  // namespace
}  // namespace embserve::EMBSERVE_ISA
