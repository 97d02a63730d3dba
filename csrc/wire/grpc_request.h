// Parses a serialized ModelInferRequest. `app/embserve/grpc/inference.proto` defines the message.
#pragma once

#include "wire/message.h"

namespace embserve {

// Returns the model's name, and its version or an empty string.
std::pair<std::string_view, std::string_view> grpc_target(std::string_view request);

// Raw contents are not copied, so the result points into `request`.
Message read_grpc_request(std::string_view request, const MessageLimits& limits);

// Reads only the request's parameters. It stops at the first error, and throws nothing.
RequestOptions read_grpc_options(std::string_view request);

}  // namespace embserve
