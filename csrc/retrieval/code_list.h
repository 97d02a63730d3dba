#pragma once

#include <span>
#include <vector>

#include "retrieval/kernel.h"

namespace embserve {

// A query in int8, with the margins that cover the rounding of it and of an item's codes. Each
// margin is in units of the item's scale.
struct CodedQuery {
  CodedQuery(const SearchKernels& kernels, std::span<const float> vector);

  std::vector<int8_t> codes;
  int32_t total = 0;
  float step;
  float length;         // The query's Euclidean norm.
  float sure_margin;    // No item's error is larger.
  float likely_margin;  // About two standard deviations of the error.
};

// A list of vectors as int8 codes, in the blocks that `kernel.h` describes.
class CodeList {
 public:
  // A scan takes at most this many blocks, which fit in the L1 cache at the usual widths.
  static constexpr int kMostBlocks = 24;

  struct Hits {
    int count;
    int32_t positions[kMostBlocks * kBlockItems];
    float bounds[kMostBlocks * kBlockItems];
  };

  static int64_t block_bytes(int dim, bool biased);

  // The first `room` blocks go in `memory`, which must be zeroed and must outlive the list.
  CodeList(int dim, bool biased, std::byte* memory = nullptr, int64_t room = 0);

  int64_t size() const { return std::ssize(items_); }
  int64_t block_count() const { return (size() + kBlockItems - 1) / kBlockItems; }
  int32_t item(int64_t position) const { return items_[position]; }
  float scale(int64_t position) const { return *scale_at(position); }
  int64_t bytes() const;

  // Changes the size. The caller must then `set` each new position.
  void resize(int64_t size);
  // Threads may set different positions at once.
  void set(const SearchKernels& kernels, int64_t position, int32_t item, const float* vector,
           const float* center, float bias);
  // Moves the last vector to `position`, in place of the one there.
  void erase(int64_t position);

  // Scans some blocks from `first` on, but none from `end` on. Returns the block to go on from.
  int64_t scan(const SearchKernels& kernels, const CodedQuery& query, float margin, float threshold,
               int64_t first, int64_t end, Hits& hits) const;
  void prefetch() const;
  std::span<const int32_t> prefetched_items() const;

 private:
  std::byte* block(int64_t index) const;
  std::byte* codes_at(int64_t position) const;
  float* scale_at(int64_t position) const;

  int dim_, groups_;
  bool biased_;
  int64_t block_bytes_;
  std::byte* memory_;
  int64_t room_;
  mutable std::vector<std::byte> further_;  // The blocks that don't fit in `memory_`.
  std::vector<int32_t> items_;
};

}  // namespace embserve
