// Fills a model's inputs from a catalog, where each input takes the column of its own name.
#pragma once

#include "catalog/catalog.h"
#include "wire/columns.h"

namespace embserve {

// Returns the column that fills the input, or null.
const CatalogColumn* column_for(const InputSpec& spec, const Catalog* catalog);

// Adds an input to the message, with a row for each item. A null cell, or an item that is kAbsent,
// gets the input's default. Throws a RequestError.
void join_input(const InputSpec& spec, const Catalog& catalog, std::span<const int32_t> items,
                Message& message, int64_t& room);

// Joins each input that an inference request leaves out, if the request has a key for each row.
void join_by_keys(const Schema& schema, const Catalog& catalog, Message& message);

// Returns about how many values one key brings into a request.
double values_joined(const Schema& schema, const Catalog& catalog);

// Returns those items for which an input is sure to be refused: it is missing, it has the wrong
// type or shape, or it holds a value that the policy `error` doesn't know.
std::vector<int32_t> items_unfit_for(const Schema& schema, int input, const Catalog& catalog,
                                     std::span<const int32_t> items);
// Returns the reason for one such item, or an empty string if no input is sure to refuse it.
std::string why_unfit(const Schema& schema, const Catalog& catalog, int32_t item);
// For each input that has a vocabulary and doesn't refuse what that lacks, returns the input's name
// and the items that hold such a value.
std::vector<std::pair<std::string, std::vector<int32_t>>> items_tolerated(const Schema& schema,
                                                                          const Catalog& catalog);

}  // namespace embserve
