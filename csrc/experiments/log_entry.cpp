#include "experiments/log_entry.h"

#include <algorithm>

#include "base/error.h"
#include "base/utf8.h"

namespace embserve {
namespace {

constexpr size_t kUsualFieldBytes = 72;

// Writes the lengths of `depth` levels of lists that hold a row. The first level takes up whatever
// dimensions the row has beyond those.
void write_sizes(const Shape& row, int depth, int32_t* sizes) {
  std::fill_n(sizes, depth, 1);
  for (int axis = 0; axis < row.rank(); ++axis) {
    sizes[std::max(0, depth - row.rank() + axis)] *= row[axis];
  }
}

}  // namespace

LogEntry::LogEntry(std::shared_ptr<const LogForm> own_form, const Context& context, Block block)
    : form(std::move(own_form)), id(context.id), time(context.started), block_(std::move(block)) {
  block_.shrink_to(0);
  block_.reserve(form->fields.size() * kUsualFieldBytes);
  const std::array<char, 32> digits = id.hex();
  const int64_t microseconds = time / 1000;
  add(LogForm::kId, std::string_view(digits.data(), digits.size()));
  add(LogForm::kTime, DType::kInt64, {1}, &microseconds);
  add(LogForm::kModel, form->model);
  add(LogForm::kVersion, form->version);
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
  const size_t head = block_.size();
  *grow<Head>(1) = {field,
                    static_cast<int32_t>(given.count),
                    0,
                    static_cast<uint8_t>(depth),
                    dtype == DType::kBytes,
                    follows_request,
                    nulls > 0};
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
  const size_t before_values = block_.size();
  if (dtype == DType::kBytes) {
    add_texts(given.values);
  } else if (dtype == given.values.dtype && dtype != DType::kBool) {
    const size_t bytes = count * size_of(dtype);
    block_.append(given.values.data, bytes);
    align();
  } else if (dtype == DType::kFp64) {
    widen(given.values, grow<double>(count));
  } else {
    convert(given.values, dtype, grow<std::byte>(count * size_of(dtype)));
  }
  const size_t value_bytes = block_.size() - before_values;
  reinterpret_cast<Head*>(block_.data() + head)->value_bytes = value_bytes;
  if (given.count == 1) shared_bytes_ += value_bytes;
}

void LogEntry::add_texts(const TensorView& values) {
  const size_t starts = block_.size();
  grow<int32_t>(values.count() + 1)[0] = 0;
  const size_t first = block_.size();
  size_t done = 0;
  // Returns whether the text is ASCII. Values are short, so a loop is quicker than a call.
  const auto append = [&](std::string_view text) {
    char all_bits = 0;
    for (char* next = block_.grow<char>(text.size()); const char c : text) all_bits |= * next++ = c;
    return !(all_bits & 0x80);
  };
  for_each_text(values, [&](std::string_view text) {
    // A binary request may hold any bytes, but Parquet's readers refuse a file with invalid text.
    if (!append(text) && !is_utf8(text)) {
      block_.shrink_to(block_.size() - text.size());
      append(as_utf8(text));
    }
    reinterpret_cast<int32_t*>(block_.data() + starts)[++done] = block_.size() - first;
  });
  align();
}

void LogEntry::add_inputs(const Inputs& inputs, std::span<const int> fields,
                          std::span<const int> taken) {
  // This is about right for numbers, and saves the copies of growing step by step.
  size_t expected = form->fields.size() * kUsualFieldBytes;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (inputs[i].rows > 1) expected += 8 * (inputs[i].values->count() + inputs[i].rows);
  }
  block_.reserve(expected);
  for (int i = 0; const int field : fields) {
    const int input = i++;
    if (field == LogForm::kNone || !inputs[input].values || std::ranges::count(taken, field))
      continue;
    const size_t before = block_.size();
    try {
      InputRows sent = inputs.sent(input);
      add(field, sent, /*follows_request=*/true);
      if (!sent.weights) continue;
      sent.values = sent.weights->slice(0, sent.values.shape);
      add(field + 1, sent, /*follows_request=*/true);
    } catch (const RequestError&) {
      block_.shrink_to(
          before);  // Nothing has checked the type of an input that the model never reads.
    }
  }
}

}  // namespace embserve
