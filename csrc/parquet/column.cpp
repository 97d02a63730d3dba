#include "parquet/column.h"

#include <algorithm>
#include <bit>

#include "parquet/thrift.h"

namespace embserve::parquet {
namespace {

constexpr size_t kLongestBound = 256;

template <class T>
std::string_view bytes_of_number(const T& number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

template <class T>
std::span<const T> elements_of(const std::vector<uint8_t>& bytes) {
  return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
}

// Each copy doubles the part that the next one copies.
void repeat_end(std::vector<uint8_t>& bytes, size_t first, int64_t times) {
  size_t done = bytes.size() - first;
  const size_t all = done * (times + 1);
  bytes.resize(first + all);
  for (; done < all; done *= 2) {
    memcpy(&bytes[first + done], &bytes[first], std::min(done, all - done));
  }
}

void append_levels(std::string& page, std::span<const uint8_t> levels, unsigned highest) {
  const size_t start = page.append(sizeof(uint32_t), '\0').size();
  append_runs(page, levels, std::bit_width(highest));
  const auto size = static_cast<uint32_t>(page.size() - start);
  memcpy(&page[start - sizeof size], &size, sizeof size);
}

// The numbers are those of the format's PageHeader, DataPageHeader and DictionaryPageHeader.
void append_page(std::string& out, std::string_view page, bool is_dictionary, int64_t count,
                 Encoding encoding) {
  Thrift header(out);
  header.structure(Thrift::kElement, [&] {
    header.i32(1, is_dictionary ? 2 : 0);
    for (const int size_field : {2, 3}) header.i32(size_field, page.size());
    header.structure(is_dictionary ? 7 : 5, [&] {
      header.i32(1, count);
      header.i32(2, encoding);
      if (is_dictionary) return;
      for (const int levels_field : {3, 4}) header.i32(levels_field, kRunsAndBits);
    });
  });
  out += page;
}

}  // namespace

void Column::add_nulls(int64_t count) {
  if (count == 0) return;
  rows_ += count;
  definitions_.resize(definitions_.size() + count, 0);
  if (depth_) repetitions_.resize(definitions_.size(), 0);
}

void Column::add_bare_rows(int64_t count) {
  rows_ += count;
  definitions_.resize(definitions_.size() + count, defined());
}

void Column::add_lists(std::span<const int32_t> starts) {
  const size_t count = starts.size() - 1;
  size_t next = definitions_.size(), end = next;
  for (size_t i = 0; i < count; ++i) end += std::max(starts[i + 1] - starts[i], 1);
  rows_ += count;
  definitions_.resize(end, defined());
  repetitions_.resize(end, 1);
  for (size_t i = 0; i < count; ++i) {
    repetitions_[next] = 0;
    if (starts[i + 1] == starts[i]) definitions_[next] = 1;
    next += std::max(starts[i + 1] - starts[i], 1);
  }
}

void Column::add_nested_row(const int32_t* sizes) {
  ++rows_;
  add_nested(sizes, 0, 0);
}

void Column::add_nested(const int32_t* sizes, int level, uint8_t repetition) {
  if (level == depth_ || sizes[level] == 0) {
    definitions_.push_back(2 * level + 1);
    repetitions_.push_back(repetition);
    return;
  }
  for (int32_t i = 0; i < sizes[level]; ++i)
    add_nested(sizes, level + 1, i ? level + 1 : repetition);
}

void Column::add_numbers(const std::byte* numbers, int64_t count) {
  const auto* const first = reinterpret_cast<const uint8_t*>(numbers);
  values_.insert(values_.end(), first, first + count * size_of(dtype_));
}

void Column::add_text(std::string_view text) {
  if (values_.empty() || dictionary_[last_code_] != text) last_code_ = dictionary_.add(text);
  const auto* const first = reinterpret_cast<const uint8_t*>(&last_code_);
  values_.insert(values_.end(), first, first + sizeof last_code_);
}

void Column::repeat_row(Mark since, int64_t times) {
  rows_ += times;
  repeat_end(definitions_, since.levels, times);
  if (depth_) repeat_end(repetitions_, since.levels, times);
  repeat_end(values_, since.bytes, times);
}

void Column::clear() {
  rows_ = 0;
  for (auto* bytes : {&definitions_, &repetitions_, &values_}) bytes->clear();
  dictionary_ = {};
}

Chunk Column::encode(std::string& out) const {
  Chunk chunk{kPlain, std::ssize(definitions_), 0, {}};
  std::string page;
  if (dictionary_.size()) {
    for (int64_t code = 0; code < dictionary_.size(); ++code) {
      page += bytes_of_number(static_cast<uint32_t>(dictionary_[code].size()));
      page += dictionary_[code];
    }
    const size_t start = out.size();
    append_page(out, page, /*is_dictionary=*/true, dictionary_.size(), kPlain);
    chunk.dictionary_bytes = out.size() - start;
    page.clear();
  }
  if (depth_) append_levels(page, repetitions_, depth_);
  append_levels(page, definitions_, defined());
  if (!values_.empty()) encode_values(page, chunk);
  append_page(out, page, /*is_dictionary=*/false, chunk.levels, chunk.encoding);
  return chunk;
}

// The bounds let a reader skip other models and times. Only those that cost nothing are given.
void Column::encode_values(std::string& page, Chunk& chunk) const {
  if (dtype_ == DType::kBool) return append_bits(page, values_, 1);
  if (dtype_ == DType::kBytes) {
    const int width = std::max<int>(std::bit_width<uint64_t>(dictionary_.size() - 1), 1);
    append_runs(page += static_cast<char>(width), elements_of<uint32_t>(values_), width);
    chunk.encoding = kDictionary;
    if (dictionary_.size() == 1 && dictionary_[0].size() <= kLongestBound) {
      chunk.bounds.emplace(dictionary_[0], dictionary_[0]);
    }
    return;
  }
  if (dtype_ == DType::kInt64) {
    int64_t lowest = INT64_MAX, highest = INT64_MIN;
    for (const int64_t number : elements_of<int64_t>(values_)) {
      lowest = std::min(lowest, number), highest = std::max(highest, number);
    }
    chunk.bounds.emplace(bytes_of_number(lowest), bytes_of_number(highest));
    if (static_cast<uint64_t>(highest) - static_cast<uint64_t>(lowest) <= INT32_MAX) {
      chunk.encoding = kDeltas;
      return append_deltas(page, elements_of<int64_t>(values_));
    }
  }
  page.append(reinterpret_cast<const char*>(values_.data()), values_.size());
}

}  // namespace embserve::parquet
