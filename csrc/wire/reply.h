#pragma once

#include "request/request.h"
#include "wire/message.h"

namespace embserve {

// What a caller wants of the reply, checked against the model before the request is queued.
class ReplyPlan {
 public:
  // Throws a RequestError.
  ReplyPlan(const Schema& schema, RequestOptions options);

  struct Reply {
    std::string body;
    size_t json_bytes;  // Binary tensors follow, if `binary`.
    bool binary;
  };

  // The memory that the request's outputs and its encoded reply will take together.
  double expected_bytes(const Request& request, const Inputs& inputs) const;

  // Also notes in the request's context the scores that the caller gets.
  Reply encode(const Request& request, std::vector<OwnedTensor> outputs) const;

  const RequestOptions& options() const { return options_; }

 private:
  struct Choice {
    int output;  // One past the model's own is `index`.
    bool binary;
  };

  void write_outputs(JsonWriter& json, const Schema& schema,
                     const std::vector<OwnedTensor>& outputs) const;
  void write_predictions(JsonWriter& json, const Schema& schema,
                         const std::vector<OwnedTensor>& outputs) const;

  RequestOptions options_;
  std::vector<Choice> choices_;
  int ranked_by_ = 0;
};

// The click probability of each row, or nothing if the model names no score.
std::vector<float> scores_in(const Schema& schema, const std::vector<OwnedTensor>& outputs);

}  // namespace embserve
