// The numbers of fields and of choices are those of the format's parquet.thrift.
#include "parquet/file.h"

#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "parquet/thrift.h"

namespace embserve::parquet {
namespace {

enum Repetition { kOptional = 1, kRepeated };
enum ConvertedType { kUtf8 = 0, kListOf = 3, kMicroseconds = 10 };
// Pages are written once they fill this much, which is while the processor's cache still has them.
constexpr size_t kBytesInAWrite = 128 << 10;

int physical_type(DType dtype) {
  constexpr DType kTypes[] = {DType::kBool, DType::kInt32, DType::kInt64, /*INT96*/ DType::kUint8,
                              DType::kFp32, DType::kFp64,  DType::kBytes};
  return std::ranges::find(kTypes, dtype) - kTypes;
}

// Writes a SchemaElement for the values, after two for each level of lists.
void describe_field(Thrift& footer, const Field& field) {
  const auto group = [&](std::string_view name, Repetition repetition) {
    footer.structure(Thrift::kElement, [&] {
      footer.i32(3, repetition);
      footer.binary(4, name);
      footer.i32(5, 1);
      if (repetition == kOptional) footer.i32(6, kListOf);
    });
  };
  std::string_view name = field.name;
  for (int level = 0; level < field.depth; ++level, name = "element") {
    group(name, kOptional);
    group("list", kRepeated);
  }
  footer.structure(Thrift::kElement, [&] {
    footer.i32(1, physical_type(field.dtype));
    footer.i32(3, kOptional);
    footer.binary(4, name);
    if (field.dtype == DType::kBytes) footer.i32(6, kUtf8);
    if (!field.is_time) return;
    footer.i32(6, kMicroseconds);
    // The LogicalType is a timestamp, which is in UTC, and whose unit is the microsecond.
    footer.structure(10, [&] {
      footer.structure(8, [&] {
        footer.set(1);
        footer.structure(2, [&] { footer.structure(2, [] {}); });
      });
    });
  });
}

// Writes a ColumnChunk, with its ColumnMetaData and Statistics.
void describe_chunk(Thrift& footer, const Field& field, const Chunk& chunk, int64_t start,
                    int64_t bytes) {
  footer.structure(Thrift::kElement, [&] {
    footer.i64(2, 0);
    footer.structure(3, [&] {
      footer.i32(1, physical_type(field.dtype));
      footer.list(2, Thrift::kI32, 2 + (chunk.encoding == kDictionary));
      if (chunk.encoding == kDictionary) footer.i32(Thrift::kElement, kPlain);
      for (const Encoding own : {kRunsAndBits, chunk.encoding}) footer.i32(Thrift::kElement, own);
      footer.list(3, Thrift::kBinary, 1 + 2 * field.depth);
      footer.binary(Thrift::kElement, field.name);
      for (int i = 0; i < 2 * field.depth; ++i) {
        footer.binary(Thrift::kElement, i % 2 ? "element" : "list");
      }
      footer.i32(4, 0);
      footer.i64(5, chunk.levels);
      for (const int size_field : {6, 7}) footer.i64(size_field, bytes);
      footer.i64(9, start + chunk.dictionary_bytes);
      if (chunk.dictionary_bytes) footer.i64(11, start);
      if (!chunk.bounds) return;
      footer.structure(12, [&] {
        footer.binary(5, chunk.bounds->second);
        footer.binary(6, chunk.bounds->first);
      });
    });
  });
}

}  // namespace

void File::add_row_group(std::span<const Column* const> columns, int64_t rows) {
  const auto position = [&] { return written_ + std::ssize(unwritten_); };
  const int64_t first = position();
  Thrift footer(described_groups_);
  footer.structure(Thrift::kElement, [&] {
    footer.list(1, Thrift::kStruct, fields.size());
    for (size_t i = 0; i < fields.size(); ++i) {
      const int64_t start = position();
      Column nulls(fields[i]);
      if (!columns[i]) nulls.add_nulls(rows);
      const Chunk chunk = (columns[i] ? *columns[i] : nulls).encode(unwritten_);
      describe_chunk(footer, fields[i], chunk, start, position() - start);
      if (unwritten_.size() >= kBytesInAWrite || i + 1 == fields.size()) write();
    }
    footer.i64(2, position() - first);
    footer.i64(3, rows);
  });
  rows_ += rows;
  ++groups_;
}

void File::finish() {
  const size_t start = unwritten_.size();
  Thrift footer(unwritten_);
  footer.structure(Thrift::kElement, [&] {
    footer.i32(1, 2);
    size_t elements = 1;
    for (const Field& field : fields) elements += 1 + 2 * field.depth;
    footer.list(2, Thrift::kStruct, elements);
    footer.structure(Thrift::kElement, [&] {
      footer.binary(4, "schema");
      footer.i32(5, fields.size());
    });
    for (const Field& field : fields) describe_field(footer, field);
    footer.i64(3, rows_);
    footer.list(4, Thrift::kStruct, groups_);
    unwritten_ += described_groups_;
    footer.binary(6, "embserve");
    // Readers trust the bounds only if each column says that it sorts as its type does.
    footer.list(7, Thrift::kStruct, fields.size());
    for (size_t i = 0; i < fields.size(); ++i) {
      footer.structure(Thrift::kElement, [&] { footer.structure(1, [] {}); });
    }
  });
  const auto size = static_cast<uint32_t>(unwritten_.size() - start);
  unwritten_.append(reinterpret_cast<const char*>(&size), sizeof size).append("PAR1");
  write();
}

void File::write() {
  for (std::string_view left = unwritten_; !left.empty();) {
    const ssize_t count = ::write(descriptor_, left.data(), left.size());
    if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
    left.remove_prefix(std::max<ssize_t>(count, 0));
  }
  written_ += unwritten_.size();
  unwritten_.clear();
}

}  // namespace embserve::parquet
