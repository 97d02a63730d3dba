#pragma once

#include <span>

#include "request/input_rows.h"
#include "request/preparation.h"

namespace embserve {

struct Input {
  std::optional<TensorView> values;  // Flat for a bag. Absent only for an optional input.
  std::optional<TensorView> weights;
  int64_t rows = 0;
  size_t first_offset = 0;  // If the input is `ragged`, the index at which its offsets start.
  bool ragged = false;
};

// What a decoder has learned of a request, besides its tensors.
struct Reading {
  int64_t rows = 1;  // The request's row count in case every tensor is a shared row.
  bool raw = true;   // False if the values are already prepared for the model.
  // False for a second look at values whose unknown ids the metrics have already counted.
  bool is_counted = true;
  // For each input that a default or the catalog has filled, where its rows came from.
  std::vector<std::pair<const InputSpec*, std::vector<Origin>>> origins;
};

// Sorts a request's tensors into the model's inputs, checks their shapes, lengths and offsets, and
// prepares raw values. The tensors' memory and the reading must outlive this object.
class Inputs {
 public:
  // Throws a RequestError that names the fault.
  Inputs(const Schema& schema, std::span<const TensorView> tensors, const Reading& reading);

  const Schema& schema() const { return schema_; }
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

  // These return an input that has values, before and after its preparation.
  InputRows sent(int index) const;
  InputRows prepared(int index) const { return rows_of(inputs_[index]); }

  Input labels;
  std::vector<Arrival> arrivals;  // For the trace: each tensor's type as sent and as used.
  KernelCalls kernels;            // For the trace: the kernels that prepared raw values.

 private:
  using Parts = std::array<const TensorView*, kPartCount>;

  InputRows rows_of(const Input& input) const;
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
  const Reading& reading_;
  std::vector<Input> inputs_;
  std::vector<std::pair<int, Input>> unprepared_;  // What `prepare` has replaced, by index.
  std::vector<int64_t> offsets_;
  std::map<int64_t, int64_t> free_sizes_;
  std::vector<Prepared> prepared_;
  int64_t rows_;
};

}  // namespace embserve
