// Describes a model's inputs, features and outputs, so that a request is checked before it queues.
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

// How an input's rows of ids are truncated and padded.
struct RowLength {
  // Returns the range of a row's values that is left after truncation.
  std::pair<int64_t, int64_t> kept_part(int64_t begin, int64_t end) const {
    if (!most || end - begin <= most) return {begin, end};
    return keep_last ? std::pair(end - most, end) : std::pair(begin, begin + most);
  }

  int64_t most = 0;  // The most ids that a row keeps, or 0 for no limit.
  bool keep_last = false;
  bool padded = false;
  bool pad_left = false;
  int64_t padding_id = 0;
};

// How one column of a dense input is scaled. The steps apply in the order of these members.
struct Scaling {
  std::optional<double> fill;
  double lowest;
  double highest;
  bool log1p;
  double mean;
  double deviation;
};

// A tensor that is made from a bag, and that no request sends. It holds the bag's lengths, or else
// the start of each row's ids or weights, padded with zeros.
struct BagView {
  enum Of { kIds, kWeights, kLengths };
  int bag;  // The index of an earlier input.
  Of of;
};

struct InputSpec {
  std::string name;
  bool bag;  // Whether each row is a list of ids of any length. Otherwise the input is a tensor.
  DType dtype;
  // The shape of one row of a tensor. A negative number names a size that each request chooses, and
  // that must agree wherever the number appears. No shape means [rows] or [rows, ids].
  std::optional<Shape> row_shape;
  bool weighted;
  bool optional;
  bool holds_ids;    // If set, the input may come with lengths, or as part of `sparse.values`.
  bool feeds_dense;  // If set, the request keeps a copy of the input for the dense stage.

  // `request/preparation.h` applies these settings before anything else reads the input.
  std::optional<IdMapping> mapping = std::nullopt;
  UnknownIds unknown = UnknownIds::kError;  // The policy for values that map to no id.
  int64_t default_id = 0;
  int table = -1;  // The table whose metric counts the unknown values, or -1.
  RowLength length = {};
  std::vector<Scaling> scaling = {};  // Empty, one for all columns, or one for each column.
  std::string default_json = {};      // The value to use if the input is missing. Empty if none.

  int64_t longer_by = 0;  // How much a row's first size exceeds the size that `row_shape` names.
  // The fewest and the most ids that a bag's row may hold once it is prepared.
  std::optional<std::pair<int64_t, int64_t>> ids_per_row = std::nullopt;
  int as_long_as = -1;  // The index of a bag that must have as many ids as this one in each row.
  std::optional<BagView> view = std::nullopt;

  bool takes_text() const { return mapping && mapping->takes_text(); }
  // Whether a request's rows may differ in length.
  bool is_ragged() const { return bag || length.most; }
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
  int bag_input;  // The input whose offsets divide the ids into rows, or -1 for a tensor of ids.
  UnknownIds unknown;
  int64_t default_id;
  int64_t padding_id;                             // An id that pooling leaves out, or -1.
  std::optional<IdRecipe> recipe = std::nullopt;  // Computes the ids from their source.
};

struct OutputSpec {
  std::string name;
  DType dtype;
  std::optional<Shape> row_shape;  // As in InputSpec. If absent, the matching feature's shape.
  bool masked = false;             // Whether the model may set values to -inf on purpose.
};

struct Limits {
  int64_t rows;
  int64_t ids;
  int64_t lookup_bytes;
  int json_depth;
};

// The role of a tensor in its group. A group is one input, the `sparse.*` tensors, or the labels.
enum Part { kValues, kLengths, kOffsets, kWeights, kPartCount };

// A schema never changes after construction. Every request to the model shares it.
struct Schema : std::enable_shared_from_this<Schema> {
  // Throws invalid_argument if the specs contradict each other.
  Schema(std::vector<InputSpec> inputs, std::vector<FeatureSpec> features,
         std::vector<OutputSpec> outputs, int score_output, bool score_is_logit, Limits limits,
         std::shared_ptr<ModelStats> stats);

  // An input's group is its index. The groups of `sparse.*` and of the labels follow the inputs.
  int keyed_group() const { return static_cast<int>(inputs.size()); }
  int label_group() const { return keyed_group() + 1; }

  const std::vector<InputSpec> inputs;  // The views come last.
  const std::vector<FeatureSpec> features;
  const std::vector<OutputSpec> outputs;
  const int score_output;  // -1 if no output is a click probability.
  const bool score_is_logit;
  const Limits limits;
  const std::shared_ptr<ModelStats> stats;
  std::map<std::string, std::pair<int, Part>, std::less<>> tensor_names;  // Gives (group, part).
  int sent_inputs = 0;  // The number of inputs that aren't views.
  bool has_weights = false;
  bool has_defaults = false;
  int folded_features = 0;  // The number of features that have a recipe.
};

}  // namespace embserve
