#include "request/preparation.h"

#include <cfloat>
#include <cmath>

#include "base/error.h"

namespace embserve {
namespace {

TensorView held_in(const void* memory, DType dtype, const Shape& shape, const TensorView& sent) {
  return {sent.name, sent.sent_as, dtype, shape, static_cast<const std::byte*>(memory)};
}

}  // namespace

Prepared prepare_ids(const Schema& schema, const InputSpec& spec, const TensorView& values,
                     const std::optional<TensorView>& weights, std::span<const int64_t> offsets,
                     bool is_counted) {
  const RowLength& length = spec.length;
  const int64_t rows = std::ssize(offsets) - 1;
  const int64_t room = length.padded ? rows * length.most : values.count();
  if (room > schema.limits.ids) {
    too_large("input ", quote(spec.name), " comes to ", room, " ids, over the limit of ",
              schema.limits.ids, ": split the request");
  }
  const Buffer<int64_t> mapped(values.count());
  const Buffer<float> sent_weights(weights ? values.count() : 0);
  spec.mapping ? spec.mapping->apply(values, mapped.data())
               : convert(values, DType::kInt64, mapped.data());
  if (weights) convert(*weights, DType::kFp32, sent_weights.data());

  Prepared result;
  auto* const ids = reinterpret_cast<int64_t*>(result.value_memory.reserve(room * sizeof(int64_t)));
  float* const kept_weights = result.weight_memory.reserve(weights ? room : 0);
  result.offsets.reserve(rows + 1);
  result.offsets.push_back(0);
  // An unpadded tensor can't lose an element, so its unknown ids stay for the features to skip.
  const bool left_to_features = spec.unknown == UnknownIds::kSkip && !spec.bag && !length.padded;
  int64_t count = 0, unknown = 0;
  std::string refusal;
  for (int64_t row = 0; row < rows; ++row) {
    const auto [begin, end] =
        length.kept_part(offsets[row] - offsets[0], offsets[row + 1] - offsets[0]);
    for (int64_t i = begin; i < end; ++i) {
      int64_t id = mapped.data()[i];
      if (id == IdMapping::kUnknown && spec.mapping && !left_to_features) {
        if (unknown++ == 0 && spec.unknown == UnknownIds::kError) {
          refusal = text("feature ", quote(spec.name), ", row ", row, ": ",
                         spec.mapping->why_unknown(values, i));
        }
        if (spec.unknown != UnknownIds::kDefault) continue;
        id =
            spec.mapping->defaults.empty() ? spec.default_id : spec.mapping->default_for(values, i);
      }
      if (weights) kept_weights[count] = sent_weights.data()[i];
      ids[count++] = id;
    }
    if (length.padded) {
      int64_t* const first = ids + row * length.most;
      std::fill(ids + count, first + length.most, length.padding_id);
      if (length.pad_left) std::rotate(first, ids + count, first + length.most);
      count = (row + 1) * length.most;
    }
    result.offsets.push_back(count);
  }
  if (unknown && is_counted && spec.table >= 0) {
    schema.stats->add_unknown_ids(spec.table, unknown, spec.name);
  }
  if (!refusal.empty()) throw RequestError(ErrorKind::kUnknownId, refusal);

  result.values = held_in(ids, DType::kInt64, {count}, values);
  if (weights) result.weights = held_in(kept_weights, DType::kFp32, {count}, *weights);
  return result;
}

Prepared prepare_view(BagView::Of of, const TensorView& form, const TensorView& ids,
                      const std::optional<TensorView>& weights, std::span<const int64_t> offsets) {
  Prepared result;
  const DType dtype = of == BagView::kWeights ? DType::kFp32 : DType::kInt64;
  const int64_t length = form.shape.without_rows().count(), row_bytes = length * size_of(dtype);
  std::byte* next = result.value_memory.reserve(form.shape[0] * row_bytes);
  result.values = held_in(next, dtype, form.shape, form);
  for (int64_t row = 0; row < form.shape[0]; ++row, next += row_bytes) {
    const int64_t count = offsets[row + 1] - offsets[row], kept = std::min(count, length);
    std::fill_n(next, row_bytes, std::byte{0});
    if (of == BagView::kLengths) {
      *reinterpret_cast<int64_t*>(next) = count;
    } else if (of == BagView::kWeights && !weights) {
      std::fill_n(reinterpret_cast<float*>(next), kept, 1.f);
    } else if (kept > 0) {
      const TensorView& flat = of == BagView::kIds ? ids : *weights;
      convert(flat.slice(offsets[row] - offsets[0], {kept}), dtype, next);
    }
  }
  return result;
}

Prepared prepare_numbers(const InputSpec& spec, const TensorView& values) {
  Prepared result;
  const int64_t count = values.count();
  auto* const numbers =
      reinterpret_cast<double*>(result.value_memory.reserve(count * sizeof(double)));
  widen(values, numbers);
  const double largest = spec.dtype == DType::kFp64 ? DBL_MAX : FLT_MAX;
  for (int64_t i = 0, column = 0; i < count; ++i) {
    const Scaling& scaling = spec.scaling[column];
    if (++column == std::ssize(spec.scaling)) column = 0;
    double x = numbers[i];
    if (!(std::abs(x) <= largest)) {
      if (!scaling.fill) {
        bad_input("input ", quote(spec.name), " is not finite at element ", i,
                  ", and has no fill value there: send a number");
      }
      x = *scaling.fill;
    }
    x = std::min(std::max(x, scaling.lowest), scaling.highest);
    if (scaling.log1p && x <= -1) {
      bad_input("input ", quote(spec.name), " must be above -1 at element ", i, ", to take log1p");
    }
    numbers[i] = ((scaling.log1p ? std::log1p(x) : x) - scaling.mean) / scaling.deviation;
  }
  result.values = held_in(numbers, DType::kFp64, values.shape, values);
  return result;
}

}  // namespace embserve
