// The scan for processors with AVX-512 VNNI. Only this file is compiled with that extension.
#include <immintrin.h>

#include "base/bits.h"
#include "retrieval/kernel.h"

namespace embserve::avx512 {

int scan_with_vnni(const ScanCall& given) {
  const ScanCall call = given;  // The compiler can't tell that the results don't overwrite `given`.
  // `vpdpbusd` takes unsigned codes. Flipping the top bit adds 128, which `excess` takes back out.
  const __m512i flip = _mm512_set1_epi8(-128), excess = _mm512_set1_epi32(-128 * call.query_total);
  __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  int found = 0;
  const std::byte* next = call.blocks;
  for (int index = 0; index < call.block_count; ++index) {
    __m512i sums[2] = {excess, _mm512_setzero_si512()};
    for (int group = 0; group < call.groups; group += 2) {
      for (int i = 0; i < 2; ++i, next += kGroupBytes) {
        __builtin_prefetch(next + kScanLeadBytes);
        const int query = read_unaligned<int>(call.query + (group + i) * kGroupDims);
        const __m512i codes = _mm512_xor_si512(_mm512_loadu_si512(next), flip);
        sums[i] = _mm512_dpbusd_epi32(sums[i], codes, _mm512_set1_epi32(query));
      }
    }
    const __m512 in_steps = _mm512_fmadd_ps(_mm512_cvtepi32_ps(_mm512_add_epi32(sums[0], sums[1])),
                                            _mm512_set1_ps(call.step), _mm512_set1_ps(call.margin));
    const __m512 bias = call.biased ? _mm512_loadu_ps(next + kGroupBytes) : _mm512_setzero_ps();
    const __m512 bounds = _mm512_fmadd_ps(in_steps, _mm512_loadu_ps(next), bias);
    next += (1 + call.biased) * kGroupBytes;

    const __mmask16 passing =
        _mm512_cmp_ps_mask(bounds, _mm512_set1_ps(call.threshold), _CMP_GE_OQ);
    // Storing for every block is faster than a branch that is often mispredicted.
    _mm512_storeu_ps(call.bounds + found, _mm512_maskz_compress_ps(passing, bounds));
    _mm512_storeu_si512(call.lanes + found, _mm512_maskz_compress_epi32(passing, lanes));
    found += __builtin_popcount(passing);
    lanes = _mm512_add_epi32(lanes, _mm512_set1_epi32(kBlockItems));
  }
  return found;
}

}  // namespace embserve::avx512
