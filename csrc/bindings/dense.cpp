#include "bindings/bindings.h"
#include "dense/program.h"

namespace embserve::bindings {
namespace {

std::vector<Matrix> matrices(const std::vector<std::pair<Address, int64_t>>& described) {
  std::vector<Matrix> all;
  for (const auto& [address, stride] : described) all.push_back({at<float>(address), stride});
  return all;
}

}  // namespace

void bind_dense(nb::module_& module) {
  nb::class_<Columns>(module, "Columns")
      .def(nb::init<int, int64_t, int64_t>())
      .def_ro("value", &Columns::value)
      .def_ro("first", &Columns::first)
      .def_ro("count", &Columns::count);

  using Described = std::vector<std::pair<Address, int64_t>>;
  nb::class_<DenseProgram>(module, "DenseProgram")
      .def("__init__", [](DenseProgram* self) { new (self) DenseProgram(default_isa()); })
      .def("add_input", &DenseProgram::add_input)
      .def("add_linear",
           [](DenseProgram& program, Columns in, Address weight, Address bias, int64_t outputs,
              bool relu) {
             return program.add_linear(in, at<float>(weight), at<float>(bias), outputs, relu);
           })
      .def("add_sigmoid", &DenseProgram::add_sigmoid)
      .def("add_concat", &DenseProgram::add_concat)
      .def("add_interaction", &DenseProgram::add_interaction)
      .def("add_output", &DenseProgram::add_output)
      .def("operations", &DenseProgram::operations)
      .def("isa", [](const DenseProgram& program) { return name_of(program.isa()); })
      .def(
          "run",
          [](const DenseProgram& program, const Described& inputs, const Described& outputs,
             int64_t rows,
             int threads) { program.run(matrices(inputs), matrices(outputs), rows, threads); },
          WithoutGil());
}

}  // namespace embserve::bindings
