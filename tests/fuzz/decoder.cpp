// A libFuzzer target: bytes, through decoding, binding, the queue and a batch, to the reply.
// Whatever isn't a reply or a 4xx is a finding. An input is a body, with `|` before its binary
// tensors. Each is tried on every route that reads one, and on a model that takes raw values.
#include <cstdlib>

#include "batch/queue.h"
#include "experiments/log_table.h"
#include "runtime/pipeline.h"
#include "telemetry/stores.h"
#include "wire/call.h"
#include "wire/row_update.h"
#include "wire/unit.h"

namespace embserve {
namespace {

constexpr int64_t kTableRows = 8;
constexpr Nanos kHour = 3'600'000'000'000;

// Bare tables, with one input of each kind. Limits are low, so that short bodies reach them.
struct Model {
  explicit Model(bool raw) {
    add_ids("a", Pooling::kSum, UnknownIds::kError, /*dim=*/1, /*weighted=*/true);
    add_ids("b", Pooling::kMean, UnknownIds::kSkip, /*dim=*/3).padding_id = 0;
    add_ids("c", Pooling::kNone, UnknownIds::kDefault, /*dim=*/2).default_id = 1;
    add_dense("x", DType::kFp32, Shape{-1, 2}, /*optional=*/false);
    add_dense("y", DType::kInt32, Shape{}, /*optional=*/true);
    if (raw) take_raw_values();
    schema = std::make_shared<Schema>(
        inputs, features, outputs, /*score_output=*/0, /*score_is_logit=*/true,
        Limits{.rows = 16, .ids = 64, .lookup_bytes = 768, .json_depth = 8}, stats);
  }

  void take_raw_values() {
    const int32_t lengths[] = {1, 2, 0};
    const int64_t rows[] = {1, 7, 9};
    inputs[0].mapping = {.kind = IdMapping::kVocabulary,
                         .vocabulary = std::make_shared<Vocabulary>("u17", lengths, rows),
                         .whole_entries = true};
    inputs[0].length = {.most = 3, .keep_last = true};
    inputs[0].table = 0;
    inputs[1].mapping = {.kind = IdMapping::kHash, .size = kTableRows};
    inputs[1].default_json = "[]";
    inputs[2].mapping = {.kind = IdMapping::kBuckets, .boundaries = {0.5, 2}};
    inputs[2].unknown = UnknownIds::kSkip;
    inputs[2].length = {.most = 3, .padded = true, .pad_left = true};
    inputs[3].scaling = {{0, -5, 5, true, 1, 2}, {std::nullopt, -INFINITY, INFINITY, false, 0, 1}};
    inputs[3].default_json = "[[1, 2]]";
    add_ids("d", Pooling::kNone, UnknownIds::kError, /*dim=*/1).recipe = {
        .columns = {1, 0},
        .row_shape = {2},
        .steps = {{IdRecipe::Step::kMultiply, {3}}},
        .field_starts = {0, 4},
        .field_sizes = {4, 4}};
    inputs.back().mapping = {.kind = IdMapping::kModulus, .size = 3};
    inputs.back().default_json = "[0, 1]";
    inputs[0].ids_per_row = {0, 2};
    add_view("a:ids", BagView::kIds, DType::kInt64, Shape{-2});
    add_view("a:weights", BagView::kWeights, DType::kFp32, Shape{1});
    add_view("a:lengths", BagView::kLengths, DType::kInt64, Shape{});
  }

  FeatureSpec& add_ids(const char* name, Pooling pooling, UnknownIds unknown, int64_t dim,
                       bool weighted = false) {
    const int index = static_cast<int>(inputs.size());
    const bool pooled = pooling != Pooling::kNone;
    inputs.push_back({.name = name,
                      .bag = pooled,
                      .dtype = DType::kInt64,
                      .weighted = weighted,
                      .holds_ids = true});
    outputs.push_back({name, DType::kFp32, pooled ? std::optional(Shape{dim}) : std::nullopt});
    plan.add(tables.emplace_back(kTableRows * dim, 0.5f).data(), kTableRows, dim, RowType::kFp32,
             pooling);
    return features.emplace_back(
        FeatureSpec{.name = name,
                    .table = 0,
                    .table_rows = kTableRows,
                    .dim = dim,
                    .pooling = pooling,
                    .ids = {Source::kInput, index},
                    .weights = {weighted ? Source::kInputWeights : Source::kNothing, index},
                    .bag_input = pooled ? index : -1,
                    .unknown = unknown,
                    .padding_id = -1});
  }

