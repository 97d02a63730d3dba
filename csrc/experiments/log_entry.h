// One reply on its way to the prediction log. The request's thread copies values into one block as
// they are. The log's thread later repeats the shared rows, and picks the rows that were returned.
#pragma once

#include "base/block.h"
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

  // `block` may be that of an earlier entry, whose memory is then used again.
  LogEntry(std::shared_ptr<const LogForm> form, const Context& context, Block block = {});
  Block release_block() && { return std::move(block_); }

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
    for (const std::byte* next = block_.data(); next < block_.data() + block_.size();) {
      Cells cells = take(next);
      use(cells);
      if (cells.field != field_of_keys) continue;
      cells.field = LogForm::kItem, cells.starts = cells.sizes = nullptr;
      use(cells);
    }
  }

  bool fills_block() const { return 4 * block_.size() >= block_.capacity(); }
  size_t bytes() const { return block_.capacity(); }
  // Returns about how much memory the entry takes once its shared rows have been repeated.
  double expanded_bytes() const {
    return bytes() + 1.0 * rows * (shared_bytes_ + form->fields.size() * sizeof(int32_t));
  }

  const std::shared_ptr<const LogForm> form;
  const RequestId id;
  const Nanos time;
  // If it is set, this field has one text in each row, and those are the items' keys too.
  int field_of_keys = LogForm::kNone;
  std::shared_ptr<const Labels> labels;  // Those that came with the request, if any did.
  int64_t rows = 0;                      // Those of the reply.
  std::vector<int64_t> order;  // The request's row for each of the reply's, if `top_k` chose them.

 private:
  // Every array in a block starts at a multiple of this.
  static constexpr size_t kAlignment = 8;

  struct Head {
    int32_t field, rows;
    uint32_t value_bytes;
    uint8_t depth;
    bool is_text, follows_request, has_nulls;
  };

  template <class T>
  T* grow(size_t count) {
    return reinterpret_cast<T*>(block_.grow<std::byte>(round_up(count * sizeof(T), kAlignment)));
  }

  template <class T>
  static const T* take_array(const std::byte*& next, size_t count) {
    return reinterpret_cast<const T*>(
        std::exchange(next, next + round_up(count * sizeof(T), kAlignment)));
  }

  static Cells take(const std::byte*& next) {
    const Head head = *take_array<Head>(next, 1);
    Cells cells{head.field, head.follows_request, head.rows, {}, {}, {}, {}, {}};
    if (head.has_nulls) cells.is_null = take_array<bool>(next, head.rows);
    if (head.depth > 1) cells.sizes = take_array<int32_t>(next, head.depth);
    if (head.depth > 0) cells.starts = take_array<int32_t>(next, head.rows + 1);
    const std::byte* const end = next + head.value_bytes;
    const size_t count = cells.starts ? cells.starts[head.rows] : head.rows;
    if (head.is_text) cells.text_starts = take_array<int32_t>(next, count + 1);
    cells.values = std::exchange(next, end);
    return cells;
  }

  void align() { block_.grow<std::byte>(round_up(block_.size(), kAlignment) - block_.size()); }
  void add_texts(const TensorView& values);

  Block block_;
  size_t shared_bytes_ = 0;
};

}  // namespace embserve
