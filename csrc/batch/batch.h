// Merges pieces of requests into one batch, runs its lookup, and hands each request its outputs.
#pragma once

#include "base/isa.h"
#include "batch/remote_lookup.h"
#include "request/request.h"
#include "tables/plan.h"

namespace embserve {

// Consecutive rows of one request. The ticket is the number that was pushed with the request.
struct Piece {
  std::shared_ptr<Request> request;
  int64_t ticket;
  int64_t begin;
  int64_t end;
};

// The byte offsets of a merged batch's parts. They share one block of memory, so one copy moves the
// batch to a device. The dense inputs come first, so their offsets depend only on their shapes.
struct BatchLayout {
  std::vector<int64_t> dense_inputs;
  int64_t dense_rows;
  bool repeats_shared;
  int64_t slots;
  int64_t offsets;
  int64_t ids;
  int64_t weights;  // -1 if no feature takes weights.
  int64_t bytes;

  // The lookup's result has rows of `stride` floats, and each feature starts at its column. A lone
  // request's shared features follow the last row, from `shared_start`, unless they are repeated.
  std::vector<int64_t> columns;
  int64_t stride;
  int64_t shared_start;
  int64_t floats;
};

// Pieces with equal row shapes, which run together. One thread uses a batch at a time. It calls
// `lay_out`, `merge`, `look_up` and `finish`, in that order.
class Batch {
 public:
  explicit Batch(std::vector<Piece> pieces);

  int64_t rows() const { return rows_; }
  int64_t id_count() const { return id_count_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  // Returns the first request. Every piece has the same row shapes as this request.
  const Request& first() const { return *pieces_.front().request; }

  // With shared rows repeated, the embeddings are a [rows, width] matrix, with a feature's results
  // from `column(feature)`.
  int64_t column(int feature) const { return columns_[feature]; }
  int64_t width() const { return columns_.back(); }

  // These return true for a shared row. All requests of a batch share the same inputs.
  bool shares_feature(int feature) const { return first().shared(first().features[feature]); }
  bool shares_dense_input(int input) const {
    return first().dense_inputs[input].shape[0] != first().rows;
  }

  bool is_piece_with_shared_rows() const {
    return first().has_shared_rows() && rows_ < first().rows;
  }
  // Leaves the shared features out of the lookup, because an earlier piece has looked them up.
  void leave_out_shared_features();

  // Each dense input is padded to `dense_rows` rows with copies of its first row. Unless
  // `repeat_shared` is set, a shared input has one row for each request.
  BatchLayout lay_out(int64_t dense_rows, bool repeat_shared) const;
  void merge(const BatchLayout& layout, std::byte* memory);

  // Looks up the features whose tables `plan` holds. The other features come from `remote`, or take
  // no columns of `out` if `remote` is null. A shared feature gets one row for each request.
  void look_up(const LookupPlan& plan, Isa isa, const BatchLayout& layout, const std::byte* memory,
               float* out, int threads, const RemoteLookup* remote = nullptr);

  // Adds the time since the previous stage ended to `stage`.
  void end_stage(Stage stage) { record.stages[stage] += stopwatch_.lap(); }

  // Either call ends the batch, and returns the tickets of the requests that ended with the batch.
  std::vector<int64_t> finish(std::span<const RowsView> outputs);
  std::vector<int64_t> fail(const RequestError& error);

  BatchRecord record;

 private:
  void count_ids();
  void lay_out_embeddings(BatchLayout& layout) const;
  std::pair<int64_t, int64_t> bag_range(const Piece& piece, int feature) const;
  int64_t merged_bytes(const BatchLayout& layout, int input) const;
  void merge_dense(const BatchLayout& layout, std::byte* memory) const;
  void publish_record();

  const Nanos started_ = monotonic_now();
  Stopwatch stopwatch_;
  std::vector<Piece> pieces_;
  std::vector<int64_t> columns_;
  std::vector<int64_t> ids_by_table_;
  int64_t rows_ = 0;
  int64_t bag_count_ = 0;
  int64_t id_count_ = 0;
  Nanos latest_deadline_ = 0;
  bool has_shared_bags_ = true;
};

}  // namespace embserve
