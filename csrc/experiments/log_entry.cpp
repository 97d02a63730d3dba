#include "experiments/log_entry.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"

namespace embserve {
namespace {

// Every array in a block starts at a multiple of this.
constexpr size_t kBlockAlignment = 8;
constexpr size_t kUsualFieldBytes = 80;

template <class T>
const T* take_array(const std::byte*& next, size_t count) {
  const size_t bytes = round_up(count * sizeof(T), kBlockAlignment);
  return reinterpret_cast<const T*>(std::exchange(next, next + bytes));
}

// Writes the lengths of `depth` levels of lists that hold a row. The first level takes up whatever
// dimensions the row has beyond those.
void write_sizes(const Shape& row, int depth, int32_t* sizes) {
  std::fill_n(sizes, depth, 1);
  for (int axis = 0; axis < row.rank(); ++axis) {
    sizes[std::max(0, depth - row.rank() + axis)] *= row[axis];
  }
}

}  // namespace

LogEntry::LogEntry(std::shared_ptr<const LogForm> own_form, const Context& context)
    : form(std::move(own_form)), id(context.id), time(context.started) {
  reserve(form->fields.size() * kUsualFieldBytes);
  const std::array<char, 32> digits = id.hex();
  const int64_t microseconds = time / 1000;
  add(LogForm::kId, std::string_view(digits.data(), digits.size()));
  add(LogForm::kTime, DType::kInt64, {1}, &microseconds);
  add(LogForm::kModel, form->model);
  add(LogForm::kVersion, form->version);
}

void LogEntry::reserve(size_t capacity) {
  Buffer<std::byte> larger(capacity_ = round_up(capacity, kBlockAlignment));
  std::copy_n(block_.data(), size_, larger.data());
  block_ = std::move(larger);
}

template <class T>
T* LogEntry::grow(size_t count) {
  const size_t end = size_ + round_up(count * sizeof(T), kBlockAlignment);
  if (end > capacity_) reserve(std::max(end, 2 * capacity_));
  return reinterpret_cast<T*>(block_.data() + std::exchange(size_, end));
}

void LogEntry::add(int field, std::string_view text) { add(field, DType::kBytes, {1}, &text); }

void LogEntry::add(int field, DType dtype, const Shape& shape, const void* data) {
  add(field, {{"", dtype, dtype, shape, static_cast<const std::byte*>(data)}, shape[0]}, false);
}

void LogEntry::add(int field, const InputRows& given, bool follows_request) {
  const auto is_sent = [](Origin origin) { return origin == Origin::kRequest; };
  const int64_t nulls = std::ssize(given.origins) - std::ranges::count_if(given.origins, is_sent);
  if (nulls == given.count) return;
  const auto& [name, dtype, depth, is_time] = form->fields[field];
  *grow<Head>(1) = {field, static_cast<int32_t>(given.count), follows_request, nulls > 0};
  if (nulls) {
    bool* const is_null = grow<bool>(given.count);
    for (int64_t row = 0; row < given.count; ++row) is_null[row] = !is_sent(given.origin(row));
  }
  if (depth > 1) write_sizes(given.values.shape.without_rows(), depth, grow<int32_t>(depth));
  if (depth > 0) {
    int32_t* const starts = grow<int32_t>(given.count + 1);
    for (int64_t row = 0; row <= given.count; ++row) starts[row] = given.start(row);
  }
  const int64_t count = given.values.count();
  const size_t before_values = size_;
  if (dtype == DType::kBytes) {
    add_texts(given.values);
  } else if (dtype == given.values.dtype && dtype != DType::kBool) {
    const size_t bytes = count * size_of(dtype);
    std::copy_n(given.values.data, bytes, grow<std::byte>(bytes));
  } else if (dtype == DType::kFp64) {
    widen(given.values, grow<double>(count));
  } else {
    convert(given.values, dtype, grow<std::byte>(count * size_of(dtype)));
  }
  if (given.count == 1) shared_bytes_ += size_ - before_values;
}

void LogEntry::add_texts(const TensorView& values) {
  const size_t starts = size_;
  grow<int32_t>(values.count() + 1)[0] = 0;
  const size_t first = size_;
  size_t done = 0;
  const auto append = [&](std::string_view text) {
    if (size_ + text.size() > capacity_) reserve(2 * capacity_ + text.size());
    size_ += text.copy(reinterpret_cast<char*>(block_.data() + size_), text.size());
    reinterpret_cast<int32_t*>(block_.data() + starts)[++done] = size_ - first;
  };
  // A binary request may hold any bytes, but Parquet's readers refuse a file with invalid text.
  for_each_text(values, [&](auto text) { is_utf8(text) ? append(text) : append(as_utf8(text)); });
  size_ = round_up(size_, kBlockAlignment);
}

void LogEntry::add_inputs(const Inputs& inputs, std::span<const int> fields,
                          std::span<const int> taken) {
  // This is about right for numbers, and saves the copies of growing step by step.
  size_t expected = capacity_;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (inputs[i].rows > 1) expected += 8 * (inputs[i].values->count() + inputs[i].rows);
  }
  if (expected > capacity_) reserve(expected);
  for (int i = 0; const int field : fields) {
    const int input = i++;
    if (field == LogForm::kNone || !inputs[input].values || std::ranges::count(taken, field))
      continue;
    const size_t before = size_;
    try {
      InputRows sent = inputs.sent(input);
      add(field, sent, /*follows_request=*/true);
      if (!sent.weights) continue;
      sent.values = sent.weights->slice(0, sent.values.shape);
      add(field + 1, sent, /*follows_request=*/true);
    } catch (const RequestError&) {
      size_ = before;  // Nothing has checked the type of an input that the model never reads.
    }
  }
}

LogEntry::Cells LogEntry::take(const std::byte*& next) const {
  const Head head = *take_array<Head>(next, 1);
  const auto& [name, dtype, depth, is_time] = form->fields[head.field];
  Cells cells{head.field, head.follows_request, head.rows, {}, {}, {}, {}, {}};
  if (head.has_nulls) cells.is_null = take_array<bool>(next, head.rows);
  if (depth > 1) cells.sizes = take_array<int32_t>(next, depth);
  if (depth > 0) cells.starts = take_array<int32_t>(next, head.rows + 1);
  const size_t count = depth > 0 ? cells.starts[head.rows] : head.rows;
  if (dtype == DType::kBytes) cells.text_starts = take_array<int32_t>(next, count + 1);
  cells.values = take_array<std::byte>(
      next, cells.text_starts ? cells.text_starts[count] : count * size_of(dtype));
  return cells;
}

}  // namespace embserve
