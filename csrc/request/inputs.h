#pragma once

#include <span>

#include "request/preparation.h"

namespace embserve {

struct Input {
  std::optional<TensorView> values;  // Flat for a bag. Absent only if the input is optional.
  std::optional<TensorView> weights;
  int64_t rows = 0;
  size_t first_offset = 0;  // Its place among the offsets, if it is `ragged`.
  bool ragged = false;
};

// A request's tensors, sorted into the model's inputs from whichever form they came in. Their
// structure has been checked, and raw values prepared. It borrows the tensors' memory.
class Inputs {
 public:
  // `raw` is false for tensors that are already as the model reads them. `rows` is the least
  // that the request has, were all its inputs shared. Throws a RequestError that names the fault.
  Inputs(const Schema& schema, std::span<const TensorView> tensors, bool raw, int64_t rows);

  const Input& operator[](int index) const { return inputs_[index]; }
  int64_t rows() const { return rows_; }

  // What this request chose for a free size, by the negative number that stands for it in a shape.
  int64_t free_size(int64_t symbol) const {
    for (const auto& [known, size] : free_sizes_) {
      if (known == symbol) return size;
    }
    return 1;
  }

  // One more than the bag's rows. They need not start at 0.
  std::span<const int64_t> offsets(const Input& bag) const {
    return {offsets_.data() + bag.first_offset, static_cast<size_t>(bag.rows + 1)};
  }

  const std::optional<TensorView>& labels() const { return labels_.values; }
  const std::optional<TensorView>& label_weights() const { return labels_.weights; }

  // Each tensor with the type it came in, and the one it will be used in.
  std::vector<Arrival> arrivals;
  KernelCalls kernels;  // What prepared them.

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
  void settle_rows();

  const Schema& schema_;
  std::vector<Input> inputs_;
  Input labels_;
  std::vector<int64_t> offsets_;
  std::vector<std::pair<int64_t, int64_t>> free_sizes_;
  std::vector<Prepared> prepared_;
  int64_t rows_;
};

}  // namespace embserve
