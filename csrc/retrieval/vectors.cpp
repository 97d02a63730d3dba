#include "retrieval/vectors.h"

#include <cmath>

#include "base/buffer.h"
#include "retrieval/kernel.h"

namespace embserve {
namespace {

// This many rows of a table stay in the cache while every query reads them.
constexpr int kRowsMultipliedAtOnce = 64;

EMBSERVE_INLINE void prefetch_bytes(const void* start, int64_t bytes) {
  const auto* first = static_cast<const char*>(start);
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(first + at);
  __builtin_prefetch(first + bytes - 1);
}

}  // namespace

bool can_be_searched(std::span<const float> vector) {
  int bad = 0;
  for (const float element : vector) bad |= !(std::abs(element) <= kLargestElement);
  return !bad;
}

const float* TableRows::read(int64_t row, float* scratch) const {
  const int64_t row_bytes = row_bytes_of(type, dim);
  const std::byte* const bytes = data + row * row_bytes;
  if (type == RowType::kFp32) return reinterpret_cast<const float*>(bytes);
  if (!is_quantized(type)) {
    for (int i = 0; i < dim; ++i) {
      const auto half = read_unaligned<uint16_t>(bytes + 2 * i);
      scratch[i] = type == RowType::kFp16 ? fp16_to_float(half) : bf16_to_float(half);
    }
    return scratch;
  }
  const auto [scale, bias] = read_unaligned<Affine>(bytes + row_bytes - sizeof(Affine));
  for (int i = 0, bits = bits_of(type); i < dim; ++i) {
    const int code = static_cast<int>(bytes[i * bits / 8]) >> i * bits % 8 & ((1 << bits) - 1);
    scratch[i] = static_cast<float>(code) * scale + bias;
  }
  return scratch;
}

void TableRows::multiply(const float* queries, int64_t query_count, int64_t query_stride,
                         float* out, int64_t out_stride) const {
  thread_local Buffer<float> memory;
  float* const scratch = memory.reserve(int64_t{kRowsMultipliedAtOnce} * dim);
  for (int64_t first = 0; first < count; first += kRowsMultipliedAtOnce) {
    const float* rows[kRowsMultipliedAtOnce];
    const int own = static_cast<int>(std::min<int64_t>(kRowsMultipliedAtOnce, count - first));
    for (int i = 0; i < own; ++i) rows[i] = read(first + i, scratch + i * dim);
    for (int64_t query = 0; query < query_count; ++query) {
      search_kernels().dots(queries + query * query_stride, rows, own, dim,
                            out + query * out_stride + first);
    }
  }
}

void TableVectors::use(TableRows table, std::vector<float> biases) {
  if (table.dim != dim) throw std::invalid_argument("the table has another width");
  table_ = table;
  biases_ = std::move(biases);
}

void TableVectors::assign(int32_t item, int64_t row) {
  while (rows_.size() <= item) rows_.push_back(kAbsent);
  rows_.set(item, row);
}

Bitmap TableVectors::rows_of(const Bitmap& items) const {
  Bitmap rows(table_.count);
  for (const int32_t item : items.items()) {
    if (has(item)) rows.set(rows_[item]);
  }
  return rows;
}

std::vector<int32_t> TableVectors::items_at(std::span<const int64_t> rows) const {
  Bitmap wanted;
  for (const int64_t row : rows) wanted.set(row);
  std::vector<int32_t> items;
  rows_.visit([&](const auto* all) {
    for (int32_t item = 0; item < rows_.size(); ++item) {
      if (wanted[all[item]]) items.push_back(item);
    }
  });
  return items;
}

double TableVectors::log_sum_exp(const float* query) const {
  std::vector<float> scores(table_.count);
  table_.multiply(query, 1, 0, scores.data(), 0);
  for (int64_t row = 0; float& score : scores) score += bias_of_row(row++);
  const float highest = std::ranges::max(scores);
  double total = 0;
  for (const float score : scores) total += std::exp(score - highest);
  return highest + std::log(total);
}

bool TableVectors::has(int32_t item) const {
  const int64_t row = row_of(item);
  return 0 <= row && row < table_.count && std::abs(bias_of_row(row)) <= kLargestElement;
}

const float* TableVectors::read(int32_t item, float* scratch) const {
  return table_.read(rows_[item], scratch);
}

void TableVectors::prefetch(std::span<const int32_t> items) const {
  const int64_t bytes = row_bytes_of(table_.type, dim);
  for (const int32_t item : items) prefetch_bytes(table_.data + rows_[item] * bytes, bytes);
}

bool ColumnVectors::has(int32_t item) const {
  thread_local Buffer<float> scratch;
  return column_.cell(item).count == dim &&
         can_be_searched({read(item, scratch.reserve(dim)), static_cast<size_t>(dim)});
}

const float* ColumnVectors::read(int32_t item, float* scratch) const {
  column_.codes().visit([&](const auto* all) {
    const auto* const codes = all + column_.cell(item).first;
    if (column_.form.kind == ValueKind::kFloat32) {
      if constexpr (sizeof *codes == 4)
        return column_kernels().floats_of_codes(codes, dim, scratch);
      std::transform(codes, codes + dim, scratch, float_of_code<float>);
    } else if (column_.form.kind == ValueKind::kFloat64) {
      std::transform(codes, codes + dim, scratch, float_of_code<double>);
    } else {
      std::copy_n(codes, dim, scratch);
    }
  });
  return scratch;
}

void ColumnVectors::prefetch(std::span<const int32_t> items) const {
  const PackedInts& codes = column_.codes();
  for (const int32_t item : items) {
    prefetch_bytes(codes.address(column_.cell(item).first), int64_t{dim} * codes.width());
  }
}

void StoredVectors::set(int32_t item, const float* vector) {
  memory_.reserve((item + size_t{1}) * dim * sizeof(float));
  std::copy_n(vector, dim, address_of(item));
  is_set_.set(item, can_be_searched({vector, static_cast<size_t>(dim)}));
}

bool StoredVectors::holds(int32_t item, const float* vector) const {
  if (!has(item)) return !can_be_searched({vector, static_cast<size_t>(dim)});
  return std::equal(vector, vector + dim, address_of(item));
}

void StoredVectors::prefetch(std::span<const int32_t> items) const {
  for (const int32_t item : items) prefetch_bytes(address_of(item), dim * sizeof(float));
}

}  // namespace embserve
