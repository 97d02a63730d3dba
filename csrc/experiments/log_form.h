// The columns in which one version's replies are logged. Their types come from the model alone, so
// that all files agree on them whatever the requests hold.
#pragma once

#include <set>

#include "parquet/column.h"
#include "schema/schema.h"

namespace embserve {

// A form never changes, and any thread may use it. It keeps no part of the model in memory.
struct LogForm : std::enable_shared_from_this<LogForm> {
  using Names = std::set<std::string, std::less<>>;

  // Every form starts with these fields.
  enum Common {
    kId,
    kTime,
    kModel,
    kVersion,
    kRoute,
    kSplit,
    kUnit,
    kPosition,
    kItem,
    kProbability
  };
  static constexpr int kNone = -1;

  // An inference has only a `main` model. A recommendation has a query model, a ranker as its
  // `main`, or both.
  LogForm(const Schema* main, const Schema* query, bool recommends, const Names& omitted);

  std::string model, version;
  std::vector<parquet::Field> fields;
  // The field of each input of each stage, or kNone. An input's weights have the next field.
  // Where both stages take an input in the same form, they share its field.
  std::vector<int> query_inputs, main_inputs;
  int first_output;
  int score = kNone;  // The field for a recommendation's own score.
};

}  // namespace embserve
