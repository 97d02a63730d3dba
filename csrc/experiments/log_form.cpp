#include "experiments/log_form.h"

#include <algorithm>

namespace embserve {
namespace {

int depth_of(const Shape& row) { return row == Shape{1} ? 0 : row.rank(); }

parquet::Field field_for(const InputSpec& spec) {
  // Each kind of value gets its widest type, so that versions rarely differ in a column's type.
  DType dtype = is_integer(spec.dtype) ? DType::kInt64 : spec.dtype;
  if (is_float(dtype) || (spec.mapping && spec.mapping->kind == IdMapping::kBuckets)) {
    dtype = DType::kFp64;
  }
  const int depth = spec.is_ragged() || !spec.row_shape ? 1 : depth_of(*spec.row_shape);
  return {"input." + spec.name, spec.takes_text() ? DType::kBytes : dtype, depth};
}

parquet::Field field_for(const Schema& schema, int output) {
  const OutputSpec& spec = schema.outputs[output];
  const int depth = spec.row_shape ? depth_of(*spec.row_shape)
                                   : 1 + (schema.features.at(output).pooling == Pooling::kNone);
  return {"output." + spec.name, spec.dtype, depth};
}

}  // namespace

LogForm::LogForm(const Schema* main, const Schema* query, bool recommends, const Names& omitted)
    : model((main ? main : query)->stats->model),
      version((main ? main : query)->stats->version),
      fields{{"request_id", DType::kBytes, 0}, {"time", DType::kInt64, 0, /*is_time=*/true},
             {"model", DType::kBytes, 0},      {"version", DType::kBytes, 0},
             {"route", DType::kBytes, 0},      {"split", DType::kBytes, 0},
             {"unit", DType::kBytes, 0},       {"position", DType::kInt32, 0},
             {"item", DType::kBytes, 0},       {"probability", DType::kFp32, 0}} {
  const auto add_input = [&](const InputSpec& spec) {
    if (omitted.contains(spec.name)) return kNone;
    std::vector<parquet::Field> own{field_for(spec)};
    if (spec.weighted) own.push_back({own[0].name + ".weights", DType::kFp64, own[0].depth});
    const int place =
        std::ranges::find(fields, own[0].name, &parquet::Field::name) - fields.begin();
    if (place == std::ssize(fields)) fields.insert(fields.end(), own.begin(), own.end());
    return std::ranges::mismatch(own, std::span(fields).subspan(place)).in1 == own.end() ? place
                                                                                         : kNone;
  };
  for (int i = 0; query && i < query->sent_inputs; ++i)
    query_inputs.push_back(add_input(query->inputs[i]));
  for (int i = 0; main && i < main->sent_inputs; ++i)
    main_inputs.push_back(add_input(main->inputs[i]));
  first_output = static_cast<int>(fields.size());
  for (int i = 0; main && i < std::ssize(main->outputs); ++i) fields.push_back(field_for(*main, i));
  if (recommends && !std::ranges::count(fields, "output.score", &parquet::Field::name)) {
    score = static_cast<int>(fields.size());
    fields.push_back({"output.score", DType::kFp32, 0});
  }
}

}  // namespace embserve
