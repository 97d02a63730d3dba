#pragma once

#include "request/request.h"
#include "wire/message.h"

namespace embserve {

// Checks the caller's reply options before the request is queued, and later encodes the reply.
class ReplyPlan {
 public:
  // Throws a RequestError if the options don't fit the model.
  ReplyPlan(const Schema& schema, RequestOptions options);

  struct Reply {
    std::string body;
    size_t json_bytes;  // The length of the JSON if binary tensors follow it, and otherwise 0.
  };

  // Estimates the memory that the request's outputs and its encoded reply will take together.
  double expected_bytes(const Request& request, const Inputs& inputs) const;

  // With `top_k`, keeps the best rows of each output, and returns their places in the request.
  std::vector<int64_t> keep_top(std::vector<OwnedTensor>& outputs) const;
  // `explanation` is JSON, or is empty. The trace counts the time since `started` as encoding.
  Reply encode(const Request& request, const std::vector<OwnedTensor>& outputs,
               std::string_view explanation, Nanos started) const;

  bool returns(int output) const { return std::ranges::count(choices_, output, &Choice::output); }
  const RequestOptions& options() const { return options_; }

 private:
  struct Choice {
    int output;  // The position after the model's last output stands for top-k's `index`.
    bool binary;
  };

  void write_outputs(JsonWriter& json, const Schema& schema,
                     const std::vector<OwnedTensor>& outputs) const;
  void write_predictions(JsonWriter& json, const Schema& schema,
                         const std::vector<OwnedTensor>& outputs) const;

  Reply as_json(const Request& request, const std::vector<OwnedTensor>& outputs, std::string body,
                std::string_view explanation, Nanos started) const;
  Reply as_protobuf(const Request& request, const std::vector<OwnedTensor>& outputs,
                    std::string body, std::string_view explanation, Nanos started) const;

  RequestOptions options_;
  std::vector<Choice> choices_;
  int ranked_by_ = 0;
};

// Writes one row of an output. If `bare`, a list of one value is written as that value.
void write_row(JsonWriter& json, const OwnedTensor& output, int64_t row, bool bare);

float as_probability(const Schema& schema, float score);
// Returns the click probability of each row, or an empty vector if the model names no score.
std::vector<float> scores_in(const Schema& schema, const std::vector<OwnedTensor>& outputs);

}  // namespace embserve
