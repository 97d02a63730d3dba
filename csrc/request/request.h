#pragma once

#include "base/buffer.h"
#include "base/error.h"
#include "request/inputs.h"
#include "telemetry/context.h"

namespace embserve {

// What batches and queues are measured in.
struct Work {
  int64_t rows = 0;
  int64_t ids = 0;
};

struct OwnedTensor {
  DType dtype;
  Shape shape;
  Buffer<std::byte> data;

  OwnedTensor(DType dtype, const Shape& shape)
      : dtype(dtype), shape(shape), data(shape.count() * size_of(dtype)) {}
  int64_t row_bytes() const { return shape.without_rows().count() * size_of(dtype); }
};

// Rows `stride` bytes apart, each contiguous.
struct RowsView {
  DType dtype;
  Shape row_shape;
  const std::byte* data;
  int64_t stride;
};

// A request that is known to be good, in buffers of its own. Its inputs never change once it is
// made, so workers read them freely; its answer is behind a lock.
class Request {
 public:
  struct Bags {
    int64_t first;
    int64_t count;    // 1 if the feature's row is shared by all.
    Shape row_shape;  // Of what the lookup gives for one row.
  };

  // `computed` is what the model's `ids` stage made of the inputs. Throws a RequestError.
  Request(std::shared_ptr<const Schema> schema, const Inputs& inputs,
          std::span<const TensorView> computed, std::shared_ptr<Context> context);

  Work work(int64_t begin, int64_t end) const;
  bool shared(const Bags& bags) const { return bags.count != rows; }
  bool merges_with(const Request& other) const;

  // Both return whether this call ended the request.
  bool deliver(int64_t begin, int64_t end, std::span<const RowsView> outputs);
  bool fail(const RequestError& error);

  // Once it has ended, and only once. Throws what it failed with.
  std::vector<OwnedTensor> take_outputs();
  size_t answer_bytes() const;

  const std::shared_ptr<const Schema> schema;
  const std::shared_ptr<Context> context;
  const int64_t rows;

  std::vector<Bags> features;
  std::vector<int64_t> offsets;  // Feature-major, from 0.
  Buffer<int64_t> ids;
  Buffer<float> weights;  // If the model has any.
  std::vector<OwnedTensor> dense_inputs;
  std::vector<float> labels;
  std::vector<float> label_weights;
  bool labelled = false;

  // Set before it is queued. Monotonic.
  Nanos deadline = INT64_MAX;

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
  void take_labels(const Inputs& inputs);
  std::vector<OwnedTensor> empty_outputs() const;

  bool has_shared_rows_ = false;
  Synchronized<Answer> answer_;
};

}  // namespace embserve
