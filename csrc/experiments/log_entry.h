// One reply on its way to the prediction log. The request's thread copies values into one block as
// they are. The log's thread later repeats the shared rows, and picks the rows that were returned.
#pragma once

#include "experiments/log_form.h"
#include "request/inputs.h"
#include "telemetry/context.h"

namespace embserve {

// One thread uses an entry at a time.
class LogEntry {
 public:
  // The rows that one field has in the block. An array that the field doesn't need is null.
  struct Cells {
    int field;
    bool follows_request;        // If set, these are the request's rows, and not the reply's.
    int64_t rows;                // 1 if all rows share it.
    const bool* is_null;         // A flag for each row.
    const int32_t* sizes;        // For nested lists, the length of the lists at each level.
    const int32_t* starts;       // For lists, where each row's values start, and the last's end.
    const int32_t* text_starts;  // For text, the same for each value's characters.
    const std::byte* values;
  };

  LogEntry(std::shared_ptr<const LogForm> form, const Context& context);

  // Adds a text that every row shares.
  void add(int field, std::string_view text);
  // Adds a field's rows. A row that the request didn't send becomes null.
  void add(int field, const InputRows& rows, bool follows_request);
  // These two add a field of the reply, whose first dimension is the reply's rows.
  void add(int field, DType dtype, const Shape& shape, const void* data);
  void add(int field, std::span<const float> numbers) {
    add(field, DType::kFp32, {std::ssize(numbers)}, numbers.data());
  }
  // `fields` has the field of each input. Those in `taken` have been added by another stage.
  void add_inputs(const Inputs& inputs, std::span<const int> fields, std::span<const int> taken);

  template <class Use>
  void for_each_field(Use&& use) const {
    for (const std::byte* next = block_.data(); next < block_.data() + size_;) use(take(next));
  }

  size_t bytes() const { return capacity_; }
  // Returns about how much memory the entry takes once its shared rows have been repeated.
  double expanded_bytes() const {
    return capacity_ + 1.0 * rows * (shared_bytes_ + form->fields.size() * sizeof(int32_t));
  }

  const std::shared_ptr<const LogForm> form;
  const RequestId id;
  const Nanos time;
  std::shared_ptr<const Labels> labels;  // Those that came with the request, if any did.
  int64_t rows = 0;                      // Those of the reply.
  std::vector<int64_t> order;  // The request's row for each of the reply's, if `top_k` chose them.

 private:
  struct Head {
    int32_t field, rows;
    bool follows_request, has_nulls;
  };

  // Appends room for `count` values, and returns its address, which is valid until the next call.
  template <class T>
  T* grow(size_t count);
  void reserve(size_t capacity);
  void add_texts(const TensorView& values);
  Cells take(const std::byte*& next) const;

  Buffer<std::byte> block_;
  size_t size_ = 0, capacity_ = 0;
  size_t shared_bytes_ = 0;
};

}  // namespace embserve
