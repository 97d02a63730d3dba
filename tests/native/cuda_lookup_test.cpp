// The CUDA kernel's own source, run on the host over a simulated grid.
#include "lookup_case.h"
#include "tables/cuda/grid.h"

namespace embserve::testing {
namespace {

// Between two barriers threads run one after another, in either order.
class SimulatedBlock {
 public:
  explicit SimulatedBlock(bool reversed) : reversed_(reversed) {}

  template <class Step>
  void each_thread(Step step) {
    for (int i = 0; i < cuda::kBlockThreads; ++i) step(reversed_ ? cuda::kBlockThreads - 1 - i : i);
  }

  template <class Step>
  bool any_thread(Step step) {
    bool any = false;
    each_thread([&](int thread) { any |= step(thread); });
    return any;
  }

  void barrier() { ++barriers; }
  float* scratch() { return scratch_.data(); }

  int barriers = 0;

 private:
  bool reversed_;
  std::vector<float> scratch_ = std::vector<float>(cuda::kScratchFloats, NAN);
};

}  // namespace

TEST(cuda_lookup_matches_the_reference_on_a_simulated_grid) {
  for (int multiprocessors : {1, 132}) {
    int barriers = 0;
    check_lookup([&](const LookupCall& call) {
      LookupStatus status = LookupStatus::kOk;
      const cuda::Launch launch = cuda::plan_launch(call, call.features, &status, multiprocessors);
      for (int i = 0; launch.row_type != cuda::kMixedTypes && i < call.feature_count; ++i) {
        CHECK(static_cast<int>(call.features[i].type) == launch.row_type);
      }
      for (uint32_t index = 0; index < launch.blocks; ++index) {
        SimulatedBlock block(/*reversed=*/index % 2);
        cuda::run_block<cuda::kMixedTypes>(launch, index, block);
        barriers += block.barriers;
      }
      return status;
    });
    CHECK(barriers > 0);  // Some bags were shared among a block.
  }
}

}  // namespace embserve::testing
