#include "runtime/ids_program.h"

#include "dense/execution.h"

namespace embserve {

bool IdsProgram::bind(Call& call) const {
  std::vector<OwnedTensor> tensors;
  std::vector<Feed> feeds;
  for (int index : inputs) {
    const OwnedTensor& own = tensors.emplace_back(call.input(index, /*weights=*/false));
    feeds.push_back(
        {own.shape.without_rows(), own.shape[0] != call.rows(), own.data.data(), own.row_bytes()});
  }
  const auto ids = call.rows() ? run_alone(*program, feeds, call.rows()) : std::nullopt;
  if (!ids) return false;
  call.context()->record.with([&](Context::Record& record) {
    for (const DenseProgram::Phase& phase : program->phases) {
      for (const auto& [kernel, calls] : phase.kernels) {
        count_kernel(record.trace.own_kernels, kernel, calls);
      }
    }
  });
  std::vector<TensorView> views;
  for (const OwnedTensor& own : *ids) {
    views.push_back({"", own.dtype, own.dtype, own.shape, own.data.data()});
  }
  call.bind(views);
  return true;
}

}  // namespace embserve
