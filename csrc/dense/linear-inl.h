// The linear layer's kernel. `Format` supplies the vector multiply-add, for fp32 or for bf16.
#pragma once

#include "base/simd/vec.h"
#include "dense/kernel.h"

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

EMBSERVE_INLINE Vec relu(Vec x) { return x < 0 ? Vec{} : x; }  // NaN stays NaN.

// A tile's first row, and which part of the next panel the tile prefetches while it runs.
struct Place {
  int64_t row;
  int64_t share;
};

// Computes one tile of the output: `kRows` rows by `kPanels` panels.
template <class Format, int kRows, int kPanels, int kVectors = kPanelVectors>
void tile(const LinearCall& call, int64_t first_panel, Place place) {
  constexpr int kColumns = kPanels * kVectors;
  const int64_t pitch = call.panel_pitch;
  const float* const panel = call.panels + first_panel * pitch;
  const int64_t to_next_panel = (first_panel + 1) * kPanelWidth < call.outputs ? pitch : 0;

  Vec sums[kRows][kColumns];
  EMBSERVE_UNROLL
  for (int c = 0; c < kColumns; ++c) {
    const Vec start = load(call.start + first_panel * kPanelWidth + c * kLanes);
    EMBSERVE_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][c] = start;
  }
  const Segment* segment = call.segments;
  do {
    const int64_t stride = segment->in.stride;
    const float* in = segment->in.data + place.row * stride;
    const float* const end = in + segment->count;
    const float* weights = panel + segment->first * kPanelWidth;
    const float* upcoming = weights + to_next_panel + place.share * segment->count * kLanes;
    if (in == end) __builtin_unreachable();
#pragma GCC unroll 2
    for (; in != end; ++in, weights += kPanelWidth) {
      if constexpr (kRows > kTileRows / 2) __builtin_prefetch(upcoming += kLanes, 0, 2);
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

  const bool activate = call.relu;
  const Matrix out = call.out;
  EMBSERVE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* row = out.data + (place.row + r) * out.stride + first_panel * kPanelWidth;
    EMBSERVE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      store(row + c * kLanes, activate ? relu(sums[r][c]) : sums[r][c]);
    }
  }
}

// Computes `kRows` rows for the panels [first, end). With few rows, a tile takes several panels.
template <class Format, int kRows>
void strip(const LinearCall& call, int64_t first, int64_t end, Place place) {
  constexpr int kPanels =
      kRows * kPanelVectors < kLeastSums - 1 ? ceil_div(kLeastSums, kRows * kPanelVectors) : 1;
  if (call.outputs <= kLanes) return tile<Format, kRows, 1, 1>(call, 0, place);
  for (; first + kPanels <= end; first += kPanels) tile<Format, kRows, kPanels>(call, first, place);
  for (; first < end; ++first) tile<Format, kRows, 1>(call, first, place);
}

template <class Format>
void linear(const LinearCall& call) {
  static constexpr decltype(&strip<Format, 1>) kStrips[kTileRows] = {
      strip<Format, 1>, strip<Format, 2>, strip<Format, 3>,
      strip<Format, 4>, strip<Format, 5>, strip<Format, 6>};
  const int64_t panels = ceil_div<int64_t>(call.outputs, kPanelWidth);
  if (call.rows <= kTileRows) return kStrips[call.rows - 1](call, 0, panels, {0, 0});

  // Each panel stays in the cache while all rows use it, and its first tiles prefetch the next
  // panel. Rows are spread evenly over the tiles, so that no tile is left with only one or two.
  const int64_t tiles = ceil_div<int64_t>(call.rows, kTileRows);
  const int64_t short_height = call.rows / tiles, tall_tiles = call.rows % tiles;
  for (int64_t panel = 0; panel < panels; ++panel) {
    for (int64_t index = 0, row = 0; index < tiles; ++index) {
      const int64_t height = short_height + (index < tall_tiles);
      kStrips[height - 1](call, panel, panel + 1, {row, least<int64_t>(index, kPanelVectors - 1)});
      row += height;
    }
  }
}

}  // namespace
}  // namespace embserve::EMBSERVE_ISA
