// A checked request, as it goes through the queue and the batches and collects its outputs.
#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "request/inputs.h"
#include "telemetry/context.h"

namespace embserve {

// The size of a request, a batch or a queue.
struct Work {
  int64_t rows = 0;
  int64_t ids = 0;
};

// Borrows contiguous rows that start `stride` bytes apart.
struct RowsView {
  DType dtype;
  Shape row_shape;
  const std::byte* data;
  int64_t stride;
  bool shared = false;  // Whether there is one row for each request, which all its rows get.
};

// The results of the work on a request's shared rows, which all the request's pieces read.
struct SharedWork {
  Buffer<float> embeddings;
  Buffer<std::byte> hoisted;
  std::weak_ptr<const void> program;  // The dense program that made `hoisted`.
};

// A request owns its buffers. Its inputs never change after construction, so workers read them
// without a lock. Its outputs are behind a lock.
class Request {
 public:
  struct Bags {
    int64_t first;    // The index in `offsets` of the feature's first bag.
    int64_t count;    // 1 if the feature is a shared row.
    Shape row_shape;  // The shape of the lookup's result for one row.
  };

  // `computed` holds the outputs of the model's `ids` stage. Throws a RequestError.
  Request(std::shared_ptr<const Schema> schema, const Inputs& inputs,
          std::span<const TensorView> computed, std::shared_ptr<Context> context);

  // Returns the work of some rows. The ids of shared rows count once, with row 0.
  Work work(int64_t begin, int64_t end) const;
  bool has_shared_rows() const { return has_shared_rows_; }
  // Returns the ids in the shared sequences, which is what repeating those costs for each row.
  int64_t shared_sequence_ids() const;
  bool shared(const Bags& bags) const { return bags.count != rows; }
  bool merges_with(const Request& other) const;

  // Both return true if this call ended the request, by delivering its last rows or by failing it.
  bool deliver(int64_t begin, int64_t end, std::span<const RowsView> outputs);
  bool fail(const RequestError& error);

  // Call this once, after the request has ended. Throws the request's error if it failed.
  std::vector<OwnedTensor> take_outputs();
  size_t answer_bytes() const;
  // These two predict the size of the outputs. `inputs` are those that the request was made from.
  double output_bytes(const Inputs& inputs) const;
  double output_row_bytes(int output, const Inputs& inputs) const;

  const std::shared_ptr<const Schema> schema;
  const std::shared_ptr<Context> context;
  const int64_t rows;

  std::vector<Bags> features;
  std::vector<int64_t> offsets;  // The bags' bounds in `ids`, one feature after another, from 0.
  Buffer<int64_t> ids;
  Buffer<float> weights;  // One for each id. Allocated only if some feature takes weights.
  std::vector<OwnedTensor> dense_inputs;
  std::vector<float> labels;
  std::vector<float> label_weights;

  // These must be set before the request is queued.
  Nanos deadline = INT64_MAX;  // A time on the monotonic clock.
  bool refuses_non_finite = true;
  std::weak_ptr<void> waiter;  // Whatever is to hear that the request has ended.

  // It is null until the first piece has run, and stays null if the request runs in one piece.
  Synchronized<std::shared_ptr<const SharedWork>> shared_work;

 private:
  struct Answer {
    std::vector<OwnedTensor> outputs;
    int64_t rows = 0;
    std::optional<RequestError> failure;
  };

  void take_features(const Inputs& inputs, std::span<const TensorView> computed);
  void append_bags(const FeatureSpec& feature, const Inputs& inputs, const Shape& shape);
  std::optional<RequestError> take_ids(const FeatureSpec& feature, const TensorView& source);
  std::optional<RequestError> resolve_ids(const FeatureSpec& feature, const Bags& bags);
  void take_labels(const Input& sent);
  std::vector<OwnedTensor> empty_outputs() const;

  bool has_shared_rows_ = false;
  Synchronized<Answer> answer_;
};

}  // namespace embserve
