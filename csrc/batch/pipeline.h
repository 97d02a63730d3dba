#pragma once

#include "batch/batch.h"
#include "dense/program.h"

namespace embserve {

// Runs a whole batch in one call, for a model that needs nothing but the CPU lookup and, if it has
// a dense half, one program. Any number of threads may run it at once.
class Pipeline {
 public:
  // One of the program's inputs: a dense input of the batch, or what the lookup gave for a feature.
  struct Feed {
    bool from_lookup;
    int index;
  };

  // Borrows the plan and the program. With no program, each feature is an output.
  Pipeline(const LookupPlan& plan, Isa isa, const DenseProgram* program, std::vector<Feed> feeds);

  // Returns what `Batch::finish` does.
  std::vector<int64_t> run(Batch& batch, int threads) const;

 private:
  static std::vector<RowsView> features_in(const Batch& batch, const float* pooled);
  std::vector<RowsView> run_program(Batch& batch, const BatchLayout& layout, std::byte* merged,
                                    float* pooled, int threads) const;

  const LookupPlan& plan_;
  Isa isa_;
  const DenseProgram* program_;
  std::vector<Feed> feeds_;
  std::vector<int64_t> feed_widths_;
  BatchRecord program_kernels_;
};

}  // namespace embserve
