#pragma once

#include "catalog/catalog.h"
#include "schema/schema.h"
#include "wire/message.h"

namespace embserve {

// Each message borrows from the JSON, the schema and the catalog. Bad input throws a RequestError.

// Reads the body of `:predict`: its `instances` become rows, and its `context` shared rows. With a
// catalog, a row that has an item's key gets the inputs that it leaves out from that item.
Message read_instances(std::string_view body, const Schema& schema, const Catalog* catalog);

// These read the `context` of `:recommend` for one stage, and skip the features of other stages.
// The first makes one row. The second makes a row for each item, from its columns.
Message read_context(std::string_view context, const Schema& schema);
Message read_context(std::string_view context, const Schema& schema, const Catalog& catalog,
                     std::span<const int32_t> items);

// Returns the input whose values or weights a context may give under this name, or -1. With a
// catalog, a context may not give the key.
int input_in_context(const Schema& schema, std::string_view name);
int input_in_context(const Schema& schema, std::string_view name, const Catalog& catalog);

}  // namespace embserve
