#include "runtime/pipeline.h"

#include <algorithm>

namespace embserve {

Pipeline::Dense::Dense(const DenseGraph& graph, const std::vector<bool>& shared)
    : program(graph, shared) {
  for (const Kernel& kernel : program.kernels()) count_kernel(kernels, kernel, 1);
}

Pipeline::Pipeline(const LookupPlan& plan, Isa isa, const DenseGraph* graph,
                   std::vector<Feed> feeds, const RemoteLookup* remote)
    : plan_(plan), remote_(remote), isa_(isa), graph_(graph), feeds_(std::move(feeds)) {
  if (graph) unshared_.emplace(*graph, std::vector<bool>(feeds_.size()));
}

Work Pipeline::brief_work() const {
  constexpr int64_t kMultiplies = 32 << 20, kBytes = 2 << 20, kRows = 64;
  if (remote_) return {};
  const int64_t multiplies = unshared_ ? unshared_->program.multiplies_per_row() : 0;
  int64_t widest = 16;
  for (const Feature& feature : plan_.features()) widest = std::max<int64_t>(widest, feature.dim);
  return {std::min({kRows, kMultiplies / (multiplies + 1), kBytes / (4 * plan_.width() + 1)}),
          kBytes / (4 * widest)};
}

std::vector<int64_t> Pipeline::run(Batch& batch, int threads) const {
  thread_local Buffer<std::byte> merged_memory;
  thread_local Buffer<float> pooled_memory;
  const BatchLayout layout = batch.lay_out(batch.rows(), /*repeat_shared=*/false);
  std::byte* merged = merged_memory.reserve(layout.bytes);
  float* pooled = pooled_memory.reserve(batch.rows() * batch.width());
  batch.merge(layout, merged);
  batch.look_up(plan_, isa_, layout, merged, pooled, threads, remote_);
  std::vector<int64_t> ended = batch.finish(
      graph_ ? run_graph(batch, layout, merged, pooled, threads) : features_in(batch, pooled));
  merged_memory.release_if_huge();
  pooled_memory.release_if_huge();
  return ended;
}

std::vector<RowsView> Pipeline::features_in(const Batch& batch, const float* pooled) {
  std::vector<RowsView> outputs;
  for (int i = 0; i < std::ssize(batch.first().features); ++i) {
    outputs.push_back({DType::kFp32, batch.first().features[i].row_shape,
                       reinterpret_cast<const std::byte*>(pooled + batch.column(i)),
                       batch.shares_feature(i) ? 0 : batch.width() * int64_t{sizeof(float)}});
  }
  return outputs;
}

std::vector<RowsView> Pipeline::run_graph(Batch& batch, const BatchLayout& layout,
                                          std::byte* merged, float* pooled, int threads) const {
  const Request& request = batch.first();
  std::vector<Matrix> inputs;
  inputs.reserve(feeds_.size());
  std::vector<bool> shared(feeds_.size());
  for (size_t i = 0; i < feeds_.size(); ++i) {
    const auto [from_lookup, index] = feeds_[i];
    const int64_t width = from_lookup ? request.features.at(index).row_shape.count()
                                      : request.dense_inputs.at(index).row_bytes() / 4;
    if (width != graph_->input_widths()[i]) throw std::logic_error("a feed doesn't fit the graph");
    inputs.push_back(
        from_lookup ? Matrix{pooled + batch.column(index), batch.width()}
                    : Matrix{reinterpret_cast<float*>(merged + layout.dense_inputs[index]), width});
    shared[i] = from_lookup ? batch.shares_feature(index) : batch.shares_dense_input(index);
  }
  if (std::find(shared.begin(), shared.end(), true) == shared.end()) {
    return run_dense(*unshared_, batch, inputs, threads);
  }
  return run_dense(Dense(*graph_, shared), batch, inputs, threads);
}

std::vector<RowsView> Pipeline::run_dense(const Dense& dense, Batch& batch,
                                          std::span<const Matrix> inputs, int threads) const {
  int64_t width = 0;
  for (const Spans& output : graph_->outputs()) width += width_of(output);
  thread_local Buffer<float> result_memory;
  float* column = result_memory.reserve(batch.rows() * width);
  std::vector<Matrix> outputs;
  std::vector<RowsView> views;
  for (const Spans& output : graph_->outputs()) {
    const Shape& shape = batch.first().schema->outputs.at(views.size()).row_shape.value();
    if (shape.count() != width_of(output)) throw std::logic_error("an output has another shape");
    const int64_t stride = dense.program.output_is_shared(views.size()) ? 0 : width;
    outputs.push_back({column, stride});
    views.push_back({DType::kFp32, shape, reinterpret_cast<const std::byte*>(column),
                     stride * int64_t{sizeof(float)}});
    column += shape.count();
  }

  dense.program.run(inputs, outputs, batch.rows(), threads);
  KernelCalls& ran = batch.record.kernels;
  ran.insert(ran.end(), dense.kernels.begin(), dense.kernels.end());
  batch.end_stage(kDense);
  return views;
}

}  // namespace embserve
