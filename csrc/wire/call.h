#pragma once

#include "wire/reply.h"

namespace embserve {

// One inference, from the tensors that arrive to the reply. One thread uses it at a time.
class Call {
 public:
  // Both check the tensors' structure, and borrow their memory until `bind`. A body with no
  // `json_bytes` is that of `:predict`.
  Call(std::shared_ptr<const Schema> schema, std::shared_ptr<Context> context, Message message);
  Call(std::shared_ptr<const Schema> schema, std::shared_ptr<Context> context,
       std::string_view body, std::optional<size_t> json_bytes);
  Call(const Call&) = delete;

  // For the model's `ids` stage, before `bind`.
  OwnedTensor input(int index, bool weights) const;

  // Checks the values, and makes the request.
  void bind(std::span<const TensorView> computed);

  // Once the request has ended; both throw what it failed with.
  std::vector<OwnedTensor> take_outputs();
  ReplyPlan::Reply reply() { return plan_->encode(*request(), take_outputs()); }

  int64_t rows() const { return rows_; }
  size_t input_bytes() const;
  // Once it is bound: the memory that its outputs and its reply will take.
  int64_t expected_bytes() const { return expected_bytes_; }
  const std::shared_ptr<Request>& request() const;
  const std::shared_ptr<Context>& context() const { return context_; }
  // One for each label, once the outputs are taken.
  const std::vector<float>& labelled_scores() const { return labelled_scores_; }

 private:
  void sort_inputs();

  const Nanos started_ = monotonic_now();
  const std::shared_ptr<const Schema> schema_;
  const std::shared_ptr<Context> context_;
  Message message_;
  std::optional<Inputs> inputs_;
  std::optional<ReplyPlan> plan_;
  std::shared_ptr<Request> request_;
  std::vector<float> labelled_scores_;
  int64_t rows_ = 0;
  int64_t expected_bytes_ = 0;
};

}  // namespace embserve
