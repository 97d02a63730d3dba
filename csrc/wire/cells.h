// Reads a catalog's keys and values from JSON. Each function throws a RequestError for a wrong
// type.
#pragma once

#include "base/error.h"
#include "catalog/column.h"
#include "wire/json_reader.h"

namespace embserve {

// The most keys in one list of a request.
constexpr int64_t kMostKeys = 100'000;

// Reads a string, or a whole number as its digits. The result points into the JSON or `memory`.
// `about` names the place in the request.
std::string_view read_key(JsonReader& json, std::string& memory, std::string_view about);

// Calls `use(key)` for each key of a list.
template <class Use>
void read_keys(JsonReader& json, std::string_view about, Use&& use) {
  if (json.peek() != '[') bad_input(about, " must be a list of keys");
  std::string memory;
  int64_t count = 0;
  json.array([&] {
    if (++count > kMostKeys) too_large(about, " has more than the limit of ", kMostKeys, " keys");
    use(read_key(json, memory, about));
  });
}

// The codes nearest to a value. They are equal if the column can hold the value exactly. They may
// lie one step outside the codes that the column has.
struct Neighbours {
  __int128 at_most;
  __int128 at_least;
};

std::string read_text_for(JsonReader& json, const CatalogColumn& column);
// These two take a column of any kind but text. `read_code` rounds a float to the column's type.
Neighbours read_neighbours(JsonReader& json, const CatalogColumn& column);
int64_t read_code(JsonReader& json, const CatalogColumn& column);
// Returns the codes of every value that compares with others, which NaN does not.
CodeRange comparable_codes(const CatalogColumn& column);

}  // namespace embserve
