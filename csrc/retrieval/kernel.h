// The loops of a search. `kernel.cpp` is compiled once for each instruction set, and
// `kernel_vnni.cpp` only for AVX-512.
//
// Codes are stored in blocks of 16 items, so that each lane of a vector sums one item:
//
//   int8  codes[groups][16][4]   four dimensions of each item at a time, each from -127 to 127
//   float scales[16]
//   float biases[16]             only if the items have a bias
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/isa.h"

namespace embserve {

constexpr int kBlockItems = 16;
constexpr int kGroupDims = 4;
constexpr int kGroupBytes = kBlockItems * kGroupDims;
constexpr int kScanLeadBytes = 4096;  // How far ahead of its loads a scan prefetches.
constexpr int kMostSortedByRank = 192;

// An item's bound is `scale * (step * sum + margin) + bias`, where `sum` is the exact integer
// product of its codes and the query's.
struct ScanCall {
  const std::byte* blocks;
  int block_count;
  int groups;  // An even number.
  bool biased;
  const int8_t* query;  // Has `groups * kGroupDims` codes, each from -127 to 127.
  int32_t query_total;  // The sum of those codes.
  float step;
  float margin;
  float threshold;
  // Each needs room for every lane of the blocks.
  int32_t* lanes;
  float* bounds;
};

// Writes the lane, counted from the first block, and the bound of each item whose bound is at least
// the threshold. Returns how many it wrote.
using Scan = int (*)(const ScanCall& call);

struct SearchKernels {
  Scan scan;
  // Writes each row's inner product with the query. A row's result doesn't depend on the others.
  void (*dots)(const float* query, const float* const* rows, int count, int dim, float* out);
  // Writes the codes of `vector - center`, and returns their scale.
  float (*encode)(const float* vector, const float* center, int dim, int8_t* codes);
  // Returns a floor that at least `count` of the values reach. Unless they tie, at most a sixteenth
  // more do. With too few values it is minus infinity.
  float (*floor_of_best)(const float* values, int64_t size, int64_t count);
  // Sorts up to `kMostSortedByRank` keys, which must all differ.
  void (*sort_few)(int64_t* keys, int64_t count);
};

EMBSERVE_DECLARE_PER_ISA(extern const SearchKernels kSearchKernels)

namespace avx512 {
int scan_with_vnni(const ScanCall& call);
}

// Picks the kernels for an instruction set, with VNNI if this processor has it.
SearchKernels search_kernels_for(Isa isa);
const SearchKernels& search_kernels();

}  // namespace embserve
