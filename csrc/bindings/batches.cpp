// Python bindings for the queue, its batches, and the pipeline that runs a batch natively.
#include "batch/queue.h"
#include "bindings/bindings.h"
#include "runtime/pipeline.h"
#include "wire/call.h"

namespace embserve::bindings {
namespace {

using Sizes = std::vector<int64_t>;
using DescribedRows = std::tuple<Text, Sizes, Address, int64_t>;

Sizes sizes_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

Sizes finish(Batch& batch, const std::vector<DescribedRows>& described) {
  std::vector<RowsView> outputs;
  for (const auto& [datatype, row_shape, address, stride] : described) {
    outputs.push_back(
        {dtype_from(datatype), shape_from(row_shape), at<std::byte>(address), stride});
  }
  return batch.finish(outputs);
}

// Two batches of a model have the same signature if their rows have the same shapes, and they share
// the same features.
nb::bytes signature_of(const Batch& batch) {
  Sizes sizes;
  for (const Feed& feed : feeds_of(batch)) {
    sizes.insert(sizes.end(), feed.row_shape.begin(), feed.row_shape.end());
    sizes.push_back(feed.shared ? -1 : -2);
  }
  return nb::bytes(sizes.data(), sizes.size() * sizeof(int64_t));
}

Pipeline::Program shared(const DenseProgram* program) {
  return program ? program->shared_from_this() : nullptr;
}

// Kernels in the form that a trace keeps, so that many batches can report them cheaply.
struct KernelList {
  explicit KernelList(const DescribedKernels& kernels) { count_kernels(calls, kernels); }

  KernelCalls calls;
};

void bind_batch(nb::module_& module) {
  nb::class_<KernelList>(module, "KernelList").def(nb::init<const DescribedKernels&>());

  nb::class_<BatchLayout>(module, "BatchLayout")
      .def_ro("dense_inputs", &BatchLayout::dense_inputs)
      .def_ro("dense_rows", &BatchLayout::dense_rows)
      .def_ro("slots", &BatchLayout::slots)
      .def_ro("offsets", &BatchLayout::offsets)
      .def_ro("ids", &BatchLayout::ids)
      .def_ro("weights", &BatchLayout::weights)
      .def_ro("bytes", &BatchLayout::bytes);

  nb::class_<Batch>(module, "Batch")
      .def_prop_ro("rows", &Batch::rows)
      .def_prop_ro("id_count", &Batch::id_count)
      .def_prop_ro("width", &Batch::width)
      .def("dense_shapes",
           [](const Batch& batch) {
             return convert_all(batch.first().dense_inputs, [](const OwnedTensor& input) {
               return sizes_of(input.shape.without_rows());
             });
           })
      .def("feature_shapes",
           [](const Batch& batch) {
             return convert_all(batch.first().features,
                                [](const auto& bags) { return sizes_of(bags.row_shape); });
           })
      .def("signature", signature_of)
      .def("shared_columns",
           [](const Batch& batch) {
             std::vector<std::pair<int64_t, int64_t>> ranges;
             for (int i = 0; i < std::ssize(batch.first().features); ++i) {
               if (!batch.shares_feature(i)) continue;
               if (ranges.empty() || ranges.back().second != batch.column(i)) {
                 ranges.emplace_back(batch.column(i), 0);
               }
               ranges.back().second = batch.column(i + 1);
             }
             return ranges;
           })
      .def("feeds",
           [](const Batch& batch) {
             return convert_all(feeds_of(batch), [](const Feed& feed) {
               return std::pair(sizes_of(feed.row_shape), feed.shared);
             });
           })
      .def("lay_out", [](const Batch& batch, int64_t rows) { return batch.lay_out(rows, true); })
      .def(
          "merge",
          [](Batch& batch, const BatchLayout& layout, Address memory) {
            batch.merge(layout, at<std::byte>(memory));
          },
          WithoutGil())
      .def(
          "look_up",
          [](Batch& batch, const LookupPlan& plan, const BatchLayout& layout, Address memory,
             Address out, int threads) {
            batch.look_up(plan, default_isa(), layout, at<std::byte>(memory), at<float>(out),
                          threads);
          },
          WithoutGil())
      .def("ran",
           [](Batch& batch, const KernelList& kernels) {
             for (const auto& [kernel, calls] : kernels.calls) {
               count_kernel(batch.record.kernels, kernel, calls);
             }
           })
      .def("moved",
           [](Batch& batch, Text what, Text from, Text to, int64_t bytes) {
             batch.record.moves.push_back({std::move(what), std::move(from), std::move(to), bytes});
           })
      .def("end_lookup", [](Batch& batch) { batch.end_stage(kLookup); })
      .def("end_dense", [](Batch& batch) { batch.end_stage(kDense); })
      .def("finish", finish, WithoutGil())
      .def("fail",
           [](Batch& batch, const Text& message, std::string_view kind) {
             return batch.fail({choice<ErrorKind>(kind, kErrorKindNames), message});
           })
      .def_prop_ro("piece_count", [](const Batch& batch) { return batch.pieces().size(); })
      .def("piece",
           [](const Batch& batch, size_t index) { return Batch({batch.pieces().at(index)}); });
}

}  // namespace

void bind_batches(nb::module_& module) {
  nb::class_<RemoteLookup>(module, "RemoteLookup");
  bind_batch(module);

  nb::class_<Queue>(module, "Queue")
      .def(nb::new_([](int64_t batch_rows, int64_t batch_ids, int64_t rows, int64_t ids,
                       bool repeats_shared) {
        return std::make_shared<Queue>(Work{batch_rows, batch_ids}, Work{rows, ids},
                                       repeats_shared);
      }))
      .def("push", [](Queue& queue, const Call& call,
                      int64_t ticket) { return queue.push(call.request(), ticket); })
      .def("take", [](Queue& queue) -> std::optional<Batch> {
        std::vector<Piece> pieces = queue.take();
        return pieces.empty() ? std::nullopt : std::optional(Batch(std::move(pieces)));
      });

  nb::class_<Pipeline>(module, "Pipeline")
      .def(
          "__init__",
          [](Pipeline* self, const LookupPlan& plan, const DenseProgram* usual,
             const RemoteLookup* remote) {
            new (self) Pipeline(plan, default_isa(), shared(usual), remote);
          },
          nb::arg("plan"), nb::arg("usual").none(), nb::arg("remote").none(),
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>())
      .def("add", [](Pipeline& pipeline, const DenseProgram& own) { pipeline.add(shared(&own)); })
      .def(
          "run",
          [](const Pipeline& pipeline, Batch& batch, int threads, const DenseProgram* own) {
            return pipeline.run(batch, threads, shared(own));
          },
          nb::arg(), nb::arg(), nb::arg("own") = nb::none(), WithoutGil());
}

}  // namespace embserve::bindings
