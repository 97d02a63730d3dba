// The places where items' vectors lie in full precision. An index reads them there, and keeps no
// copy.
#pragma once

#include <memory>
#include <span>

#include "catalog/catalog.h"
#include "tables/row_format.h"

namespace embserve {

// No element of a vector or a query may be larger than this, so that no product can overflow.
constexpr float kLargestElement = 1e16f;
bool can_be_searched(std::span<const float> vector);

// Any number of threads may read vectors, but none while their memory is being changed.
class ItemVectors : public std::enable_shared_from_this<ItemVectors> {
 public:
  ItemVectors(int dim, bool biased) : dim(dim), biased(biased) {}
  virtual ~ItemVectors() = default;

  // The other methods take only an item for which this is true.
  virtual bool has(int32_t item) const = 0;
  // Returns the vector where it lies, or else decodes it into `scratch`, which holds `dim` floats.
  virtual const float* read(int32_t item, float* scratch) const = 0;
  virtual void prefetch(std::span<const int32_t> items) const = 0;
  virtual float bias(int32_t) const { return 0; }

  const int dim;
  const bool biased;
};

// Borrows consecutive rows of an embedding table.
struct TableRows {
  const float* read(int64_t row, float* scratch) const;
  // Writes the inner product of every row with each query. The strides count floats.
  void multiply(const float* queries, int64_t query_count, int64_t query_stride, float* out,
                int64_t out_stride) const;

  const std::byte* data;
  int64_t count;
  int dim;
  RowType type;
};

// Each item is one row of a table.
class TableVectors final : public ItemVectors {
 public:
  TableVectors(int dim, bool biased) : ItemVectors(dim, biased) {}

  // The table must stay in place until the next call. Rows past the end of `biases` have none.
  void use(TableRows table, std::vector<float> biases);
  // An item whose row is kAbsent has no vector.
  void assign(int32_t item, int64_t row);
  Bitmap rows_of(const Bitmap& items) const;
  std::vector<int32_t> items_at(std::span<const int64_t> rows) const;
  // Returns the logarithm of the sum of exp(score), over every row of the table.
  double log_sum_exp(const float* query) const;
  int64_t row_of(int32_t item) const { return item < rows_.size() ? rows_[item] : kAbsent; }

  bool has(int32_t item) const override;
  const float* read(int32_t item, float* scratch) const override;
  void prefetch(std::span<const int32_t> items) const override;
  float bias(int32_t item) const override { return bias_of_row(rows_[item]); }

 private:
  float bias_of_row(int64_t row) const { return row < std::ssize(biases_) ? biases_[row] : 0; }

  TableRows table_{};
  PackedInts rows_;
  std::vector<float> biases_;
};

// Each item's vector is its list of numbers in one column of a catalog.
class ColumnVectors final : public ItemVectors {
 public:
  ColumnVectors(std::shared_ptr<const Catalog> catalog, const CatalogColumn& column, int dim)
      : ItemVectors(dim, false), catalog_(std::move(catalog)), column_(column) {}

  bool has(int32_t item) const override;
  const float* read(int32_t item, float* scratch) const override;
  void prefetch(std::span<const int32_t> items) const override;

 private:
  const std::shared_ptr<const Catalog> catalog_;
  const CatalogColumn& column_;
};

// Holds the vectors that an item tower has computed.
class StoredVectors final : public ItemVectors {
 public:
  explicit StoredVectors(int dim) : ItemVectors(dim, false) {}

  void set(int32_t item, const float* vector);
  // Whether `set` would change nothing.
  bool holds(int32_t item, const float* vector) const;

  bool has(int32_t item) const override { return is_set_[item]; }
  const float* read(int32_t item, float*) const override { return address_of(item); }
  void prefetch(std::span<const int32_t> items) const override;

 private:
  float* address_of(int64_t item) const { return memory_.data<float>() + item * dim; }

  Pages memory_;
  Bitmap is_set_;
};

}  // namespace embserve
