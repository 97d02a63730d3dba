// The body of a `:recommend` request, checked against a version and its catalog.
#pragma once

#include "catalog/filter.h"
#include "schema/schema.h"
#include "wire/message.h"

namespace embserve {

// How one version recommends. It never changes, and every request shares it.
struct Stages : std::enable_shared_from_this<Stages> {
  enum Finish { kNothing, kSigmoid, kSoftmax, kLogSoftmax };

  std::shared_ptr<const Schema> query;   // Null if the version ranks every item.
  std::shared_ptr<const Schema> ranker;  // Null if the search has the last word.
  int query_output;
  int64_t retrieve;
  std::string rank_by;
  // For a model that scores a table: what its inner products are multiplied by, and what then
  // turns them into its output.
  float factor = 1;
  Finish finish = kNothing;

  const Schema& last() const { return ranker ? *ranker : *query; }
};

struct Question {
  // One addend of the score. `index` is that of an output of the ranker, or of a column.
  struct Term {
    enum Of { kOutput, kColumn, kSearch } of;
    int index;
    double weight;
  };

  struct Limit {
    int column;
    int64_t most;
  };

  std::string context = "{}";
  std::vector<bool> in_context;  // For each input of the ranker, whether the context gives it.
  std::optional<Filter> filter;
  std::vector<int32_t> excluded, included, similar_to;  // Without the keys that are unknown.
  int64_t unknown_keys = 0;
  int64_t top_k = 10;
  std::optional<int64_t> retrieve;
  std::vector<Term> score;
  std::vector<Limit> limits;
  std::optional<std::vector<int>> fields, outputs;
  bool exact = false;
  RequestOptions options;  // Only `timeout_us`, `trace` and `explain` apply.
};

// Throws a RequestError. The context's values are checked later, by the stage that takes them.
Question read_question(std::string_view body, const Stages& stages, const Catalog& catalog);

}  // namespace embserve
