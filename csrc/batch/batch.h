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

  // The lookup writes a [rows, width] matrix. A feature's results start at `column(feature)`.
  int64_t column(int feature) const { return columns_[feature]; }
  int64_t width() const { return columns_.back(); }

  // These return true for a shared row. A request that has a shared row is alone in its batch.
  bool shares_feature(int feature) const { return first().shared(first().features[feature]); }
  bool shares_dense_input(int input) const {
    return first().dense_inputs[input].shape[0] != first().rows;
  }

  // Each dense input is padded to `dense_rows` rows with copies of its first row. Unless
  // `repeat_shared` is set, a shared input keeps its single row.
  BatchLayout lay_out(int64_t dense_rows, bool repeat_shared) const;
  void merge(const BatchLayout& layout, std::byte* memory);

  // Looks up the features whose tables `plan` holds. The other features come from `remote`, or take
  // no columns of `out` if `remote` is null. A shared feature is written to the first row only.
  void look_up(const LookupPlan& plan, Isa isa, const BatchLayout& layout, const std::byte* memory,
               float* out, int threads, const RemoteLookup* remote = nullptr);

  // Adds the time since the previous stage ended to `stage`.
  void end_stage(Stage stage) { record.stages[stage] += stopwatch_.lap(); }

  // Either call ends the batch, and returns the tickets of the requests that ended with the batch.
  std::vector<int64_t> finish(std::span<const RowsView> outputs);
  std::vector<int64_t> fail(const RequestError& error);

  BatchRecord record;

 private:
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
};

}  // namespace embserve
