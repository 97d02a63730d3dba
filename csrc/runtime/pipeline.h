#pragma once

#include "batch/batch.h"
#include "dense/program.h"

namespace embserve {

// Runs a whole batch in one call, for a model that needs nothing but the lookup and, if it has
// a dense half, one native graph. Any number of threads may run it at once.
class Pipeline {
 public:
  // One of the graph's inputs: a dense input of the batch, or what the lookup gave for a feature.
  struct Feed {
    bool from_lookup;
    int index;
  };

  // Borrows what it is given. With no graph, each feature is an output.
  Pipeline(const LookupPlan& plan, Isa isa, const DenseGraph* graph, std::vector<Feed> feeds,
           const RemoteLookup* remote = nullptr);

  // The most that takes about a millisecond on one core, with the tables in memory.
  Work brief_work() const;

  // Returns what `Batch::finish` does.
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
  std::optional<Dense> unshared_;
};

}  // namespace embserve
