// Searches an index.
#include <numeric>

#include "base/buffer.h"
#include "base/thread_pool.h"
#include "retrieval/index.h"

namespace embserve {
namespace {

// Scoring one item's vector, wherever it lies, takes about as long as scanning this many codes.
constexpr int64_t kCodesPerVector = 16;
// A filter that allows no more items than this always gets the exact result.
constexpr int64_t kFewItems = 2000;
// A filter is narrow if it allows at most one item in this many.
constexpr int64_t kNarrowFilter = 8;
// Waking another thread pays only for about this many codes.
constexpr int64_t kLeastCodesInATask = 1 << 16;
constexpr size_t kVectorsScoredAtOnce = 16;
// Most searches for a few items end within this many partitions.
constexpr int kUsualProbes = 24;

Kernel search_kernel(const char* name, const char* rows, const char* accumulator) {
  return {name, "cpu", name_of(default_isa()), "", rows, accumulator, "fp32"};
}

int tasks_for(int64_t codes, int threads) {
  return static_cast<int>(std::clamp<int64_t>(codes / kLeastCodesInATask, 1, threads));
}

// Returns the `count` ids with the highest scores, the highest first. Equal scores go by id.
std::vector<Found> best_of(std::span<const int32_t> ids, std::span<const float> scores,
                           int64_t count) {
  const float lowest = search_kernels().floor_of_best(scores.data(), std::ssize(scores), count);
  thread_local Buffer<int64_t> memory;
  int64_t* const keys = memory.reserve(scores.size() + 1);
  size_t kept = 0;
  for (size_t i = 0; i < scores.size(); ++i) {
    keys[kept] = i;
    kept += scores[i] >= lowest;
  }
  // One integer that orders by score and then by id makes each comparison one instruction.
  for (int64_t& key : std::span(keys, kept)) {
    key = -code_of_float(scores[key]) * (int64_t{1} << 32) + ids[key];
  }
  kept <= kMostSortedByRank ? search_kernels().sort_few(keys, kept) : std::sort(keys, keys + kept);
  std::vector<Found> best(std::min<size_t>(count, kept));
  for (size_t i = 0; i < best.size(); ++i) {
    best[i] = {static_cast<int32_t>(keys[i]), float_of_code<float>(-(keys[i] >> 32))};
  }
  return best;
}

int64_t count_at_least(std::span<const float> scores, float floor) {
  return std::ranges::count_if(scores, [=](float score) { return score >= floor; });
}

std::vector<Found> best_partitions(std::span<const float> scores, int64_t count) {
  std::vector<int32_t> partitions(scores.size());
  std::iota(partitions.begin(), partitions.end(), 0);
  return best_of(partitions, scores, count);
}

}  // namespace

// One search on its way through the codes. A copy may scan other blocks on another thread.
class Index::Scanner {
 public:
  Scanner(const Index& index, Search& search)
      : search(search),
        query(as_searched(index, search.query)),
        coded(search_kernels(), query),
        survivors(std::min(search.count, index.size_)),
        index_(index),
        margin_(coded.sure_margin),
        // This covers the rounding of the score at the center, and of adding the bias.
        slack_(0x1p-22f * ((index.dim() + 8) * coded.length * index.longest_center_ +
                           4 * index.largest_bias_)) {}

  // Makes the bounds hold for most items, rather than for all, so that fewer items survive.
  void approximate() { margin_ = coded.likely_margin; }

