#pragma once

#include "batch/batch.h"
#include "dense/program.h"

namespace embserve {

// Runs a whole batch in one call, without Python. It serves bare tables, and models whose dense
// stage is a single native graph. Any number of threads may call `run` at once.
class Pipeline {
 public:
  // The source of one graph input: a dense input of the batch, or a feature's lookup result.
  struct Feed {
    bool from_lookup;
    int index;
  };

  // `plan`, `graph` and `remote` must outlive the pipeline. Bare tables pass a null graph.
  Pipeline(const LookupPlan& plan, Isa isa, const DenseGraph* graph, std::vector<Feed> feeds,
           const RemoteLookup* remote = nullptr);

  // Returns the largest batch that one core runs in about a millisecond, with the tables in RAM.
  Work brief_work() const;

  // Returns the tickets of the requests that ended with the batch.
  std::vector<int64_t> run(Batch& batch, int threads) const;

 private:
  struct Dense {
    Dense(const DenseGraph& graph, const std::vector<bool>& shared);

    DenseProgram program;
    KernelCalls kernels;
  };

  static std::vector<RowsView> features_in(const Batch& batch, const float* pooled);
  std::vector<RowsView> run_graph(Batch& batch, const BatchLayout& layout, std::byte* merged,
                                  float* pooled, int threads) const;
  std::vector<RowsView> run_dense(const Dense& dense, Batch& batch, std::span<const Matrix> inputs,
                                  int threads) const;

  const LookupPlan& plan_;
  const RemoteLookup* remote_;
  Isa isa_;
  const DenseGraph* graph_;
  std::vector<Feed> feeds_;
  std::optional<Dense> unshared_;  // The program for batches that have no shared rows.
};

}  // namespace embserve
