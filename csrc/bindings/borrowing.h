#pragma once

#include "bindings/bindings.h"
#include "wire/message.h"

namespace embserve::bindings {

// Views NumPy arrays and tensors of the type `torch.Tensor` where they are. Returns nothing unless
// all are contiguous, on the host, and of a usual dtype. The dict and its values must outlive the
// message.
std::optional<Message> borrow(const nb::dict& tensors, nb::handle tensor_type);

}  // namespace embserve::bindings