  // Scans some blocks from `first` on, but none from `end` on. Returns the block to go on from.
  int64_t scan(int partition, int64_t first, int64_t end) {
    if (partition != std::exchange(partition_, partition)) {
      const float* const center = index_.partitions.center(partition);
      search_kernels().dots(query.data(), &center, 1, index_.dim(), &at_center_);
    }
    const CodeList& list = index_.lists_[partition];
    const float base = at_center_ + slack_;
    CodeList::Hits hits;
    end =
        list.scan(search_kernels(), coded, margin_, survivors.threshold() - base, first, end, hits);
    if (hits.count == 0) return end;
    int allowed[std::size(hits.positions)], count = 0;
    for (int i = 0; i < hits.count; ++i) {
      allowed[count] = i;
      count += search.allowed[list.item(hits.positions[i])];
    }
    for (float& bound : std::span(hits.bounds, hits.count)) bound += base;
    survivors.reserve(count);
    for (const int i : std::span(allowed, count)) {
      const float width = 2 * (list.scale(hits.positions[i]) * margin_ + slack_);
      survivors.add(list.item(hits.positions[i]), hits.bounds[i] - width, hits.bounds[i]);
    }
    hits_ += hits.count;
    allowed_hits_ += count;
    survivors.prune_if_due();
    return end;
  }

  // A bias counts as one more dimension, in which every query is 1.
  float length() const { return std::hypot(coded.length, index_.vectors_->biased ? 1.f : 0.f); }
  std::vector<float> at_centers() const { return index_.partitions.scores(query.data(), coded); }

  // Returns the lowest score of a center whose partition is worth a visit. `last` is the score of
  // the last result so far, and `share` is the share of the items near the query that are allowed.
  float lowest_center(float last, double share) const {
    return static_cast<float>(last - length() * index_.partitions.gap_for(search.count / share));
  }

  float lowest_center() const {
    return lowest_center(survivors.threshold(), (allowed_hits_ + 1.0) / (hits_ + 1));
  }

  Search& search;
  const std::vector<float> query;
  const CodedQuery coded;
  Survivors survivors;

 private:
  static std::vector<float> as_searched(const Index& index, std::vector<float> vector) {
    if (std::ssize(vector) != index.dim() || !can_be_searched(vector)) {
      throw std::invalid_argument("a query must be finite, and as wide as the items' vectors");
    }
    const float factor = index.cosine_ ? inverse_length(vector) : 1;
    for (float& element : vector) element *= factor;
    return vector;
  }

