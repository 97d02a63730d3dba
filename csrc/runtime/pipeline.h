#pragma once

#include "batch/batch.h"
#include "dense/execution.h"

namespace embserve {

// Returns the inputs of a batch's dense program, without their addresses: the batch's dense inputs,
// and then its features.
std::vector<Feed> feeds_of(const Batch& batch);

// Runs a whole batch on the CPU in one call, which needs Python only for operations that are left
// to torch. Any number of threads may call any method at once.
class Pipeline {
 public:
  using Program = std::shared_ptr<const DenseProgram>;

  // `plan` and `remote` must outlive the pipeline. Bare tables pass a null program.
  Pipeline(const LookupPlan& plan, Isa isa, Program usual, const RemoteLookup* remote = nullptr);

  // Adds a program for batches that the usual one doesn't fit. Callers choose lengths and shared
  // inputs, so only the newest few programs are kept.
  void add(Program program);

  // Returns the largest batch that one core runs in about a millisecond, with the tables in RAM.
  Work brief_work() const;

  // Returns the tickets of the requests that ended with the batch. If no program fits the batch, it
  // returns nothing and leaves the batch as it was. If `own` is given, only that program is tried.
  std::optional<std::vector<int64_t>> run(Batch& batch, int threads, Program own = nullptr) const;

 private:
  class Run;

  const LookupPlan& plan_;
  const RemoteLookup* remote_;
  const Isa isa_;
  const Program usual_;
  Synchronized<std::shared_ptr<const std::vector<Program>>> others_;
};

}  // namespace embserve
