// Builds and changes an index. `index_search.cpp` searches it.
#include "retrieval/index.h"

#include <cfloat>
#include <numeric>

#include "base/thread_pool.h"

namespace embserve {
namespace {

constexpr int64_t kItemsInATask = 4096;
// An item strays if it is further from its center than this share of the first items were.
constexpr double kUsualShare = 0.95;

}  // namespace

float inverse_length(std::span<const float> vector) {
  double squares = 0;  // The square of 1e-20 is too small for a float.
  for (const double element : vector) squares += element * element;
  const double inverse = 1 / std::sqrt(squares);
  return inverse <= FLT_MAX ? static_cast<float>(inverse) : 0;
}

template <class Use>
void Index::read_all(std::span<const int32_t> items, int threads, Use use) {
  const int tasks = static_cast<int>(ceil_div(std::ssize(items), kItemsInATask));
  parallel_for(tasks, threads, [&](int task) {
    std::vector<float> scratch(dim());
    const int64_t end = std::min((task + 1) * kItemsInATask, std::ssize(items));
    for (int64_t i = task * kItemsInATask; i < end; ++i) {
      if (!vectors_->has(items[i])) continue;
      const std::span vector(vectors_->read(items[i], scratch.data()), scratch.size());
      if (!can_be_searched(vector)) continue;
      if (cosine_) {
        const float inverse = inverse_lengths_[items[i]] = inverse_length(vector);
        std::ranges::transform(vector, scratch.begin(), [&](float x) { return x * inverse; });
      }
      use(i, cosine_ ? scratch.data() : vector.data());
    }
  });
}

Index::Index(std::shared_ptr<const ItemVectors> vectors, bool cosine, std::vector<float> centers,
             std::span<const int32_t> items, int threads)
    : partitions(std::move(centers), vectors->dim), vectors_(std::move(vectors)), cosine_(cosine) {
  std::vector<float> distances;
  const std::vector<int32_t> homes = choose_partitions(items, threads, distances);
  std::erase_if(distances, [](float own) { return std::isnan(own); });
  if (!distances.empty()) {
    const auto usual = distances.begin() + static_cast<int64_t>(kUsualShare * distances.size());
    std::ranges::nth_element(distances, usual);
    farthest_ = *usual;
  }
  std::vector<int64_t> sizes(partitions.count() + 1);
  for (const int32_t home : homes) {
    if (home != kAbsent) ++sizes[home];
  }
  const int64_t block_bytes = CodeList::block_bytes(dim(), vectors_->biased);
  memory_.reserve((std::ssize(items) / kBlockItems + partitions.count()) * block_bytes);
  std::byte* next = memory_.data();
  for (int partition = 0; partition <= partitions.strays(); ++partition) {
    const int64_t room = ceil_div<int64_t>(sizes[partition], kBlockItems);
    lists_.emplace_back(dim(), vectors_->biased, std::exchange(next, next + room * block_bytes),
                        room);
    const float inverse = inverse_length({partitions.center(partition), size_t(dim())});
    if (inverse > 0) longest_center_ = std::max(longest_center_, 1 / inverse);
  }
  insert(items, homes, threads);
}

// Returns kAbsent for an item that has no vector. Sets each item's squared distance from its
// center, or NaN if it has no vector or there is only one partition.
std::vector<int32_t> Index::choose_partitions(std::span<const int32_t> items, int threads,
                                              std::vector<float>& distances) {
  const size_t end = items.empty() ? 0 : std::ranges::max(items) + size_t{1};
  homes_.resize(std::max(homes_.size(), end));
  positions_.resize(homes_.size());
  if (cosine_) inverse_lengths_.resize(homes_.size());
  std::vector<int32_t> homes(items.size(), kAbsent);
  distances.assign(items.size(), NAN);
  read_all(items, threads, [&](int64_t i, const float* vector) {
    const float bias = vectors_->bias(items[i]);
    homes[i] = partitions.nearest(vector, bias);
    if (partitions.count() == 1) return;
    const float* const center = partitions.center(homes[i]);
    const auto squared = [](float a, float b) { return (a - b) * (a - b); };
    distances[i] = std::transform_reduce(vector, vector + dim(), center,
                                         squared(bias, center[dim()]), std::plus(), squared);
  });
  return homes;
}

void Index::insert(std::span<const int32_t> items, std::span<const int32_t> homes, int threads) {
  std::vector<int64_t> sizes;
  for (const CodeList& list : lists_) sizes.push_back(list.size());
  for (size_t i = 0; i < items.size(); ++i) {
    if (homes[i] == kAbsent) continue;
    if (held_[items[i]]) throw std::invalid_argument("an item is listed twice");
    held_.set(items[i]);
    ++size_;
    homes_[items[i]] = static_cast<uint16_t>(homes[i]);
    positions_[items[i]] = static_cast<int32_t>(sizes[homes[i]]++);
    largest_bias_ = std::max(largest_bias_, std::abs(vectors_->bias(items[i])));
  }
  for (size_t partition = 0; partition < lists_.size(); ++partition) {
    lists_[partition].resize(sizes[partition]);
  }
  read_all(items, threads, [&](int64_t i, const float* vector) {
    lists_[homes[i]].set(search_kernels(), positions_[items[i]], items[i], vector,
                         partitions.center(homes[i]), vectors_->bias(items[i]));
  });
}

void Index::put(std::span<const int32_t> items, int threads) {
  erase(items);
  std::vector<float> distances;
  std::vector<int32_t> homes = choose_partitions(items, threads, distances);
  for (size_t i = 0; i < items.size(); ++i) {
    if (distances[i] > farthest_) homes[i] = partitions.strays();
  }
  insert(items, homes, threads);
}

void Index::erase(std::span<const int32_t> items) {
  for (const int32_t item : items) {
    if (!held_[item]) continue;
    CodeList& list = lists_[homes_[item]];
    positions_[list.item(list.size() - 1)] = positions_[item];
    list.erase(positions_[item]);
    held_.set(item, false);
    --size_;
  }
}

int64_t Index::bytes() const {
  int64_t total = std::ssize(homes_) * (sizeof(uint16_t) + sizeof(int32_t)) +
                  std::ssize(inverse_lengths_) * sizeof(float);
  for (const CodeList& list : lists_) total += list.bytes();
  return total;
}

}  // namespace embserve
