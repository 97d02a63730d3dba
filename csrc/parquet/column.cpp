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

void repeat_end(Block& block, size_t first, int64_t times) {
  size_t done = block.size() - first;
  const size_t all = done * (times + 1);
  std::byte* const row = block.grow<std::byte>(all - done) - done;
  if (done == sizeof(uint32_t)) {
    std::fill_n(reinterpret_cast<uint32_t*>(row) + 1, times, read_unaligned<uint32_t>(row));
    return;
  }
  // Each copy doubles the part that the next one copies.
  for (; done < all; done *= 2) memcpy(row + done, row, std::min(done, all - done));
}

// Parquet gives two levels to each value, null and empty list. The definition level counts the row,
// the lists and the elements that are present on the way to it. The repetition level says which
// list it continues, and is 0 at the start of a row.
struct Levels {
  void add(uint8_t definition, uint8_t repetition) {
    *definitions.grow<uint8_t>(1) = definition;
    *repetitions.grow<uint8_t>(1) = repetition;
  }

  void add_list(const int32_t* sizes, int level, int depth, uint8_t repetition) {
    if (level == depth || sizes[level] == 0) return add(2 * level + 1, repetition);
    for (int32_t i = 0; i < sizes[level]; ++i)
      add_list(sizes, level + 1, depth, i ? level + 1 : repetition);
  }

  Block definitions, repetitions;
};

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

void Column::add_text(std::string_view text) {
  // Most columns of text that have only one value so far will keep it.
  const bool is_usual = dictionary_.size() == 1 && dictionary_[0] == text;
  *values_.grow<uint32_t>(1) = is_usual ? 0 : dictionary_.add(text);
}

void Column::repeat_row(Mark since, int64_t times) {
  rows_ += times;
  repeat_end(shapes_, since.shapes, times);
  repeat_end(values_, since.values, times);
}

void Column::clear() {
  rows_ = 0;
  shapes_.shrink_to(0);
  values_.shrink_to(0);
  dictionary_ = {};
}

int64_t Column::encode_levels(std::string& page) const {
  const std::span<const int32_t> shapes = shapes_.as<int32_t>();
  Levels levels;
  if (depth_ == 0) {
    std::ranges::transform(shapes, levels.definitions.grow<uint8_t>(rows_),
                           [](int32_t shape) { return shape != kNull; });
  } else if (depth_ == 1) {
    size_t count = 0, next = 0;
    for (const int32_t size : shapes) count += std::max(size, 1);
    auto* const definitions = levels.definitions.grow<uint8_t>(count);
    auto* const repetitions = levels.repetitions.grow<uint8_t>(count);
    memset(definitions, 3, count);
    memset(repetitions, 1, count);
    for (const int32_t size : shapes) {
      repetitions[next] = 0;
      if (size <= 0) definitions[next] = size != kNull;
      next += std::max(size, 1);
    }
  } else {
    for (size_t i = 0; i < shapes.size(); i += shapes[i] == kNull ? 1 : depth_) {
      shapes[i] == kNull ? levels.add(0, 0) : levels.add_list(&shapes[i], 0, depth_, 0);
    }
  }
  if (depth_) append_levels(page, levels.repetitions.as<uint8_t>(), depth_);
  append_levels(page, levels.definitions.as<uint8_t>(), 2 * depth_ + 1);
  return levels.definitions.size();
}

Chunk Column::encode(std::string& out) const {
  Chunk chunk{kPlain, 0, 0, {}};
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
  chunk.levels = encode_levels(page);
  if (values_.size()) encode_values(page, chunk);
  append_page(out, page, /*is_dictionary=*/false, chunk.levels, chunk.encoding);
  return chunk;
}

// The bounds let a reader skip other models and times.
void Column::encode_values(std::string& page, Chunk& chunk) const {
  if (dtype_ == DType::kBool) return append_bits(page, values_.as<uint8_t>(), 1);
  if (dtype_ == DType::kBytes) {
    const int width = std::max<int>(std::bit_width<uint64_t>(dictionary_.size() - 1), 1);
    append_runs(page += static_cast<char>(width), values_.as<uint32_t>(), width);
    chunk.encoding = kDictionary;
    if (dictionary_.size() == 1 && dictionary_[0].size() <= kLongestBound) {
      chunk.bounds.emplace(dictionary_[0], dictionary_[0]);
    }
    return;
  }
  if (dtype_ == DType::kInt64) {
    const std::span<const int64_t> numbers = values_.as<int64_t>();
    if (is_time_) {
      const auto [earliest, latest] = std::ranges::minmax(numbers);
      chunk.bounds.emplace(bytes_of_number(earliest), bytes_of_number(latest));
    }
    const size_t start = page.size();
    if (append_deltas(page, numbers)) return void(chunk.encoding = kDeltas);
    page.resize(start);
  }
  page.append(reinterpret_cast<const char*>(values_.data()), values_.size());
}

}  // namespace embserve::parquet
