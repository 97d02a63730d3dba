#include "catalog/column.h"

#include <algorithm>
#include <stdexcept>

namespace embserve {
namespace {

constexpr int64_t kMostCodesWithHolders = 64;
// With more ranges than this, one search for each code is faster than one pass for each range.
constexpr size_t kMostPasses = 16;

// Returns the positions whose codes lie in some range. It may also hold some past the end.
Bitmap positions_in(const PackedInts& codes, std::span<const CodeRange> ranges) {
  Bitmap found(codes.size());
  const std::span<uint64_t> words = found.words();
  if (ranges.size() <= kMostPasses) {
    for (const CodeRange range : ranges) {
      const int64_t low = std::max(range.low, ~codes.highest());
      const int64_t high = std::min(range.high, codes.highest());
      if (low > high) continue;
      column_kernels().mark_range(codes.address(0), codes.width(), low, high, words.data(),
                                  std::ssize(words));
    }
    return found;
  }
  const auto mark = [&](auto passes) {
    codes.visit([&](const auto* all) {
      for (int64_t i = 0; i < codes.size(); ++i)
        words[i / 64] |= uint64_t{passes(all[i])} << i % 64;
    });
  };
  const uint64_t lowest = ranges.front().low, span = ranges.back().high - lowest;
  if (span > static_cast<uint64_t>(codes.size())) {
    mark([&](int64_t code) {
      const auto range = std::ranges::lower_bound(ranges, code, {}, &CodeRange::high);
      return range != ranges.end() && range->low <= code;
    });
    return found;
  }
  Bitmap wanted(span + 1);
  for (const CodeRange range : ranges) {
    for (uint64_t at = range.low - lowest; at <= range.high - lowest; ++at) wanted.set(at);
  }
  mark([&](int64_t code) { return wanted[code - lowest]; });
  return found;
}

}  // namespace

double CatalogColumn::number(int64_t code) const {
  switch (form.kind) {
    case ValueKind::kFloat32:
      return float_of_code<float>(static_cast<int32_t>(code));
    case ValueKind::kFloat64:
      return float_of_code<double>(code);
    case ValueKind::kTimestamp:
      return static_cast<double>(code) / 1e6;
    default:
      return static_cast<double>(code);
  }
}

// Each cell is a chain of cache misses, so each loop starts one link of every item's chain at once.
void CatalogColumn::prefetch(std::span<const int32_t> items) const {
  const auto each = [&](auto fetch) {
    for (const int32_t item : items) {
      if (present_[item]) fetch(item);
    }
  };
  if (form.is_list && !even_length_) {
    each([&](int32_t item) {
      __builtin_prefetch(starts_.address(item));
      __builtin_prefetch(lengths_.address(item));
    });
  }
  each([&](int32_t item) { __builtin_prefetch(codes_.address(cell(item).first)); });
  if (form.is_list || form.kind != ValueKind::kText) return;
  each([&](int32_t item) { dictionary.prefetch_place(codes_[item]); });
  each([&](int32_t item) { __builtin_prefetch(dictionary[codes_[item]].data()); });
}

int64_t CatalogColumn::bytes() const {
  return (1 + std::ssize(holders_)) * size_ / 8 + codes_.bytes() + starts_.bytes() +
         lengths_.bytes() + dictionary.bytes();
}

bool CatalogColumn::has_holders() const {
  return form.is_list && form.kind == ValueKind::kText &&
         dictionary.size() <= kMostCodesWithHolders;
}

Bitmap CatalogColumn::holders(std::span<const CodeRange> ranges) const {
  if (!form.is_list) {
    Bitmap found = positions_in(codes_, ranges);
    found.keep(present_);
    return found;
  }
  Bitmap found(size_);
  if (has_holders()) {
    for (const auto [low, high] : ranges) {
      for (int64_t code = low; code <= std::min(high, std::ssize(holders_) - 1); ++code) {
        found.add(holders_[code]);
      }
    }
    return found;
  }
  const Bitmap positions = positions_in(codes_, ranges);
  for (int64_t item = 0; item < size_; ++item) {
    const auto [first, count] = cell(item);
    bool holds = false;
    for (int64_t at = first; at < first + count; ++at) holds |= positions[at];
    found.words()[item / 64] |= uint64_t{holds} << item % 64;
  }
  return found;
}

void CatalogColumn::write(int64_t item, JsonWriter& json) const {
  const auto write_one = [&](int64_t code) {
    switch (form.kind) {
      case ValueKind::kText:
        return json.value(dictionary[code]);
      case ValueKind::kWhole:
        return json.value(code);
      case ValueKind::kFloat32:
        return json.value(static_cast<float>(number(code)));
      case ValueKind::kFloat64:
        return json.value(number(code));
      case ValueKind::kBoolean:
        return json.value(code != 0);
      case ValueKind::kTimestamp:
        return json.value(timestamp_text(code));
    }
  };
  const Cell own = cell(item);
  if (!present_[item]) return json.raw("null");
  if (!form.is_list) return write_one(codes_[own.first]);
  json.array([&] {
    for (int64_t at = own.first; at < own.first + own.count; ++at) write_one(codes_[at]);
  });
}

void CatalogColumn::note_holder(int64_t item, bool holds) {
  if (!has_holders()) return holders_.clear();
  holders_.resize(dictionary.size());
  const auto [first, count] = cell(item);
  for (int64_t at = first; at < first + count; ++at) holders_[codes_[at]].set(item, holds);
}

void CatalogColumn::set(int64_t item, std::span<const int64_t> codes) {
  const int64_t even_length = size_ == 0 ? std::ssize(codes) : std::exchange(even_length_, 0);
  if (item == size_) {
    form.is_list ? (starts_.push_back(0), lengths_.push_back(0)) : codes_.push_back(0);
    ++size_;
  }
  present_.set(item);
  if (!form.is_list) return codes_.set(item, codes.empty() ? 0 : codes[0]);
  note_holder(item, false);
  // A list that has outgrown its place moves to the end. Only a copy of the column frees the place.
  if (std::ssize(codes) > lengths_[item]) {
    starts_.set(item, codes_.size());
    for (size_t i = 0; i < codes.size(); ++i) codes_.push_back(0);
  }
  lengths_.set(item, std::ssize(codes));
  for (int64_t at = starts_[item]; const int64_t code : codes) codes_.set(at++, code);
  if (std::ssize(codes) == even_length) even_length_ = even_length;
  note_holder(item, true);
}

void CatalogColumn::set_null(int64_t item) {
  set(item, {});
  present_.set(item, false);
}

void CatalogColumn::copy(int64_t item, const CatalogColumn& from, int64_t from_item) {
  if (!from.present_[from_item]) return set_null(item);
  thread_local std::vector<int64_t> codes;
  codes.clear();
  const auto [first, count] = from.cell(from_item);
  for (int64_t at = first; at < first + count; ++at) {
    const int64_t code = from.codes_[at];
    codes.push_back(form.kind == ValueKind::kText ? dictionary.add(from.dictionary[code]) : code);
  }
  set(item, codes);
}

void CatalogColumn::divide(std::span<const bool> present, std::span<const int32_t> lengths) {
  const auto require = [&](bool holds) {
    if (!holds) throw std::invalid_argument("the arrays of column '" + form.name + "' disagree");
  };
  require(size_ == 0 && lengths.size() == (form.is_list ? present.size() : 0));
  int64_t end = 0;
  for (; size_ < std::ssize(present); ++size_) {
    present_.set(size_, present[size_]);
    const int64_t start = std::exchange(end, end + (form.is_list ? lengths[size_] : 1));
    require(start <= end && end <= codes_.size());
    if (form.is_list) {
      require(present[size_] || start == end);
      starts_.push_back(start);
      lengths_.push_back(end - start);
    }
    for (int64_t at = start; at < end && present[size_] && form.kind == ValueKind::kText; ++at) {
      require(0 <= codes_[at] && codes_[at] < dictionary.size());
    }
    note_holder(size_, true);
  }
  require(end == codes_.size());
  const bool is_even = std::ranges::adjacent_find(lengths, std::not_equal_to()) == lengths.end();
  if (is_even && !lengths.empty()) even_length_ = lengths[0];
}

}  // namespace embserve