  const Index& index_;
  float margin_;
  const float slack_;
  int partition_ = -1;
  float at_center_ = 0;
  int64_t hits_ = 0, allowed_hits_ = 0;  // Items that have reached the threshold of their time.
};

void Index::search(std::span<Search* const> searches, int threads) const {
  std::vector<Scanner> whole;
  for (Search* const search : searches) {
    search->allowed.keep(held_);
    const int64_t allowed = search->allowed.count();
    search->count = std::min(search->count, allowed);
    search->found.clear();
    if (search->count == 0) continue;
    Scanner scanner(*this, *search);
    if (!search->exact && allowed > kFewItems && search_nearest(scanner, allowed, threads))
      continue;
    if ((allowed - search->count) * kCodesPerVector <= size_) {
      search->kernel = search_kernel("search_direct", "fp32", "fp32");
      search->searched += allowed;
      finish(scanner, search->allowed.items(), threads);
    } else {
      search->kernel = search_kernel("search_exact", "int8", "int32");
      search->searched += size_;
      whole.emplace_back(*this, *search);
    }
  }
  scan_all(whole, threads);
  for (Scanner& scanner : whole) {
    scanner.survivors.prune();
    finish(scanner, scanner.survivors.items(), threads);
  }
}

// Returns false if an exact search would cost little more.
bool Index::search_nearest(Scanner& scanner, int64_t allowed, int threads) const {
  Search& search = scanner.search;
  const int64_t count = partitions.count();
  // The results usually lie in partitions that hold two or three times as many allowed items.
  const int64_t probes = kUsualProbes + 2 * search.count * count / allowed;
  if (partitions.reaches.empty() || probes >= count) return false;
  if (allowed * kNarrowFilter <= size_) {
    search.kernel = search_kernel("search_partitioned", "fp32", "fp32");
    score_nearest(scanner, probes, allowed);
    return true;
  }
  if (!scan_nearest(scanner, probes, count / 2)) return false;
  search.kernel = search_kernel("search_partitioned", "int8", "int32");
  finish(scanner, scanner.survivors.items(), threads);
  return true;
}

// Under a narrow filter, most codes in a partition are those of barred items. This therefore scores
// the allowed items' vectors alone: those in the `wanted` nearest partitions, then more as needed.
void Index::score_nearest(const Scanner& scanner, int64_t wanted, int64_t allowed) const {
  Search& search = scanner.search;
  const SearchKernels& kernels = search_kernels();
  std::vector<float> at_centers = scanner.at_centers();
  at_centers.push_back(NAN);  // The strays are taken first, and so in no later round.
  // It goes through the allowed items, or else through the near partitions' items if they're fewer.
  const bool is_listed = 3 * allowed < wanted * size_ / partitions.count();
  const std::vector<int32_t> listed = is_listed ? search.allowed.items() : std::vector<int32_t>();
  std::vector<int32_t> items;
  std::vector<float> scores;
  const auto take = [&](std::span<const int32_t> among, auto is_wanted) {
    size_t end = items.size();
    items.resize(end + among.size());
    for (const int32_t item : among) {
      items[end] = item;
      end += is_wanted(item);
    }
    items.resize(end);
  };

  const auto is_allowed = [&](int32_t item) { return search.allowed[item]; };
  take(lists_[partitions.strays()].prefetched_items(), is_allowed);
  const size_t strays_taken = items.size();
  for (float ceiling = INFINITY, lowest = -INFINITY; ceiling > lowest; wanted *= 2) {
    const float floor =
        std::max(lowest, kernels.floor_of_best(at_centers.data(), partitions.count(), wanted));
    const auto is_next = [&](int at) {
      return (at_centers[at] >= floor) & (at_centers[at] < ceiling);
    };
    if (is_listed) {
      take(listed, [&](int32_t item) { return is_next(homes_[item]); });
    } else {
      std::vector<std::span<const int32_t>> near;
      for (int partition = 0; partition < partitions.count(); ++partition) {
        if (is_next(partition)) near.push_back(lists_[partition].prefetched_items());
      }
      for (const auto among : near) take(among, is_allowed);
    }
    const size_t first = scores.size();
    scores.resize(items.size());
    score(scanner.query.data(), std::span(items).subspan(first), scores.data() + first);
    const double passed = 1.0 * count_at_least(at_centers, floor) * size_ / partitions.count();
    const float last = kernels.floor_of_best(scores.data(), std::ssize(scores), search.count);
    lowest = scanner.lowest_center(last, (items.size() - strays_taken + 1) / (passed + 1));
    ceiling = floor;
  }
  search.found = best_of(items, scores, search.count);
  search.searched += std::ssize(items);
}

// Visits the partitions from the nearest on, until the next center scores too far below the last
// result. A filter lowers that result, so the search goes further by itself. It puts `wanted`
// partitions in order at first, and returns false once it seems to need `most`.
bool Index::scan_nearest(Scanner& scanner, int64_t wanted, int64_t most) const {
  if (wanted >= most) return false;
  scanner.approximate();
  const std::vector<float> at_centers = scanner.at_centers();
  const auto scan_whole = [&](int partition) {
    const CodeList& list = lists_[partition];
    for (int64_t block = 0; block < list.block_count();) {
      block = scanner.scan(partition, block, list.block_count());
    }
    scanner.search.searched += list.size();
  };
  scan_whole(partitions.strays());
  for (int64_t visited = 0; wanted < most;) {
    const std::vector<Found> order = best_partitions(at_centers, wanted);
    for (; visited < wanted; ++visited) {
      const auto [partition, at_center] = order[visited];
      if (at_center < scanner.lowest_center()) return true;
      if (visited + 1 < wanted) lists_[order[visited + 1].item].prefetch();
      scan_whole(partition);
    }
    scanner.survivors.prune();
    wanted = std::min(2 * visited, count_at_least(at_centers, scanner.lowest_center()));
    if (wanted <= visited) return true;
  }
  return false;
}

void Index::scan_all(std::span<Scanner> scanners, int threads) const {
  if (scanners.empty()) return;
  int64_t blocks = 0;
  for (const CodeList& list : lists_) blocks += list.block_count();
  const int tasks = tasks_for(size_ * std::ssize(scanners), threads);
  const std::vector<Scanner> fresh(scanners.begin(), scanners.end());
  std::vector<std::vector<Scanner>> copies(tasks - 1, fresh);
  parallel_for(tasks, threads, [&](int task) {
    int64_t begin = blocks * task / tasks, end = blocks * (task + 1) / tasks;
    for (int partition = 0; end > 0; ++partition) {
      const int64_t own = lists_[partition].block_count(), last = std::min(end, own);
      for (int64_t block = std::max<int64_t>(begin, 0), next = 0; block < last; block = next) {
        // The first scanner brings these blocks into the cache for the others.
        for (Scanner& scanner : task == 0 ? scanners : copies[task - 1]) {
          next = scanner.scan(partition, block, last);
        }
      }
      begin -= own;
      end -= own;
    }
  });
  for (const std::vector<Scanner>& copy : copies) {
    for (size_t i = 0; i < copy.size(); ++i) scanners[i].survivors.add(copy[i].survivors);
  }
}

void Index::finish(const Scanner& scanner, std::span<const int32_t> items, int threads) const {
  std::vector<float> scores(items.size());
  const int tasks = tasks_for(std::ssize(items) * kCodesPerVector, threads);
  parallel_for(tasks, threads, [&](int task) {
    const size_t begin = items.size() * task / tasks, end = items.size() * (task + 1) / tasks;
    score(scanner.query.data(), items.subspan(begin, end - begin), scores.data() + begin);
  });
  scanner.search.found = best_of(items, scores, scanner.search.count);
}

void Index::score(const float* query, std::span<const int32_t> items, float* scores) const {
  thread_local Buffer<float> memory;
  float* const scratch = memory.reserve(kVectorsScoredAtOnce * dim());
  const auto group_at = [&](size_t first) {
    first = std::min(first, items.size());
    return items.subspan(first, std::min(kVectorsScoredAtOnce, items.size() - first));
  };
  vectors_->prefetch(group_at(0));
  for (size_t first = 0; first < items.size(); first += kVectorsScoredAtOnce) {
    vectors_->prefetch(group_at(first + kVectorsScoredAtOnce));
    const float* rows[kVectorsScoredAtOnce];
    int count = 0;
    for (const int32_t item : group_at(first)) {
      rows[count] = vectors_->read(item, scratch + count * dim());
      ++count;
    }
    search_kernels().dots(query, rows, count, dim(), scores + first);
  }
  for (size_t i = 0; i < items.size() && (cosine_ || vectors_->biased); ++i) {
    scores[i] = scores[i] * (cosine_ ? inverse_lengths_[items[i]] : 1) + vectors_->bias(items[i]);
  }
}

std::pair<std::vector<float>, std::vector<float>> Index::best_and_centers(std::vector<float> query,
                                                                          int64_t depth) const {
  Search exact{std::move(query), held_, depth, /*exact=*/true};
  search(std::array{&exact}, 1);
  const Scanner scanner(*this, exact);
  const std::vector<float> at_centers = scanner.at_centers();
  const float length = scanner.length() > 0 ? scanner.length() : 1;
  std::vector<float> best, centers;
  for (const auto [item, score] : exact.found) {
    best.push_back(score / length);
    centers.push_back(at_centers.at(homes_[item]) / length);
  }
  return {best, centers};
}

}  // namespace embserve
