// The CPU lookup kernel. This file is compiled once for each instruction set.
#include "tables/cpu/kernel.h"

#include "tables/cpu/sums-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

constexpr int kLineBytes = 64;
constexpr int kIdsAhead = 10;
// A row's first cache line is prefetched this many ids earlier still, to hide the page-table walk.
constexpr int kFirstLineIdsEarlier = 12;
// Beyond this many bytes of a row, the hardware prefetcher takes over.
constexpr int kMostBytesPrefetched = 1024;

EMBSERVE_INLINE void prefetch(uintptr_t address, int bytes) {
  for (int offset = 0; offset < bytes; offset += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset));
  }
  // A row may straddle one more cache line. Rows that are a whole number of lines don't, because
  // embserve aligns the tables that it allocates.
  if (bytes % kLineBytes) __builtin_prefetch(reinterpret_cast<const void*>(address + bytes - 1));
}

// Prefetches table rows before they are summed, continuing across bags and tables. It prefetches
// one row for each row summed, because bursts stall the sums. A bad id is harmless here, because a
// prefetch never faults.
template <class Id>
class RowPrefetcher {
 public:
  RowPrefetcher(const LookupCall& call, BagPosition begin) {
    aim(call, begin.feature, begin.bag);
    for (int i = 0; i < kIdsAhead; ++i) step(call);
  }

  // `kLikelyBytes` is the caller's row size if known at compile time, which lets the loop unroll.
  template <int kLikelyBytes = 0>
  EMBSERVE_INLINE void step(const LookupCall& call) {
    while (next_ == end_) [[unlikely]] {
      if (feature_ + 1 == call.feature_count) return;
      aim(call, feature_ + 1, 0);
    }
    const auto id = static_cast<uintptr_t>(*next_++);
    if (end_ - next_ > kFirstLineIdsEarlier) {
      const uintptr_t row =
          rows_ + static_cast<uintptr_t>(next_[kFirstLineIdsEarlier]) * row_bytes_;
      __builtin_prefetch(reinterpret_cast<const void*>(row), /*rw=*/0, /*locality=*/2);
    }
    if (kLikelyBytes && row_bytes_ == kLikelyBytes) [[likely]] {
      prefetch(rows_ + id * kLikelyBytes, kLikelyBytes);
    } else {
      prefetch(rows_ + id * row_bytes_, least(row_bytes_, kMostBytesPrefetched));
    }
  }

 private:
  EMBSERVE_INLINE void aim(const LookupCall& call, int feature, int64_t bag) {
    const Slot slot = call.slot(feature);
    const int64_t begin = call.offsets[slot.first_bag + bag];
    const int64_t end = call.offsets[slot.first_bag + slot.bag_count];
    feature_ = feature;
    rows_ = reinterpret_cast<uintptr_t>(call.features[feature].rows);
    row_bytes_ = call.features[feature].row_bytes;
    next_ = end_ = nullptr;
    if (rows_ && call.holds_ids(begin, end)) {
      next_ = static_cast<const Id*>(call.ids.data) + begin;
      end_ = next_ + (end - begin);
    }
  }

  const Id* next_;
  const Id* end_;
  uintptr_t rows_;
  int row_bytes_;
  int feature_;
};

// Some consecutive bags of one feature.
struct Span {
  Feature feature;
  Slot slot;
  int64_t begin;
  int64_t end;
};

