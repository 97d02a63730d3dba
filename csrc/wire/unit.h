// Finds a request's unit before any version has decoded it. The unit is the text of one input's
// value in the first row, and it decides which version of a split answers. 17, 17.0 and "17" give
// the same text, as does a list of just that value. A longer list's values are joined by commas.
#pragma once

#include "schema/schema.h"
#include "wire/message.h"

namespace embserve {

// Both return nothing if the first row has no value for the input. They leave it to the decoder to
// refuse a malformed request.
std::optional<std::string> unit_in(const Message& message, const Schema& schema,
                                   std::string_view input);
// This one takes the body of `:predict` or of `:recommend`, and reads only as far as it must.
std::optional<std::string> unit_in(std::string_view body, const Schema& schema,
                                   std::string_view input);

}  // namespace embserve
