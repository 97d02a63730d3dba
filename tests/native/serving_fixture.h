#pragma once

#include "batch/queue.h"
#include "check.h"
#include "runtime/pipeline.h"
#include "telemetry/stores.h"
#include "wire/call.h"

namespace embserve::testing {

constexpr Nanos kHour = 3'600'000'000'000;

// One weighted bag input `f`, summed over a table whose rows are 0.1, 0.2, 0.3 and 0.4.
struct Fixture {
  Fixture() { plan.add(rows, 4, 1, RowType::kFp32, Pooling::kSum); }

  std::unique_ptr<Call> decode(const ContextGuard& guard, std::string_view body,
                               size_t json_bytes) {
    auto call =
        std::make_unique<Call>(schema, guard.context(), Body{Body::kInfer, body, json_bytes});
    call->bind({});
    return call;
  }

  static std::string body_for(int id, std::string_view parameters) {
    return text(R"({"inputs":[{"name":"f","datatype":"INT32","shape":[3],"data":[)", id,
                ",0,0]}],\"parameters\":", parameters, "}");
  }

  std::unique_ptr<Call> ask(const ContextGuard& guard, int id, std::string_view parameters = "{}") {
    const std::string body = body_for(id, parameters);
    return decode(guard, body, body.size());
  }

  std::vector<int64_t> run(std::vector<Piece> pieces) {
    Batch batch(std::move(pieces));
    return Pipeline(plan, default_isa(), nullptr).run(batch, /*threads=*/1).value();
  }

  float rows[4] = {0.1f, 0.2f, 0.3f, 0.4f};
  LookupPlan plan;
  const std::shared_ptr<ModelStats> stats =
      std::make_shared<ModelStats>("m", "1", std::vector<std::string>{"t"});
  const std::shared_ptr<const Schema> schema = std::make_shared<Schema>(
      std::vector<InputSpec>{{"f", true, DType::kInt64, std::nullopt, true, false, true, false}},
      std::vector<FeatureSpec>{{"f",
                                0,
                                4,
                                1,
                                Pooling::kSum,
                                {Source::kInput, 0},
                                {Source::kInputWeights, 0},
                                0,
                                UnknownIds::kError,
                                0,
                                -1}},
      std::vector<OutputSpec>{{"f", DType::kFp32, Shape{1}}}, /*score_output=*/0, false,
      Limits{100, 1000, 1 << 20, 32}, stats);
  const std::shared_ptr<Stores> stores =
      std::make_shared<Stores>(StoreSettings{16, kHour, kHour, 1 << 14, kHour, false});
};

}  // namespace embserve::testing
