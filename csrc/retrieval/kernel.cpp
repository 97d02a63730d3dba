#include "retrieval/kernel.h"

#include "base/simd/vec.h"

namespace embserve::EMBSERVE_ISA {
namespace {

typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));

#if defined(EMBSERVE_ISA_AVX2) || defined(EMBSERVE_ISA_AVX512)

// `vpmaddubsw` multiplies unsigned by signed bytes, and saturates the sum of two products. The
// query therefore gives its signs to the codes, which keeps that sum within 2 * 127 * 127.
EMBSERVE_INLINE void sum_block(const std::byte* block, const ScanCall& call, int32_t* sums) {
  __m256i halves[2] = {};
  for (int group = 0; group < call.groups; ++group, block += kGroupBytes) {
    __builtin_prefetch(block + kScanLeadBytes);
    const __m256i query = _mm256_set1_epi32(read_unaligned<int>(call.query + group * kGroupDims));
    const __m256i magnitudes = _mm256_abs_epi8(query);
    for (int half = 0; half < 2; ++half) {
      const __m256i codes = _mm256_sign_epi8(read_unaligned<__m256i>(block + 32 * half), query);
      const __m256i pairs = _mm256_maddubs_epi16(magnitudes, codes);
      halves[half] = _mm256_add_epi32(halves[half], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    }
  }
  memcpy(sums, halves, sizeof halves);
}

EMBSERVE_INLINE unsigned lanes_at_least(const float* bounds, float threshold) {
  const auto half = [&](const float* first) {
    const __m256 passes =
        _mm256_cmp_ps(_mm256_loadu_ps(first), _mm256_set1_ps(threshold), _CMP_GE_OQ);
    return static_cast<unsigned>(_mm256_movemask_ps(passes));
  };
  return half(bounds) | half(bounds + 8) << 8;
}

#else

#if defined(EMBSERVE_ISA_NEON)
EMBSERVE_INLINE void sum_block(const std::byte* block, const ScanCall& call, int32_t* sums) {
  int32x4_t pairs[8] = {};  // Each holds two partial sums of two items.
  for (int group = 0; group < call.groups; ++group, block += kGroupBytes) {
    const int8x8_t query =
        vreinterpret_s8_s32(vdup_n_s32(read_unaligned<int>(call.query + group * kGroupDims)));
    EMBSERVE_UNROLL
    for (int i = 0; i < 8; ++i) {
      pairs[i] = vpadalq_s16(pairs[i], vmull_s8(read_unaligned<int8x8_t>(block + 8 * i), query));
    }
  }
  for (int i = 0; i < 4; ++i) vst1q_s32(sums + 4 * i, vpaddq_s32(pairs[2 * i], pairs[2 * i + 1]));
}
#else
EMBSERVE_INLINE void sum_block(const std::byte* block, const ScanCall& call, int32_t* sums) {
  const auto* codes = reinterpret_cast<const int8_t*>(block);
  for (int lane = 0; lane < kBlockItems; ++lane) sums[lane] = 0;
  for (int group = 0; group < call.groups; ++group) {
    const int8_t* const query = call.query + group * kGroupDims;
    for (int i = 0; i < kGroupBytes; ++i) sums[i / kGroupDims] += *codes++ * query[i % kGroupDims];
  }
}
#endif

EMBSERVE_INLINE unsigned lanes_at_least(const float* bounds, float threshold) {
  unsigned passing = 0;
  for (int lane = 0; lane < kBlockItems; ++lane) {
    passing |= unsigned{bounds[lane] >= threshold} << lane;
  }
  return passing;
}

#endif

int scan(const ScanCall& given) {
  const ScanCall call = given;  // The compiler can't tell that the results don't overwrite `given`.
  int found = 0;
  const std::byte* block = call.blocks;
  for (int index = 0; index < call.block_count; ++index) {
    int32_t sums[kBlockItems];
    sum_block(block, call, sums);
    const auto* const scales = reinterpret_cast<const float*>(block + call.groups * kGroupBytes);
    float bounds[kBlockItems];
    for (int at = 0; at < kBlockItems; at += kLanes) {
      const Vec sum = __builtin_convertvector(read_unaligned<Ints>(sums + at), Vec);
      const Vec bias = call.biased ? load(scales + kBlockItems + at) : splat(0);
      const Vec in_steps = fma(sum, splat(call.step), splat(call.margin));
      store(bounds + at, fma(in_steps, load(scales + at), bias));
    }
    for (unsigned left = lanes_at_least(bounds, call.threshold); left; left &= left - 1) {
      const int lane = __builtin_ctz(left);
      call.lanes[found] = index * kBlockItems + lane;
      call.bounds[found++] = bounds[lane];
    }
    block += (call.groups + 1 + call.biased) * kGroupBytes;
  }
  return found;
}

void dots(const float* query, const float* const* rows, int count, int dim, float* out) {
  for (int first = 0; first < count; first += 4) {
    const float* own[4];
    for (int i = 0; i < 4; ++i) own[i] = rows[least(first + i, count - 1)];
    Vec sums[4] = {};
    const auto add = [&](auto fetch) {
      const Vec factor = fetch(query);
      EMBSERVE_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] = fma(factor, fetch(own[i]), sums[i]);
    };
    int at = 0;
    for (; at + kLanes <= dim; at += kLanes) add([&](const float* row) { return load(row + at); });
    if (at < dim) add([&](const float* row) { return load_some(row + at, dim - at); });
    if (first + 4 <= count) {
      sum4(sums[0], sums[1], sums[2], sums[3], out + first);
      continue;
    }
    float totals[4];
    sum4(sums[0], sums[1], sums[2], sums[3], totals);
    for (int i = 0; first + i < count; ++i) out[first + i] = totals[i];
  }
}

