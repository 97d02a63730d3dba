// Builds a DenseProgram from the classes of `compiler/dense/backend/program.py`, and runs one on
// its own.
#include "bindings/bindings.h"
#include "dense/execution.h"
#include "retrieval/vectors.h"

namespace embserve::bindings {
namespace {

using Program = DenseProgram;
using Bytes = Buffer<std::byte>;
using IndexPairs = std::vector<std::pair<int64_t, int64_t>>;

template <class Read>
auto each(nb::handle object, const char* name, Read read) {
  return convert_all(field<nb::sequence>(object, name), read);
}

Size size_from(nb::handle size) {
  if (nb::isinstance<nb::int_>(size)) return nb::cast<int64_t>(size);
  Size polynomial;
  using Terms = std::vector<std::pair<std::vector<int>, int64_t>>;
  for (auto& [symbols, factor] : field<Terms>(size, "terms")) {
    polynomial.terms.push_back({factor, std::move(symbols)});
  }
  return polynomial;
}

std::vector<Size> sizes_from(nb::handle sizes) {
  return convert_all(nb::cast<nb::sequence>(sizes), size_from);
}

Op op_named(std::string_view name) {
  // clang-format off
  return choice<Op>(name, {
      "load", "number", "spread", "sum", "dot", "amax", "amin",
      "add", "sub", "mul", "div", "fma", "maximum", "minimum", "pow",
      "eq", "ne", "lt", "le", "where",
      "abs", "relu", "sqrt", "exp", "expm1", "sigmoid", "tanh", "erf", "log", "log1p", "sin", "cos",
      "floor", "ceil", "trunc", "round",
      "floor_divide", "remainder", "wrap_to_int32"});
  // clang-format on
}

Instruction instruction_from(nb::handle given) {
  Instruction made{
      op_named(field<Text>(given, "op")), field<bool>(given, "column"),     {-1, -1, -1},
      field<float>(given, "number"),      field<int64_t>(given, "integer"), 0};
  std::ranges::copy(field<std::vector<int>>(given, "operands"), made.operands);
  return made;
}

ops::Loop loop_from(nb::handle loop) {
  return {each(loop, "instructions", instruction_from), op_named(field<Text>(loop, "store"))};
}

// Workers call and free the result without the GIL, so it takes the GIL for both.
auto call_of(nb::object function) {
  return [own = held(std::move(function))](const std::vector<ops::Foreign::Tensor>& tensors) {
    const nb::gil_scoped_acquire acquired;
    nb::list arrays;
    for (const auto& [dtype, data, shape, strides] : tensors) {
      const Array array(data, shape.size(), shape.data(), {}, strides.data(), dlpack_type(dtype));
      arrays.append(nb::cast(array, nb::rv_policy::reference));
    }
    (*own)(arrays);
  };
}

// Takes the result, and then one vector for each row of the batch, with contiguous elements.
auto product_with(TableRows rows) {
  return [rows](const std::vector<ops::Foreign::Tensor>& tensors) {
    const ops::Foreign::Tensor &out = tensors[0], &vectors = tensors[1];
    rows.multiply(static_cast<const float*>(vectors.data), vectors.shape[0], vectors.strides[0],
                  static_cast<float*>(out.data), out.strides[0]);
  };
}

ops::Operation operation_from(nb::handle op) {
  const Text kind = field<Text>(op.type(), "__name__");
  if (kind == "Loop") return loop_from(op);
  if (kind == "IntegerLoop") return ops::IntegerLoop{each(op, "instructions", instruction_from)};
  if (kind == "Product") return ops::Product{};
  if (kind == "Attention") return ops::Attention{loop_from(op.attr("weigh"))};
  if (kind == "Pairs") return ops::Pairs(field<std::vector<std::pair<int, int>>>(op, "pairs"));
  if (kind == "Ramp") return ops::Ramp{size_from(op.attr("start")), size_from(op.attr("step"))};
  if (kind == "Window") return ops::Window{};
  if (kind == "TableProduct") {
    return ops::Foreign{each(op, "shapes", sizes_from), product_with(field<TableRows>(op, "rows"))};
  }
  if (kind == "Foreign")
    return ops::Foreign{each(op, "shapes", sizes_from), call_of(op.attr("call"))};
  if (kind == "Linear") {
    return ops::Linear{field<Layer&>(op, "layer").shared_from_this(),
                       field<IndexPairs>(op, "spans"), field<bool>(op, "relu")};
  }
  if (kind == "Recurrence") {
    return ops::Recurrence{field<Layer&>(op, "layer").shared_from_this(),
                           choice<Cell>(field<Text>(op, "cell"), {"gru", "lstm"}),
                           field<int64_t>(op, "size")};
  }
  return ops::Take{size_from(op.attr("length")), size_from(op.attr("stride")),
                   field<bool>(op, "wraps"), field<Text>(op, "node")};
}

Program::Step step_from(nb::handle step) {
  const auto access = [](nb::handle own) {
    return Program::Access{field<int>(own.attr("buffer"), "number"), size_from(own.attr("offset")),
                           sizes_from(own.attr("strides"))};
  };
  const auto window = [](nb::handle own) {
    return Program::Window{field<int>(own[0], "number"), nb::cast<int>(own[1])};
  };
  return {operation_from(step.attr("operation")), sizes_from(step.attr("extents")),
          each(step, "operands", access), each(step, "windows", window)};
}

Program::Phase phase_from(nb::handle phase) {
  const auto group = [](nb::handle own) {
    return Program::Group{each(own, "steps", step_from), field<Program::Slots>(own, "slots")};
  };
  Program::Phase made{each(phase, "groups", group),
                      field<Program::Slots>(phase, "slots"),
                      size_from(phase.attr("work")),
                      field<int64_t>(phase, "weight_bytes"),
                      {}};
  count_kernels(made.kernels, field<DescribedKernels>(phase, "kernels"));
  return made;
}

Program::Value value_from(nb::handle buffer) {
  return {
      dtype_from(field<Text>(buffer, "datatype")),
      static_cast<Program::Scope>(nb::cast<int>(buffer.attr("scope").attr("value"))),
      choice<Program::Value::Storage>(field<Text>(buffer, "storage"),
                                      {"input", "weights", "output", "hoisted", "block", "tile"}),
      size_from(buffer.attr("pitch")), field<int>(buffer, "index")};
}

// A copy of a constant tensor, which several programs may share.
struct Weights {
  std::shared_ptr<Bytes> bytes;
};

std::shared_ptr<Program> program_from(nb::handle given) {
  auto program = std::make_shared<Program>();
  program->isa = default_isa();
  program->inputs = each(given, "inputs", [](nb::handle input) {
    return Program::Input{sizes_from(input[0]), nb::cast<bool>(input[1])};
  });
  program->outputs = each(given, "outputs", [](nb::handle output) {
    return Program::Output{dtype_from(nb::cast<Text>(output[0])), sizes_from(output[1])};
  });
  for (nb::handle own : given.attr("weights")) {
    program->weights.push_back(nb::cast<Weights&>(own).bytes);
  }
  program->values = each(given, "buffers", value_from);
  std::ranges::move(each(given, "phases", phase_from), program->phases.begin());
  program->symbol_count = field<int>(given, "symbol_count");
  program->guards = sizes_from(given.attr("guards"));
  program->calls_torch = field<bool>(given, "calls_torch");
  return program;
}

// The inputs of a run, none of which is shared. Python keeps their memory alive.
struct Feeds {
  // Each input is a row's shape, its address, and its pitch in bytes.
  using Described = std::vector<std::tuple<std::vector<int64_t>, Address, int64_t>>;

