#pragma once

#include "schema/schema.h"
#include "wire/message.h"

namespace embserve {

// Reads the body of `:predict`: its `instances` become rows, and its `context` shared rows.
// The message borrows from the body and the schema. Throws a RequestError.
Message read_instances(std::string_view body, const Schema& schema);

}  // namespace embserve
