#include "bindings/borrowing.h"

#include "bindings/torch_exchange.h"

namespace embserve::bindings {
namespace {

using Layout = nb::dlpack::dltensor;

std::optional<DType> dtype_of(nb::dlpack::dtype given) {
  using Code = nb::dlpack::dtype_code;
  constexpr std::pair<Code, DType> kTypes[] = {
      {Code::Int, DType::kInt64},  {Code::Float, DType::kFp32}, {Code::Int, DType::kInt32},
      {Code::Float, DType::kFp64}, {Code::Bool, DType::kBool},
  };
  for (const auto& [code, dtype] : kTypes) {
    if (given == nb::dlpack::dtype{uint8_t(code), uint8_t(8 * size_of(dtype)), 1}) return dtype;
  }
  return std::nullopt;
}

std::optional<TensorView> view_of(const Layout& layout) {
  const std::optional<DType> dtype = dtype_of(layout.dtype);
  if (!dtype || !layout.data || layout.device.device_type != nb::device::cpu::value) return {};
  int64_t stride = 1;
  for (int axis = layout.ndim - 1; axis >= 0; stride *= layout.shape[axis--]) {
    if (layout.shape[axis] != 1 && layout.strides[axis] != stride) return {};
  }
  TensorView view{
      {}, *dtype, *dtype, {}, static_cast<std::byte*>(layout.data) + layout.byte_offset};
  for (int axis = 0; axis < layout.ndim; ++axis) view.shape.append(layout.shape[axis]);
  return view;
}

std::optional<TensorView> view_of_tensor(nb::handle tensor) {
  static const TorchExchange exchange(tensor.type());
  const std::optional<Layout> layout = exchange.layout(tensor);
  // Torch may keep a float tensor's sign apart from its memory.
  const std::optional<TensorView> view = layout ? view_of(*layout) : std::nullopt;
  return view && is_float(view->dtype) && nb::cast<bool>(tensor.attr("is_neg")()) ? std::nullopt
                                                                                  : view;
}

std::optional<TensorView> view_of_array(nb::handle given) {
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(given, array, /*convert=*/false)) return {};
  return view_of({const_cast<void*>(array.data()),
                  {array.device_type(), 0},
                  static_cast<int32_t>(array.ndim()),
                  array.dtype(),
                  const_cast<int64_t*>(array.shape_ptr()),
                  const_cast<int64_t*>(array.stride_ptr())});
}

}  // namespace

std::optional<Message> borrow(const nb::dict& tensors, nb::handle tensor_type) {
  Message message;
  message.tensors.reserve(tensors.size());
  for (const auto& [name, value] : tensors) {
    std::optional<TensorView> view;
    if (value.type().is(tensor_type)) {
      view = view_of_tensor(value);
    } else if (Py_TYPE(value.ptr())->tp_name == std::string_view("numpy.ndarray")) {
      view = view_of_array(value);
    }
    if (!view || !nb::try_cast(name, view->name)) return {};
    message.tensors.push_back(*view);
  }
  return message;
}

}  // namespace embserve::bindings
