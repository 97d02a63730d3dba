#include "wire/tensor_data.h"

#include <limits>

#include "base/error.h"

namespace embserve {
namespace {

[[noreturn]] void wrong_count(const TensorView& tensor, const std::string& found) {
  bad_input("input ", quote(tensor.name), " has shape ", tensor.shape.to_string(),
            " but its data holds ", found, " elements");
}

// Reads a flat or nested array. `read(index)` reads one element. Before each such call, the fast
// path `read_run(room)` may read any number of elements into `room`, and returns how many it read.
template <class T, class Read, class ReadRun = decltype([](std::span<T>) { return 0; })>
Buffer<std::byte> read_elements(JsonReader& json, TensorView& tensor, DType held_as, Read read,
                                ReadRun read_run = {}) {
  const int64_t expected = tensor.count();
  Buffer<std::byte> memory(expected * sizeof(T));
  T* out = reinterpret_cast<T*>(memory.data());
  int64_t count = 0;
  const auto flatten = [&](const auto& nested) -> void {
    json.array([&] {
      if (count < expected) count += read_run(std::span(out + count, out + expected));
      if (json.peek() == '[') return nested(nested);
      const T value = read(count);
      if (count < expected) out[count] = value;
      ++count;
    });
  };
  flatten(flatten);
  if (count != expected) wrong_count(tensor, text(count));
  tensor.dtype = held_as;
  tensor.data = memory.data();
  return memory;
}

[[noreturn]] void not_a(const char* kind, JsonReader& json, const TensorView& tensor,
                        int64_t index) {
  json.skip();  // Reports a syntax error first, since that message helps more.
  bad_input("input ", quote(tensor.name), " is ", name_of(tensor.sent_as), ", but element ", index,
            " is not ", kind);
}

Buffer<std::byte> read_integers(JsonReader& json, TensorView& tensor) {
  const bool is_signed = tensor.sent_as >= DType::kInt8;
  const uint64_t highest = UINT64_MAX >> (64 - 8 * size_of(tensor.sent_as) + is_signed);
  const uint64_t deepest = is_signed ? highest + 1 : 0;
  const DType held_as = is_signed ? DType::kInt64 : DType::kUint64;
  const auto read = [&](int64_t index) {
    const char* const start = json.position();
    const std::optional<WholeNumber> number = json.whole_number();
    if (!number || number->magnitude > (number->negative ? deepest : highest)) {
      bad_input("input ", quote(tensor.name), " holds ", truncated(json.since(start), 40),
                " at element ", index, ", which is not a whole number that fits in ",
                name_of(tensor.sent_as));
    }
    return number->bits();
  };
  return read_elements<uint64_t>(json, tensor, held_as, read, [&](std::span<uint64_t> room) {
    return json.short_integers(room, highest);
  });
}

template <class Float>
Buffer<std::byte> read_floats(JsonReader& json, TensorView& tensor, DType held_as) {
  return read_elements<Float>(json, tensor, held_as, [&](int64_t index) {
    if (json.at_number()) return json.number().to_float<Float>();
    if (!json.literal("null")) not_a("a number", json, tensor, index);
    return std::numeric_limits<Float>::quiet_NaN();  // KServe's client writes NaN as null.
  });
}

Buffer<std::byte> read_flags(JsonReader& json, TensorView& tensor) {
  return read_elements<uint8_t>(json, tensor, DType::kBool, [&](int64_t index) {
    if (json.literal("true")) return true;
    if (!json.literal("false")) not_a("true or false", json, tensor, index);
    return false;
  });
}

Buffer<std::byte> read_strings(JsonReader& json, TensorView& tensor, Message& message) {
  return read_elements<std::string_view>(json, tensor, DType::kBytes, [&](int64_t index) {
    if (json.peek() == '"') return message.read_text(json);
    const std::optional<WholeNumber> number = json.whole_number();
    if (!number) {
      bad_input("input ", quote(tensor.name), " is BYTES, but element ", index, " is not a string");
    }
    WholeNumber::Digits digits;
    return std::string_view(message.texts.emplace_front(number->write(digits)));
  });
}

Buffer<std::byte> read_any(JsonReader& json, TensorView& tensor, Message& message) {
  if (is_integer(tensor.sent_as)) return read_integers(json, tensor);
  if (tensor.sent_as == DType::kFp64) return read_floats<double>(json, tensor, DType::kFp64);
  if (is_float(tensor.sent_as)) return read_floats<float>(json, tensor, DType::kFp32);
  if (tensor.sent_as == DType::kBool) return read_flags(json, tensor);
  return read_strings(json, tensor, message);
}

}  // namespace

void check_id_count(const TensorView& tensor, int64_t max_ids) {
  if (tensor.count() > max_ids) {
    too_large("input ", quote(tensor.name), " holds ", tensor.count(),
              " values, over the limit on a request's ids: split it");
  }
}

TensorView read_tensor_data(JsonReader& json, TensorView tensor, int64_t max_ids,
                            Message& message) {
  if (json.peek() != '[') bad_input("the data of input ", quote(tensor.name), " must be an array");
  // An element takes at least two bytes of JSON. This keeps a false shape from allocating memory.
  if (tensor.count() > static_cast<int64_t>(json.remaining() / 2)) wrong_count(tensor, "fewer");
  if (is_integer(tensor.sent_as) || tensor.sent_as == DType::kBytes)
    check_id_count(tensor, max_ids);
  message.buffers.push_back(read_any(json, tensor, message));
  return tensor;
}

}  // namespace embserve