  void add_dense(const char* name, DType dtype, Shape row_shape, bool optional) {
    inputs.push_back({.name = name,
                      .dtype = dtype,
                      .row_shape = row_shape,
                      .optional = optional,
                      .feeds_dense = !optional});
  }

  void add_view(const char* name, BagView::Of of, DType dtype, Shape row_shape) {
    add_dense(name, dtype, row_shape, /*optional=*/false);
    inputs.back().view = {.bag = 0, .of = of};
  }

  std::vector<InputSpec> inputs;
  std::vector<FeatureSpec> features;
  std::vector<OutputSpec> outputs;
  std::vector<std::vector<float>> tables;
  LookupPlan plan;
  std::shared_ptr<ModelStats> stats =
      std::make_shared<ModelStats>("m", "1", std::vector<std::string>{"t"});
  std::shared_ptr<const Schema> schema;
};

void run(const Model& model, const ContextGuard& guard, const Body& body) {
  deadline_in(body, *model.schema, /*opened=*/0);
  body.format == Body::kPredict
      ? unit_in(body.bytes, *model.schema, model.schema->inputs[0].name)
      : unit_in(read_tensors(body, *model.schema), *model.schema, model.schema->inputs[0].name);
  Context& context = *guard.context();
  context.is_served = true;
  context.log_entry = std::make_shared<LogEntry>(
      std::make_shared<LogForm>(model.schema.get(), nullptr, false, LogForm::Names()), context);
  Call call(model.schema, guard.context(), body);
  call.bind({});
  call.request()->deadline = INT64_MAX;  // So that an input always takes the same path.
  Queue queue(/*batch_budget=*/{2, 16}, /*capacity=*/{16, 64});
  if (call.rows()) queue.push(call.request(), /*ticket=*/0);
  for (std::vector<Piece> pieces; !(pieces = queue.take()).empty();) {
    Batch batch(std::move(pieces));
    Pipeline(model.plan, default_isa(), nullptr).run(batch, /*threads=*/1);
  }
  call.reply();
  if (call.rows()) LogTable(context.log_entry->form).append(*context.log_entry);
}

void serve(const Model& model, const Body& body) {
  static const auto stores =
      std::make_shared<Stores>(StoreSettings{4, kHour, kHour, 1 << 12, kHour, false});
  ContextGuard guard(stores, model.stats, /*traceparent=*/"");
  try {
    run(model, guard, body);
    guard.close(200, "");
  } catch (const RequestError& error) {
    if (!error.is_callers_fault()) throw;
    guard.close(400, name_of(error.kind));
  }
  if (!stores->trace(guard.context()->id) || stores->open_contexts() != 0) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const Model models[] = {Model(/*raw=*/false), Model(/*raw=*/true)};

  std::string joined(data, size);
  const size_t json_bytes = std::min(joined.find('|'), size);
  joined.erase(json_bytes, 1);
  const std::vector<char> memory(joined.begin(), joined.end());  // With nothing readable after it.
  const std::string_view body(memory.data(), memory.size());

  for (const Model& model : models) {
    serve(model, {Body::kInfer, body, json_bytes});
    serve(model, {Body::kPredict, body});
    serve(model, {Body::kGrpc, {data, size}});
  }
  try {
    const RowUpdate update = read_row_update(body, json_bytes, /*max_depth=*/8);
    if (update.values.size() != update.count() * update.width) std::abort();
  } catch (const RequestError& error) {
    if (!error.is_callers_fault()) throw;
  }
  return 0;
}

}  // namespace embserve
