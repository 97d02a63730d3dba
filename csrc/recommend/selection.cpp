#include "recommend/selection.h"

#include <algorithm>
#include <unordered_map>

namespace embserve {
namespace {

bool ranks_before(const Candidate& a, const Candidate& b) {
  if (a.score != b.score) return a.score > b.score;
  return a.product != b.product ? a.product > b.product : a.item < b.item;
}

// Counts the chosen items that hold each value of one column.
class Quota {
 public:
  Quota(const CatalogColumn& column, int64_t most) : column_(column), most_(most) {}

  bool admits(int32_t item) {
    return std::ranges::all_of(codes_of(item), [&](int64_t code) {
      const auto count = counts_.find(code);
      return count == counts_.end() || count->second < most_;
    });
  }

  void count(int32_t item) {
    for (const int64_t code : codes_of(item)) ++counts_[code];
  }

  Bitmap turned_away() const {
    std::vector<CodeRange> full;
    for (const auto& [code, count] : counts_) {
      if (count >= most_) full.push_back({code, code});
    }
    std::ranges::sort(full);
    return column_.holders(full);
  }

 private:
  const std::vector<int64_t>& codes_of(int32_t item) {
    const auto [first, count] = column_.cell(item);
    codes_.clear();
    for (int64_t at = first; at < first + count; ++at) codes_.push_back(column_.codes()[at]);
    std::ranges::sort(codes_);
    codes_.erase(std::ranges::unique(codes_).begin(), codes_.end());
    return codes_;
  }

  const CatalogColumn& column_;
  const int64_t most_;
  std::unordered_map<int64_t, int64_t> counts_;
  std::vector<int64_t> codes_;
};

}  // namespace

Selection select_best(std::span<Candidate> candidates, const Question& asked,
                      const Catalog& catalog) {
  std::vector<Quota> quotas;
  for (const auto [column, most] : asked.limits) quotas.emplace_back(catalog.columns[column], most);
  Selection selection;
  // A search returns its items in order. Others are sorted a part at a time, as they are needed.
  auto sorted =
      std::ranges::is_sorted(candidates, ranks_before) ? candidates.end() : candidates.begin();
  for (auto next = candidates.begin(); next != candidates.end(); ++next) {
    if (next == sorted) {
      sorted += std::min(candidates.end() - next, asked.top_k + 4 * (next - candidates.begin()));
      std::partial_sort(next, sorted, candidates.end(), ranks_before);
    }
    if (!std::ranges::all_of(quotas, [&](Quota& own) { return own.admits(next->item); })) continue;
    for (Quota& quota : quotas) quota.count(next->item);
    selection.chosen.push_back(*next);
    if (std::ssize(selection.chosen) == asked.top_k) return selection;
  }
  for (const Quota& quota : quotas) selection.crowded_out.add(quota.turned_away());
  return selection;
}

}  // namespace embserve
