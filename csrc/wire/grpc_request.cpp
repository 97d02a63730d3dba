#include "wire/grpc_request.h"

#include "base/json_writer.h"
#include "base/utf8.h"
#include "wire/protobuf.h"
#include "wire/tensor_data.h"

namespace embserve {
namespace {

enum RequestField { kModelName = 1, kModelVersion, kId, kParameters, kInputs, kOutputs, kRaw };
enum InputField { kInputName = 1, kDatatype, kInputShape, kInputParameters, kContents };
enum OutputField { kOutputName = 1, kOutputParameters };
enum ParameterField { kBoolParam = 1, kInt64Param, kStringParam, kDoubleParam, kUint64Param };
enum ContentsField {
  kNoContents,
  kBools,
  kInts,
  kInt64s,
  kUints,
  kUint64s,
  kFp32s,
  kFp64s,
  kTexts
};
constexpr const char* kContentsNames[] = {"raw_input_contents", "bool_contents", "int_contents",
                                          "int64_contents",     "uint_contents", "uint64_contents",
                                          "fp32_contents",      "fp64_contents", "bytes_contents"};

std::string_view string_in(const ProtoField& field) {
  if (!is_utf8(field.bytes)) not_protobuf();
  return field.bytes;
}

// Returns the key and the value of a map's entry.
std::pair<std::string_view, std::string_view> entry_in(const ProtoField& entry) {
  std::pair<std::string_view, std::string_view> found;
  for_each_field(entry.bytes, [&](const ProtoField& field) {
    if (field.number == 1) found.first = string_in(field);
    if (field.number == 2) found.second = field.bytes;
  });
  return found;
}

// The value is written as JSON first, so that both protocols accept the same values.
void read_grpc_parameter(const ProtoField& entry, RequestOptions& options) {
  const auto [name, parameter] = entry_in(entry);
  std::string value;
  for_each_field(parameter, [&](const ProtoField& choice) {
    value.clear();
    JsonWriter json(value);
    if (choice.number == kBoolParam) json.value(choice.varint() != 0);
    if (choice.number == kInt64Param) json.value(static_cast<int64_t>(choice.varint()));
    if (choice.number == kUint64Param) json.value(choice.varint());
    if (choice.number == kStringParam) json.value(string_in(choice));
    if (choice.number == kDoubleParam && choice.bytes.size() == sizeof(double)) {
      json.value(read_unaligned<double>(choice.bytes.data()));
    }
  });
  JsonReader json(value, /*max_depth=*/1);
  if (!value.empty() && !read_parameter(json, name, options)) require_ignorable(name);
}

ContentsField contents_field_for(DType dtype) {
  if (dtype == DType::kBool) return kBools;
  if (dtype == DType::kInt64) return kInt64s;
  if (dtype == DType::kUint64) return kUint64s;
  if (is_integer(dtype)) return dtype >= DType::kInt8 ? kInts : kUints;
  if (dtype == DType::kFp32) return kFp32s;
  if (dtype == DType::kFp64) return kFp64s;
  return dtype == DType::kBytes ? kTexts : kNoContents;
}

// Reads an InferTensorContents. `take` removes one element from the front of a field's bytes.
template <class T, class Take>
Buffer<std::byte> read_contents_as(TensorView& tensor, std::string_view contents, Take take) {
  const ContentsField wanted = contents_field_for(tensor.sent_as);
  const int64_t expected = tensor.count();
  // An element takes at least one byte. This keeps a false shape from allocating memory.
  const int64_t room = std::min(expected, std::ssize(contents));
  Buffer<std::byte> memory(room * sizeof(T));
  T* const out = reinterpret_cast<T*>(memory.data());
  int64_t count = 0;
  for_each_field(contents, [&](ProtoField field) {
    if (field.number != wanted || wanted == kNoContents) {
      bad_input("input ", quote(tensor.name), " is ", name_of(tensor.sent_as),
                ", so its values belong in ", kContentsNames[wanted]);
    }
    for (bool is_text = wanted == kTexts; std::exchange(is_text, false) || !field.bytes.empty();) {
      const T value = take(field.bytes);
      if (count < room) out[count] = value;
      ++count;
    }
  });
  if (count != expected) {
    bad_input("input ", quote(tensor.name), " has shape ", tensor.shape.to_string(),
              " but its contents hold ", count, " elements");
  }
  tensor.data = memory.data();
  return memory;
}

template <class Float>
Float take_float(std::string_view& bytes) {
  return read_unaligned<Float>(take_bytes(bytes, sizeof(Float)).data());
}

Buffer<std::byte> read_contents(TensorView& tensor, std::string_view contents) {
  const DType dtype = tensor.sent_as;
  if (dtype == DType::kFp64) return read_contents_as<double>(tensor, contents, take_float<double>);
  if (is_float(dtype)) return read_contents_as<float>(tensor, contents, take_float<float>);
  if (dtype == DType::kBool) {
    return read_contents_as<bool>(tensor, contents, [](auto& own) { return take_varint(own) > 0; });
  }
  if (dtype == DType::kBytes) {
    return read_contents_as<std::string_view>(
        tensor, contents, [](auto& own) { return take_bytes(own, own.size()); });
  }
  const bool is_signed = dtype >= DType::kInt8;
  const int spare_bits = 64 - 8 * size_of(dtype);
  tensor.dtype = is_signed ? DType::kInt64 : DType::kUint64;
  return read_contents_as<uint64_t>(tensor, contents, [&](std::string_view& own) {
    const uint64_t value = take_varint(own), shifted = value << spare_bits;
    if (value != (is_signed ? static_cast<uint64_t>(static_cast<int64_t>(shifted) >> spare_bits)
                            : shifted >> spare_bits)) {
      bad_input("input ", quote(tensor.name), " holds ", static_cast<int64_t>(value),
                ", which doesn't fit in ", name_of(dtype));
    }
    return value;
  });
}

struct GrpcInput {
  TensorView tensor;
  std::optional<std::string_view> contents;
};

GrpcInput read_grpc_input(std::string_view input) {
  std::string_view name, datatype;
  std::optional<Shape> shape = Shape();
  std::optional<std::string_view> contents;
  for_each_field(input, [&](ProtoField field) {
    if (field.number == kInputName) name = string_in(field);
    if (field.number == kDatatype) datatype = string_in(field);
    if (field.number == kInputParameters) require_ignorable(entry_in(field).first);
    if (field.number == kContents) contents = field.bytes;
    while (field.number == kInputShape && shape && !field.bytes.empty()) {
      const auto size = static_cast<int64_t>(take_varint(field.bytes));
      size >= 0 && shape->rank() < Shape::kMaxRank ? shape->append(size) : shape.reset();
    }
  });
  return {describe_input(name, datatype, shape), contents};
}

WantedOutput read_grpc_output(std::string_view output) {
  WantedOutput wanted{"", /*binary=*/true};
  for_each_field(output, [&](const ProtoField& field) {
    if (field.number == kOutputName) wanted.name = string_in(field);
    if (field.number == kOutputParameters) require_ignorable(entry_in(field).first);
  });
  return wanted;
}

// Usually all inputs are raw, or none is. If a client mixes the two forms, the raw contents belong
// to the inputs that have no typed contents, in order.
void take_data(std::span<GrpcInput> inputs, std::span<const std::string_view> raw, int64_t max_ids,
               Message& message) {
  const bool is_all_raw = raw.size() == inputs.size();
  for (auto& [tensor, contents] : inputs) {
    if (is_all_raw && contents && !contents->empty()) {
      bad_input("input ", quote(tensor.name), " has both contents and raw contents: send one");
    }
    if (is_all_raw || (!contents && !raw.empty())) {
      message.take_binary(tensor, raw.front(), max_ids);
      raw = raw.subspan(1);
    } else {
      if (!is_float(tensor.dtype) && tensor.dtype != DType::kBool) check_id_count(tensor, max_ids);
      message.buffers.push_back(read_contents(tensor, contents.value_or("")));
    }
    message.tensors.push_back(tensor);
  }
  if (!raw.empty()) bad_input("raw_input_contents has more entries than there are inputs for");
}

}  // namespace

std::pair<std::string_view, std::string_view> grpc_target(std::string_view request) {
  std::pair<std::string_view, std::string_view> target;
  for_each_field(request, [&](const ProtoField& field) {
    if (field.number == kModelName) target.first = field.bytes;
    if (field.number == kModelVersion) target.second = field.bytes;
  });
  return target;
}

Message read_grpc_request(std::string_view request, const MessageLimits& limits) {
  Message message;
  RequestOptions& options = message.options;
  std::vector<GrpcInput> inputs;
  std::vector<std::string_view> raw;
  for_each_field(request, [&](const ProtoField& field) {
    if (field.number == kId) options.id = string_in(field);
    if (field.number == kParameters) read_grpc_parameter(field, options);
    if (field.number == kInputs) inputs.push_back(read_grpc_input(field.bytes));
    if (field.number == kOutputs) options.outputs.push_back(read_grpc_output(field.bytes));
    if (field.number == kRaw) raw.push_back(field.bytes);
    if (std::max({inputs.size(), raw.size(), options.outputs.size()}) > limits.max_tensors) {
      bad_input("the request lists more tensors than the model has");
    }
  });
  options.as_protobuf = options.binary_outputs = true;
  take_data(inputs, raw, limits.max_ids, message);
  return message;
}

RequestOptions read_grpc_options(std::string_view request) {
  RequestOptions options;
  try {
    for_each_field(request, [&](const ProtoField& field) {
      if (field.number == kParameters) read_grpc_parameter(field, options);
    });
  } catch (const RequestError&) {
    // Decoding the request will report the error.
  }
  return options;
}

}  // namespace embserve
