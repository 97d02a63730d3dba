// What a model takes and gives: all that is needed to check a request before it is queued.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "schema/id_mapping.h"
#include "schema/id_recipe.h"
#include "tables/lookup.h"
#include "telemetry/model_stats.h"

namespace embserve {

enum class UnknownIds { kError, kSkip, kDefault };

// How many ids a row keeps, and what fills up a shorter one.
struct RowLength {
  int64_t most = 0;  // 0 for any number.
  bool keep_last = false;
  bool padded = false;
  bool pad_left = false;
  int64_t padding_id = 0;
};

// What is done to one column of a dense input, in this order.
struct Scaling {
  std::optional<double> fill;
  double lowest;
  double highest;
  bool log1p;
  double mean;
  double deviation;
};

struct InputSpec {
  std::string name;
  bool bag;  // Any number of ids in each row, rather than a tensor.
  DType dtype;
  // A tensor's shape after its rows. A negative size is free, but the same wherever that number
  // appears. No shape means one id in each row, or any fixed number.
  std::optional<Shape> row_shape;
  bool weighted;
  bool optional;
  bool holds_ids;    // So it may come with lengths, or as part of `sparse.values`.
  bool feeds_dense;  // So it is kept, and merged into batches.

  // What `request/preparation.h` does to it, ahead of all that reads it.
  std::optional<IdMapping> mapping = std::nullopt;
  UnknownIds unknown = UnknownIds::kError;  // For values that the mapping gives no id.
  int64_t default_id = 0;
  int table = -1;  // Where those are counted.
  RowLength length = {};
  std::vector<Scaling> scaling = {};  // Empty, one for all, or one for each column.
  std::string default_json = {};      // What stands for it when it is missing, if anything.

  bool takes_text() const { return mapping && mapping->takes_text(); }
};

// Where a feature's ids or weights come from.
struct Source {
  enum Kind { kNothing, kInput, kInputWeights, kComputed };
  Kind kind;
  int index;
};

struct FeatureSpec {
  std::string name;
  int table;
  int64_t table_rows;
  int64_t dim;
  Pooling pooling;
  Source ids;
  Source weights;
  int bag_input;  // Whose offsets divide the ids into rows, or -1 if they are a tensor.
  UnknownIds unknown;
  int64_t default_id;
  int64_t padding_id;                             // Left out of a pooled bag; -1 if there is none.
  std::optional<IdRecipe> recipe = std::nullopt;  // How its ids are made from their source.
};

struct OutputSpec {
  std::string name;
  DType dtype;
  std::optional<Shape> row_shape;  // As for inputs. No shape means that of a feature's rows.
};

struct Limits {
  int64_t rows;
  int64_t ids;
  int64_t lookup_bytes;
  int json_depth;
};

// The tensors that can describe one input, or all id inputs at once, or the labels.
enum Part { kValues, kLengths, kOffsets, kWeights, kPartCount };

// Immutable once made, and shared by every request to the model.
struct Schema : std::enable_shared_from_this<Schema> {
  // Throws invalid_argument if the parts don't fit together.
  Schema(std::vector<InputSpec> inputs, std::vector<FeatureSpec> features,
         std::vector<OutputSpec> outputs, int score_output, bool score_is_logit, Limits limits,
         std::shared_ptr<ModelStats> stats);

  // Tensor names resolve to an input's index, or to one of these two after them.
  int keyed_group() const { return static_cast<int>(inputs.size()); }
  int label_group() const { return keyed_group() + 1; }

  const std::vector<InputSpec> inputs;
  const std::vector<FeatureSpec> features;
  const std::vector<OutputSpec> outputs;
  const int score_output;  // -1 if no output is a click probability.
  const bool score_is_logit;
  const Limits limits;
  const std::shared_ptr<ModelStats> stats;
  std::map<std::string, std::pair<int, Part>, std::less<>> tensor_names;
  bool has_weights = false;
  bool has_defaults = false;
  int folded_features = 0;  // Those with a recipe.
};

}  // namespace embserve
