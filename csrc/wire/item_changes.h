#pragma once

#include "catalog/changes.h"

namespace embserve {

// Reads {"items": [...], "remove": [...]}, and changes nothing. Throws a RequestError. Whether the
// body is valid depends only on the catalog's columns, and not on its items.
ItemChanges read_item_changes(std::string_view body, const Catalog& catalog);

}  // namespace embserve
