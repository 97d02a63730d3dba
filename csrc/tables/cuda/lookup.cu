#include "tables/cuda/lookup.h"

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "tables/cuda/device.h"
#include "tables/cuda/grid.h"

namespace embserve::cuda {
namespace {

class DeviceBlock {
 public:
  __device__ explicit DeviceBlock(float* scratch) : scratch_(scratch) {}

  template <class Step>
  __device__ void each_thread(Step step) const {
    step(static_cast<int>(threadIdx.x));
  }

  template <class Step>
  __device__ bool any_thread(Step step) const {
    return __syncthreads_or(step(static_cast<int>(threadIdx.x)));
  }

  __device__ void barrier() const { __syncthreads(); }
  __device__ float* scratch() const { return scratch_; }

 private:
  float* scratch_;
};

// A multiprocessor of sm_75 holds 1,024 threads, and ptxas ignores a bound that asks for more.
#if __CUDA_ARCH__ == 750
constexpr int kMostResidentThreads = 1024;
#else
constexpr int kMostResidentThreads = INT32_MAX;
#endif

template <int kRowType>
constexpr int kResidentBlocks =
    std::min(resident_threads(kRowType), kMostResidentThreads) / kBlockThreads;

template <int kRowType>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kRowType>)
    lookup_kernel(const __grid_constant__ Launch launch) {
  __shared__ alignas(16) float scratch[kScratchFloats];
  DeviceBlock block(scratch);
  run_block<kRowType>(launch, blockIdx.x, block);
}

// Indexed by `Launch::row_type`.
void (*const kKernels[])(Launch) = {lookup_kernel<0>,          lookup_kernel<1>, lookup_kernel<2>,
                                    lookup_kernel<3>,          lookup_kernel<4>, lookup_kernel<5>,
                                    lookup_kernel<kMixedTypes>};
static_assert(std::size(kKernels) == kMixedTypes + 1);

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_;
};

// A status in pinned host memory. The kernel writes to it directly, so no copy back is needed.
class HostStatus {
 public:
  HostStatus() { check(cudaHostAlloc(&word_, sizeof *word_, cudaHostAllocPortable)); }
  ~HostStatus() { cudaFreeHost(word_); }
  HostStatus(const HostStatus&) = delete;

  LookupStatus* get() const { return word_; }

 private:
  LookupStatus* word_;
};

void launch(const LookupCall& call, const Feature* host_features, LookupStatus* status,
            Stream stream) {
  if (call.feature_count == 0) return;
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, stream.device));
  const Launch plan = plan_launch(call, host_features, status, multiprocessors);
  if (plan.blocks > INT32_MAX) throw std::runtime_error("too many bags for one launch");
  const auto on = static_cast<cudaStream_t>(stream.handle);
  kKernels[plan.row_type]<<<static_cast<uint32_t>(plan.blocks), kBlockThreads, 0, on>>>(plan);
  check(cudaGetLastError());
}

}  // namespace

std::string why_no_device() {
  int count;
  const cudaError_t error = cudaGetDeviceCount(&count);
  cudaGetLastError();
  if (error == cudaErrorInsufficientDriver) {
    return "there is no NVIDIA driver, or it is too old for CUDA " +
           std::to_string(CUDART_VERSION / 1000);
  }
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

std::string why_unusable(int device) {
  return why_not_runnable(reinterpret_cast<const void*>(kKernels[0]), device);
}

Stream create_stream(int device) {
  cudaStream_t handle;
  on_device(device, [&] { check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); });
  return {device, handle};
}

void enqueue_lookup(const LookupCall& call, const Feature* host_features, LookupStatus* status,
                    Stream stream) {
  const DeviceGuard guard(stream.device);
  if (status) {
    check(cudaMemsetAsync(status, 0, sizeof *status, static_cast<cudaStream_t>(stream.handle)));
  }
  launch(call, host_features, status, stream);
}

LookupStatus run_lookup(const LookupCall& call, const Feature* host_features, Stream stream) {
  const DeviceGuard guard(stream.device);
  thread_local const HostStatus status;
  *status.get() = LookupStatus::kOk;
  launch(call, host_features, status.get(), stream);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream.handle)));
  return *status.get();
}

}  // namespace embserve::cuda
