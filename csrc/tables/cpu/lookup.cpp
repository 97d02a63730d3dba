#include "tables/cpu/lookup.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/thread_pool.h"
#include "tables/cpu/kernel.h"

namespace embserve {
namespace {

// A task of this size takes about 50 µs, which is several times the cost of waking a pool thread.
constexpr double kLeastBytesPerTask = 1 << 20;
constexpr int kTasksPerThread = 4;

double bytes_moved(const LookupCall& call, int index) {
  const Feature& feature = call.features[index];
  const Slot slot = call.slot(index);
  const int64_t begin = call.offsets[slot.first_bag];
  const int64_t end = call.offsets[slot.first_bag + slot.bag_count];
  if (!feature.rows || !call.holds_ids(begin, end)) return 0;
  const int64_t results = feature.pooling == Pooling::kNone ? end - begin : slot.bag_count;
  return static_cast<double>(end - begin) * (feature.row_bytes + 64) +
         static_cast<double>(results) * feature.dim * sizeof(float);
}

// Splits the bags into tasks of about equal work. Task i runs from `cuts[i]` to `cuts[i + 1]`.
std::vector<BagPosition> cut_evenly(const LookupCall& call, double total, int tasks,
                                    BagPosition end) {
  std::vector<BagPosition> cuts{{0, 0}};
  double before = 0;
  for (int feature = 0; feature < call.feature_count; ++feature) {
    const double bytes = bytes_moved(call, feature);
    while (std::ssize(cuts) < tasks) {
      const double into_feature = total * static_cast<double>(cuts.size()) / tasks - before;
      if (into_feature >= bytes) break;
      const double bags = static_cast<double>(call.slot(feature).bag_count);
      cuts.push_back({feature, static_cast<int64_t>(std::max(into_feature, 0.0) / bytes * bags)});
    }
    before += bytes;
  }
  cuts.push_back(end);
  return cuts;
}

}  // namespace

LookupStatus lookup_on_cpu(const LookupCall& call, Isa isa, int threads) {
  if (call.feature_count == 0) return LookupStatus::kOk;
  if (!call.offsets_cover_ids()) return LookupStatus::kBadOffsets;
  const auto kernel = EMBSERVE_FOR_ISA(isa, pool_bags);
  const BagPosition end{call.feature_count - 1, call.slot(call.feature_count - 1).bag_count};

  double total = 0;
  for (int i = 0; threads > 1 && i < call.feature_count; ++i) total += bytes_moved(call, i);
  const int tasks =
      static_cast<int>(std::min<double>(total / kLeastBytesPerTask, threads * kTasksPerThread));
  if (tasks < 2) return kernel(call, {0, 0}, end);

  const std::vector<BagPosition> cuts = cut_evenly(call, total, tasks, end);
  std::atomic<LookupStatus> result = LookupStatus::kOk;
  parallel_for(static_cast<int>(cuts.size()) - 1, threads, [&](int task) {
    const LookupStatus status = kernel(call, cuts[task], cuts[task + 1]);
    if (status != LookupStatus::kOk) result = status;
  });
  return result;
}

}  // namespace embserve
