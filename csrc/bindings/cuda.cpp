// Defines the module `embserve._cuda`, which is built only where nvcc is available.
#include "bindings/bindings.h"
#include "tables/cuda/lookup.h"

namespace embserve::bindings {
namespace {

// A lookup plan's features, with one copy in host memory and one in device memory.
struct DevicePlan {
  std::vector<Feature> host;
  const Feature* on_device;
  int device;
};

int lookup(const DevicePlan& plan, int64_t batch, Address slots, Address ids, bool wide_ids,
           int64_t id_count, Address offsets, bool wide_offsets, Address weights, Address out,
           int64_t out_stride, Address stream, bool wait, Address status) {
  const LookupCall call{.features = plan.on_device,
                        .feature_count = static_cast<int32_t>(plan.host.size()),
                        .batch = batch,
                        .slots = at<Slot>(slots),
                        .ids = {at<void>(ids), wide_ids},
                        .id_count = id_count,
                        // A CUDA graph's id buffer has a fixed size, so it may have spare ids.
                        .spare_ids = !wait && out_stride != 0,
                        .offsets = {at<void>(offsets), wide_offsets},
                        .weights = at<float>(weights),
                        .out = at<float>(out),
                        .out_stride = out_stride};
  const cuda::Stream on{plan.device, at<void>(stream)};
  if (!wait) {
    cuda::enqueue_lookup(call, plan.host.data(), at<LookupStatus>(status), on);
    return 0;
  }
  const nb::gil_scoped_release released;
  return static_cast<int>(cuda::run_lookup(call, plan.host.data(), on));
}

}  // namespace
}  // namespace embserve::bindings

NB_MODULE(_cuda, module) {
  using namespace embserve;
  using namespace embserve::bindings;
  nb::set_leak_warnings(false);
  module.def("why_no_device", cuda::why_no_device);
  module.def("why_unusable", cuda::why_unusable);
  nb::class_<cuda::Stream>(module, "Stream")
      .def("__init__", [](cuda::Stream* self, int device) { *self = cuda::create_stream(device); })
      .def_prop_ro("handle",
                   [](const cuda::Stream& self) { return reinterpret_cast<Address>(self.handle); })
      .def("copy",
           [](const cuda::Stream& self, Address to, Address from, size_t bytes) {
             cuda::enqueue_copy(self, at<void>(to), at<void>(from), bytes);
           })
      .def("synchronize", cuda::synchronize, WithoutGil())
      .def("begin_capture", cuda::Graph::begin_capture)
      .def("end_capture", cuda::Graph::end_capture, WithoutGil());
  nb::class_<cuda::Graph>(module, "Graph").def("enqueue", &cuda::Graph::enqueue, WithoutGil());
  nb::class_<DevicePlan>(module, "DevicePlan")
      .def("__init__",
           [](DevicePlan* self, const nb::bytes& packed, Address on_device, int device) {
             new (self) DevicePlan{std::vector<Feature>(packed.size() / sizeof(Feature)),
                                   at<Feature>(on_device), device};
             memcpy(self->host.data(), packed.c_str(), packed.size());
           })
      .def("lookup", lookup);
}
