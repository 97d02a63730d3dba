#include "tables/quantize.h"

#include <algorithm>
#include <cfloat>
#include <vector>

#include "base/thread_pool.h"

namespace embserve {
namespace {

constexpr int64_t kElementsPerTask = 1 << 18;

// Maps a float's bits to an integer that sorts the same way, because integer min and max vectorize.
int32_t order_key(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

template <int kBits>
bool quantize_row(const float* values, int64_t dim, uint8_t* codes, uint8_t* row, int64_t bytes) {
  int32_t lowest = INT32_MAX;
  int32_t highest = INT32_MIN;
  for (int64_t i = 0; i < dim; ++i) {
    const int32_t key = order_key(read_unaligned<int32_t>(values + i));
    lowest = std::min(lowest, key);
    highest = std::max(highest, key);
  }
  const float bias = float_from_bits(order_key(lowest));
  const float range = float_from_bits(order_key(highest)) - bias;
  if (!(range <= FLT_MAX)) return false;

  constexpr float kTopCode = (1 << kBits) - 1;
  // A subnormal scale may have no finite inverse, so use 0. Such a row is constant to within 3e-36.
  const float scale = range / kTopCode >= FLT_MIN ? range / kTopCode : 0;
  const float inverse = scale > 0 ? 1 / scale : 0;
  for (int64_t i = 0; i < dim; ++i) {
    codes[i] = static_cast<uint8_t>(static_cast<int32_t>((values[i] - bias) * inverse + 0.5f));
  }

  constexpr int kPerByte = 8 / kBits;
  const int64_t code_bytes = bytes - sizeof(Affine);
  for (int64_t i = 0; i < code_bytes; ++i) {
    uint8_t packed = 0;
    for (int j = 0; j < kPerByte; ++j) packed |= codes[i * kPerByte + j] << j * kBits;
    row[i] = packed;
  }
  const Affine affine{scale, bias};
  memcpy(row + code_bytes, &affine, sizeof affine);
  return true;
}

}  // namespace

int64_t quantize_rows(const float* values, int64_t count, int64_t dim, RowType type, uint8_t* rows,
                      int threads) {
  const auto quantize = type == RowType::kInt8   ? quantize_row<8>
                        : type == RowType::kInt4 ? quantize_row<4>
                                                 : quantize_row<2>;
  const int64_t bytes = row_bytes_of(type, dim);
  const int64_t per_task = ceil_div(kElementsPerTask, dim);
  std::vector<int64_t> refused(ceil_div(count, per_task), -1);
  parallel_for(static_cast<int>(refused.size()), threads, [&](int task) {
    std::vector<uint8_t> codes(round_up<int64_t>(dim, 32));  // The extra zeros pad each row.
    for (int64_t i = task * per_task; i < std::min(count, (task + 1) * per_task); ++i) {
      if (!quantize(values + i * dim, dim, codes.data(), rows + i * bytes, bytes)) {
        refused[task] = i;
        return;
      }
    }
  });
  const auto first = std::ranges::find_if(refused, [](int64_t row) { return row >= 0; });
  return first == refused.end() ? -1 : *first;
}

}  // namespace embserve
