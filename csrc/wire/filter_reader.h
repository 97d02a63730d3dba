#pragma once

#include "catalog/filter.h"
#include "wire/json_reader.h"

namespace embserve {

// Reads a filter in MongoDB's form. Throws a RequestError if it is invalid or over a limit.
Filter read_filter(JsonReader& json, const Catalog& catalog);

}  // namespace embserve
