// A random lookup and its answer in double precision. Every buffer is exactly as large as it must
// be, so that AddressSanitizer sees any access past one.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "check.h"
#include "tables/plan.h"

namespace embserve::testing {

class LookupCase {
 public:
  LookupCase(unsigned seed, int64_t batch, bool unpooled) : random_(seed), unpooled_(unpooled) {
    constexpr int kWidths[] = {1,  2,  3,  4,  7,   8,   12,  16,  17,  24,
                               32, 33, 64, 96, 128, 130, 256, 300, 1100};
    const int features = seed % 60 == 8 ? 70 : 1 + below(6);
    const int common_width = kWidths[below(std::size(kWidths))];
    for (int i = 0; i < features; ++i) {
      // Half of the cases have one row type, as most models do.
      const auto type =
          static_cast<RowType>(seed % 2 ? below(kRowTypeCount) : seed / 2 % kRowTypeCount);
      add_feature(type, unpooled ? common_width : kWidths[below(std::size(kWidths))], batch);
    }
    if (below(2)) {
      for (size_t i = 0; i < ids.size(); ++i) weights_.push_back(normal());
    }
    ids.shrink_to_fit();
    offsets.shrink_to_fit();
    weights_.shrink_to_fit();
    wide_ids_ = below(2);
    wide_offsets_ = below(2);
    batch_ = batch;
  }

  LookupCall call() {
    narrow_ids_ = std::vector<int32_t>(ids.begin(), ids.end());
    narrow_offsets_ = std::vector<int32_t>(offsets.begin(), offsets.end());
    const std::vector<Feature>& features = plan_.features();
    out_ =
        std::vector<float>(unpooled_ ? ids.size() * features[0].dim : batch_ * plan_.width(), NAN);
    return {.features = features.data(),
            .feature_count = static_cast<int32_t>(features.size()),
            .batch = batch_,
            .slots = nullptr,
            .ids = {wide_ids_ ? static_cast<void*>(ids.data()) : narrow_ids_.data(), wide_ids_},
            .id_count = std::ssize(ids),
            .spare_ids = false,
            .offsets = {wide_offsets_ ? static_cast<void*>(offsets.data()) : narrow_offsets_.data(),
                        wide_offsets_},
            .weights = weights_.empty() ? nullptr : weights_.data(),
            .out = out_.data(),
            .out_stride = unpooled_ ? 0 : plan_.width()};
  }

  void check_answer() const {
    for (size_t f = 0; f < plan_.features().size(); ++f) {
      const Feature& feature = plan_.features()[f];
      for (int64_t bag = 0; bag < batch_; ++bag) {
        const int64_t begin = offsets[f * batch_ + bag], end = offsets[f * batch_ + bag + 1];
        if (!unpooled_) check_sum(feature, begin, end, &out_[bag * plan_.width() + feature.column]);
        for (int64_t i = begin; unpooled_ && i < end; ++i) {
          check_sum(feature, i, i + 1, &out_[i * feature.dim]);
        }
      }
    }
  }

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  static constexpr int64_t kRows = 23;
  std::vector<int64_t> ids;
  std::vector<int64_t> offsets{0};

 private:
  float normal() { return std::normal_distribution<float>()(random_); }

  void add_feature(RowType type, int dim, int64_t batch) {
    const int64_t row_bytes = row_bytes_of(type, dim);
    std::vector<uint8_t>& rows = tables_.emplace_back(kRows * row_bytes);
    for (uint8_t& byte : rows) byte = static_cast<uint8_t>(random_());
    for (uint8_t* row = rows.data(); row < rows.data() + rows.size(); row += row_bytes) {
      if (is_quantized(type)) {
        const Affine affine{normal(), normal()};
        memcpy(row + row_bytes - sizeof affine, &affine, sizeof affine);
      }
      // Clears the exponent's top bit, which keeps a float finite and below 2.
      for (int i = 1; !is_quantized(type) && i <= dim; ++i) {
        uint8_t& top = row[i * bits_of(type) / 8 - 1];
        top = type == RowType::kFp16 ? top & 0xbf : (top & 0x81) | 0x3e;
      }
    }
    plan_.add(rows.data(), kRows, dim, type,
              unpooled_ ? Pooling::kNone : static_cast<Pooling>(below(2)));
    const int64_t usual = below(3) ? 4 : 40;
    for (int64_t bag = 0; bag < batch; ++bag) {
      for (int64_t n = below(below(25) ? usual : 400); n > 0; --n) ids.push_back(below(kRows));
      offsets.push_back(std::ssize(ids));
    }
  }

