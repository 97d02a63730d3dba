// Reads and creates torch CPU tensors through DLPack's table of C functions, which needs neither
// libtorch nor a Python call. Every method needs the GIL.
#pragma once

#include <nanobind/ndarray.h>

#include "base/buffer.h"
#include "bindings/bindings.h"

namespace embserve::bindings {

class TorchExchange {
 public:
  // A contiguous one-dimensional tensor. It borrows the torch tensor's memory.
  struct Flat {
    const void* data;
    int64_t count;
    nb::dlpack::dtype dtype;

    template <class T>
    bool holds() const {
      return dtype == nb::dtype<T>();
    }
  };

  explicit TorchExchange(nb::handle tensor_type) : tensor_type_(tensor_type) {
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) return;
    const auto* table = static_cast<Table*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
    if (table->version.major == kVersion.major && table->view) table_ = table;
  }

  // Returns nothing for anything but a plain tensor, or for a torch with no table.
  std::optional<nb::dlpack::dltensor> layout(nb::handle tensor) const {
    if (!table_ || !tensor.type().is(tensor_type_)) return std::nullopt;
    nb::dlpack::dltensor view;
    if (table_->view(tensor.ptr(), &view) != 0) {
      PyErr_Clear();
      return std::nullopt;
    }
    return view;
  }

  // Also returns nothing for a tensor that is not flat on the CPU.
  std::optional<Flat> flat(nb::handle tensor) const {
    const auto view = layout(tensor);
    if (!view || view->device.device_type != nb::device::cpu::value || view->ndim != 1 ||
        !view->data || view->strides[0] != 1) {
      return std::nullopt;
    }
    return Flat{static_cast<char*>(view->data) + view->byte_offset, view->shape[0], view->dtype};
  }

  // Hands `values` to a new tensor. Call this only after `flat` has succeeded, so the table exists.
  nb::object matrix(Buffer<float> values, int64_t rows, int64_t columns) const {
    auto* own = new Matrix{std::move(values), {rows, columns}, {columns, 1}, {}};
    own->managed = {.version = kVersion,
                    .owner = own,
                    .release = [](Managed* self) { delete static_cast<Matrix*>(self->owner); },
                    .flags = 0,
                    .tensor = {own->values.data(),
                               {nb::device::cpu::value, 0},
                               2,
                               nb::dtype<float>(),
                               own->shape,
                               own->strides,
                               0}};
    PyObject* tensor = nullptr;
    if (table_->adopt(&own->managed, &tensor) != 0) throw nb::python_error();
    return nb::steal(tensor);
  }

 private:
  // These three have the layouts of DLPackVersion, DLManagedTensorVersioned and DLPackExchangeAPI.
  struct Version {
    uint32_t major, minor;
  };
  struct Managed {
    Version version;
    void* owner;
    void (*release)(Managed*);
    uint64_t flags;
    nb::dlpack::dltensor tensor;
  };
  struct Table {
    Version version;
    void *older_table, *allocate, *share;
    int (*adopt)(Managed*, PyObject**);
    int (*view)(PyObject*, nb::dlpack::dltensor*);
  };

  struct Matrix {
    Buffer<float> values;
    int64_t shape[2], strides[2];
    Managed managed;
  };

  static constexpr Version kVersion{1, 3};
  static constexpr const char* kCapsuleName = "dlpack_exchange_api";

  nb::handle tensor_type_;  // The type and its table live as long as the interpreter.
  const Table* table_ = nullptr;
};

}  // namespace embserve::bindings
