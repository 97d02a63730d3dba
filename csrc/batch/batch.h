#pragma once

#include "base/isa.h"
#include "batch/remote_lookup.h"
#include "request/request.h"
#include "tables/plan.h"

namespace embserve {

// Consecutive rows of one request. The ticket is whatever its sender chose to know it by.
struct Piece {
  std::shared_ptr<Request> request;
  int64_t ticket;
  int64_t begin;
  int64_t end;
};

// Where the parts of a merged batch lie in one block of memory, so that it can cross to a device in
// one copy. The dense inputs come first, and their places depend only on their shapes.
struct BatchLayout {
  std::vector<int64_t> dense_inputs;
  int64_t dense_rows;
  bool repeats_shared;
  int64_t slots;
  int64_t offsets;
  int64_t ids;
  int64_t weights;  // -1 if the model has none.
  int64_t bytes;
};

// Like pieces that run together. One thread uses it at a time: lay out, merge, look up, finish.
class Batch {
 public:
  explicit Batch(std::vector<Piece> pieces);

  int64_t rows() const { return rows_; }
  int64_t id_count() const { return id_count_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  // All pieces agree with its shapes.
  const Request& first() const { return *pieces_.front().request; }

  // The lookup gives a matrix, with each feature's results side by side in its rows.
  int64_t column(int feature) const { return columns_[feature]; }
  int64_t width() const { return columns_.back(); }

  // Whether one row stands for all. A request that has such a row is alone in its batch.
  bool shares_feature(int feature) const { return first().shared(first().features[feature]); }
  bool shares_dense_input(int input) const {
    return first().dense_inputs[input].shape[0] != first().rows;
  }

  // Dense inputs get `dense_rows` rows, of which those past the batch's own repeat its first.
  // Without `repeat_shared`, a shared one keeps its single row.
  BatchLayout lay_out(int64_t dense_rows, bool repeat_shared) const;
  void merge(const BatchLayout& layout, std::byte* memory);

  // Pools the features whose tables `plan` holds into `out`. The others come from `remote`, or
  // without one leave no gaps. A shared feature is written to the first row alone.
  void look_up(const LookupPlan& plan, Isa isa, const BatchLayout& layout, const std::byte* memory,
               float* out, int threads, const RemoteLookup* remote = nullptr);

  // Adds the time since the last such call to a stage.
  void end_stage(Stage stage) { record.stages[stage] += stopwatch_.lap(); }

  // Each ends the batch, and returns the tickets of the requests that ended with it.
  std::vector<int64_t> finish(std::span<const RowsView> outputs);
  std::vector<int64_t> fail(const RequestError& error);

  BatchRecord record;

 private:
  std::pair<int64_t, int64_t> bag_range(const Piece& piece, int feature) const;
  int64_t merged_bytes(const BatchLayout& layout, int input) const;
  void merge_dense(const BatchLayout& layout, std::byte* memory) const;
  Nanos latest_deadline() const;
  void publish_record();

  const Nanos started_ = monotonic_now();
  Stopwatch stopwatch_;
  std::vector<Piece> pieces_;
  std::vector<int64_t> columns_;
  std::vector<int64_t> ids_by_table_;
  int64_t rows_ = 0;
  int64_t bag_count_ = 0;
  int64_t id_count_ = 0;
};

}  // namespace embserve
