#include "tables/cuda/stream.h"

#include <utility>

#include "tables/cuda/device.h"

namespace embserve::cuda {
namespace {

cudaStream_t raw(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

}  // namespace

Stream create_stream(int device) {
  cudaStream_t handle;
  on_device(device, [&] { check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); });
  return {device, handle};
}

void enqueue_copy(Stream stream, void* to, const void* from, size_t bytes) {
  const DeviceGuard guard(stream.device);
  if (bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, raw(stream)));
}

void synchronize(Stream stream) {
  const DeviceGuard guard(stream.device);
  check(cudaStreamSynchronize(raw(stream)));
}

void Graph::begin_capture(Stream stream) {
  const DeviceGuard guard(stream.device);
  // The relaxed mode lets any thread allocate memory or free another graph meanwhile.
  check(cudaStreamBeginCapture(raw(stream), cudaStreamCaptureModeRelaxed));
}

Graph Graph::end_capture(Stream stream) {
  const DeviceGuard guard(stream.device);
  cudaGraph_t recorded;
  check(cudaStreamEndCapture(raw(stream), &recorded));
  cudaGraphExec_t runnable;
  const cudaError_t error = cudaGraphInstantiate(&runnable, recorded);
  cudaGraphDestroy(recorded);
  check(error);
  Graph graph;
  graph.handle_ = runnable;
  return graph;
}

Graph::Graph(Graph&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}

Graph::~Graph() {
  if (handle_) cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(handle_));
}

void Graph::enqueue(Stream stream) const {
  const DeviceGuard guard(stream.device);
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(handle_), raw(stream)));
}

}  // namespace embserve::cuda
