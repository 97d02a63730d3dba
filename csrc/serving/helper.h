#pragma once

#include "batch/batch.h"
#include "serving/commons.h"
#include "wire/call.h"

namespace embserve {

// The parts of serving one version that are written in Python. A request to a wholly native model
// needs none of them. Any thread may call any method, but never while it holds a lock.
class Helper {
 public:
  struct DecodedQuestion {
    std::shared_ptr<void> job;
    Nanos deadline;
    int64_t expected_bytes;
  };

  virtual ~Helper() = default;

  // Computes the ids that no native program can, and binds the call.
  virtual void bind(const std::shared_ptr<Call>& call) = 0;
  // Runs a batch that has no native program yet, or that has failed in one, or that needs a GPU.
  virtual std::vector<int64_t> run(Batch batch) = 0;
  virtual DecodedQuestion decode_question(const std::shared_ptr<Context>& context,
                                          std::string_view body) = 0;
  virtual std::vector<Outcome> recommend(std::vector<std::shared_ptr<void>> jobs) = 0;
  virtual void count_labels(const std::shared_ptr<Call>& call) = 0;
  // Reports an output that isn't finite, of which the model's weights may be the cause.
  virtual void suspect() = 0;
};

}  // namespace embserve
