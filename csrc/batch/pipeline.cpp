#include "batch/pipeline.h"

namespace embserve {

Pipeline::Pipeline(const LookupPlan& plan, Isa isa, const DenseProgram* program,
                   std::vector<Feed> feeds)
    : plan_(plan), isa_(isa), program_(program), feeds_(std::move(feeds)) {
  if (!program) return;
  feed_widths_ = program->input_widths();
  if (feed_widths_.size() != feeds_.size()) throw std::invalid_argument("each input needs a feed");
  for (const char* operation : program->operations()) {
    program_kernels_.ran({operation, "cpu", name_of(program->isa()), "", "", "fp32", "fp32"});
  }
}

std::vector<int64_t> Pipeline::run(Batch& batch, int threads) const {
  thread_local Buffer<std::byte> merged_memory;
  thread_local Buffer<float> pooled_memory;
  const BatchLayout layout = batch.lay_out(batch.rows());
  std::byte* merged = merged_memory.reserve(layout.bytes);
  float* pooled = pooled_memory.reserve(batch.rows() * batch.width());
  batch.merge(layout, merged);
  batch.look_up(plan_, isa_, layout, merged, pooled, threads);
  std::vector<int64_t> ended = batch.finish(
      program_ ? run_program(batch, layout, merged, pooled, threads) : features_in(batch, pooled));
  merged_memory.release_if_huge();
  pooled_memory.release_if_huge();
  return ended;
}

std::vector<RowsView> Pipeline::features_in(const Batch& batch, const float* pooled) {
  std::vector<RowsView> outputs;
  for (int i = 0; i < std::ssize(batch.first().features); ++i) {
    outputs.push_back({DType::kFp32, batch.first().features[i].row_shape,
                       reinterpret_cast<const std::byte*>(pooled + batch.column(i)),
                       batch.width() * int64_t{sizeof(float)}});
  }
  return outputs;
}

std::vector<RowsView> Pipeline::run_program(Batch& batch, const BatchLayout& layout,
                                            std::byte* merged, float* pooled, int threads) const {
  const Request& request = batch.first();
  std::vector<Matrix> inputs;
  inputs.reserve(feeds_.size());
  for (size_t i = 0; i < feeds_.size(); ++i) {
    const auto [from_lookup, index] = feeds_[i];
    const int64_t width = from_lookup ? request.features.at(index).row_shape.count()
                                      : request.dense_inputs.at(index).row_bytes() / 4;
    if (width != feed_widths_[i]) throw std::logic_error("a feed doesn't fit the dense program");
    inputs.push_back(
        from_lookup ? Matrix{pooled + batch.column(index), batch.width()}
                    : Matrix{reinterpret_cast<float*>(merged + layout.dense_inputs[index]), width});
  }

  int64_t stride = 0;
  for (const Columns& output : program_->outputs()) stride += output.count;
  thread_local Buffer<float> result_memory;
  float* column = result_memory.reserve(batch.rows() * stride);
  std::vector<Matrix> outputs;
  std::vector<RowsView> views;
  for (const Columns& output : program_->outputs()) {
    const Shape& shape = request.schema->outputs.at(views.size()).row_shape.value();
    if (shape.count() != output.count) throw std::logic_error("an output has another shape");
    outputs.push_back({column, stride});
    views.push_back({DType::kFp32, shape, reinterpret_cast<const std::byte*>(column),
                     stride * int64_t{sizeof(float)}});
    column += output.count;
  }

  program_->run(inputs, outputs, batch.rows(), threads);
  auto& kernels = batch.record.kernels;
  kernels.insert(kernels.end(), program_kernels_.kernels.begin(), program_kernels_.kernels.end());
  batch.end_stage(kDense);
  return views;
}

}  // namespace embserve
