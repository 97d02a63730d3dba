#include "schema/id_mapping.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/hash.h"
#include "base/whole_number.h"
#include "vendor/farmhash.h"

namespace embserve {
namespace {

constexpr int64_t kBlockValues = 128;

// Reads up to kBlockValues consecutive values of a tensor, either as whole numbers or as text.
class ValueBlock {
 public:
  ValueBlock(const TensorView& all, int64_t first)
      : values_(all.slice(first, {std::min(kBlockValues, all.count() - first)})) {}

  std::span<const WholeNumber> numbers() {
    const int64_t count = values_.count();
    if (values_.dtype == DType::kBytes) {
      for (int64_t i = 0; i < count; ++i) {
        const auto number = WholeNumber::parse(values_.strings()[i]);
        if (!number) {
          bad_input("input ", quote(values_.name), " takes whole numbers, not ",
                    quote(values_.strings()[i]));
        }
        numbers_[i] = *number;
      }
    } else if (values_.dtype == DType::kUint64) {
      for (int64_t i = 0; i < count; ++i) {
        numbers_[i] = {false, read_unaligned<uint64_t>(values_.data + 8 * i)};
      }
    } else {
      int64_t integers[kBlockValues];
      convert_to_ids(values_, integers);
      std::transform(integers, integers + count, numbers_, WholeNumber::of);
    }
    return {numbers_, static_cast<size_t>(count)};
  }

  std::span<const std::string_view> texts(bool respell_numbers) {
    const size_t count = values_.count();
    if (values_.dtype != DType::kBytes) {
      numbers();
      for (size_t i = 0; i < count; ++i) texts_[i] = numbers_[i].write(digits_[i]);
    } else if (respell_numbers) {
      for (size_t i = 0; i < count; ++i) {
        const auto number = WholeNumber::parse(values_.strings()[i]);
        texts_[i] = number ? number->write(digits_[i]) : values_.strings()[i];
      }
    } else {
      return values_.strings();
    }
    return {texts_, count};
  }

 private:
  const TensorView values_;
  WholeNumber numbers_[kBlockValues];
  WholeNumber::Digits digits_[kBlockValues];
  std::string_view texts_[kBlockValues];
};

void find_buckets(const IdMapping& mapping, const TensorView& values, int64_t* ids) {
  std::vector<double> numbers(values.count());
  widen(values, numbers.data());
  for (const double number : numbers) {
    // Training compares in fp32, so do the same for an fp32 value that was widened on its way here.
    // A wider value of 2^24 or more stays wide, since fp32 would merge integers such as timestamps.
    const bool narrow = values.dtype == DType::kFp32 ||
                        (std::abs(number) < 0x1p24 &&
                         (values.sent_as == DType::kFp32 || static_cast<float>(number) == number));
    const auto rounded = [&](double x) { return narrow ? double{static_cast<float>(x)} : x; };
    const auto before = [&](double boundary) {
      return mapping.right ? rounded(boundary) <= rounded(number)
                           : rounded(boundary) < rounded(number);
    };
    const auto& all = mapping.boundaries;
    const int64_t bucket = std::ranges::partition_point(all, before) - all.begin();
    *ids++ = std::isnan(number) ? IdMapping::kUnknown : mapping.first_id + bucket;
  }
}

// Returns a number below `mapping.size`. scikit-learn and Spark read MurmurHash3 as signed.
int64_t hash_bucket(const IdMapping& mapping, std::string_view value) {
  const auto signed_murmur = [&](uint32_t seed) {
    return WholeNumber::of(static_cast<int32_t>(murmur3_32(value, seed)));
  };
  switch (mapping.hash) {
    case IdMapping::kXxh64:
      return xxh64(value, mapping.seed) % mapping.size;
    case IdMapping::kMurmur3:
      return murmur3_32(value, mapping.seed) % mapping.size;
    case IdMapping::kSklearn:
      return signed_murmur(0).magnitude % mapping.size;
    case IdMapping::kSpark:
      return signed_murmur(42).remainder(mapping.size);
    default:
      return farmhashna::Hash64(value.data(), value.size()) % mapping.size;
  }
}

std::string_view without_hex_prefix(std::string_view value) {
  const bool has_prefix = value.size() > 2 && (value.starts_with("0x") || value.starts_with("0X"));
  return value.substr(has_prefix ? 2 : 0);
}

// Reads any number of digits. Empty text counts as 0, as a missing value does in Criteo's logs.
int64_t hex_remainder(std::string_view input, std::string_view value, int64_t divisor) {
  constexpr size_t kDigitsInAWord = 16;
  const std::string_view all = without_hex_prefix(value);
  uint64_t rest = 0;
  for (size_t at = 0; at < all.size(); at += kDigitsInAWord) {
    const std::string_view digits = all.substr(at, kDigitsInAWord);
    uint64_t word = 0;
    if (std::from_chars(digits.begin(), digits.end(), word, 16).ptr != digits.end()) {
      bad_input("input ", quote(input), " takes hexadecimal numbers, not ", quote(value));
    }
    rest = rest ? (static_cast<__uint128_t>(rest) << 4 * digits.size() | word) % divisor
                : word % divisor;
  }
  return rest;
}

}  // namespace

void IdMapping::apply(const TensorView& values, int64_t* ids) const {
  const int64_t count = values.count();
  if (kind == kBuckets) return find_buckets(*this, values, ids);
  if (kind == kRange) {
    convert(values, DType::kInt64, ids);
    return std::replace_if(
        ids, ids + count, [&](int64_t id) { return id < 0 || id >= size; }, kUnknown);
  }
  for (int64_t first = 0; first < count; first += kBlockValues) {
    ValueBlock block(values, first);
    if (kind == kVocabulary) {
      vocabulary->find(block.texts(whole_entries), ids + first);
    } else if (kind == kModulus) {
      std::ranges::transform(block.numbers(), ids + first,
                             [&](WholeNumber value) { return first_id + value.remainder(size); });
    } else {
      std::ranges::transform(block.texts(false), ids + first, [&](std::string_view value) {
        return first_id + (kind == kHash ? hash_bucket(*this, value)
                                         : hex_remainder(values.name, value, size));
      });
    }
  }
}

bool IdMapping::refuses_as_hex(std::string_view value) const {
  return kind == kHexModulus &&
         without_hex_prefix(value).find_first_not_of("0123456789abcdefABCDEF") != value.npos;
}

std::string IdMapping::why_unknown(const TensorView& values, int64_t index) const {
  if (kind == kBuckets) return "a NaN or a null falls in no bucket";
  ValueBlock block(values, index);
  const std::string_view value = block.texts(false)[0];
  if (kind == kRange) return text("id ", value, " is out of range; it has ids 0 to ", size - 1);
  return quote(value) + " is not in its vocabulary";
}

int64_t IdMapping::default_for(const TensorView& values, int64_t index) const {
  const uint64_t number = ValueBlock(values.slice(index, {1}), 0).numbers()[0].bits();
  const uint64_t span = number / default_span;
  return defaults[span < defaults.size() ? span : number % defaults.size()];
}

const char* IdMapping::name() const {
  constexpr const char* kKinds[] = {"range", "vocabulary", "", "modulus", "modulus", "buckets"};
  constexpr const char* kHashes[] = {"xxh64", "murmur3_32", "sklearn", "spark", "farmhash64"};
  return kind == kHash ? kHashes[hash] : kKinds[kind];
}

}  // namespace embserve
