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
  const auto add = [&](parquet::Field field) {
    if (std::ranges::count(fields, field.name, &parquet::Field::name)) return kNone;
    fields.push_back(std::move(field));
    return static_cast<int>(fields.size()) - 1;
  };
  for (const auto& [stage, schema] : {std::pair(kMain, main), std::pair(kQuery, query)}) {
    for (int i = 0; schema && i < schema->sent_inputs; ++i) {
      const InputSpec& spec = schema->inputs[i];
      const parquet::Field field = field_for(spec);
      inputs[stage].push_back(omitted.contains(spec.name) ? kNone : add(field));
      if (inputs[stage].back() != kNone && spec.weighted) {
        fields.push_back({field.name + ".weights", DType::kFp64, field.depth});
      }
    }
  }
  first_output = static_cast<int>(fields.size());
  for (int i = 0; main && i < std::ssize(main->outputs); ++i) add(field_for(*main, i));
  if (recommends) score = add({"output.score", DType::kFp32, 0});
}

}  // namespace embserve
