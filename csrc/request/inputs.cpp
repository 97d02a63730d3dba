#include "request/inputs.h"

#include <algorithm>

#include "base/error.h"
#include "base/suggest.h"

namespace embserve {
namespace {

template <class... Parts>
[[noreturn]] void wrong_shape(std::string_view name, const Shape& shape, const Parts&... rule) {
  bad_input("input ", quote(name), " has shape ", shape.to_string(), ", but ", rule...);
}

std::optional<TensorView> weights_for(const TensorView& values, const TensorView* weights) {
  if (!weights) return std::nullopt;
  if (weights->count() != values.count() ||
      (weights->shape.rank() == values.shape.rank() && weights->shape != values.shape)) {
    wrong_shape(weights->name, weights->shape, "needs one weight for each element of ",
                quote(values.name), ", which has shape ", values.shape.to_string());
  }
  return *weights;
}

// `sparse.weights` covers every id input, so it must hold ones for an input that takes no weights.
void require_ones(const TensorView& weights, const std::string& input) {
  std::vector<float> values(weights.count());
  convert(weights, DType::kFp32, values.data());
  if (std::ranges::any_of(values, [](float weight) { return weight != 1; })) {
    bad_input(quote(input), " takes no weights, so its part of ", quote(weights.name),
              " must be all ones");
  }
}

}  // namespace

Inputs::Inputs(const Schema& schema, std::span<const TensorView> tensors, const Reading& reading)
    : schema_(schema), reading_(reading), inputs_(schema.inputs.size()), rows_(reading.rows) {
  const std::vector<Parts> groups = sort_by_name(tensors);
  const Parts& keyed = groups[schema.keyed_group()];
  if (keyed != Parts{}) take_keyed(keyed, groups);

  int64_t ids = 0;
  for (int i = 0; i < schema.sent_inputs; ++i) {
    const InputSpec& spec = schema.inputs[i];
    if (groups[i] != Parts{}) take_own(i, groups[i]);
    if (!inputs_[i].values) {
      if (spec.optional) continue;
      bad_input("input ", quote(spec.name), " is missing, and has no default");
    }
    if (spec.holds_ids) ids += inputs_[i].values->count();
  }
  if (ids > schema.limits.ids) {
    too_large("the request has ", ids, " ids, over the limit of ", schema.limits.ids, ": split it");
  }
  for (int i = 0; i < schema.sent_inputs; ++i) {
    if (!inputs_[i].values) continue;
    if (reading.raw) prepare(i);
    if (schema.inputs[i].ids_per_row) check_ids_per_row(i);
    if (schema.inputs[i].bag) continue;
    if (inputs_[i].ragged) settle_ragged(i);
    check_shape(i);
  }
  settle_rows();
  for (int i = 0; i < schema.sent_inputs; ++i) {
    if (schema.inputs[i].as_long_as >= 0) check_as_long(i, schema.inputs[i].as_long_as);
  }
  if (schema.sent_inputs < std::ssize(inputs_)) make_views();

  const Parts& label = groups[schema.label_group()];
  if (label[kWeights] && !label[kValues]) bad_input("'label.weights' came without 'label'");
  if (label[kValues]) labels = {*label[kValues], weights_for(*label[kValues], label[kWeights])};
}

InputRows Inputs::rows_of(const Input& input) const {
  const std::span<const int64_t> bounds = input.ragged ? offsets(input) : std::span<int64_t>();
  return {*input.values, input.rows, bounds, {}, input.weights ? &*input.weights : nullptr};
}

InputRows Inputs::sent(int index) const {
  const auto kept = std::ranges::lower_bound(unprepared_, index, {}, &std::pair<int, Input>::first);
  const bool is_kept = kept != unprepared_.end() && kept->first == index;
  InputRows rows = rows_of(is_kept ? kept->second : inputs_[index]);
  for (const auto& [spec, origins] : reading_.origins) {
    if (spec == &schema_.inputs[index]) rows.origins = origins;
  }
  return rows;
}

std::vector<Inputs::Parts> Inputs::sort_by_name(std::span<const TensorView> tensors) {
  std::vector<Parts> groups(schema_.label_group() + 1);
  arrivals.reserve(tensors.size());
  for (const TensorView& tensor : tensors) {
    const auto known = schema_.tensor_names.find(tensor.name);
    if (known == schema_.tensor_names.end()) {
      std::vector<std::string_view> names;
      for (int i = 0; i < schema_.sent_inputs; ++i) names.push_back(schema_.inputs[i].name);
      bad_input("the model has no input ", quote(tensor.name), "; ", suggest(tensor.name, names));
    }
    const auto [group, part] = known->second;
    if (std::exchange(groups[group][part], &tensor)) {
      bad_input("input ", quote(tensor.name), " appears twice: send it once");
    }
    DType used_as = DType::kInt64;
    if (part == kWeights || group == schema_.label_group()) {
      used_as = DType::kFp32;
    } else if (part == kValues && group != schema_.keyed_group()) {
      used_as = schema_.inputs[group].dtype;
    }
    const bool takes_text = part == kValues && group != schema_.label_group() &&
                            (group == schema_.keyed_group() || schema_.inputs[group].takes_text());
    if (tensor.dtype == DType::kBytes && tensor.count() > 0 && !takes_text) {
      bad_input("input ", quote(tensor.name), " is BYTES: send it as ", name_of(used_as));
    }
    arrivals.push_back({std::string(tensor.name), tensor.sent_as, used_as});
  }
  return groups;
}

void Inputs::take_own(int index, const Parts& parts) {
  const InputSpec& spec = schema_.inputs[index];
  if (!parts[kValues])
    bad_input("input ", quote(spec.name), " is missing, though parts of it came");
  if (parts[kWeights] && !spec.weighted) {
    bad_input(quote(spec.name), " takes no weights: remove ", quote(parts[kWeights]->name));
  }
  const TensorView& values = *parts[kValues];
  Input& input = inputs_[index];
  input = {values, weights_for(values, parts[kWeights]), 0, offsets_.size()};

  if (parts[kLengths] || parts[kOffsets]) {
    input.rows = append_offsets(parts, schema_.limits.rows);
    input.ragged = true;
    return;
  }
  input.ragged = spec.is_ragged();
  if (values.shape.rank() == 0 || (input.ragged && values.shape.rank() > 2)) {
    wrong_shape(spec.name, values.shape, "needs ",
                input.ragged ? "[rows] or [rows, ids]" : "its rows as the first dimension");
  }
  input.rows = values.shape[0];
  if (input.rows > schema_.limits.rows) {
    too_large("input ", quote(spec.name), " has ", input.rows, " rows, over the limit of ",
              schema_.limits.rows, ": split the request");
  }
  if (input.ragged) {
    append_even_offsets(input);
    input.values->shape = {values.count()};
  }
}

void Inputs::append_even_offsets(Input& input) {
  input.first_offset = offsets_.size();
  const int64_t length = input.rows ? input.values->count() / input.rows : 0;
  for (int64_t row = 0; row <= input.rows; ++row) offsets_.push_back(row * length);
}

void Inputs::prepare(int index) {
  const InputSpec& spec = schema_.inputs[index];
  Input& input = inputs_[index];
  const auto ran = [&](const char* operation, const char* output) {
    count_kernel(kernels, {operation, "cpu", "", "", "", "", output}, 1);
  };
  if (spec.scaling.empty() && !spec.mapping && !spec.length.most) return;
  unprepared_.reserve(schema_.sent_inputs);
  unprepared_.emplace_back(index, input);
  if (!spec.scaling.empty()) {
    input.values = prepared_.emplace_back(prepare_numbers(spec, *input.values)).values;
    return ran("scale", "fp64");
  }
  if (!input.ragged) append_even_offsets(input);
  Prepared& ids = prepared_.emplace_back(prepare_ids(schema_, spec, *input.values, input.weights,
                                                     offsets(input), reading_.is_counted));
  if (!input.ragged) ids.values.shape = input.values->shape;
  input = {ids.values, ids.weights, input.rows, offsets_.size(), input.ragged};
  offsets_.insert(offsets_.end(), ids.offsets.begin(), ids.offsets.end());
  if (spec.mapping) ran(spec.mapping->name(), "int64");
}

void Inputs::take_keyed(const Parts& parts, const std::vector<Parts>& own) {
  if (!parts[kValues] || !(parts[kLengths] || parts[kOffsets])) {
    bad_input("send 'sparse.values' together with 'sparse.lengths'");
  }
  const int64_t features = std::ranges::count_if(schema_.inputs, &InputSpec::holds_ids);
  if (features == 0) bad_input("the model has no id inputs for 'sparse.values' to fill");
  if (parts[kWeights] && std::ranges::none_of(schema_.inputs, &InputSpec::weighted)) {
    bad_input("no feature of the model takes weights: remove 'sparse.weights'");
  }
  const std::optional<TensorView> weights = weights_for(*parts[kValues], parts[kWeights]);
  size_t first_offset = offsets_.size();
  const int64_t bags = append_offsets(parts, features * schema_.limits.rows);
  if (bags % features != 0) {
    bad_input(parts[kLengths] ? "'sparse.lengths'" : "'sparse.offsets'", " describes ", bags,
              " bags, but needs the same number for each of the model's ", features, " features");
  }
  const int64_t rows = bags / features;

  for (int i = 0; i < std::ssize(inputs_); ++i) {
    const InputSpec& spec = schema_.inputs[i];
    if (!spec.holds_ids) continue;
    if (own[i] != Parts{}) {
      bad_input(quote(spec.name), " came both by itself and in 'sparse.values': use one form");
    }
    const int64_t first = offsets_[first_offset];
    const Shape shape{offsets_[first_offset + rows] - first};
    inputs_[i] = {parts[kValues]->slice(first, shape), std::nullopt, rows, first_offset, true};
    if (weights && spec.weighted) inputs_[i].weights = weights->slice(first, shape);
    if (weights && !spec.weighted) require_ones(weights->slice(first, shape), spec.name);
    first_offset += rows;
  }
}

// Appends offsets that run from 0 to the number of ids. Returns the number of bags.
int64_t Inputs::append_offsets(const Parts& parts, int64_t most_bags) {
  if (parts[kLengths] && parts[kOffsets]) {
    bad_input("send ", quote(parts[kLengths]->name), " or ", quote(parts[kOffsets]->name),
              ", not both");
  }
  const bool as_lengths = parts[kLengths];
  const TensorView& sizes = *parts[as_lengths ? kLengths : kOffsets];
  const TensorView& values = *parts[kValues];
  for (const TensorView* flat : {&values, &sizes}) {
    if (flat->shape.rank() == 1) continue;
    bad_input("input ", quote(flat->name), " must be flat, but has shape ",
              flat->shape.to_string());
  }
  const int64_t ids = values.count();
  const int64_t bags = sizes.count() - !as_lengths;
  if (bags > most_bags) {
    too_large("input ", quote(sizes.name), " describes more than the limit of ",
              schema_.limits.rows, " rows: split the request");
  }
  if (bags < 0) bad_input("input ", quote(sizes.name), " needs one more entry than there are rows");

  offsets_.resize(offsets_.size() + bags + 1);
  int64_t* offsets = &offsets_.back() - bags;
  convert(sizes, DType::kInt64, offsets + as_lengths);
  if (offsets[0] != 0) bad_input("input ", quote(sizes.name), " must start at 0");
  for (int64_t bag = 0; bag < bags; ++bag) {
    int64_t& end = offsets[bag + 1];
    if (end < (as_lengths ? 0 : offsets[bag])) {
      bad_input("input ", quote(sizes.name), as_lengths ? " is negative" : " decreases",
                " at element ", bag + !as_lengths);
    }
    if (end > (as_lengths ? ids - offsets[bag] : ids)) {
      bad_input("input ", quote(sizes.name), " describes more ids than the ", ids, " in ",
                quote(values.name));
    }
    if (as_lengths) end += offsets[bag];
  }
  if (offsets[bags] != ids) {
    bad_input("input ", quote(sizes.name), " describes ", offsets[bags], " ids, but ",
              quote(values.name), " has ", ids,
              as_lengths ? "" : "; the last offset is their count");
  }
  return bags;
}

// Reshapes an unpooled input that was sent as bags into a tensor. The bags must be equally long.
void Inputs::settle_ragged(int index) {
  const InputSpec& spec = schema_.inputs[index];
  Input& input = inputs_[index];
  const std::span<const int64_t> bounds = offsets(input);
  const bool fixed = spec.row_shape && spec.row_shape->rank() == 1 && (*spec.row_shape)[0] >= 0;
  const int64_t length = input.rows ? bounds[1] - bounds[0] : fixed ? (*spec.row_shape)[0] : 1;
  for (int64_t row = 1; row < input.rows; ++row) {
    if (bounds[row + 1] - bounds[row] != length) {
      bad_input(quote(spec.name),
                " is not pooled, so it needs the same number of ids in each row, or a padding in "
                "the model's spec");
    }
  }
  input.values->shape =
      length == 1 && !spec.row_shape ? Shape{input.rows} : Shape{input.rows, length};
}

void Inputs::check_shape(int index) {
  const InputSpec& spec = schema_.inputs[index];
  TensorView& values = *inputs_[index].values;
  const Shape sent = values.shape.without_rows();
  if (!spec.row_shape) {
    if (sent.rank() <= 1) return;
    wrong_shape(spec.name, values.shape, "needs [rows] or [rows, ids]");
  }
  // The shapes [B] and [B, 1] are interchangeable.
  const Shape& wanted = *spec.row_shape;
  const Shape row = sent.count() == 1 && sent.rank() + wanted.rank() == 1
                        ? (wanted.rank() ? Shape{1} : Shape{})
                        : sent;
  int64_t first_surplus = spec.longer_by;
  const bool fits = std::ranges::equal(row, wanted, [&](int64_t size, int64_t wanted_size) {
    const int64_t surplus = std::exchange(first_surplus, 0);
    if (wanted_size >= 0) return size == wanted_size;
    if (size > INT32_MAX) return false;
    if (size < surplus)
      wrong_shape(spec.name, values.shape, "needs ", surplus, " or more in a row");
    const int64_t needed =
        free_sizes_.try_emplace(wanted_size, size - surplus).first->second + surplus;
    if (needed == size) return true;
    wrong_shape(spec.name, values.shape, "must be as long as an earlier input asks, which is ",
                needed, " in each row");
  });
  if (!fits) wrong_shape(spec.name, values.shape, "needs ", wanted.with_rows(-1).to_string());
  values.shape = row.with_rows(values.shape[0]);
}

void Inputs::check_ids_per_row(int index) const {
  const InputSpec& spec = schema_.inputs[index];
  const auto [fewest, most] = *spec.ids_per_row;
  const std::span<const int64_t> bounds = offsets(inputs_[index]);
  for (int64_t row = 0; row < inputs_[index].rows; ++row) {
    const int64_t count = bounds[row + 1] - bounds[row];
    if (fewest <= count && count <= most) continue;
    bad_input("feature ", quote(spec.name), ", row ", row, ": it has ", count,
              " ids, but the model takes ",
              fewest == most ? text("exactly ", most) : text(fewest, " to ", most));
  }
}

void Inputs::check_as_long(int index, int other) const {
  const auto count = [&](int input, int64_t row) {
    const std::span<const int64_t> bounds = offsets(inputs_[input]);
    return inputs_[input].rows == 1 ? bounds[1] - bounds[0] : bounds[row + 1] - bounds[row];
  };
  const auto [fewer, more] = std::minmax(inputs_[index].rows, inputs_[other].rows);
  for (int64_t row = 0; fewer > 0 && row < more; ++row) {
    if (count(index, row) == count(other, row)) continue;
    bad_input("feature ", quote(schema_.inputs[index].name), ", row ", row, ": it has ",
              count(index, row), " ids, but the model pairs them with the ", count(other, row),
              " of ", quote(schema_.inputs[other].name));
  }
}

// A free length that no sent tensor has is that of the longest row among the bags that share it.
void Inputs::make_views() {
  const auto views = std::span(schema_.inputs).subspan(schema_.sent_inputs);
  const auto sent_sizes = free_sizes_;
  for (const InputSpec& spec : views) {
    if (spec.row_shape->rank() == 0 || (*spec.row_shape)[0] >= 0) continue;
    const int64_t size = (*spec.row_shape)[0];
    int64_t& length = free_sizes_.try_emplace(size, 1).first->second;
    const std::span<const int64_t> bounds = offsets(inputs_[spec.view->bag]);
    for (size_t row = 0; row + 1 < bounds.size(); ++row) {
      const int64_t count = bounds[row + 1] - bounds[row];
      if (count > length && sent_sizes.contains(size)) {
        bad_input("feature ", quote(schema_.inputs[spec.view->bag].name), ", row ", row,
                  ": it has ", count, " ids, but the tensor that runs beside it is ", length,
                  " long");
      }
      length = std::max(length, count);
    }
  }
  int64_t counts[BagView::kLengths + 1] = {};
  for (const InputSpec& spec : views) {
    const Input& bag = inputs_[spec.view->bag];
    Shape shape{bag.rows};
    for (int64_t size : *spec.row_shape) shape.append(size < 0 ? free_size(size) : size);
    int64_t& count = counts[spec.view->of];
    if ((count += shape.count()) > schema_.limits.ids) {
      too_large("padded to the model's lengths, the request has more than the limit of ",
                schema_.limits.ids, " ids: split it");
    }
    const TensorView form{spec.name, spec.dtype, spec.dtype, shape, nullptr};
    const Prepared& view = prepared_.emplace_back(
        prepare_view(spec.view->of, form, *bag.values, bag.weights, offsets(bag)));
    inputs_[&spec - schema_.inputs.data()] = {view.values, std::nullopt, bag.rows};
  }
}

void Inputs::settle_rows() {
  int deciding = -1;
  for (int i = 0; i < std::ssize(inputs_); ++i) {
    if (!inputs_[i].values || inputs_[i].rows == 1) continue;
    if (deciding >= 0 && inputs_[i].rows != rows_) {
      bad_input("input ", quote(schema_.inputs[i].name), " has ", inputs_[i].rows, " rows, but ",
                quote(schema_.inputs[deciding].name), " has ", rows_,
                ": each input needs the same rows, or one row that all share; bags of ids need ",
                "their '.lengths' beside them");
    }
    deciding = i;
    rows_ = inputs_[i].rows;
  }
}

}  // namespace embserve
