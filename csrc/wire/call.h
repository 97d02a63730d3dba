#pragma once

#include "catalog/catalog.h"
#include "experiments/observer.h"
#include "wire/reply.h"

namespace embserve {

struct Body {
  enum Format { kInfer, kPredict, kGrpc };

  Format format;
  std::string_view bytes;
  size_t json_bytes = 0;  // For kInfer, the length of the JSON before the binary tensors.
};

// Reads only a body's timeout, for a request that has to wait before it is decoded.
Nanos deadline_in(const Body& body, const Schema& schema, Nanos opened);

// Parses a body that isn't of the format kPredict, for this schema or for any that is like it.
Message read_tensors(const Body& body, const Schema& schema);

// Takes one inference request from its body to its reply. One thread uses a call at a time.
class Call {
 public:
  // Both constructors check the tensors' structure, and borrow their memory until `bind`. A
  // `catalog` fills in the inputs that the request leaves out, and must not change until `bind`.
  Call(std::shared_ptr<const Schema> schema, std::shared_ptr<Context> context, Message message,
       const Catalog* catalog = nullptr);
  Call(std::shared_ptr<const Schema> schema, std::shared_ptr<Context> context, const Body& body,
       const Catalog* catalog = nullptr);
  Call(const Call&) = delete;

  // Returns a copy of an input or of its weights, for the `ids` stage. Call this before `bind`.
  OwnedTensor input(int index, bool weights) const;

  // Checks the values and builds the request. `computed` holds the outputs of the `ids` stage.
  void bind(std::span<const TensorView> computed);

  // Call one of these after the request has ended. Both throw the request's error if it failed.
  std::vector<OwnedTensor> take_outputs();
  ReplyPlan::Reply reply();

  int64_t rows() const { return rows_; }
  Nanos deadline() const { return deadline_for(plan_->options(), context_->opened); }
  size_t input_bytes() const { return message_.tensor_bytes(); }
  // After `bind`, returns an estimate of the memory that the outputs and the reply will take.
  int64_t expected_bytes() const { return expected_bytes_; }
  const std::shared_ptr<Request>& request() const;
  const std::shared_ptr<Context>& context() const { return context_; }
  // Returns one score for each of the request's labels, once the outputs have been taken.
  const std::vector<float>& labelled_scores() const { return labelled_scores_; }

 private:
  void sort_inputs(const Catalog* catalog, bool joins);
  void observe_inputs();
  void take_keys_from(const InputRows& sent);

  const Nanos started_ = monotonic_now();
  const std::shared_ptr<const Schema> schema_;
  const std::shared_ptr<Context> context_;
  Message message_;
  std::optional<Inputs> inputs_;
  std::optional<ReplyPlan> plan_;
  std::shared_ptr<Request> request_;
  Observer observer_{*context_};
  int key_input_ = -1;  // The input that holds the catalog's keys, if one does.
  std::vector<float> labelled_scores_;
  int64_t rows_ = 0;
  int64_t expected_bytes_ = 0;
};

}  // namespace embserve