float encode(const float* __restrict vector, const float* __restrict center, int dim,
             int8_t* __restrict codes) {
  // Magnitudes order as their bits do, and the compiler can vectorize a maximum of integers.
  int32_t bits = 0;
  for (int i = 0; i < dim; ++i) {
    const float residual = vector[i] - center[i];
    bits = greatest(bits, read_unaligned<int32_t>(&residual) & 0x7fffffff);
  }
  constexpr float kLeastScale = 0x1p-100f;  // Its inverse must be finite.
  const float scale = greatest(float_from_bits(bits) / 127, kLeastScale), inverse = 1 / scale;
  for (int i = 0; i < dim; ++i) {
    const float steps = (vector[i] - center[i]) * inverse;
    codes[i] = static_cast<int8_t>(static_cast<int32_t>(steps + __builtin_copysignf(0.5f, steps)));
  }
  return scale;
}

EMBSERVE_INLINE int32_t count_at_least(const float* values, int64_t size, float floor) {
  Ints counts[2] = {};  // A comparison that holds gives -1.
  int64_t at = 0;
  for (; at + 2 * kLanes <= size; at += 2 * kLanes) {
    for (int i = 0; i < 2; ++i) counts[i] -= load(values + at + i * kLanes) >= splat(floor);
  }
  int32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += counts[0][lane] + counts[1][lane];
  for (; at < size; ++at) total += values[at] >= floor;
  return total;
}

// Bisects the floats' bit patterns. Counting takes a whole vector at a time and has no branches, so
// even 32 passes are faster than one quickselect.
float floor_of_best(const float* values, int64_t size, int64_t count) {
  const auto as_float = [](int64_t code) {
    return code < 0 ? -float_from_bits(-code) : float_from_bits(code);
  };
  constexpr int64_t kInfinity = 0x7f800000;
  int64_t low = -kInfinity, high = kInfinity;
  while (high - low > 1 && size > count) {
    const int64_t middle = (low + high) / 2;
    const float floor = as_float(middle);
    const int64_t reaching = count_at_least(values, size, floor);
    (reaching >= count ? low : high) = middle;
    if (reaching >= count && reaching <= count + count / 16) break;
  }
  return as_float(low);
}

// A key's place is the number of lower keys. Comparing all pairs has no branch to mispredict.
void sort_few(int64_t* keys, int64_t count) {
  typedef int64_t Keys __attribute__((vector_size(sizeof(Vec))));
  constexpr int kKeys = sizeof(Keys) / sizeof(int64_t);
  int64_t given[kMostSortedByRank] = {};
  memcpy(given, keys, count * sizeof(int64_t));
  for (int64_t first = 0; first < count; first += kKeys) {
    const Keys own = read_unaligned<Keys>(given + first);
    Keys places = {};
    for (int64_t other = 0; other < count; ++other) places -= given[other] < own;
    for (int i = 0; i < kKeys && first + i < count; ++i) keys[places[i]] = own[i];
  }
}

}  // namespace

const SearchKernels kSearchKernels{scan, dots, encode, floor_of_best, sort_few};

}  // namespace embserve::EMBSERVE_ISA
