// Looks at one request's inputs and reply on behalf of all that wants to know of them: the
// explanation, the input counters, the prediction log and feedback.
#pragma once

#include "experiments/log_entry.h"
#include "telemetry/context.h"

namespace embserve {

// One thread uses an observer at a time, and calls its methods in this order. It borrows nothing
// but the context.
class Observer {
 public:
  struct SentLabels {
    std::span<const float> values, weights;  // Each is empty, or has one for each request's row.
  };

  explicit Observer(Context& context) : context_(context) {}

  // Either stage may be null. An inference has only `main`, which in a recommendation ranks.
  void see_inputs(const Inputs* main, const Inputs* query, bool explains);
  // Takes the catalog's key for each of the request's rows, or one that they share, or none.
  // If they are exactly the values of one of `main`'s inputs, `input` saves the log a copy.
  void see_keys(std::span<const std::optional<std::string_view>> keys, int input = -1);

  // These take the reply's rows. An output that isn't returned is logged only if it is one value.
  void see_output(int output, const OwnedTensor& values, bool is_returned);
  void see_scores(std::span<const float> scores);
  // `order` has the request's row for each of the reply's, or is empty if those are the same.
  void see_reply(int64_t rows, std::vector<int64_t> order, std::vector<float> probabilities,
                 SentLabels labels);

  // Returns JSON, or nothing if the request hasn't asked for it.
  const std::string& explanation() const { return explanation_; }
  // Returns the memory that what it has seen will take until the reply has been written.
  size_t bytes() const;

 private:
  Context& context_;
  std::string explanation_;
  std::vector<uint64_t> key_digests_;
};

}  // namespace embserve