  static double element(const Feature& feature, int64_t id, int column) {
    const uint8_t* row = feature.rows + id * feature.row_bytes;
    if (feature.type == RowType::kFp32) return read_unaligned<float>(row + 4 * column);
    if (!is_quantized(feature.type)) {
      const int bits = read_unaligned<uint16_t>(row + 2 * column);
      const int fraction_bits = feature.type == RowType::kFp16 ? 10 : 7;
      const int exponent = (bits & 0x7fff) >> fraction_bits;
      const int fraction =
          (bits & ((1 << fraction_bits) - 1)) | (exponent ? 1 << fraction_bits : 0);
      const int bias = feature.type == RowType::kFp16 ? 15 : 127;
      return std::ldexp(bits >> 15 ? -fraction : fraction,
                        std::max(exponent, 1) - bias - fraction_bits);
    }
    const int bit = column * bits_of(feature.type);
    const auto affine = read_unaligned<Affine>(row + feature.row_bytes - sizeof(Affine));
    return (row[bit / 8] >> bit % 8 & ((1 << bits_of(feature.type)) - 1)) * double{affine.scale} +
           affine.bias;
  }

  void check_sum(const Feature& feature, int64_t begin, int64_t end, const float* found) const {
    for (int column = 0; column < feature.dim; ++column) {
      double sum = 0, size = 1;
      for (int64_t i = begin; i < end; ++i) {
        const double term = element(feature, ids[i], column) * (weights_.empty() ? 1 : weights_[i]);
        sum += term;
        size += std::abs(term);
      }
      const double divisor = feature.pooling == Pooling::kMean && end > begin ? end - begin : 1;
      CHECK(std::abs(found[column] * divisor - sum) <= 1e-5 * size);
    }
  }

  std::mt19937 random_;
  bool unpooled_;
  bool wide_ids_;
  bool wide_offsets_;
  int64_t batch_;
  LookupPlan plan_;
  std::vector<std::vector<uint8_t>> tables_;
  std::vector<int32_t> narrow_ids_;
  std::vector<int32_t> narrow_offsets_;
  std::vector<float> weights_;
  std::vector<float> out_;
};

// What any form of the lookup must do. `run(call)` returns its status.
template <class Run>
void check_lookup(Run&& run) {
  for (unsigned seed = 0; seed < 120; ++seed) {
    LookupCase lookup(seed, /*batch=*/seed % 7 * (seed % 5 ? 1 : 9), /*unpooled=*/seed % 11 == 0);
    CHECK(run(lookup.call()) == LookupStatus::kOk);
    lookup.check_answer();
    if (lookup.ids.empty()) continue;

    int64_t& id = lookup.ids[lookup.below(lookup.ids.size())];
    const int64_t good = id;
    id = seed % 3 == 0 ? LookupCase::kRows : seed % 3 == 1 ? -1 : INT32_MAX;
    CHECK(run(lookup.call()) == LookupStatus::kBadId);
    id = good;
    lookup.offsets[lookup.below(lookup.offsets.size())] =
        seed % 2 ? -3 : std::ssize(lookup.ids) + 1;
    CHECK(run(lookup.call()) == LookupStatus::kBadOffsets);
  }
}

}  // namespace embserve::testing
