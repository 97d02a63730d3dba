#pragma once

#include "experiments/log_queue.h"
#include "serving/alarms.h"
#include "serving/budget.h"
#include "serving/workers.h"
#include "telemetry/stores.h"

namespace embserve {

// How a request ends. If `cause` is empty, it was answered.
struct Outcome {
  int status;
  std::string cause;
  std::string body;  // The reply, or the error's message.
  size_t json_bytes = 0;
};

// The codes under which outcomes are recorded. The transports choose them.
struct Statuses {
  int answered;
  std::vector<int> by_kind;
};

// What all the versions and ports of one server share. Any thread may use it.
struct Commons {
  // Says what the caller is told of an exception that native code doesn't know.
  using Explain = std::function<Outcome(std::exception_ptr, RequestId, const std::string& model)>;

  Outcome answer(std::string body, size_t json_bytes = 0) const {
    return {statuses.answered, "", std::move(body), json_bytes};
  }

  Outcome refusal(const RequestError& error) const {
    const int status = statuses.by_kind.at(static_cast<int>(error.kind));
    return {status, std::string(name_of(error.kind)), error.what()};
  }

  const std::shared_ptr<Stores> stores;
  const std::shared_ptr<Budget> budget;
  const Statuses statuses;
  const Explain explain;
  Workers workers;
  const std::shared_ptr<LogQueue> log = nullptr;  // Null unless predictions are logged.
  Alarms alarms = {};
};

}  // namespace embserve
