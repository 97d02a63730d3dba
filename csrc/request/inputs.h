#pragma once

#include <span>

#include "request/preparation.h"

namespace embserve {

struct Input {
  std::optional<TensorView> values;  // Flat for a bag. Absent only for an optional input.
  std::optional<TensorView> weights;
  int64_t rows = 0;
  size_t first_offset = 0;  // If the input is `ragged`, the index at which its offsets start.
  bool ragged = false;
};

// Sorts a request's tensors into the model's inputs, checks their shapes, lengths and offsets, and
// prepares raw values. The tensors' memory must outlive this object.
class Inputs {
 public:
  // `raw` is false if the values are already prepared. `rows` is the request's row count in case
  // every input is a shared row. Throws a RequestError that names the fault.
  Inputs(const Schema& schema, std::span<const TensorView> tensors, bool raw, int64_t rows);

  const Input& operator[](int index) const { return inputs_[index]; }
  int64_t rows() const { return rows_; }

  // Returns the size that this request chose for `symbol`, a negative number in a spec's shape.
  int64_t free_size(int64_t symbol) const {
    return free_sizes_.contains(symbol) ? free_sizes_.at(symbol) : 1;
  }

  // Returns the `rows + 1` offsets of a ragged input. The first offset need not be 0.
  std::span<const int64_t> offsets(const Input& bag) const {
    return {offsets_.data() + bag.first_offset, static_cast<size_t>(bag.rows + 1)};
  }

  Input labels;
  std::vector<Arrival> arrivals;  // For the trace: each tensor's type as sent and as used.
  KernelCalls kernels;            // For the trace: the kernels that prepared raw values.

 private:
  using Parts = std::array<const TensorView*, kPartCount>;

  std::vector<Parts> sort_by_name(std::span<const TensorView> tensors);
  void take_own(int index, const Parts& parts);
  void take_keyed(const Parts& parts, const std::vector<Parts>& own);
  int64_t append_offsets(const Parts& parts, int64_t most_bags);
  void prepare(int index);
  void append_even_offsets(Input& input);
  void settle_ragged(int index);
  void check_shape(int index);
  void check_ids_per_row(int index) const;
  void settle_rows();
  void check_as_long(int index, int other) const;
  void make_views();

  const Schema& schema_;
  std::vector<Input> inputs_;
  std::vector<int64_t> offsets_;
  std::map<int64_t, int64_t> free_sizes_;
  std::vector<Prepared> prepared_;
  int64_t rows_;
};

}  // namespace embserve
