// Python bindings for building and running a native dense graph.
#include "bindings/bindings.h"
#include "dense/program.h"

namespace embserve::bindings {
namespace {

using DescribedMatrices = std::vector<std::pair<Address, int64_t>>;

std::vector<Matrix> matrices(const DescribedMatrices& described) {
  return convert_all(described, [](auto m) { return Matrix{at<float>(m.first), m.second}; });
}

}  // namespace

void bind_dense(nb::module_& module) {
  module.def("has_bf16_instructions", [] { return has_bf16_instructions(default_isa()); });
  nb::class_<Columns>(module, "Columns");
  module.def("cut_spans", cut_spans);

  nb::class_<DenseGraph>(module, "DenseGraph")
      .def("__init__",
           [](DenseGraph* self, std::string_view dtype) {
             new (self) DenseGraph(default_isa(), choice<Precision>(dtype, {"fp32", "bf16"}));
           })
      .def("add_layer",
           [](DenseGraph& graph, Address weight, Address bias, int64_t inputs, int64_t outputs) {
             return graph.add_layer(at<float>(weight), at<float>(bias), inputs, outputs);
           })
      .def("add_input", &DenseGraph::add_input)
      .def("add_constant", [](DenseGraph& graph, Address row,
                              int64_t width) { return graph.add_constant(at<float>(row), width); })
      .def("add_linear", &DenseGraph::add_linear)
      .def("add_interaction", &DenseGraph::add_interaction)
      .def("add_sum", &DenseGraph::add_sum)
      .def("add_elementwise",
           [](DenseGraph& graph, std::string_view name, std::vector<Spans> operands) {
             const auto arithmetic =
                 choice<Arithmetic>(name, {"add", "sub", "mul", "div", "fma", "relu", "sigmoid"});
             return graph.add_elementwise(arithmetic, std::move(operands));
           })
      .def("add_output", &DenseGraph::add_output);

  nb::class_<DenseProgram>(module, "DenseProgram")
      .def(nb::init<const DenseGraph&, const std::vector<bool>&>(), nb::keep_alive<1, 2>())
      .def("output_is_shared", &DenseProgram::output_is_shared)
      .def("kernels",
           [](const DenseProgram& program) {
             return convert_all(program.kernels(), [](const Kernel& k) {
               return std::tuple(k.op, k.device, k.isa, k.ids, k.rows, k.accumulator, k.output);
             });
           })
      .def(
          "run",
          [](const DenseProgram& program, const DescribedMatrices& inputs,
             const DescribedMatrices& outputs, int64_t rows,
             int threads) { program.run(matrices(inputs), matrices(outputs), rows, threads); },
          WithoutGil());
}

}  // namespace embserve::bindings