  explicit Feeds(const Described& described) {
    for (const auto& [shape, address, pitch] : described) {
      all.push_back({shape_from(shape), /*shared=*/false, at<std::byte>(address), pitch});
    }
  }

  std::vector<Feed> all;
};

std::optional<std::vector<Array>> run(const Program& program, const Feeds& feeds, int64_t rows) {
  std::optional<nb::gil_scoped_release> released(std::in_place);
  std::optional<std::vector<OwnedTensor>> outputs = run_alone(program, feeds.all, rows);
  released.reset();
  if (!outputs) return std::nullopt;
  return convert_all(*outputs, [](OwnedTensor& output) { return to_array(std::move(output)); });
}

}  // namespace

void bind_dense(nb::module_& module) {
  module.def("has_bf16_instructions", [] { return has_bf16_instructions(default_isa()); });
  module.attr("MOST_INT8_INPUTS") = Int8Layer::kMostInputs;

  nb::class_<Layer>(module, "Layer")
      .def(nb::new_([](Address weight, int64_t inputs, int64_t outputs, std::string_view dtype) {
        const auto precision = choice<Precision>(dtype, {"fp32", "bf16", "int8"});
        return std::make_shared<Layer>(default_isa(), precision, at<float>(weight), inputs,
                                       outputs);
      }));

  nb::class_<Weights>(module, "Weights")
      .def("__init__", [](Weights* self, Address from, size_t size) {
        new (self) Weights{std::make_shared<Bytes>(size)};
        std::copy_n(at<std::byte>(from), size, self->bytes->data());
      });

  nb::class_<Feeds>(module, "Feeds").def(nb::init<const Feeds::Described&>());
  nb::class_<Program>(module, "DenseProgram").def(nb::new_(&program_from)).def("run", run);
}

}  // namespace embserve::bindings
