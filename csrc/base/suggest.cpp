#include "base/suggest.h"

#include <algorithm>
#include <cctype>
#include <utility>
#include <vector>

#include "base/error.h"

namespace embserve {
namespace {

// Returns a similarity from 0 to 1, based on the longest common subsequence and ignoring case.
double likeness(std::string_view a, std::string_view b) {
  std::vector<size_t> longest(b.size() + 1);
  for (const unsigned char c : a) {
    for (size_t i = 0, diagonal = 0; i < b.size(); ++i) {
      const bool same = std::tolower(c) == std::tolower(static_cast<unsigned char>(b[i]));
      const size_t best = same ? diagonal + 1 : std::max(longest[i], longest[i + 1]);
      diagonal = std::exchange(longest[i + 1], best);
    }
  }
  return 2.0 * static_cast<double>(longest.back()) / static_cast<double>(a.size() + b.size());
}

}  // namespace

std::string suggest(std::string_view name, std::span<const std::string_view> known) {
  constexpr size_t kLongestCompared = 100, kMostListed = 40;
  constexpr double kNearEnough = 0.6;
  const auto like = [&](std::string_view own) {
    return likeness(name.substr(0, kLongestCompared), own);
  };
  const auto nearest = std::ranges::max_element(known, {}, like);
  if (nearest != known.end() && like(*nearest) >= kNearEnough) {
    return text("did you mean ", quote(*nearest), "?");
  }
  std::string choices = "the choices are: ";
  for (size_t i = 0; i < std::min(known.size(), kMostListed); ++i) {
    choices += text(i ? ", " : "", known[i]);
  }
  return choices + (known.size() > kMostListed ? ", ..." : "");
}

}  // namespace embserve
