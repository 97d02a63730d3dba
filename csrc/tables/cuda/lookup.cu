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
  __device__ explicit DeviceBlock(Window& window) : window_(window) {}

  template <class Work>
  __device__ void each_thread(Work work) const {
    work(static_cast<int>(threadIdx.x));
  }

  template <class Work>
  __device__ bool any_thread(Work work) const {
    return __syncthreads_or(work(static_cast<int>(threadIdx.x)));
  }

  template <class Test>
  __device__ int last_where(Test test) const {
    const uint32_t passed = __ballot_sync(~0u, test(static_cast<int>(threadIdx.x % kWarpThreads)));
    return kWarpThreads - 1 - __clz(passed | 1);
  }

  __device__ void barrier() const { __syncthreads(); }
  __device__ Window& window() const { return window_; }

 private:
  Window& window_;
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
  __shared__ Window window;
  DeviceBlock block(window);
  run_block<kRowType>(launch, blockIdx.x, blockIdx.y, block);
}

// Indexed by `Launch::row_type`.
void (*const kKernels[])(Launch) = {lookup_kernel<0>,          lookup_kernel<1>, lookup_kernel<2>,
                                    lookup_kernel<3>,          lookup_kernel<4>, lookup_kernel<5>,
                                    lookup_kernel<kMixedTypes>};
static_assert(std::size(kKernels) == kMixedTypes + 1);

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
  if (plan.columns > INT32_MAX) throw std::runtime_error("too many bags for one launch");
  const auto on = static_cast<cudaStream_t>(stream.handle);
  const dim3 grid(static_cast<uint32_t>(plan.columns), plan.rows);
  kKernels[plan.row_type]<<<grid, kBlockThreads, 0, on>>>(plan);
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
