// Helpers for the private Python bindings. Python passes memory as plain addresses, because
// converting a tensor costs more than a small lookup, so Python must get sizes and lifetimes right.
// Objects that threads share are made by make_shared, so that releasing them never needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "request/request.h"
#include "tables/lookup.h"
#include "telemetry/trace.h"

namespace embserve::bindings {

namespace nb = nanobind;
using Address = uintptr_t;
using Text = std::string;
// A reply's body, and the length of its JSON if binary tensors follow it, or otherwise 0.
using EncodedReply = std::pair<nb::bytes, size_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Below this size, releasing the GIL costs more than the decoding or encoding does.
constexpr size_t kLeastBytesWithoutGil = 32 << 10;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

inline std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

template <class Items, class Convert>
auto convert_all(Items&& items, Convert convert_one) {
  std::vector<decltype(convert_one(*items.begin()))> converted;
  if constexpr (requires { items.size(); }) converted.reserve(items.size());
  for (auto&& item : items) converted.push_back(convert_one(item));
  return converted;
}

// Returns the enum value whose number is the position of `name` in `names`.
template <class Enum, size_t kCount>
Enum choice(std::string_view name, const std::string_view (&names)[kCount]) {
  for (size_t index = 0; index < kCount; ++index) {
    if (name == names[index]) return static_cast<Enum>(index);
  }
  throw std::invalid_argument("unknown choice '" + std::string(name) + "'");
}

inline Pooling pooling_named(std::string_view name) {
  return choice<Pooling>(name, {"sum", "mean", "none"});
}

inline RowType row_type_named(std::string_view name) {
  return choice<RowType>(name, {"fp32", "fp16", "bf16", "int8", "int4", "int2"});
}

inline Nanos nanos(double seconds) { return static_cast<Nanos>(std::min(seconds, 1e9) * 1e9); }

// Lets Python pass a request's context from one native call to another.
struct ContextHandle {
  std::shared_ptr<Context> context;
};

template <class Shared>
auto shared_or_null(Shared* own) {
  return own ? own->shared_from_this() : nullptr;
}

// Returns a pointer that any thread may copy and drop without the GIL.
inline std::shared_ptr<nb::object> held(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* own) {
            const nb::gil_scoped_acquire acquired;
            delete own;
          }};
}

inline DType dtype_from(std::string_view name) {
  if (const auto dtype = dtype_named(name)) return *dtype;
  throw std::invalid_argument("unknown datatype '" + std::string(name) + "'");
}

inline Shape shape_from(const std::vector<int64_t>& sizes) {
  Shape shape;
  for (int64_t size : sizes) shape.append(size);
  return shape;
}

using Array = nb::ndarray<nb::numpy>;

inline nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  const Code code = is_float(dtype) ? Code::Float : is_integer(dtype) ? Code::Int : Code::Bool;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

inline Array to_array(OwnedTensor tensor) {
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  auto* owned = new OwnedTensor(std::move(tensor));
  const nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<OwnedTensor*>(p); });
  return Array(owned->data.data(), shape.size(), shape.data(), owner, nullptr,
               dlpack_type(owned->dtype));
}

template <class T>
nb::ndarray<nb::numpy, T> to_array(std::vector<T> values) {
  auto* owned = new std::vector<T>(std::move(values));
  const nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return {owned->data(), {owned->size()}, owner};
}

// A contiguous NumPy array that a function only reads.
template <class T>
using Given = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<const T> span_of(const Given<T>& array) {
  return {array.data(), array.size()};
}

using DescribedKernels = std::vector<std::tuple<Text, Text, Text, Text, Text, Text, Text>>;

inline void count_kernels(KernelCalls& counts, const DescribedKernels& kernels) {
  for (const auto& kernel : kernels) count_kernel(counts, std::make_from_tuple<Kernel>(kernel), 1);
}

void bind_tables(nb::module_& module);
void bind_dense(nb::module_& module);
void bind_telemetry(nb::module_& module);
void bind_schema(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_batches(nb::module_& module);
void bind_cluster(nb::module_& module);
void bind_catalog(nb::module_& module);
void bind_retrieval(nb::module_& module);
void bind_recommendations(nb::module_& module);
void bind_experiments(nb::module_& module);
void bind_link(nb::module_& module);
void bind_serving(nb::module_& module);

}  // namespace embserve::bindings