template <class Sum, class Id>
LookupStatus pool_span(const LookupCall& call, const Span& span, RowPrefetcher<Id>& stream) {
  const auto [feature, slot, first_bag, end_bag] = span;
  const Id* ids = static_cast<const Id*>(call.ids.data);
  const float* weights = call.weights;
  RowPrefetcher<Id> prefetcher = stream;  // A local copy can live in registers.

  const int row_bytes = Sum::kRowBytes ? Sum::kRowBytes : feature.row_bytes;
  const bool unpooled = feature.pooling == Pooling::kNone;
  float* const first_row = call.first_row(slot, 0);

  int64_t i = call.offsets[slot.first_bag + first_bag];
  for (int64_t bag = first_bag; bag < end_bag; ++bag) {
    const int64_t end = call.offsets[slot.first_bag + bag + 1];
    if (!call.holds_ids(i, end)) [[unlikely]] {
      return LookupStatus::kBadOffsets;
    }
    if (unpooled && i == end) continue;
    const int64_t divisor = feature.pooling == Pooling::kMean ? end - i : 1;
    float* out = call.destination(first_row, bag, i, feature.dim);
    // This loop runs once for a pooled bag, and once for each id of an unpooled bag.
    do {
      Sum sum(out, feature.dim);
      for (const int64_t stop = unpooled ? i + 1 : end; i < stop; ++i) {
        prefetcher.template step<Sum::kRowBytes>(call);
        const int64_t id = ids[i];
        if (static_cast<uint64_t>(id) >= static_cast<uint64_t>(feature.row_count)) [[unlikely]] {
          return LookupStatus::kBadId;
        }
        sum.add(feature.rows + id * row_bytes, row_bytes, weights ? weights[i] : 1);
      }
      divisor > 1 ? sum.finish(1 / static_cast<float>(divisor)) : sum.finish(1);
      out += feature.dim;
    } while (i < end);
  }
  stream = prefetcher;
  return LookupStatus::kOk;
}

template <class Id>
using SpanKernel = LookupStatus (*)(const LookupCall&, const Span&, RowPrefetcher<Id>&);

template <RowType kType, class Id>
SpanKernel<Id> kernel_for_width(int dim) {
  switch (dim) {
    case kLanes:
      return pool_span<RegisterSum<kType, 1>, Id>;
    case 2 * kLanes:
      return pool_span<RegisterSum<kType, 2>, Id>;
    case 4 * kLanes:
      return pool_span<RegisterSum<kType, 4>, Id>;
    case 8 * kLanes:
      return pool_span<RegisterSum<kType, 8>, Id>;
    case 16 * kLanes:
      return pool_span<RegisterSum<kType, 16>, Id>;
    default:
      return pool_span<InPlaceSum<kType>, Id>;
  }
}

template <class Id>
SpanKernel<Id> kernel_for(const Feature& feature) {
  switch (feature.type) {
    case RowType::kFp32:
      return kernel_for_width<RowType::kFp32, Id>(feature.dim);
    case RowType::kFp16:
      return kernel_for_width<RowType::kFp16, Id>(feature.dim);
    case RowType::kBf16:
      return kernel_for_width<RowType::kBf16, Id>(feature.dim);
    case RowType::kInt8:
      return kernel_for_width<RowType::kInt8, Id>(feature.dim);
    case RowType::kInt4:
      return kernel_for_width<RowType::kInt4, Id>(feature.dim);
    default:
      return kernel_for_width<RowType::kInt2, Id>(feature.dim);
  }
}

template <class Id>
LookupStatus pool_range(const LookupCall& call, BagPosition begin, BagPosition end) {
  RowPrefetcher<Id> prefetcher(call, begin);
  for (int index = begin.feature; index <= end.feature; ++index) {
    const Feature& feature = call.features[index];
    if (!feature.rows) continue;
    const Slot slot = call.slot(index);
    const Span span{feature, slot, index == begin.feature ? begin.bag : 0,
                    index == end.feature ? end.bag : slot.bag_count};
    const LookupStatus status = kernel_for<Id>(feature)(call, span, prefetcher);
    if (status != LookupStatus::kOk) return status;
  }
  return LookupStatus::kOk;
}

}  // namespace

LookupStatus pool_bags(const LookupCall& call, BagPosition begin, BagPosition end) {
  return call.ids.wide ? pool_range<int64_t>(call, begin, end)
                       : pool_range<int32_t>(call, begin, end);
}

}  // namespace embserve::EMBSERVE_ISA
