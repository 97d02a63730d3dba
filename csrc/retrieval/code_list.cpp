#include "retrieval/code_list.h"

#include <algorithm>
#include <cmath>

#include "base/bits.h"

namespace embserve {
namespace {

int groups_for(int64_t dim) { return static_cast<int>(2 * ceil_div<int64_t>(dim, 2 * kGroupDims)); }

}  // namespace

SearchKernels search_kernels_for(Isa isa) {
  SearchKernels kernels = EMBSERVE_FOR_ISA(isa, kSearchKernels);
#if defined(__x86_64__)
  if (has_int8_dot_product(isa)) kernels.scan = avx512::scan_with_vnni;
#endif
  return kernels;
}

const SearchKernels& search_kernels() {
  static const SearchKernels chosen = search_kernels_for(default_isa());
  return chosen;
}

CodedQuery::CodedQuery(const SearchKernels& kernels, std::span<const float> vector)
    : codes(groups_for(std::ssize(vector)) * kGroupDims) {
  const int dim = static_cast<int>(vector.size());
  step = kernels.encode(vector.data(), std::vector<float>(dim).data(), dim, codes.data());
  double magnitudes = 0, squares = 0, errors = 0;
  for (int i = 0; i < dim; ++i) {
    const double element = vector[i];
    total += codes[i];
    magnitudes += std::abs(element);
    squares += element * element;
    errors += std::abs(element - double{step} * codes[i]);
  }
  length = static_cast<float>(std::sqrt(squares));
  // An item's element is off by half a step at most, and each of the query's errors meets a code of
  // at most 127. The last term covers the rounding of the scores in fp32.
  sure_margin = static_cast<float>(0.501 * magnitudes + 127 * errors +
                                   127 * magnitudes * (dim + 8) * 0x1p-23);
  constexpr double kUsualCode = 50;
  const double variance = (squares + dim * std::pow(kUsualCode * step, 2)) / 12;
  likely_margin = std::min(sure_margin, static_cast<float>(2 * std::sqrt(variance)));
}

int64_t CodeList::block_bytes(int dim, bool biased) {
  return int64_t{groups_for(dim) + 1 + biased} * kGroupBytes;
}

CodeList::CodeList(int dim, bool biased, std::byte* memory, int64_t room)
    : dim_(dim),
      groups_(groups_for(dim)),
      biased_(biased),
      block_bytes_(block_bytes(dim, biased)),
      memory_(memory),
      room_(room) {}

int64_t CodeList::bytes() const {
  return room_ * block_bytes_ + further_.capacity() + items_.capacity() * sizeof(int32_t);
}

std::byte* CodeList::block(int64_t index) const {
  return index < room_ ? memory_ + index * block_bytes_
                       : further_.data() + (index - room_) * block_bytes_;
}

std::byte* CodeList::codes_at(int64_t position) const {
  return block(position / kBlockItems) + position % kBlockItems * kGroupDims;
}

float* CodeList::scale_at(int64_t position) const {
  return reinterpret_cast<float*>(codes_at(position) + groups_ * kGroupBytes);
}

void CodeList::resize(int64_t size) {
  items_.resize(size);
  further_.resize(std::max<int64_t>(block_count() - room_, 0) * block_bytes_);
}

void CodeList::set(const SearchKernels& kernels, int64_t position, int32_t item,
                   const float* vector, const float* center, float bias) {
  thread_local std::vector<int8_t> codes;
  codes.assign(groups_ * kGroupDims, 0);
  items_[position] = item;
  float* const scale = scale_at(position);
  *scale = kernels.encode(vector, center, dim_, codes.data());
  if (biased_) scale[kBlockItems] = bias;
  std::byte* const lane = codes_at(position);
  for (int group = 0; group < groups_; ++group) {
    memcpy(lane + group * kGroupBytes, &codes[group * kGroupDims], kGroupDims);
  }
}

void CodeList::erase(int64_t position) {
  std::byte *const to = codes_at(position), *const from = codes_at(size() - 1);
  // A scale and a bias are as wide as a group's codes, so they move in the same way.
  for (int64_t at = 0; at < block_bytes_; at += kGroupBytes)
    memmove(to + at, from + at, kGroupDims);
  items_[position] = items_.back();
  resize(size() - 1);
}

int64_t CodeList::scan(const SearchKernels& kernels, const CodedQuery& query, float margin,
                       float threshold, int64_t first, int64_t end, Hits& hits) const {
  end = std::min({end, first + kMostBlocks, first < room_ ? room_ : end});
  // The caller looks up the items of the hits next.
  for (int64_t at = first; at < end; ++at) __builtin_prefetch(&items_[at * kBlockItems]);
  hits.count = kernels.scan({block(first), static_cast<int>(end - first), groups_, biased_,
                             query.codes.data(), query.total, query.step, margin, threshold,
                             hits.positions, hits.bounds});
  for (int32_t& lane : std::span(hits.positions, hits.count)) lane += first * kBlockItems;
  while (hits.count > 0 && hits.positions[hits.count - 1] >= size()) --hits.count;
  return end;
}

void CodeList::prefetch() const {
  constexpr int64_t kLeadBytes = 8192;  // The processor follows the rest by itself.
  for (int64_t at = 0; at < std::min(kLeadBytes, room_ * block_bytes_); at += 64) {
    __builtin_prefetch(memory_ + at);
  }
  prefetched_items();
}

std::span<const int32_t> CodeList::prefetched_items() const {
  for (int64_t at = 0; at < std::min<int64_t>(size(), 256); at += 16) {
    __builtin_prefetch(&items_[at]);
  }
  return items_;
}

}  // namespace embserve
