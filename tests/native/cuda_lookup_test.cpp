// The CUDA kernel's own source, run on the host over a simulated grid.
#include <memory>
#include <set>

#include "lookup_case.h"
#include "tables/cuda/grid.h"

namespace embserve::testing {
namespace {

// Between two barriers threads run one after another, in either order.
class SimulatedBlock {
 public:
  explicit SimulatedBlock(bool reversed) : reversed_(reversed) {
    memset(window_.get(), 0xff, sizeof(cuda::Window));  // NaN, and pointers to nowhere.
  }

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

  template <class Test>
  int last_where(Test test) {
    int lane = cuda::kWarpThreads - 1;
    while (lane > 0 && !test(lane)) --lane;
    return lane;
  }

  void barrier() {}
  cuda::Window& window() { return *window_; }

 private:
  bool reversed_;
  std::unique_ptr<cuda::Window> window_ = std::make_unique<cuda::Window>();
};

}  // namespace

TEST(cuda_lookup_matches_the_reference_on_a_simulated_grid) {
  std::set<bool> balanced;
  for (int multiprocessors : {1, 132}) {
    check_lookup([&](const LookupCall& call) {
      LookupStatus status = LookupStatus::kOk;
      const cuda::Launch launch = cuda::plan_launch(call, call.features, &status, multiprocessors);
      for (int i = 0; launch.row_type != cuda::kMixedTypes && i < call.feature_count; ++i) {
        CHECK(static_cast<int>(call.features[i].type) == launch.row_type);
      }
      balanced.insert(launch.balanced);
      for (int row = 0; row < launch.rows; ++row) {
        for (uint32_t column = 0; column < launch.columns; ++column) {
          SimulatedBlock block(/*reversed=*/column % 2);
          cuda::run_block<cuda::kMixedTypes>(launch, column, row, block);
        }
      }
      return status;
    });
  }
  CHECK(balanced.size() == 2);
}

}  // namespace embserve::testing
